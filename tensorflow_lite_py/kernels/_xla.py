"""The forms that XLA compiles best, and the tricks that keep it from copying a table.

tests/kernels/test_xla.py has a test for each trick, which fails without it.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._arrays import Arrays, varying_axes
from ._ids import in_range, per_row
from ._merge import Layout, slot_values
from ._primitive import Form
from ._rows import gather, is_narrow
from ._sharding import sharding_of
from ._squares import Axes, add_up

Stack = tuple[int, ...] | None  # the shape in which a flat table is stored, if it is another

_UNIQUE: dict[str, Any] = {"mode": "drop", "unique_indices": True, "wrap_negative_indices": False}
_SLOTS_PER_BLOCK = 16
_ARRAYS_PER_KERNEL = 16


def ordered_after(ids: jax.Array, reads: Iterable[jax.Array]) -> jax.Array:
    """`ids` unchanged, but not computed before `reads` are.

    XLA copies a whole table rather than update it in place, unless every read of the old table
    provably comes first. It cannot see through the impossible condition below, and on the CPU
    it drops an `optimization_barrier` too early for that to serve.
    """
    for read in reads:
        mesh = jax.typeof(read).sharding.mesh
        is_here = mesh.empty or jax.sharding.get_abstract_mesh().axis_types in ((), mesh.axis_types)
        if (
            read.size
            and is_here
            and not sharding_of(read)
            and varying_axes(read) <= varying_axes(ids)
        ):
            ids = _after(ids, read)
    return ids


@jax.jit
def _after(ids: jax.Array, read: jax.Array) -> jax.Array:
    first = lax.slice(read, (0,) * read.ndim, (1,) * read.ndim).reshape(()).real.astype(jnp.float32)
    return jnp.where((first < 0) & (first > 1), jnp.zeros((), ids.dtype), ids)


def with_two_slots(form: Form) -> Form:
    """XLA turns a one-row gather or scatter into a slice, which it no longer keeps in place."""

    def doubled(table: jax.Array, ids: jax.Array, *rows: jax.Array, **params: Any) -> Arrays:
        if ids.size != 1:
            return form(table, ids, *rows, **params)
        both = jnp.append(ids, jnp.int32(len(table)))
        (result,) = form(table, both, *(jnp.concatenate([row, row]) for row in rows), **params)
        return [result if rows else result[0].reshape(*ids.shape, *table.shape[1:])]

    return doubled


def set_unique(table: jax.Array, ids: jax.Array, rows: jax.Array, stack: Stack = None) -> Arrays:
    at = _at_unique(table, ids, stack)
    return [at.set(rows, **_UNIQUE, out_sharding=sharding_of(table)).reshape(table.shape)]


def set_as_bits(table: jax.Array, ids: jax.Array, rows: jax.Array, stack: Stack) -> Arrays:
    """Older XLA scatters bfloat16 on the CPU through a float32 copy of the whole table."""
    table_bits, row_bits = (lax.bitcast_convert_type(x, jnp.uint16) for x in (table, rows))
    return [lax.bitcast_convert_type(set_unique(table_bits, ids, row_bits, stack)[0], table.dtype)]


def add_unique(
    table: jax.Array, ids: jax.Array, rows: jax.Array, write: Form, stack: Stack
) -> Arrays:
    if is_narrow(table.dtype):
        return write(table, ids, (gather(table, ids) + rows).astype(table.dtype))
    at = _at_unique(table, ids, stack)
    return [at.add(rows, **_UNIQUE, out_sharding=sharding_of(table)).reshape(table.shape)]


def _at_unique(table: jax.Array, ids: jax.Array, stack: Stack) -> Any:
    """Each padding slot gets an index of its own, out of range, so a GPU needs no atomics."""
    is_row, spare = in_range(ids, len(table)), ~lax.iota(ids.dtype, len(ids))
    if stack is None:
        return table.at[jnp.where(is_row, ids, spare)]
    return table.reshape(stack).at[jnp.where(is_row, ids // stack[1], spare), ids % stack[1]]


def sum_dropping(owners: jax.Array, *operands: jax.Array, layout: Layout, count: int) -> Arrays:
    """Padding is dropped, so it needs no mask."""
    values = slot_values(operands, layout)
    sums = jnp.zeros_like(values, shape=(count, *values.shape[1:]))
    return [sums.at[owners].add(values, mode="drop", wrap_negative_indices=False)]


def sum_sorted(owners: jax.Array, *operands: jax.Array, layout: Layout, count: int) -> Arrays:
    """Sums with no two threads adding to one row, so popular ids cost no more than rare ones."""
    owners, order = lax.sort((owners, lax.iota(jnp.int32, len(owners))), num_keys=1)
    totals = _sums_to_end_of_run(owners, gather(slot_values(operands, layout), order))
    starts_run = (owners != jnp.roll(owners, 1)).at[0].set(True)
    sums = jnp.zeros_like(totals, shape=(count, *totals.shape[1:]))
    return set_unique(sums, jnp.where(starts_run, owners, count), totals)


def _sums_to_end_of_run(keys: jax.Array, rows: jax.Array) -> jax.Array:
    """For each slot, its row plus the later ones with the same key. The keys are sorted."""
    slots, size = len(keys), _SLOTS_PER_BLOCK
    if slots <= size:
        follows = jnp.triu(keys[:, None] == keys[None])
        return jnp.where(per_row(follows, rows[None]), rows[None], 0).sum(1, rows.dtype)
    spare = [(0, -slots % size)]
    keys = jnp.pad(keys, spare, mode="edge").reshape(-1, size)
    rows = jnp.pad(rows, spare + [(0, 0)] * (rows.ndim - 1)).reshape(*keys.shape, *rows.shape[1:])
    within = jax.vmap(_sums_to_end_of_run)(keys, rows)
    # A run that reaches the next block goes on from that block's first slot.
    beyond = jnp.roll(_sums_to_end_of_run(keys[:, 0], within[:, 0]), -1, 0)
    goes_on = (keys == jnp.roll(keys[:, :1], -1, 0)).at[-1].set(False)
    sums = within + jnp.where(per_row(goes_on, within), beyond[:, None], 0)
    return lax.collapse(sums, 0, 2)[:slots]


def sum_squares_together(*squares: jax.Array, axes: Axes) -> list[jax.Array]:
    """The CPU is quicker when one kernel reads several arrays of one shape."""
    alike = defaultdict(list)
    for x in squares:
        alike[x.shape].append(x)
    batches = [
        group[start : start + _ARRAYS_PER_KERNEL]
        for group in alike.values()
        for start in range(0, len(group), _ARRAYS_PER_KERNEL)
    ]
    return [add_up([_add_together(*batch) for batch in batches], axes)]


def _add_together(first: jax.Array, *others: jax.Array) -> jax.Array:
    # The idle `where` keeps the additions out of XLA's library reduction, which is slower at them.
    total = sum(others, first)
    return jnp.where(total < 0, 0, total) if others else total
