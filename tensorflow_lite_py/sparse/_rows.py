"""Reads and writes rows of a table.

Ids here are int32 in `[0, height]`, where `height` marks a padding slot. Padding is steered to
the last row, harmlessly, instead of being dropped as out of range: `checkify` would report that.
The CPU's forms, which `checkify` does not see, drop it.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tensorflow_lite_py._arrays import concrete, vary_over, varying_axes
from tensorflow_lite_py._tuned import tuned
from tensorflow_lite_py.sparse import _cpu
from tensorflow_lite_py.sparse._sharding import explicit_sharding, lookup_sharding, unsplit

MAX_HEIGHT = 2**31 - 2
IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def per_row(column: jax.Array, rows: jax.Array) -> jax.Array:
    """Shapes one value per row so that it broadcasts against `rows`."""
    return lax.expand_dims(column, range(column.ndim, rows.ndim))


def zero_padding(ids: jax.Array, rows: jax.Array, height: int) -> jax.Array:
    return jnp.where(per_row(ids < height, rows), rows, jnp.zeros((), rows.dtype))


def saturate_ids(ids: jax.Array, height: int) -> jax.Array:
    """Narrows ids to int32. Those out of range stay out of range, on the same side."""
    if ids.dtype == jnp.int32:
        return ids
    ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
    lowest = 0 if jnp.issubdtype(ids.dtype, jnp.unsignedinteger) else -1
    return jnp.clip(ids, lowest, height + 1).astype(jnp.int32)


def pad_out_of_range(ids: jax.Array, height: int) -> jax.Array:
    return jnp.where((ids >= 0) & (ids < height), ids, height)


def report_out_of_range(ids: jax.Array, limit: int) -> None:
    """Lets `checkify` see ids outside `[0, limit)`. Without it the read is dead code."""
    jnp.zeros(limit, bool).at[unsplit(ids)].get(mode="fill", wrap_negative_indices=False)


def check_in_range(ids: object, name: str, height: int, padding_id: int | None = None) -> None:
    if (host := concrete(ids)) is None:
        return
    wrong = (host < 0) | (host >= height)
    if padding_id is not None:
        wrong &= host != padding_id
    if wrong.any():
        raise ValueError(
            f"{name} holds {host[wrong].flat[0]}, outside [0, {height}). Ids never wrap round: "
            "correct the id, make room for it, or mark it as padding."
        )


@jax.jit
def take_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`table[ids]`. A padding slot reads the last row."""
    if len(ids) == 1:
        return take_rows(table, *_two_slots(table, ids))[:1]
    return _at(table, ids).get(**IN_BOUNDS, out_sharding=lookup_sharding(table, ids))


@jax.jit
def add_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Adds `rows` at `ids`, which must be distinct if the table is narrower than float32."""
    if len(ids) == 1:
        ids, rows = _two_slots(table, ids, rows)
    if jnp.issubdtype(table.dtype, jnp.floating) and table.dtype.itemsize < 4:
        return set_rows(table, ids, take_rows(table, ids) + rows)
    return tuned(_add_at_once, _cpu.add_rows, table, ids, rows.astype(table.dtype), tables=1)


@jax.jit
def set_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Overwrites the rows at distinct `ids`."""
    if len(ids) == 0:
        return table
    if len(ids) == 1:
        ids, rows = _two_slots(table, ids, rows)
    rows, on_one_device = rows.astype(table.dtype), jax.typeof(table).sharding.mesh.size <= 1
    if table.dtype == jnp.bfloat16 and on_one_device and jax.__version_info__ < (0, 12):
        return lax.platform_dependent(table, ids, rows, cpu=_set_one_by_one, default=_set_at_once)
    return tuned(_set_at_once, _cpu.set_rows, table, ids, rows, tables=1)


def ordered_after(rows: jax.Array, reads: Iterable[jax.Array]) -> jax.Array:
    """`rows` (or their ids) unchanged, but not computed before `reads` are.

    XLA copies a whole table rather than update it in place, unless every read of the old table
    provably comes first. It cannot see through the impossible condition below, and on the CPU
    it drops an `optimization_barrier` too early for that to serve.
    """
    for read in reads:
        comparable = read.size and jnp.issubdtype(read.dtype, jnp.floating)
        if comparable and not _sharding_of(read) and varying_axes(read) <= varying_axes(rows):
            rows = _after(rows, read)
    return rows


@jax.jit
def _after(rows: jax.Array, read: jax.Array) -> jax.Array:
    first = lax.slice(read, (0,) * read.ndim, (1,) * read.ndim).reshape(())
    return jnp.where((first < 0) & (first > 1), jnp.zeros((), rows.dtype), rows)


def _two_slots(table: jax.Array, ids: jax.Array, *rows: jax.Array) -> list[jax.Array]:
    """XLA turns a one-row gather or scatter into a slice, which it no longer keeps in place."""
    return [jnp.append(ids, len(table)), *(jnp.concatenate([row, row]) for row in rows)]


def _sharding_of(array: jax.Array) -> Any:
    return explicit_sharding(jax.typeof(array))


def _at(table: jax.Array, ids: jax.Array) -> Any:
    return table.at[jnp.minimum(ids, len(table) - 1)]


def _add_at_once(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    identity = jnp.array(-0.0).astype(table.dtype)  # adding +0.0 would turn a -0.0 into +0.0
    rows = jnp.where(per_row(ids < len(table), rows), rows, identity)
    return _at(table, ids).add(rows, **IN_BOUNDS, out_sharding=_sharding_of(table))


def _padded_with_last_row(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Padding slots write the last row too, so they must all carry its final value."""
    is_last = ids == len(table) - 1
    last_row = jnp.where(
        is_last.any(),
        take_rows(rows, is_last.argmax()[None]),
        take_rows(table, jnp.array([len(table) - 1])),
    )
    return jnp.where(per_row(ids < len(table), rows), rows, last_row)


def _set_at_once(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    rows = _padded_with_last_row(table, ids, rows)
    return _at(table, ids).set(rows, **IN_BOUNDS, out_sharding=_sharding_of(table))


def _set_one_by_one(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """Older XLA scatters bfloat16 on the CPU through a float32 copy of the whole table."""

    def write(table: jax.Array, slot: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return lax.dynamic_update_index_in_dim(table, slot[1], slot[0], 0), None

    rows = _padded_with_last_row(table, ids, rows)
    return lax.scan(write, table, (jnp.minimum(ids, len(table) - 1), rows))[0]


def gather_across(ids: jax.Array, rows: jax.Array, axis_name: Any) -> tuple[jax.Array, jax.Array]:
    """Every replica's ids and rows, end to end, on every replica."""
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    by_shard_map = set(names) <= set(jax.sharding.get_abstract_mesh().manual_axes)  # or by vmap
    if not by_shard_map:
        return lax.all_gather((ids, rows), axis_name, tiled=True)
    parts = tuple(vary_over(x, frozenset(names)) for x in (ids, rows))
    return lax.all_gather(parts, axis_name, tiled=True, to="invarying")
