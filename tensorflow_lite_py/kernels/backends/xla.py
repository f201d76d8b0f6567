"""The forms that XLA compiles best on every platform, and that keep it from copying a table.

tests/kernels/test_xla.py has a test for each trick, which fails without it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ..._arrays import Arrays
from ..primitives._ids import in_range
from ..primitives._kernel import Kernel
from ..primitives._lookups import look_up_p
from ..primitives._rows import WRITES, gather, is_narrow, take_rows_p
from ..primitives._sharding import sharding_of
from .base import Backend

_UNIQUE: dict[str, Any] = {"mode": "drop", "unique_indices": True, "wrap_negative_indices": False}


class Xla(Backend):
    def run(self, kernel: Kernel, *arrays: jax.Array, **params: Any) -> Arrays:
        if kernel not in (take_rows_p, look_up_p, *WRITES) or arrays[1].size != 1:
            return super().run(kernel, *arrays, **params)
        # XLA turns a one-row gather or scatter into a slice, which it no longer keeps in place.
        table, ids, *rest = arrays
        rows = [jnp.concatenate([rest[0]] * 2)] if kernel in WRITES else []
        both = jnp.append(ids, jnp.int32(len(table)))
        (result,) = super().run(kernel, table, both, *rows, **params)
        return [result if rows else result[0].reshape(*ids.shape, *table.shape[1:])]

    def set_rows(self, table: jax.Array, ids: jax.Array, rows: jax.Array, *_: object) -> Arrays:
        return [scatter("set", table, ids, rows, self.context.stored_shape(table))]

    def add_rows(self, table: jax.Array, ids: jax.Array, rows: jax.Array, *_: object) -> Arrays:
        if is_narrow(table.dtype):
            return self.set_rows(table, ids, (gather(table, ids) + rows).astype(table.dtype))
        return [scatter("add", table, ids, rows, self.context.stored_shape(table))]


def scatter(
    op: str, table: jax.Array, ids: jax.Array, rows: jax.Array, stored: tuple[int, ...]
) -> jax.Array:
    """Each padding slot gets an index of its own, out of range, so a GPU needs no atomics."""
    places = (ids,) if stored == table.shape else divmod(ids, stored[1])
    first = jnp.where(in_range(ids, len(table)), places[0], ~lax.iota(ids.dtype, len(ids)))
    write = getattr(table.reshape(stored).at[first, *places[1:]], op)
    return write(rows, **_UNIQUE, out_sharding=sharding_of(table)).reshape(table.shape)
