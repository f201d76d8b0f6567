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


class Trained(NamedTuple):
    """A table, or one array of its optimizer's state."""

    output: int  # its position among the step's results
    name: str
    history: list[Var]  # the values that it goes through, from the argument to the result


class _Table(NamedTuple):
    output: int
    old: Var
    is_sound: bool  # whether the result is surely this argument's new value


class Pairing:
    def __init__(self, flow: Flow, layout: Layout) -> None:
        self._flow, self._layout, inputs = flow, layout, flow.jaxpr.invars
        self._names = dict(zip(inputs, (x.name for x in layout.inputs), strict=True))
        self._sure = {i: inputs[x] for i, x in layout.sure.items()}
        self._likely = {i: inputs[x] for i, x in layout.likely.items()}
        outputs = enumerate(flow.jaxpr.outvars)
        self._born = {
            i: x for i, atom in outputs for x in arrays_in([atom]) if flow.generation(x) >= 0
        }
        self._cones = {i: flow.cone([x]) for i, x in self._born.items()}
        self._left = {
            i: x for i, x in self._born.items() if any(map(flow.row_axes, self._cones[i]))
        }
        self._claimed: set[Var] = set()  # the arguments and gradients that have been paired
        self._updated: set[Var] = set()  # tables, after their updates

    def __iter__(self) -> Iterator[tuple[Trained, list[Trained]]]:
        """Each table that lookups give a gradient, with its state."""
        flow = self._flow
        for output, old, is_sound in sorted(self._tables(), key=self._rank, reverse=True):
            if output not in self._left or old in self._claimed or self._follows(output):
                continue
            gradients = flow.gradients.intersection(self._cones[output])
            is_unread = all(flow.reaches[x].is_zero and x not in self._claimed for x in gradients)
            if old in flow.looked_up or is_unread:
                if not is_sound:
                    self._refuse(output)
                self._claimed |= {old, *gradients}
                yield self._with_state(output, old)
        # An update that is returned, and not applied, would leave its state dense in silence.
        arguments = self._sure.values() if self._layout.is_loop else self._names
        untrained = flow.differentiated.intersection(arguments) - self._claimed
        for i, new in self._left.items():
            is_used = flow.reaches[new].partial or self._claimed.intersection(self._cones[i])
            if self._fitting(untrained, i) and not is_used:
                self._refuse(i)

    def _tables(self) -> Iterator[_Table]:
        """Each argument that may be a table, with the result that would replace it."""
        flow, versions = self._flow, defaultdict[Var, list[int]](list)
        for i, new in self._left.items():
            for old in self._fitting(self._cones[i], i):
                versions[old] += [i] if flow.update_in(new, old) else []
        for i, old in ((i, x) for i, x in self._sure.items() if i in self._left):
            # The lookups may read a narrow copy of what the optimizer trains.
            is_copy = old not in self._cones[i] and any(i in x for x in versions.values())
            is_set = self._layout.is_from_keras or (is_copy and not versions[old])
            if i in versions[old] or old in flow.differentiated:
                yield _Table(i, old, i in versions[old] or is_set)
        for old in (x for x in self._names if x not in self._sure.values()):
            found = [i for i in versions[old] if i not in self._sure]
            # A table and its moving average both follow from the old table. The average also reads
            # its own old value, so the result that reads the fewest arguments is the table.
            reads = {i: self._fitting(self._cones[i], i) for i in found}
            first = [i for i in found if not any(reads[j] < reads[i] for j in found)]
            if likely := [i for i in found if self._likely.get(i) is old]:
                yield _Table(likely[0], old, likely[0] in first)
            elif first:
                yield _Table(first[0], old, len({self._left[i] for i in first}) == 1)

    def _rank(self, table: _Table) -> tuple[int, ...]:
        """Higher for a likelier table, as against its state or a moving average of it.

        A table is what the gradient was taken of. It changes after its state, and before its
        averages.
        """
        flow, new, old = self._flow, self._born[table.output], table.old
        update, new = flow.update_in(new, old) or (new, new)
        # An average is pulled toward another of the step's results. A table is not.
        pull = flow.unscaled(update)
        if flow.op(pull) is lax.sub_p and old in flow.sources(pull):  # old + c * (other - old)
            pull = flow.sources(pull)[0]
        elif flow.op(new) is not lax.add_p or old in flow.sources(new):  # not a * old + b * other
            pull = old
        first = next((x for x in self._cones[table.output] if x in flow.gradients), new)
        return (
            table.is_sound,
            old in flow.differentiated and old in flow.needs([first]),
            *(old in x for x in (flow.in_loss, flow.differentiated, flow.looked_up)),
            pull is update or pull not in self._born.values(),
            flow.position(update) * (-1 if old in flow.in_loss else 1),
            old in (self._sure.get(table.output), self._likely.get(table.output)),
        )

    def _follows(self, output: int) -> bool:
        """Whether it is made of a table that this same step has updated."""
        flow, new = self._flow, self._born[output]
        updated = self._updated.intersection(flow.cone([new], flow.masks))
        return flow.generation(new) in map(flow.generation, updated)

    def _with_state(self, output: int, old: Var) -> tuple[Trained, list[Trained]]:
        flow, new, cone = self._flow, self._left.pop(output), self._cones[output]
        history, update, rows = flow.history(new, old), flow.update_in(new, old), shape_of(old)[:1]
        if update is None:  # it is set outright, as by Keras's Ftrl
            history = [*([x for x in history if flow.generation(x) < 0] or [old]), new]
        self._updated |= {*history, *(flow.bare(cone, old) if update else ())}
        self._check_layout(old, cone)
        # A mask that only picks rows for a reset is not optimizer state, so masks end the search.
        reached = {*flow.cone([new], flow.masks), *flow.cone([update[1] if update else new])}
        if self._layout.is_from_keras:  # its Adafactor stores a value that it never reads
            reached |= {x for i, x in self._sure.items() if self._left.get(i) in reached}
        # State may reach the update only by way of other state, as in Rprop.
        by_rows, read = {x for x in self._names if shape_of(x)[:1] == rows}, None
        while read != (read := reached & by_rows):
            pairs = self._state(read - {old}, history, update and flow.unscaled(update[0]))
            reached.update(flow.cone((self._left[i] for i in pairs), flow.masks))
        state = [
            Trained(
                i, self._names[x], flow.history(self._left[i], x, history) or [x, self._left[i]]
            )
            for i, x in pairs.items()
            if not (x in self._cones[i] and self._follows(i))  # such as Lookahead's slow weights
        ]
        for array in state:
            self._claimed.add(array.history[0])
            del self._left[array.output]
        return Trained(output, self._names[old], history), state

    def _check_layout(self, old: Var, cone: list[Var]) -> None:
        shape, outputs = shape_of(old), self._flow.jaxpr.outvars
        for i, own in ((i, shape_of(x)) for i, x in self._born.items() if self._fitting(cone, i)):
            if own[:1] != shape[:1] and math.prod(own) >= math.prod(shape):
                raise ValueError(
                    f"lazy=True needs state that is laid out by rows, but the step's "
                    f"{self._layout.results[i].name} has shape {own}. Give {self._names[old]} "
                    "another optimizer, or drop lazy=True."
                )
        # A step may return the old table, to take `table - previous` as its momentum next time.
        placed = (x for i, x in (self._likely | self._sure).items() if outputs[i] is old)
        if any(x in cone and x is not old for x in placed):
            raise ValueError(
                f"lazy=True cannot tell whether the last value of {self._names[old]} is its "
                "optimizer's state. Keep the last update instead, or drop lazy=True."
            )

    def _state(self, read: set[Var], history: list[Var], update: Var | None) -> dict[int, Var]:
        """The results that replace the arguments that a table's update reads."""
        flow, left = self._flow, self._left
        reads = {i: read & self._fitting(flow.cone([x], history), i) for i, x in left.items()}
        pairs = {i: x for i, x in self._sure.items() if i in left and x in read}
        strays = {x for i, x in pairs.items() if x not in reads[i]}
        if swapped := [i for i, x in pairs.items() if x in strays and reads[i] & strays]:
            self._refuse(swapped[0])
        free = read - {*self._sure.values(), *arrays_in(flow.jaxpr.outvars)}
        free = set() if self._layout.is_loop else free
        unsure = {i for i in left if i not in self._sure and not self._follows(i)}

        def settle(candidates: Callable[[int], set[Var]]) -> bool:
            """Pairs each result that has one candidate left, which is no other's only one."""
            only = {i: own.pop() for i in unsure if len(own := candidates(i) & free) == 1}
            claims = Counter(only.values())
            settled = {i: x for i, x in only.items() if claims[x] == 1}
            pairs.update(settled)
            free.difference_update(settled.values())
            unsure.difference_update(settled)
            return bool(settled)

        def by_reads(i: int) -> set[Var]:
            """The gradient and the update may be returned only to be logged."""
            is_state = left[i] is update and len(reads[i]) < 2  # as momentum is
            is_update = flow.unscaled(left[i]) is update and not is_state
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
        shape = shape_of(self._born[output])
        return {x for x in values if x in self._names and shape_of(x) == shape}

    def _refuse(self, output: int) -> NoReturn:
        raise ValueError(
            f"lazy=True cannot tell which argument the step's {self._layout.results[output].name} "
            "replaces, so it has no old rows to keep. Apply the updates inside the step, as table "
            "+ update. Take each table and its optimizer's state in one argument, and return them "
            "laid out in the same way."
        )
