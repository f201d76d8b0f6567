"""Turns forms into arrays: whole, or at chosen rows."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.source_info_util import user_context

from .. import kernels
from .._jaxprs import bind
from ._forms import Deferred, Form, Part, Patch, Rows, Running, Slots, Stacked, Value, zeros
from ._ledger import Ledger


@dataclass(frozen=True, eq=False)
class Selection:
    """Rows to evaluate at. `owners` maps the slots of each id vector merged into them."""

    slots: Slots
    owners: dict[Slots, jax.Array]
    spread: kernels.Spread | None = None  # of the owners, or None if they are gathered

    @property
    def ids(self) -> jax.Array:
        return self.slots.ids

    @property
    def at_home(self) -> jax.Array | None:
        return self.slots.spread.at_home if self.slots.spread else None

    def covers(self, support: Iterable[Slots]) -> bool:
        return all(slots is self.slots or slots in self.owners for slots in support)


class Evaluator:
    """Computes each thing once in a trace. A loop body or a branch gets a child, which sees its
    parent's arrays but cannot leak its own tracers into it."""

    def __init__(self, ledger: Ledger, writes_all: bool) -> None:
        self.ledger, self._writes_all = ledger, writes_all  # with no mask, each patch is written
        self.wholes: ChainMap[Form, jax.Array] = ChainMap()
        self._selections: ChainMap[frozenset[Slots], Selection] = ChainMap()
        # A value is held beside its result, so that no other can take its id.
        self._rows: ChainMap[tuple[int, Selection], tuple[Value, jax.Array]] = ChainMap()
        # A child makes its own: a write is in place only if the reshape is in the same trace.
        self._flats: dict[int, tuple[Value, jax.Array]] = {}

    def child(self) -> Evaluator:
        child = Evaluator(self.ledger, self._writes_all)
        child.wholes, child._rows = self.wholes.new_child(), self._rows.new_child()
        child._selections = self._selections.new_child()
        return child

    def cheapest(self, value: Value) -> Value:
        """Once an op with no known background has been run, its array serves better than it."""
        if isinstance(value, Deferred) and not value.background.is_known:
            return self.wholes.get(value, value)
        return value

    def select(self, support: Sequence[Slots], height: int) -> Selection:
        """The distinct rows among `support`."""
        if (key := frozenset(support)) not in self._selections:
            self._selections[key] = _distinct(support, height)
        return self._selections[key]

    def rows(self, value: Value, selection: Selection) -> jax.Array:
        """The value at the selected rows. In a padding slot, a uniform one has an untouched row."""
        value = self.cheapest(value)
        if (key := (id(value), selection)) not in self._rows:
            self._rows[key] = (
                value,
                kernels.split_like(self._compute_rows(value, selection), selection.ids),
            )
        return self._rows[key][1]

    def merged_part(self, value: Form) -> Part:
        """A row-sparse value as one part with distinct ids, and zeros for padding."""
        height = value.aval.shape[0]
        selection = self.select(value.background.support, height)
        rows = self.rows(value, selection)
        if not isinstance(value, Rows):
            rows = kernels.zero_padding(selection.ids, rows, height)
        return Part.of(selection.slots, rows)

    def flat(self, value: Value) -> Value:
        """With its first two axes as one. It is the same object each time, as a patch needs."""
        if isinstance(value, Stacked):
            return self.cheapest(value.flat)
        if id(value) not in self._flats:
            self._flats[id(value)] = value, lax.collapse(jnp.asarray(self.whole(value)), 0, 2)
        return self._flats[id(value)][1]

    def whole(self, value: Value) -> jax.Array:
        if not isinstance(value, Form):
            return value
        if value not in self.wholes:
            self.wholes[value] = self._compute_whole(value)
        return self.wholes[value]

    def idle(
        self, value: Value, support: dict[Slots, None], found: dict[Form, jax.Array]
    ) -> jax.Array:
        """What it would be if each gradient were zero. Their rows are added to `support`."""
        if isinstance(value := self.cheapest(value), Rows):
            support |= dict.fromkeys(value.background.support)
            return zeros(value.aval)
        if not isinstance(value, Deferred) or value.background.base is not None:
            return self.whole(value)
        if value not in found:
            pairs = zip(value.operands, value.by_row, strict=True)
            operands = [
                self.idle(x, support, found) if by_row else self.whole(x) for x, by_row in pairs
            ]
            found[value] = bind(value.eqn, operands)[0]
        return found[value]

    def _compute_rows(self, value: Value, selection: Selection) -> jax.Array:
        if isinstance(value, Rows):
            return _sum_parts(value, selection).astype(value.aval.dtype)
        # A patch will be written anyway, and a read of the old table would then force a copy.
        is_read_back = isinstance(value, Patch) and (
            not selection.covers(value.background.support)
            or (self._writes_all and value.background.base is None)
        )
        if isinstance(value, Deferred) and not is_read_back:
            operands = [
                self.rows(operand, selection) if by_row else self.whole(operand)
                for operand, by_row in zip(value.operands, value.by_row, strict=True)
            ]
            return value.on_rows(selection.ids, *operands)
        return kernels.take_rows(self.whole(value), selection.ids, selection.at_home)

    def _compute_whole(self, value: Form) -> jax.Array:
        if isinstance(value, Running):
            value.carry.wrong = True  # the loop is traced again, so this result is never used
            return zeros(value.aval)
        if isinstance(value, Rows):
            self.ledger.lose(value.background.support)
            return densify(value)
        if isinstance(value, Stacked):
            return self.whole(value.flat).reshape(value.aval.shape)
        if isinstance(value, Patch):
            return self._write(value)
        self.ledger.has_dense_work |= bool(value.aval.shape)
        # In profiles, the op that needs every row is charged for making its operands whole.
        with user_context(None if value.background.is_known else value.eqn.source_info.traceback):
            array = bind(value.eqn, list(map(self.whole, value.operands)))[0]
            # XLA runs the op in place only after the reads that its rows were made from.
            reads = [rows for x, rows in self._rows.values() if x is value]
            return array if value.background.is_known else kernels.ordered_after(array, reads)

    def _write(self, patch: Patch) -> jax.Array:
        source = patch.addend or patch
        selection = self.select(source.background.support, patch.aval.shape[0])
        is_in_place = isinstance(patch.table, Patch) or not isinstance(patch.table, Form)
        (self.ledger.gain if is_in_place else self.ledger.lose)(source.background.support)
        rows, table = self.rows(source, selection), self.whole(patch.table)
        if patch.addend is None:
            # Even a cast that only drops a weak type would hide from `fuse` that the table is read.
            table = table if table.dtype == rows.dtype else table.astype(rows.dtype)
            return kernels.set_rows(table, selection.ids, rows, selection.at_home).astype(
                rows.dtype
            )
        subtracts = patch.eqn.primitive is lax.sub_p
        return kernels.add_rows(
            table, selection.ids, -rows if subtracts else rows, selection.at_home
        )


def densify(rows: Rows) -> jax.Array:
    if not rows.parts:
        return zeros(rows.aval)
    merged = rows.summands().merge()
    return kernels.add_rows(zeros(rows.aval), merged.ids, merged.values, merged.at_home)


def _distinct(support: Sequence[Slots], height: int) -> Selection:
    if len(support) == 1 and support[0].merged:
        return Selection(support[0], {})
    if not support:
        return Selection(Slots(jnp.zeros(0, jnp.int32), merged=True), {})
    spread = kernels.Spread.joined([slots.spread for slots in support])
    ids = [
        kernels.gather_spread(x.ids, x.ids, height, x.spread)[0]
        if x.spread and not spread
        else x.ids
        for x in support
    ]
    groups, merged = kernels.group_spread(kernels.join_slots(ids, spread), height, spread)
    parts = kernels.part_slots(groups.owners, list(map(len, ids)), spread)
    owners = dict(zip(support, parts, strict=True))
    return Selection(Slots(groups.ids, True, merged), owners, spread)


def _sum_parts(value: Rows, selection: Selection) -> jax.Array:
    height, slots = value.aval.shape[0], len(selection.ids)
    if not value.parts:
        return zeros(value.aval, slots)
    if all(part.slots is selection.slots for part in value.parts):
        return sum((part.values for part in value.parts[1:]), value.parts[0].values)
    if all(part.slots in selection.owners for part in value.parts):
        owners = kernels.join_slots([selection.owners[x] for x, _ in value.parts], selection.spread)
        joined = value.summands() if selection.spread else value.summands().gathered()
        return kernels.sum_spread(owners, joined.terms, slots, selection.spread)
    joined = value.summands().gathered()
    wanted = kernels.pad_out_of_range(kernels.unsplit(selection.ids), height)
    return kernels.read_sums(joined.ids, joined.terms, wanted, height)
