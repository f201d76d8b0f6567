"""The best rows of a table for each query, on one device or with a share on each of many."""

import math
from collections.abc import Container
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from .._arrays import summing_dtype, vary_over
from ..kernels import gather_across
from ._over_rows import mesh_of, over_rows
from ._selection import Best, best_ids, best_in_chunks, in_range, slice_in_loop

_SCORES = 2**23  # at a time, for a block of queries and a chunk of the table
_TABLE_VALUES = 2**22  # in a chunk, which is copied
_MIN_CHUNK, _ROWS_FOR_EACH_RESULT = 2**15, 1024  # so that few scores need ranking


class Asked(NamedTuple):
    """What differs from query to query, each with a row for each."""

    queries: jax.Array
    exclude: jax.Array | None
    mask: jax.Array  # the number of its row of `allowed`, which is so never broadcast


def search(
    queries: jax.Array,
    table: jax.Array,
    k: int,
    exclude: jax.Array | None,
    allowed: jax.Array | None,
) -> Best:
    """Scores are in the dtype that sums run in."""
    # A type does not tell how automatic axes are used. Taking them to split rows, as `shard_table`
    # does, moves nothing if they do, and only shares out the work if the table is on every device.
    mesh, count = mesh_of(table, queries), math.prod(queries.shape[:-1])
    table_axes = _dividing(len(table), mesh, {*_named_axes(table), *mesh.auto_axes})
    others = {*_named_axes(queries), *mesh.auto_axes} - set(table_axes)
    query_axes = _dividing(count, mesh, others)
    locally = partial(_in_shards, k=k, axes=table_axes) if table_axes else partial(_in_blocks, k=k)
    mask_axes = () if allowed is None else allowed.shape[:-1]
    mask_count = math.prod(mask_axes)

    def on_device(asked: Asked, table: jax.Array, masks: jax.Array | None) -> Best:
        if masks is not None:  # which may be just those of this device's queries
            asked = asked._replace(mask=asked.mask % masks.shape[0])
        axes = frozenset(table_axes + query_axes)  # under vmap, JAX fails to mark them in a loop
        return locally(*jax.tree.map(partial(vary_over, axes=axes), (asked, table, masks)))

    def on_mesh(
        queries: jax.Array,
        exclude: jax.Array | None,
        mask: jax.Array,
        table: jax.Array,
        masks: jax.Array | None,
    ) -> Best:
        by_query, by_row, own = query_axes or None, table_axes or None, mesh_of(table, queries)
        run = on_device
        if by_query or by_row:
            run = jax.shard_map(
                on_device,
                mesh=own,  # whose explicit axes `over_rows` has made automatic
                in_specs=(
                    P(by_query),
                    P(by_row),
                    P(by_query if mask_count == count else None, by_row),
                ),
                out_specs=P(by_query),
                axis_names=frozenset(own.axis_names) - set(own.manual_axes),
            )
        masks = None if masks is None else masks.reshape(mask_count, len(table))
        return run(Asked(queries, exclude, mask), table, masks)

    mask = jnp.arange(mask_count, dtype=jnp.int32).reshape(*mask_axes, 1)
    mask = jnp.broadcast_to(mask, (*queries.shape[:-1], 1))
    return over_rows(on_mesh, (queries, exclude, mask), table, allowed)


def _named_axes(x: jax.Array) -> list[str]:
    return jax.tree.leaves(tuple(jax.typeof(x).sharding.spec))


def _dividing(size: int, mesh: AbstractMesh, axes: Container[str]) -> tuple[str, ...]:
    """Those of the axes that can split this many rows together, in the mesh's order."""
    if not isinstance(size, int) or size == 0:
        return ()
    chosen = []
    for axis, devices in mesh.shape.items():
        if axis in axes and devices > 1 and size % devices == 0:
            chosen.append(axis)
            size //= devices
    return tuple(chosen)


def _in_shards(
    asked: Asked, shard: jax.Array, masks: jax.Array | None, k: int, axes: tuple[str, ...]
) -> Best:
    """Each device searches its own rows. Only queries and each shard's `k` best travel."""
    first, height = lax.axis_index(axes) * len(shard), lax.axis_size(axes) * len(shard)
    if asked.exclude is not None:
        asked = asked._replace(exclude=in_range(asked.exclude, height) - first)
    scores, ids = _in_blocks(asked, shard, masks, k)
    ids = jnp.where(ids < 0, -1, first + ids)
    ids, scores = (x.T for x in gather_across(ids.T, scores.T, axes))
    # Equal scores are in the order of their ids, so the lower place wins a tie rightly.
    places = best_ids(scores, k, jnp.where(ids < 0, jnp.arange(ids.shape[1]), -1))
    return _take(scores, places, -jnp.inf), _take(ids, places, -1)


def _in_blocks(asked: Asked, table: jax.Array, masks: jax.Array | None, k: int) -> Best:
    count, (height, width) = asked.queries.shape[0], table.shape
    in_chunks = partial(_in_chunks, table=table, masks=masks, k=k)
    most = min(height, max(_TABLE_VALUES // max(width, 1), 1))
    if not isinstance(count, int):  # an export for any batch size
        return in_chunks(asked, min(_MIN_CHUNK, most))
    if count * height <= _SCORES and table.dtype == summing_dtype(asked.queries.dtype, table.dtype):
        return in_chunks(asked, height)  # reads the table with no copy
    chunk = min(max(_SCORES // max(count, 1), _MIN_CHUNK, _ROWS_FOR_EACH_RESULT * k), most)
    if (blocks := math.ceil(count * chunk / _SCORES)) <= 1:
        return in_chunks(asked, chunk)
    size = math.ceil(count / blocks)

    def in_blocks(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, blocks * size - count), (0, 0)], mode="edge")
        return x.reshape(blocks, size, x.shape[1])

    scores, ids = lax.map(partial(in_chunks, chunk=chunk), jax.tree.map(in_blocks, asked))
    return scores.reshape(-1, k)[:count], ids.reshape(-1, k)[:count]


def _in_chunks(asked: Asked, chunk: int, table: jax.Array, masks: jax.Array | None, k: int) -> Best:
    dtype = summing_dtype(asked.queries.dtype, table.dtype)
    queries = asked.queries.astype(dtype)

    def columns(start: jax.Array, size: int) -> jax.Array:
        rows = slice_in_loop(table, start, size).astype(dtype)
        return jnp.inner(queries, rows, precision="highest")

    def allowed(masks: jax.Array, start: jax.Array, size: int) -> jax.Array:
        run = lax.dynamic_slice_in_dim(masks, start, size, axis=1)
        return run if run.shape[0] == 1 else run.at[asked.mask[:, 0]].get(mode="clip")

    def with_nans() -> jax.Array:
        """A NaN was ranked as -inf, but is reported as it is."""
        again = (queries[:, None] * table.at[ids].get(mode="clip").astype(dtype)).sum(2)
        return jnp.where(is_last & jnp.isnan(again), jnp.nan, scores)

    scores, ids = best_in_chunks(
        columns,
        len(table),
        chunk,
        k,
        asked.exclude,
        None if masks is None else partial(allowed, masks),
    )
    is_last = (scores == -jnp.inf) & (ids >= 0)
    return lax.cond(is_last.any(), with_nans, lambda: scores), ids


def _take(x: jax.Array, columns: jax.Array, padding: float) -> jax.Array:
    return jnp.where(columns < 0, padding, jnp.take_along_axis(x, columns, axis=1, mode="clip"))
