"""Turns forms into arrays: whole, or at chosen rows."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from tensorflow_lite_py._arrays import vary_over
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
from tensorflow_lite_py.kernels import (
    Term,
    add_rows,
    explicit_sharding,
    group_ids,
    joined_values,
    merge,
    read_sums,
    replicated,
    set_rows,
    sum_rows,
    take_rows,
    unsplit,
    zero_padding,
)
from tensorflow_lite_py.sparse._indexed_slices import Summands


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

    def note(self, entry: _ledger.Entry) -> None:
        if self.ledger is not None:
            self.ledger.append(entry)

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
        return Part.of(selection.slots, rows)

    def whole(self, value: Value, site: Site) -> Any:
        if not isinstance(value, Form):
            return value
        if value not in self.wholes:
            self.wholes[value] = self._compute_whole(value, site)
            self.note(_ledger.Related(self.wholes[value], value))
        return self.wholes[value]

    def all_whole(self, values: Sequence[Value], site: Site) -> list[Any]:
        return [self.whole(value, site) for value in values]

    def _compute_rows(self, value: Value, selection: Selection, site: Site) -> jax.Array:
        if isinstance(value, Rows):
            return _sum_parts(value, selection).astype(value.aval.dtype)
        if isinstance(value, Deferred) and (
            not is_patch(value) or selection.covers(value.background.support)
        ):
            operands = [
                self.rows(operand, selection, site) if by_row else self.whole(operand, value.site)
                for operand, by_row in zip(value.operands, value.by_row, strict=True)
            ]
            return value.on_rows(len(selection.ids), *operands)
        return unsplit(take_rows(self.whole(value, site), selection.ids))

    def _compute_whole(self, value: Form, site: Site) -> jax.Array:
        if isinstance(value, Running):
            value.carry.spoiled = True  # the loop is traced again, so this result is never used
            return zeros(value.aval)
        if isinstance(value, Rows):
            if not value.parts:
                return zeros(value.aval)
            self.note(_ledger.DenseWork(value, site))
            return densify(value.aval, summands_of(value.parts, value.aval))
        if is_patch(value):
            return self._write_patch(value, site)
        if value.aval.shape and not (value.background.uniform or value.background.fills):
            self.note(_ledger.DenseWork(value, site := value.site))
        return value.on_whole(*(self.whole(operand, site) for operand in value.operands))

    def _write_patch(self, patch: Deferred, site: Site) -> jax.Array:
        source = patch if patch.addend is None else patch.operands[patch.addend]
        selection = self.select(source.background.support, patch.aval.shape[0])
        ids, rows = selection.ids, self.rows(source, selection, site)
        if patch.addend is None:
            table, write = patch.background.base, set_rows
        else:
            table, write = self.whole(patch.operands[1 - patch.addend], patch.site), add_rows
            rows = -rows if patch.site.equations[-1].primitive.name == "sub" else rows
        if len(ids) == 0:
            return table
        self.note(_ledger.Written(table))
        return write(table, ids, rows)


def zeros(aval: Any, slots: int | None = None) -> jax.Array:
    """Zeros of the table's type, or for that many of its rows."""
    if slots is None:
        array = jnp.zeros(aval.shape, aval.dtype, out_sharding=explicit_sharding(aval))
    else:
        array = jnp.zeros((slots, *aval.shape[1:]), aval.dtype)
    return vary_over(array, aval.manual_axis_type.varying)


def summands_of(parts: Sequence[Part], aval: Any) -> Summands:
    if not parts:
        return Summands(jnp.zeros(0, jnp.int32), (Term(zeros(aval, 0)),))
    terms = tuple(term for part in parts for term in part.terms)
    return Summands(_joined([part.slots.ids for part in parts]), terms)


def joined_parts(parts: Sequence[Part], aval: Any) -> tuple[jax.Array, jax.Array]:
    ids, terms = summands_of(parts, aval)
    return ids, joined_values(terms)


def densify(aval: Any, rows: Summands) -> jax.Array:
    return add_rows(zeros(aval), *merge(*rows, aval.shape[0]))


def densify_small(aval: Any, rows: Summands) -> jax.Array:
    """Every row of a small table can own its id, so there are no duplicates to find."""
    if explicit_sharding(aval):
        return densify(aval, rows)
    sums = sum_rows(*rows, aval.shape[0]).astype(aval.dtype)
    return vary_over(sums, aval.manual_axis_type.varying)


def _joined(arrays: Sequence[jax.Array], empty: Any = None) -> jax.Array:
    return jax.lax.concatenate(arrays, 0) if arrays else empty


def _sum_parts(value: Rows, selection: Selection) -> jax.Array:
    height, slots = value.aval.shape[0], len(selection.ids)
    if not value.parts:
        return zeros(value.aval, slots)
    if all(part.slots is selection.slots for part in value.parts):
        return sum((part.values for part in value.parts[1:]), value.parts[0].values)
    ids, terms = summands_of(value.parts, value.aval)
    if all(part.slots in selection.owners for part in value.parts):
        owners = _joined([selection.owners[part.slots] for part in value.parts])
        return sum_rows(owners, jax.tree.map(replicated, terms), slots)
    return read_sums(ids, terms, selection.ids, height)
