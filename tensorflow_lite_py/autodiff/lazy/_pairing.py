"""Finds a step's tables and their optimizers' state, and the result that replaces each.

A wrong pair would fill a table with another array's rows. So each rests on the step's arithmetic
and on the layout of its results, and where those leave doubt, it raises.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, NoReturn

from jax import lax
from jax.extend.core import Var

from .._layout import Layout
from ._flow import Flow, arrays_in, shape_of


class Slot(NamedTuple):
    output: int
    name: str
    trunk: list[Var]  # from the argument to the result


class Pairing:
    def __init__(self, flow: Flow, layout: Layout) -> None:
        self._flow, self._layout, inputs = flow, layout, flow.jaxpr.invars
        self._names = dict(zip(inputs, (x.name for x in layout.inputs), strict=True))
        self._sure = {i: inputs[x] for i, x in layout.sure.items()}
        self._likely = {i: inputs[x] for i, x in layout.likely.items()}
        outputs = enumerate(flow.jaxpr.outvars)
        self._born = {i: x for i, atom in outputs for x in arrays_in([atom]) if flow.birth(x) >= 0}
        self._cones = {i: flow.cone([x]) for i, x in self._born.items()}
        self._left = {
            i: x for i, x in self._born.items() if any(map(flow.row_axes, self._cones[i]))
        }
        self._claimed: set[Var] = set()  # arguments and gradients
        self._updated: set[Var] = set()  # tables, after their updates

    def __iter__(self) -> Iterator[tuple[Slot, list[Slot]]]:
        """Each table that lookups give a gradient, with its state."""
        flow = self._flow
        for output, old, is_sound in sorted(self._tables(), key=self._rank, reverse=True):
            gradients = flow.gradients.intersection(self._cones[output])
            is_unread = all(flow.reaches[x].is_zero for x in gradients - self._claimed)
            is_table = old in flow.looked_up or (is_unread and self._claimed.isdisjoint(gradients))
            if (
                is_table
                and output in self._left
                and not (old in self._claimed or self._follows(output))
            ):
                if not is_sound:
                    self._refuse(output)
                self._claimed |= {old, *gradients}
                yield self._with_state(output, old)
        # An update that is returned, and not applied, would leave its state dense in silence.
        arguments = self._sure.values() if self._layout.is_loop else self._names
        untrained = flow.differentiated.intersection(arguments) - self._claimed
        for output, new in self._left.items():
            is_loose = not flow.reaches[new].partial and self._claimed.isdisjoint(
                self._cones[output]
            )
            if is_loose and self._fitting(untrained, output):
                self._refuse(output)

    def _tables(self) -> Iterator[tuple[int, Var, bool]]:
        """Each argument that may be a table, its new value, and whether that pair is sound."""
        flow, versions = self._flow, defaultdict[Var, list[int]](list)
        for i, new in self._left.items():
            for old in self._fitting(self._cones[i], i):
                versions[old] += [i] if flow.update_in(new, old) else []
        for i, old in ((i, x) for i, x in self._sure.items() if i in self._left):
            # The lookups may read a narrow copy of what the optimizer trains.
            is_copy = old not in self._cones[i] and any(i in x for x in versions.values())
            is_set = self._layout.is_from_keras or (is_copy and not versions[old])
            if i in versions[old] or old in flow.differentiated:
                yield i, old, i in versions[old] or is_set
        for old, found in versions.items():
            if old not in self._sure.values() and (
                found := [i for i in found if i not in self._sure]
            ):
                # An average of the table reads one more argument.
                reads = {i: {*self._fitting(self._cones[i], i)} for i in found}
                first = [i for i in found if not any(reads[j] < reads[i] for j in found)]
                likely = [i for i in found if self._likely.get(i) is old]
                is_sound = (
                    likely[0] in first if likely else len({self._left[i] for i in first}) == 1
                )
                yield (likely or first)[0], old, is_sound

    def _rank(self, table: tuple[int, Var, bool]) -> tuple[int, ...]:
        """A table is updated after its state, which no loss reads, and before its averages."""
        flow, new, old = self._flow, self._born[table[0]], table[1]
        update, new = flow.update_in(new, old) or (new, new)
        pull = flow.unscaled(update)
        if flow.op(pull) is lax.sub_p and old in flow.sources(pull):  # old + c * (other - old)
            pull = flow.sources(pull)[0]
        elif flow.op(new) is not lax.add_p or old in flow.sources(new):  # not a * old + b * other
            pull = old
        is_average = pull is not update and pull in self._born.values()
        is_placed = old in (self._sure.get(table[0]), self._likely.get(table[0]))
        is_read = old in flow.in_loss, old in flow.differentiated, old in flow.looked_up
        order = flow.position(update) * (-1 if old in flow.in_loss else 1)
        return table[2], *is_read, not is_average, order, is_placed

    def _follows(self, output: int) -> bool:
        """Whether it is made from a table that this same step has updated."""
        births = map(self._flow.birth, self._updated.intersection(self._cones[output]))
        return self._flow.birth(self._born[output]) in births

    def _with_state(self, output: int, old: Var) -> tuple[Slot, list[Slot]]:
        flow, new, cone = self._flow, self._left.pop(output), self._cones[output]
        trunk, update, rows = flow.trunk(new, old), flow.update_in(new, old), shape_of(old)[:1]
        if update is None:  # it is set outright, as by Keras's Ftrl
            trunk = [*([x for x in trunk if flow.birth(x) < 0] or [old]), new]
        self._updated |= {*trunk, *(flow.bare(cone, old) if update else ())}
        for i, x in self._born.items():
            if (
                shape_of(x)[:1] != rows
                and math.prod(shape_of(x)) >= math.prod(shape_of(old))
                and self._fitting(cone, i)
            ):
                raise ValueError(
                    f"lazy=True needs state that is laid out by rows, but the step's "
                    f"{self._layout.results[i].name} has shape {shape_of(x)}. Give "
                    f"{self._names[old]} another optimizer, or drop lazy=True."
                )
        reached, read = {*cone}, None
        if self._layout.is_from_keras:  # its Adafactor stores a value that it never reads
            reached |= {x for i, x in self._sure.items() if self._left.get(i) in reached}
        # State may reach the update only by way of other state, as in Rprop.
        while read != (
            read := {x for x in reached & self._names.keys() if shape_of(x)[:1] == rows}
        ):
            pairs = self._state(read - {old}, trunk, update and flow.unscaled(update[0]))
            reached.update(*(self._cones[i] for i in pairs))
        state = [
            Slot(i, self._names[x], flow.trunk(self._left[i], x, trunk) or [x, self._left[i]])
            for i, x in pairs.items()
            if not (x in self._cones[i] and self._follows(i))  # such as Lookahead's slow weights
        ]
        for slot in state:
            self._claimed.add(slot.trunk[0])
            del self._left[slot.output]
        return Slot(output, self._names[old], trunk), state

    def _state(self, read: set[Var], trunk: list[Var], update: Var | None) -> dict[int, Var]:
        """The results that replace the arguments that a table's update reads."""
        flow, left = self._flow, self._left
        reads = {i: read & self._fitting(flow.cone([x], trunk), i) for i, x in left.items()}
        pairs = {i: x for i, x in self._sure.items() if i in left and x in read}
        strays = {x for i, x in pairs.items() if x not in reads[i]}
        if swapped := [i for i, x in pairs.items() if x in strays and reads[i] & strays]:
            self._refuse(swapped[0])
        free = read - {*self._sure.values(), *arrays_in(flow.jaxpr.outvars)}
        free = set() if self._layout.is_loop else free
        unsure = {i for i in left if i not in self._sure and not self._follows(i)}

        def settle(candidates: Callable[[int], set[Var]]) -> bool:
            """Pairs each result that has one candidate left, which is no other's only one."""
            only = {
                i: x for i in unsure for x in candidates(i) & free if len(candidates(i) & free) == 1
            }
            claims = Counter(only.values())
            settled = {i: x for i, x in only.items() if claims[x] == 1}
            pairs.update(settled)
            free.difference_update(settled.values())
            unsure.difference_update(settled)
            return bool(settled)

        def by_reads(i: int) -> set[Var]:
            """The gradient and the update may be returned only to be logged."""
            is_update = flow.unscaled(left[i]) is update and (
                left[i] is not update or len(reads[i]) > 1
            )
            return set() if flow.reaches[left[i]].partial or is_update else reads[i]

        def by_order(i: int) -> set[Var]:
            return {x for x in [self._likely.get(i)] if x and (x in reads[i] or not reads[i])}

        while settle(by_reads) or settle(by_order):
            pass
        for i in unsure:
            if self._fitting(free, i) if flow.reaches[left[i]].partial else free & reads[i]:
                self._refuse(i)
        return pairs

    def _fitting(self, values: Iterable[Var], output: int) -> set[Var]:
        """The arguments among them that this result could replace."""
        return {
            x for x in values if x in self._names and shape_of(x) == shape_of(self._born[output])
        }

    def _refuse(self, output: int) -> NoReturn:
        raise ValueError(
            f"lazy=True cannot tell which argument the step's {self._layout.results[output].name} "
            "replaces, so it has no old rows to keep. Apply the updates inside the step, as table "
            "+ update. Take each table and its optimizer's state in one argument, and return them "
            "laid out in the same way."
        )
