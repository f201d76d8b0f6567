"""Reads and writes an optimizer's rows.

The plain forms steer padding to the last row, harmlessly, instead of dropping it as out of range:
they run under `vmap` and derivatives, where `checkify` would report that.

On a mesh, `at_home` is a boolean that all devices agree on: whether each holds only ids of its own
rows, so that nothing need be exchanged. It changes no result.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..._arrays import summing_dtype
from ._ids import in_range, per_row
from ._kernel import Kernel
from ._sharding import lookup_sharding, sharding_of, unsplit

IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def take_rows(table: jax.Array, ids: jax.Array, at_home: jax.Array | None = None) -> jax.Array:
    """`table[ids]`. What a padding slot reads is of no use, and may not reach a result."""
    return take_rows_p(table, ids, at_home)[0]


def add_rows(
    table: jax.Array, ids: jax.Array, rows: jax.Array, at_home: jax.Array | None = None
) -> jax.Array:
    """Adds `rows` at distinct `ids`. Into a 16-bit table, wider rows are rounded once."""
    rows = rows if is_narrow(table.dtype) else rows.astype(table.dtype)
    return add_rows_p(table, *_beside(table, ids, rows), at_home)[0] if len(ids) else table


def set_rows(
    table: jax.Array, ids: jax.Array, rows: jax.Array, at_home: jax.Array | None = None
) -> jax.Array:
    """Overwrites the rows at distinct `ids`."""
    rows = rows.astype(table.dtype)
    return set_rows_p(table, *_beside(table, ids, rows), at_home)[0] if len(ids) else table


def zero_padding(ids: jax.Array, rows: jax.Array, height: int) -> jax.Array:
    return zero_padding_p(ids, rows, height=height)[0]


def is_narrow(dtype: np.dtype) -> bool:
    return summing_dtype(dtype).itemsize > dtype.itemsize


def gather(table: jax.Array, ids: jax.Array) -> jax.Array:
    return _at(table, ids).get(**IN_BOUNDS, out_sharding=lookup_sharding(table, ids))


def masked(ids: jax.Array, rows: jax.Array, height: int, fill: ArrayLike = 0) -> jax.Array:
    return jnp.where(
        per_row(in_range(ids, height), rows), rows, jnp.asarray(fill).astype(rows.dtype)
    )


def picked(table: jax.Array, ids: jax.Array, fill: ArrayLike) -> jax.Array:
    """`table[ids]`, and `fill` for padding."""
    return masked(ids, gather(table, ids), len(table), fill)


def _beside(table: jax.Array, *slots: jax.Array) -> Iterable[jax.Array]:
    """Every device that holds a whole table has to make every write."""
    return slots if sharding_of(table) else map(unsplit, slots)


def _at(table: jax.Array, ids: jax.Array) -> Any:
    return table.at[jnp.clip(ids, 0, len(table) - 1)]


def _add(table: jax.Array, ids: jax.Array, rows: jax.Array, *_: jax.Array) -> list[jax.Array]:
    if rows.dtype != table.dtype:
        return _set(table, ids, (gather(table, ids) + rows).astype(table.dtype))
    rows = masked(ids, rows, len(table), -0.0)  # adding +0.0 would turn a -0.0 into +0.0
    return [_at(table, ids).add(rows, **IN_BOUNDS, out_sharding=sharding_of(table))]


def _set(table: jax.Array, ids: jax.Array, rows: jax.Array, *_: jax.Array) -> list[jax.Array]:
    # Padding slots write the last row too, so they must all carry its final value.
    last = len(table) - 1
    is_last = ids == last
    last_row = jnp.where(
        is_last.any(), gather(rows, is_last.argmax()[None]), gather(table, jnp.array([last]))
    )
    at = _at(table, jnp.where(ids < 0, last, ids))
    rows = masked(ids, rows, len(table), last_row)
    return [at.set(rows, **IN_BOUNDS, out_sharding=sharding_of(table))]


take_rows_p = Kernel("take_rows", lambda table, ids, *_: [gather(table, ids)], is_job=True)
add_rows_p = Kernel("add_rows", _add, types=lambda table, *_: [table], is_job=True)
set_rows_p = Kernel("set_rows", _set, types=lambda table, *_: [table], is_job=True)
zero_padding_p = Kernel("zero_padding", lambda ids, rows, height: [masked(ids, rows, height)])
WRITES = add_rows_p, set_rows_p
