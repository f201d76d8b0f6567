"""Tells a table's optimizer from whatever else the step does to that table and its state.

Each history is taken a link at a time. A link is the optimizer's if a gradient enters there, or if
it treats every row alike, as decay and constraints do. One that writes chosen rows, clears them or
brings in those of another array is the step's own, and runs as it is written.
"""

import bisect
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise, zip_longest
from typing import NamedTuple, NoReturn

from jax import lax
from jax.core import Atom
from jax.extend.core import Var, primitives

from ..._jaxprs import equations_in
from .._reach import WRITES
from ._flow import BY_ROW, SCALINGS, SUMS, Flow, arrays_in, is_bool, shape_of
from ._pairing import Trained

_PASS_FLAGS = lax.convert_element_type_p, lax.broadcast_in_dim_p, lax.mul_p
_OPTAX = f"{os.sep}optax{os.sep}"


@dataclass(eq=False)
class Update:
    """One application of a table's optimizer. A Python loop makes several."""

    gradients: list[Var]
    values: set[Var] = field(default_factory=set)  # all that the optimizer makes
    # What each of those, and each result of the step, holds in rows not read. None means zero.
    olds: dict[Var, Var | None] = field(default_factory=dict)
    results: dict[int, Var] = field(default_factory=dict)
    own: set[Var] = field(default_factory=set)  # the step's own work on the optimizer's values


class _Link(NamedTuple):
    """The work that turns one version of an array into the next."""

    start: Var
    end: Var
    made: list[Var]  # `end`, and the values computed for it that are no array's version
    learns: bool  # a gradient enters here
    is_masked: bool  # another array, such as the state, chooses among its rows


class Training:
    def __init__(self, flow: Flow, table: Trained, state: Sequence[Trained]) -> None:
        self._flow, self._table, self._state = flow, table, state
        self._histories = {x for array in (table, *state) for x in array.history}
        cone = flow.cone(array.history[-1] for array in (table, *state))
        self._read, self._bare = {*flow.cone(table.history[-1:])}, flow.bare(cone, table.history[0])
        trained = next(x for x in table.history if flow.generation(x) >= 0)
        self._entries = flow.entries(cone, shape_of(trained))
        self._starts: list[int] = []  # the generation of each update's first gradient
        # Values are sorted by where their rows come from. The optimizer may use this table's own
        # rows and random noise. Rows from elsewhere are foreign, and adding or writing those into
        # the table is the step's own work, whose result is mixed.
        self._mine = {*self._histories, *self._entries, *flow.gradients.intersection(cone)}
        self._foreign: set[Var] = set()
        self._noise: set[Var] = set()
        self._mixed: set[Var] = set()
        for var in (x for x in cone if x not in self._entries):
            self._sort(var)

    def updates(self) -> list[Update]:
        """Those whose gradients do not read every row."""
        flow, links = self._flow, self._links(self._table)
        if not self._entries:
            self._refuse("no gradient has its shape", "Wrap the step inside the loop over them")
        # A gradient starts a new turn if the table has been updated since the last one.
        applied = [flow.position(x.end) for x in links if x.learns]
        for generation in sorted(map(flow.generation, self._entries)):
            if not self._starts or any(self._starts[-1] < x < generation for x in applied):
                self._starts.append(generation)
        updates = [Update([]) for _ in self._starts]
        for gradient in self._entries:
            updates[self._turn(flow.generation(gradient))].gradients.append(gradient)
        if not (lazy := [x for x in updates if all(map(flow.row_axes, x.gradients))]):
            return []
        self._check_one_optimizer([x for x in links if x.learns])
        made = [x for link in links for x in link.made]
        may_skip = any(map(self._is_chosen, made)) or any(map(self._is_cleared, made))
        for array in self._state:
            self._check_state(array, own := self._links(array), may_skip)
            self._claim(array, own, updates)
        self._claim(self._table, links, updates)
        return lazy

    def _turn(self, position: int) -> int:
        return max(bisect.bisect_right(self._starts, position) - 1, 0)

    def _sort(self, var: Var) -> None:
        flow, sources, op = self._flow, {*self._flow.sources(var)}, self._flow.op(var)
        foreign, is_copy = sources & self._foreign, op is lax.copy_p and not sources
        if var in self._mine or sources & self._mine:
            self._mine.add(var)
            adds = op in (*SUMS, lax.select_n_p, lax.cond_p) and foreign - flow.masks
            writes = op in (*WRITES, lax.concatenate_p) and var not in flow.gradients
            is_mixed = writes or sources & self._mixed - self._histories
            if is_mixed or (adds and not self._is_optaxs(var)):
                self._mixed.add(var)
        elif op is primitives.random_bits_p or (sources & self._noise and not foreign):
            self._noise.add(var)
        elif op is lax.iota_p:
            self._foreign |= set() if flow.makers[var].params["dimension"] else {var}
        elif op not in BY_ROW or foreign or is_copy:
            self._foreign.add(var)

    def _is_optaxs(self, var: Var) -> bool:
        """Some transforms add state that they never change, as MADGRAD does the first weights."""
        names = " ".join(x.function_name for x in self._flow.callers(var) if _OPTAX in x.file_name)
        return "<locals>.update" in names and "lookahead" not in names

    def _links(self, array: Trained) -> list[_Link]:
        flow, links = self._flow, []
        others = (self._histories | flow.gradients) - {*array.history}
        for start, end in pairwise(array.history):
            cone = flow.cone([end], self._histories)
            added = others.intersection(flow.cone([end], self._histories | flow.masks))
            generation = flow.generation(end)
            learns = generation > flow.generation(start) or any(
                flow.generation(x) == generation >= 0 for x in added
            )
            made = [x for x in cone if x is end or x not in self._histories]
            links.append(_Link(start, end, made, learns, bool(others.intersection(cone) - added)))
        return links

    def _claim(self, array: Trained, links: list[_Link], updates: list[Update]) -> None:
        """Gives each link to the optimizer or to the step, and notes that in `updates`.

        Consecutive links of the optimizer's form a run. In the rows that the gradient does not
        read, every value of a run equals the version that the run began with.
        """
        flow, run, old = self._flow, None, array.history[0]
        for link, after in zip_longest(links, links[1:]):
            turn = self._turn(position := flow.position(link.end))
            update, start = updates[turn], self._starts[turn]
            is_stale = any(flow.generation(x) < start for x in link.made if x in self._entries)
            if is_stale and link.learns and not self._adds_rows(link):
                self._refuse("its steps cannot be told apart", "Take them in a lax.scan")
            if link.end not in self._mixed if link.learns else self._is_alike(link, after):
                is_cast = flow.op(link.end) is lax.convert_element_type_p
                if position < self._starts[0] < self._starts[-1] and not is_cast:
                    self._refuse(
                        "what comes between the steps of a Python loop may be part of either",
                        "Decay it after its gradient is taken, or use lax.scan",
                    )
                old, run, made = old if run is update else link.start, update, link.made
                if is_stale:  # as when SAM takes back its step, in an earlier gradient's rows
                    update.own.update(made)
                    run, made = None, []
                update.results |= {array.output: old} if run and after is None else {}
            else:
                if run is update and position < max(map(flow.position, update.gradients)):
                    self._refuse(
                        "it is decayed and then written to before its gradient is taken",
                        "Move the decay after the write",
                    )
                # The update may be a part of what is added, as in `table + (update + rows)`.
                parts = [
                    x for x in link.made if x not in self._mixed and flow.generation(x) >= start
                ]
                needed = flow.cone(parts if link.learns else [], self._histories)
                old, run, made = link.start, None, [x for x in needed if x in link.made]
                update.own |= {*link.made} - {*made}
            update.values |= {*made}
            for x in (x for x in made if x is link.end or flow.generation(x) >= start):
                is_version = x is link.end or (x in self._bare and shape_of(x) == shape_of(old))
                update.olds[x] = old if is_version else update.olds.get(x)

    def _adds_rows(self, link: _Link) -> bool:
        """Whether it only adds what is zero in the rows not read."""
        added = (x for x in self._flow.sources(link.end) if x is not link.start)
        return self._flow.op(link.end) in SUMS and all(map(self._flow.row_axes, added))

    def _check_one_optimizer(self, links: list[_Link]) -> None:
        """Each turn has one mask, so its updates and its state must share their gradients."""
        flow = self._flow
        ends = [x.end for x in links if not self._adds_rows(x)]
        ends += [x.history[-1] for x in self._state]
        generations: dict[int, list[set[int]]] = defaultdict(list)
        for end in ends:
            turn, cone = self._turn(flow.generation(end)), flow.cone([end])
            own = {flow.generation(x) for x in self._entries if x in cone}
            generations[turn].append({x for x in own if self._turn(x) == turn})
        if any(a and b and a != b for sets in generations.values() for a, b in pairwise(sets)):
            self._refuse(
                "it gets several updates, from gradients that were all taken first",
                "Sum the gradients, or take each just before its update",
            )

    def _is_alike(self, link: _Link, after: _Link | None) -> bool:
        """Whether it treats every row alike."""
        flow, others = self._flow, self._foreign | self._noise
        if shape_of(link.start) != shape_of(link.end) or others.intersection(link.made):
            return False
        if link.is_masked or self._is_chosen(link.end) or self._resets_rows(link):
            return False
        # In `0.9 * table + 0.1 * other`, the first product is no decay.
        is_term = flow.op(link.end) in SCALINGS and after and flow.op(after.end) in SUMS
        if after and is_term and not after.learns:
            added = (others | self._mixed).intersection(flow.sources(after.end)) - {link.end}
            if not all(flow.reaches[x].partial for x in added):
                return False
        makers = (flow.makers[x] for x in self._mine.intersection(link.made))
        is_by_row = all(x.primitive in BY_ROW for eqn in makers for x in equations_in(eqn))
        return is_by_row and not any(map(self._is_cleared, link.made))

    def _resets_rows(self, link: _Link) -> bool:
        """Whether it replaces whole rows by a constant, where they meet a test of their own."""
        flow = self._flow
        others = [x for x in flow.sources(link.end) if x is not link.start and x in self._mine]
        if flow.op(link.end) not in (lax.select_n_p, lax.mul_p) or len(others) != 1:
            return False
        (mask,) = others
        while flow.op(mask) in (lax.broadcast_in_dim_p, lax.convert_element_type_p):
            (mask,) = flow.sources(mask)
        return is_bool(mask) and math.prod(shape_of(mask)) < math.prod(shape_of(link.end))

    def _check_state(self, array: Trained, links: list[_Link], may_skip: bool) -> None:
        """A sum of gradients is cleared once the update has read it, or when a flag applies it."""
        flow = self._flow
        for start, end, _, learns, _ in links:
            if learns and end in self._mixed:
                self._refuse(
                    f"rows that are not its gradient's are added into {array.name}",
                    "Put that term in the loss, or add it to the table after the update",
                )
            is_late = flow.generation(start) >= 0 and start in self._read and end not in self._read
            is_emptied = is_late and flow.op(end) is lax.mul_p
            is_emptied &= any(
                not (shape_of(x) or flow.reaches[x].constant) for x in flow.makers[end].invars
            )
            if not learns and (is_emptied or (may_skip and self._is_cleared(end))):
                raise ValueError(
                    f"This step holds gradients back for a later one, in {array.name}, as "
                    "optax.MultiSteps and Keras's gradient_accumulation_steps do. lazy=True would "
                    "apply only the last batch's rows. Use a larger batch, or add up the "
                    "micro-batches' gradients in a lax.scan inside one step, or drop lazy=True."
                )

    def _is_chosen(self, var: Var) -> bool:
        """Whether one flag chooses between whole arrays."""
        flow = self._flow
        return flow.op(var) is lax.select_n_p and self._is_flag(flow.makers[var].invars[0])

    def _is_cleared(self, var: Var) -> bool:
        """Whether one flag may replace every row by a constant."""
        operands = self._flow.makers[var].invars if var in self._flow.makers else []
        if self._flow.op(var) is lax.mul_p:
            return any(map(self._is_flag, operands))
        return self._is_chosen(var) and not self._mine.issuperset(arrays_in(operands[1:]))

    def _is_flag(self, atom: Atom) -> bool:
        """Whether it is one number that may be 0: a boolean, or is made of one."""
        flow = self._flow
        if not isinstance(atom, Var) or atom in self._mine or atom in self._foreign:
            return flow.reaches[atom].is_zero and not shape_of(atom)
        op, operands = flow.op(atom), flow.makers[atom].invars if atom in flow.makers else []
        are_ones = [flow.reaches[x].constant == (1,) for x in operands]
        if op is lax.sub_p and are_ones[0]:
            return self._is_flag(operands[1])
        if op is lax.select_n_p:
            return any(are_ones[1:]) and any(flow.reaches[x].is_zero for x in operands[1:])
        return is_bool(atom) or (op in _PASS_FLAGS and any(map(self._is_flag, operands)))

    def _refuse(self, cause: str, remedy: str) -> NoReturn:
        raise ValueError(
            f"lazy=True cannot tell what belongs to the optimizer of {self._table.name}: {cause}. "
            f"{remedy}, or drop lazy=True."
        )
