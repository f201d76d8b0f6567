"""Tells a table's optimizer from whatever else the step does to that table and its state.

Each trunk is taken a link at a time. A link is the optimizer's if a gradient enters there, or if it
treats every row alike, as decay and constraints do. One that writes chosen rows, clears them or
brings in those of another array is the step's own, and runs as it is written.
"""

from __future__ import annotations

import bisect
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
from ._pairing import Slot

_PASS_FLAGS = lax.convert_element_type_p, lax.broadcast_in_dim_p, lax.mul_p, lax.select_n_p


@dataclass(eq=False)
class Update:
    """One application of a table's optimizer. A Python loop makes several."""

    gradients: list[Var]
    values: set[Var] = field(default_factory=set)  # all that the optimizer makes
    olds: dict[Var, Var | None] = field(default_factory=dict)  # in the other rows; None is zero
    results: dict[int, Var] = field(default_factory=dict)  # the same, for the step's results
    own: set[Var] = field(default_factory=set)  # what the step makes of them


class _Link(NamedTuple):
    start: Var
    end: Var
    made: list[Var]  # all that it needs off the trunks
    learns: bool  # a gradient enters here


class Training:
    def __init__(self, flow: Flow, table: Slot, state: Sequence[Slot]) -> None:
        self._flow, self._table, self._state = flow, table, state
        self._trunks = {x for slot in (table, *state) for x in slot.trunk}
        cone = flow.cone(slot.trunk[-1] for slot in (table, *state))
        self._read, self._bare = {*flow.cone(table.trunk[-1:])}, flow.bare(cone, table.trunk[0])
        trained = next(x for x in table.trunk if flow.birth(x) >= 0)
        self._entries = flow.entries(cone, shape_of(trained))
        self._starts: list[int] = []  # the birth of each update's first gradient
        self._mine = {*self._trunks, *self._entries, *flow.gradients.intersection(cone)}
        self._foreign: set[Var] = set()  # its rows differ, and are not this table's
        self._noise: set[Var] = set()  # the same, but an update may hold some
        self._mixed: set[Var] = set()  # mine, with foreign rows added or written
        for var in (x for x in cone if x not in self._entries):
            self._sort(var)

    def updates(self) -> list[Update]:
        """Those whose gradients do not read every row."""
        flow, links = self._flow, self._links(self._table)
        if not self._entries:
            self._refuse(
                "no gradient has its shape", "Wrap the step inside the loop that applies them"
            )
        learning = [x for x in links if x.learns]
        for birth in sorted(map(flow.birth, self._entries)):
            if not self._starts or any(
                self._starts[-1] < flow.position(x.end) < birth for x in learning
            ):
                self._starts.append(birth)
        updates = [Update([]) for _ in self._starts]
        for gradient in self._entries:
            updates[self._turn(flow.birth(gradient))].gradients.append(gradient)
        for first, second in pairwise(learning):
            is_one_turn = self._turn(flow.position(first.end)) == self._turn(
                flow.position(second.end)
            )
            added = (
                x for link in (first, second) for x in flow.sources(link.end) if x is not link.start
            )
            are_rows = all(map(flow.row_axes, added))
            if is_one_turn and flow.birth(first.end) < flow.birth(second.end) and not are_rows:
                self._refuse(
                    "it gets one update after another, from gradients that were all taken first",
                    "Sum the gradients, or take each just before its update",
                )
        may_skip = any(
            self._is_chosen(x) or self._is_cleared(x) for link in links for x in link.made
        )
        for slot in self._state:
            self._claim(slot, own := self._links(slot), updates)
            if any(all(map(flow.row_axes, x.gradients)) for x in updates):
                self._check_state(slot, own, may_skip)
        self._claim(self._table, links, updates)
        return [x for x in updates if all(map(flow.row_axes, x.gradients))]

    def _turn(self, position: int) -> int:
        return max(bisect.bisect_right(self._starts, position) - 1, 0)

    def _sort(self, var: Var) -> None:
        flow, sources, op = self._flow, {*self._flow.sources(var)}, self._flow.op(var)
        if var in self._mine or sources & self._mine:
            self._mine.add(var)
            added = (
                x for x in sources if op in (*SUMS, lax.select_n_p, lax.cond_p) and not is_bool(x)
            )
            is_written = op in (*WRITES, lax.concatenate_p) and var not in flow.gradients
            if (
                is_written
                or sources & self._mixed - self._trunks
                or self._foreign.intersection(added)
            ):
                self._mixed.add(var)
        elif op is primitives.random_bits_p or (
            sources & self._noise and not sources & self._foreign
        ):
            self._noise.add(var)
        elif op is lax.iota_p:
            self._foreign |= set() if flow.makers[var].params["dimension"] else {var}
        elif op not in BY_ROW or sources & self._foreign or (op is lax.copy_p and not sources):
            self._foreign.add(var)

    def _links(self, slot: Slot) -> list[_Link]:
        flow, links = self._flow, []
        for start, end in pairwise(slot.trunk):
            cone = flow.cone([end], self._trunks)
            given = (x for x in cone if x in self._trunks | flow.gradients and x not in slot.trunk)
            learns = 0 <= flow.birth(end) in map(flow.birth, given) or flow.birth(end) > flow.birth(
                start
            )
            links.append(
                _Link(start, end, [x for x in cone if x is end or x not in self._trunks], learns)
            )
        return links

    def _claim(self, slot: Slot, links: list[_Link], updates: list[Update]) -> None:
        """A run of the optimizer's links keeps, in the other rows, what the run began with."""
        flow, run, old = self._flow, None, slot.trunk[0]
        for link, after in zip_longest(links, links[1:]):
            position = flow.position(link.end)
            update, start = updates[self._turn(position)], self._starts[self._turn(position)]
            if link.learns and any(flow.birth(x) < start for x in link.made if x in self._entries):
                self._refuse("its steps cannot be told apart", "Take them in a lax.scan")
            if link.end not in self._mixed if link.learns else self._is_alike(link, after):
                if (
                    position < self._starts[0] < self._starts[-1]
                    and flow.op(link.end) is not lax.convert_element_type_p
                ):
                    self._refuse(
                        "what comes between the steps of a Python loop may be part of either",
                        "Decay it after its gradient is taken, or use lax.scan",
                    )
                old, run, made = old if run is update else link.start, update, link.made
                update.results |= {slot.output: old} if after is None else {}
            else:
                if run is update and position < max(map(flow.position, update.gradients)):
                    self._refuse(
                        "it is decayed and then written to before its gradient is taken",
                        "Move the decay after the write",
                    )
                # The update may be a part of what is added, as in `table + (update + rows)`.
                parts = [x for x in link.made if x not in self._mixed and flow.birth(x) >= start]
                made = [
                    x
                    for x in flow.cone(parts if link.learns else [], self._trunks)
                    if x in link.made
                ]
                old, run = link.start, None
                update.own |= {*link.made} - {*made}
            update.values |= {*made}
            for x in (x for x in made if x is link.end or flow.birth(x) >= start):
                is_version = x is link.end or (x in self._bare and shape_of(x) == shape_of(old))
                update.olds[x] = old if is_version else update.olds.get(x)

    def _is_alike(self, link: _Link, after: _Link | None) -> bool:
        """Whether it treats every row alike."""
        flow, others = self._flow, self._foreign | self._noise
        is_shaped_alike = shape_of(link.start) == shape_of(link.end)
        if not is_shaped_alike or others.intersection(link.made) or self._is_chosen(link.end):
            return False
        equations = (
            eqn for x in self._mine.intersection(link.made) for eqn in equations_in(flow.makers[x])
        )
        # In `0.9 * table + 0.1 * other`, the first product is no decay.
        is_added = after and not after.learns and flow.op(after.end) in SUMS
        added = (
            [x for x in flow.sources(after.end) if x is not link.end] if after and is_added else []
        )
        is_blend = flow.op(link.end) in SCALINGS and any(
            (x in others or x in self._mixed) and not flow.reaches[x].partial for x in added
        )
        is_by_row = all(eqn.primitive in BY_ROW for eqn in equations)
        return is_by_row and not is_blend and not any(map(self._is_cleared, link.made))

    def _check_state(self, slot: Slot, links: list[_Link], may_skip: bool) -> None:
        """A sum of gradients is cleared once the update has read it, or when a flag applies it."""
        flow = self._flow
        for start, end, _, learns in links:
            if learns and end in self._mixed:
                self._refuse(
                    f"rows that are not its gradient's are added into {slot.name}",
                    "Put that term in the loss, or add it to the table after the update",
                )
            factors = (
                [x for x in flow.makers[end].invars if not shape_of(x)]
                if flow.op(end) is lax.mul_p
                else []
            )
            is_late = flow.birth(start) >= 0 and start in self._read and end not in self._read
            is_emptied = is_late and any(not flow.reaches[x].constant for x in factors)
            if not learns and (is_emptied or (may_skip and self._is_cleared(end))):
                raise ValueError(
                    f"This step holds gradients back for a later one, in {slot.name}, as "
                    "optax.MultiSteps and Keras's gradient_accumulation_steps do. lazy=True would "
                    "apply only the last batch's rows. Use a larger batch, or add up the "
                    "micro-batches' gradients in a lax.scan inside one step, or drop lazy=True."
                )

    def _is_chosen(self, var: Var) -> bool:
        """Whether one flag chooses between whole arrays."""
        return self._flow.op(var) is lax.select_n_p and self._is_flag(
            self._flow.makers[var].invars[0]
        )

    def _is_cleared(self, var: Var) -> bool:
        """Whether one flag may replace every row by a constant."""
        if self._flow.op(var) is lax.mul_p:
            return any(map(self._is_flag, self._flow.makers[var].invars))
        return self._is_chosen(var) and not self._mine.issuperset(
            arrays_in(self._flow.makers[var].invars[1:])
        )

    def _is_flag(self, atom: Atom) -> bool:
        """Whether it is one number that may be 0: a boolean, or is made of one."""
        flow = self._flow
        if not isinstance(atom, Var) or atom in self._mine or atom in self._foreign:
            return flow.reaches[atom].is_zero and not shape_of(atom)
        op, operands = flow.op(atom), flow.makers[atom].invars if atom in flow.makers else []
        if op is lax.sub_p and flow.reaches[operands[0]].constant == (1,):
            return self._is_flag(operands[1])
        operands = operands[op is lax.select_n_p :] if op in _PASS_FLAGS else []
        return is_bool(atom) or any(map(self._is_flag, operands))

    def _refuse(self, cause: str, remedy: str) -> NoReturn:
        raise ValueError(
            f"lazy=True cannot tell what belongs to the optimizer of {self._table.name}: {cause}. "
            f"{remedy}, or drop lazy=True."
        )
