"""A model's reads of a table: lookups and bags.

They keep their fast forms under derivatives and under `vmap` over the ids. Their gradients name no
padding row, on which a lazy optimizer would step.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad, batching

from ..._arrays import Arrays, PyTree, widen
from ._ids import pad_out_of_range, per_row
from ._kernel import Kernel, Tangents
from ._rows import take_rows_p
from ._sharding import lookup_sharding


def look_up(table: jax.Array, ids: jax.Array, mode: str = "fill") -> jax.Array:
    """`table.at[ids].get(mode=mode)`, with no wrapping. Under `"fill"`, padding reads zeros."""
    return look_up_p(table, ids, mode=mode)[0]


def sum_bags(table: jax.Array, ids: jax.Array, weights: jax.Array | None) -> jax.Array:
    """Sums the looked-up rows along the last axis of `ids`, in at least float32."""
    return sum_bags_p(table, ids, weights)[0]


def bags_of(ids: ShapedArray) -> ShapedArray:
    """The type of an array with one entry for each bag."""
    sharding = ids.sharding.update(spec=jax.sharding.PartitionSpec(*ids.sharding.spec[:-1]))
    return ids.update(shape=ids.shape[:-1], sharding=sharding)


def _read(table: jax.Array, ids: jax.Array, mode: str, fill_value: int | None = None) -> jax.Array:
    return table.at[ids].get(
        mode=mode,
        fill_value=fill_value,
        wrap_negative_indices=False,
        out_sharding=lookup_sharding(table, ids),
    )


def _look_up(table: jax.Array, ids: jax.Array, mode: str) -> list[jax.Array]:
    if mode != "fill":
        return [_read(table, ids, mode)]
    padding = ids == len(table)
    rows = _read(table, jnp.where(padding, 0, ids), mode)  # in range, or checkify would report it
    return [jnp.where(per_row(padding, rows), jnp.zeros((), rows.dtype), rows)]


def _look_up_jvp(primals: Arrays, tangents: Sequence[Any], mode: str) -> PyTree:
    tangent, ids = tangents[0], primals[1]
    if lookup_sharding(*primals) is None:
        return look_up_p.bind(*primals, mode=mode), [_read(tangent, ids, mode, 0)]
    # Bags of one, because JAX 0.10 hides the shardings of a gather's gradient from the pass.
    inside = (
        pad_out_of_range(ids, len(tangent)) if mode == "fill" else ids.clip(0, len(tangent) - 1)
    )
    slope = sum_bags(tangent, inside[..., None], None).astype(tangent.dtype)
    return look_up_p.bind(*primals, mode=mode), [slope]


def _combine(rows: jax.Array, ids: jax.Array, weights: jax.Array | None = None) -> jax.Array:
    rows = widen(rows)
    return (rows if weights is None else rows * per_row(weights, rows)).sum(ids.ndim - 1)


def _sum_bags(table: jax.Array, ids: jax.Array, *weights: jax.Array) -> list[jax.Array]:
    unpadded = (jnp.where(ids == len(table), 0, x) for x in weights)
    return [_combine(_look_up(table, ids, "fill")[0], ids, *unpadded)]


def _sum_bags_jvp(primals: Arrays, tangents: Sequence[Any]) -> PyTree:
    table, ids, *weights = primals
    slopes = []
    if not isinstance(tangents[0], ad.Zero):
        slopes += sum_bags_p.bind(tangents[0], ids, *weights)
    if weights and not isinstance(tangents[2], ad.Zero):
        slopes.append(_combine(look_up(table, ids), ids, tangents[2]))
    return sum_bags_p.bind(*primals), [sum(slopes[1:], slopes[0])]


def _sum_bags_transpose(cotangents: Tangents, table: Any, *rest: Any) -> list[Any]:
    if not ad.is_undefined_primal(table):
        return sum_bags_p.transpose_plain(cotangents, table, *rest)
    if isinstance(cotangents[0], ad.Zero):
        return [None] * (1 + len(rest))
    return [*spread_bags_p.bind(cotangents[0], *rest, table=table.aval), *[None] * len(rest)]


def _spread_bags(
    sums: jax.Array, ids: jax.Array, *weights: jax.Array, table: ShapedArray
) -> Arrays:
    """The bags' gradient. As a primitive, it lets the pass keep one row for each bag."""

    def bags(table: jax.Array) -> jax.Array:
        return _combine(_read(table, ids, "fill", 0), ids, *weights)

    return list(jax.linear_transpose(bags, table)(sums))


def batch_ids(
    kernel: Kernel, axis: object, arrays: Arrays, dims: Sequence[int | None], **params: Any
) -> PyTree:
    """A batch of ids is only more ids."""
    if dims[0] is not None or dims[1] is None:
        return kernel.batch_plain(axis, arrays, dims, **params)
    in_front = jax.vmap(lambda *rest: rest, tuple(dims[1:]))(*arrays[1:])
    return kernel.bind(arrays[0], *in_front, **params), [0]


look_up_p = Kernel("look_up", _look_up, is_job=True)
sum_bags_p = Kernel("sum_bags", _sum_bags, is_job=True)
spread_bags_p = Kernel("spread_bags", _spread_bags)
READS = look_up_p, sum_bags_p, take_rows_p

ad.primitive_jvps[look_up_p] = _look_up_jvp
ad.primitive_jvps[sum_bags_p] = _sum_bags_jvp
ad.primitive_transposes[sum_bags_p] = _sum_bags_transpose
batching.fancy_primitive_batchers[look_up_p] = partial(batch_ids, look_up_p)
batching.fancy_primitive_batchers[sum_bags_p] = partial(batch_ids, sum_bags_p)
