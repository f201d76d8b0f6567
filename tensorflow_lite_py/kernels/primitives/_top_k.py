"""The rows of a table that have the largest dot products with each query, on one device."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching

from ..._arrays import Arrays, PyTree
from ._kernel import Kernel
from ._quantized import decode_rows
from ._selection import Best, best_in_chunks, slice_in_loop

_SCORES = 2**23  # at a time, for a block of queries and a chunk of the table
_TABLE_VALUES = 2**22  # in a chunk, which is copied
_MIN_CHUNK, _ROWS_FOR_EACH_RESULT = 2**15, 1024  # so that few scores need ranking


def _top_k(
    table: jax.Array,
    queries: jax.Array,
    exclude: jax.Array,
    mask: jax.Array,
    masks: jax.Array | None = None,
    *,
    k: int,
    bits: int,
) -> Arrays:
    """Scores and ids. `bits` is 0 for a table of floats, and sums run in the queries' dtype.

    Each query has sorted int32 ids in `exclude`, and in `mask` the number of a row of `masks`.
    """
    if queries.ndim > 2:
        return jax.vmap(partial(_top_k, table, masks=masks, k=k, bits=bits))(queries, exclude, mask)
    asked, (count, width), height = (queries, exclude, mask), queries.shape, len(table)
    in_chunks = partial(_in_chunks, table, masks, k, bits)
    most = min(height, max(_TABLE_VALUES // max(width, 1), 1))
    if not isinstance(count, int):  # an export for any batch size
        return in_chunks(min(_MIN_CHUNK, most), asked)
    if count * height <= _SCORES and table.dtype == queries.dtype:
        return in_chunks(height, asked)  # reads the table with no copy
    chunk = min(max(_SCORES // max(count, 1), _MIN_CHUNK, _ROWS_FOR_EACH_RESULT * k), most)
    if (blocks := math.ceil(count * chunk / _SCORES)) <= 1:
        return in_chunks(chunk, asked)
    size = math.ceil(count / blocks)

    def in_blocks(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, blocks * size - count), (0, 0)], mode="edge")
        return x.reshape(blocks, size, x.shape[1])

    found = lax.map(partial(in_chunks, chunk), list(map(in_blocks, asked)))
    return [x.reshape(-1, k)[:count] for x in found]


def _in_chunks(
    table: jax.Array, masks: jax.Array | None, k: int, bits: int, chunk: int, asked: Arrays
) -> Best:
    queries, exclude, mask = asked

    def as_floats(rows: jax.Array) -> jax.Array:
        return (decode_rows(rows, bits, queries.shape[1]) if bits else rows).astype(queries.dtype)

    def columns(start: jax.Array, size: int) -> jax.Array:
        return jnp.inner(queries, as_floats(slice_in_loop(table, start, size)), precision="highest")

    def allowed(masks: jax.Array, start: jax.Array, size: int) -> jax.Array:
        run = lax.dynamic_slice_in_dim(masks, start, size, axis=1)
        return run if run.shape[0] == 1 else run.at[mask[:, 0]].get(mode="clip")

    def with_nans() -> jax.Array:
        """A NaN was ranked as -inf, but is reported as it is."""
        again = (queries[:, None] * as_floats(table.at[ids].get(mode="clip"))).sum(2)
        return jnp.where(is_last & jnp.isnan(again), jnp.nan, scores)

    filtered = None if masks is None else partial(allowed, masks)
    scores, ids = best_in_chunks(columns, len(table), chunk, k, exclude, filtered)
    is_last = (scores == -jnp.inf) & (ids >= 0)
    return lax.cond(is_last.any(), with_nans, lambda: scores), ids


def _types(*arrays: jax.Array, k: int, bits: int) -> Arrays:
    ids = jnp.broadcast_to(arrays[3], (*arrays[3].shape[:-1], k))
    return [ids.astype(arrays[1].dtype), ids]


def _batch(axis: object, arrays: Arrays, dims: Sequence[int | None], **params: Any) -> PyTree:
    """A batch of queries is only more queries."""
    if not any(mapped := [dim is not None for dim in dims]) or any([mapped[0], *mapped[4:]]):
        return top_k_p.batch_plain(axis, arrays, dims, **params)
    in_front = jax.vmap(lambda *asked: asked, tuple(dims[1:4]))(*arrays[1:4])
    return top_k_p(arrays[0], *in_front, *arrays[4:], **params), [0, 0]


top_k_p = Kernel("top_k", _top_k, _types, is_job=True)
batching.fancy_primitive_batchers[top_k_p] = _batch
