"""Turns forms into arrays: whole, or at chosen rows."""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from tensorflow_lite_py._arrays import summing_dtype, vary_over
from tensorflow_lite_py.autodiff import _ledger
from tensorflow_lite_py.autodiff._forms import (
    Deferred,
    Form,
    Part,
    Rows,
    Running,
    Site,
    Slots,
    Value,
    is_patch,
)
from tensorflow_lite_py.sparse._merge import (
    group_ids,
    merge,
    read_sums,
    sum_duplicates,
    sum_into_owners,
)
from tensorflow_lite_py.sparse._rows import (
    add_rows,
    ordered_after,
    set_rows,
    take_rows,
    zero_padding,
)
from tensorflow_lite_py.sparse._sharding import explicit_sharding, unsplit


@dataclass(frozen=True, eq=False)
class Selection:
    """Rows to evaluate at. `owners` maps the slots of each id vector merged into them."""

    slots: Slots
    owners: dict[Slots, jax.Array]

    @property
    def ids(self) -> jax.Array:
        return self.slots.ids

    def covers(self, support: Iterable[Slots]) -> bool:
        return all(slots is self.slots or slots in self.owners for slots in support)


class Scope:
    """Remembers what was computed in one trace. A loop body or a branch gets a child scope, which
    sees its parent's arrays but cannot leak its own tracers into it."""

    def __init__(self, ledger: list[_ledger.Entry] | None, parent: Scope | None = None) -> None:
        self.ledger = ledger
        self.wholes: ChainMap[Form, jax.Array] = parent.wholes.new_child() if parent else ChainMap()
        self._memo: ChainMap[Any, Any] = parent._memo.new_child() if parent else ChainMap()
        self._reads: dict[int, list[jax.Array]] = defaultdict(list)
        # Sums about to be written. Reading one back is cheaper than adding it up a second time.
        self._due: set[Deferred] = set()
        self._read_tables: list[Any] = []  # keeps the ids in `_reads` from being reused

    def note(self, entry: _ledger.Entry) -> None:
        if self.ledger is not None:
            self.ledger.append(entry)

    def note_read(self, table: Any, result: jax.Array) -> None:
        self._read_tables.append(table)
        self._reads[id(table)].append(result)

    def note_nested_reads(self, operands: Sequence[Value], results: Sequence[Value]) -> None:
        """A loop or a branch has read its operands once any of its results exists."""
        arrays = (x for x in results if isinstance(x, jax.Array))
        for result in [x for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)][:1]:
            for table in operands:
                self.note_read(table, result)

    def settled(self, value: Value) -> Value:
        """A form that was built whole and has no sparse use is, from then on, just its array."""
        if isinstance(value, Deferred) and value in self.wholes:
            background = value.background
            if not (background.uniform or background.fills):
                return self.wholes[value]
        return value

    def select(self, support: Sequence[Slots], height: int) -> Selection:
        """The distinct rows among `support`."""
        key = frozenset(support)
        if key not in self._memo:
            if len(support) == 1 and support[0].merged:
                selection = Selection(support[0], {})
            else:
                ids = _joined([slots.ids for slots in support], jnp.zeros(0, jnp.int32))
                groups, owners, start = group_ids(ids, height), {}, 0
                for slots in support:
                    owners[slots] = groups.owners[start : (start := start + len(slots.ids))]
                selection = Selection(Slots(groups.ids, merged=True), owners)
            self._memo[key] = selection
        return self._memo[key]

    def rows(self, value: Value, selection: Selection, site: Site) -> jax.Array:
        """The value at the selected rows. Uniform values give their background for padding."""
        value = self.settled(value)
        key = id(value), selection
        if key not in self._memo:
            self._memo[key] = value, self._compute_rows(value, selection, site)
        return self._memo[key][1]

    def merged_part(self, value: Form, site: Site) -> Part:
        """A row-sparse value as one part with distinct ids, and zeros for padding."""
        height = value.aval.shape[0]
        selection = self.select(value.background.support, height)
        rows = self.rows(value, selection, site)
        if not isinstance(value, Rows):
            rows = zero_padding(selection.ids, rows, height)
        return Part(selection.slots, rows)

    def whole(self, value: Value, site: Site) -> Any:
        if not isinstance(value, Form):
            return value
        if value not in self.wholes:
            self.wholes[value] = self._compute_whole(value, site)
            self.note(_ledger.Related(self.wholes[value], value))
        return self.wholes[value]

    def all_whole(self, values: Sequence[Value], site: Site) -> list[Any]:
        """Like `whole`, but old tables are read before they are written."""
        patches = [value for value in values if is_patch(value) and value not in self.wholes]
        self._due.update(patch for patch in patches if patch.addend is not None)
        for patch in patches:
            self._new_rows(patch, site)
        return [self.whole(value, site) for value in values]

    def _compute_rows(self, value: Value, selection: Selection, site: Site) -> jax.Array:
        if isinstance(value, Rows):
            return _sum_parts(value, selection).astype(value.aval.dtype)
        if isinstance(value, Deferred) and (
            not is_patch(value)
            or (value not in self._due and selection.covers(value.background.support))
        ):
            operands = [
                self.rows(operand, selection, site) if by_row else self.whole(operand, value.site)
                for operand, by_row in zip(value.operands, value.by_row, strict=True)
            ]
            return value.on_rows(len(selection.ids), *operands)
        table = self.whole(value, site)
        rows = unsplit(take_rows(table, selection.ids))
        self.note_read(table, rows)
        return rows

    def _compute_whole(self, value: Form, site: Site) -> jax.Array:
        if isinstance(value, Running):
            value.carry.spoiled = True  # the loop is traced again, so this result is never used
            return zeros(value.aval)
        if isinstance(value, Rows):
            if not value.parts:
                return zeros(value.aval)
            self.note(_ledger.DenseWork(value, site))
            return densify(value.aval, *joined_parts(value.parts, value.aval))
        if is_patch(value):
            return self._write_patch(value, site)
        if value.aval.shape and not (value.background.uniform or value.background.fills):
            self.note(_ledger.DenseWork(value, site := value.site))
        return value.on_whole(*(self.whole(operand, site) for operand in value.operands))

    def _new_rows(self, patch: Deferred, site: Site) -> tuple[jax.Array, jax.Array]:
        """The ids of a patch, with the rows to add there or, if it has no addend, to write."""
        source = patch if patch.addend is None else patch.operands[patch.addend]
        selection = self.select(source.background.support, patch.aval.shape[0])
        return selection.ids, self.rows(source, selection, site)

    def _write_patch(self, patch: Deferred, site: Site) -> jax.Array:
        ids, rows = self._new_rows(patch, site)
        if patch.addend is None:
            table, write = patch.background.base, set_rows
        else:
            table, write = self.whole(patch.operands[1 - patch.addend], patch.site), add_rows
            rows = -rows if patch.site.equations[-1].primitive.name == "sub" else rows
        if len(ids) == 0:
            return table
        self.note(_ledger.Written(table))
        return write(table, ordered_after(ids, self._reads[id(table)]), rows)


def zeros(aval: Any, slots: int | None = None) -> jax.Array:
    """Zeros of the table's type, or for that many of its rows."""
    if slots is None:
        array = jnp.zeros(aval.shape, aval.dtype, out_sharding=explicit_sharding(aval))
    else:
        array = jnp.zeros((slots, *aval.shape[1:]), aval.dtype)
    return vary_over(array, aval.manual_axis_type.varying)


def joined_parts(parts: Sequence[Part], aval: Any) -> tuple[jax.Array, jax.Array]:
    if not parts:
        return jnp.zeros(0, jnp.int32), zeros(aval, 0)
    ids, values = [part.slots.ids for part in parts], [part.values for part in parts]
    return _joined(ids), _joined(values)


def densify(aval: Any, ids: jax.Array, values: jax.Array) -> jax.Array:
    if summing_dtype(aval.dtype) != aval.dtype:
        ids, values = merge(ids, values, aval.shape[0])
    return add_rows(zeros(aval), ids, values)


def _joined(arrays: Sequence[jax.Array], empty: Any = None) -> jax.Array:
    return jax.lax.concatenate(arrays, 0) if arrays else empty


def _sum_parts(value: Rows, selection: Selection) -> jax.Array:
    height, slots = value.aval.shape[0], len(selection.ids)
    if not value.parts:
        return zeros(value.aval, slots)
    if all(part.slots is selection.slots for part in value.parts):
        return sum((part.values for part in value.parts[1:]), value.parts[0].values)
    ids, values = joined_parts(value.parts, value.aval)
    if all(part.slots in selection.owners for part in value.parts):
        owners = _joined([selection.owners[part.slots] for part in value.parts])
        if [part.slots for part in value.parts] == list(selection.owners):
            return sum_duplicates(ids, values, owners, height)
        return sum_into_owners(ids, values, owners, slots, height)
    return read_sums(ids, values, selection.ids, height)
