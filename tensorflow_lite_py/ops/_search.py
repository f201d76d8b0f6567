"""The best rows of a table for each query, on one device or with a share on each of many."""

import math
from collections.abc import Container
from functools import partial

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


def search(queries: jax.Array, table: jax.Array, k: int, exclude: jax.Array | None) -> Best:
    """Scores are in the dtype that sums run in."""
    # A type does not tell how automatic axes are used. Taking them to split rows, as `shard_table`
    # does, moves nothing if they do, and only shares out the work if the table is on every device.
    mesh = mesh_of(table, queries)
    table_axes = _dividing(len(table), mesh, {*_named_axes(table), *mesh.auto_axes})
    others = {*_named_axes(queries), *mesh.auto_axes} - set(table_axes)
    query_axes = _dividing(math.prod(queries.shape[:-1]), mesh, others)
    locally = partial(_in_shards, k=k, axes=table_axes) if table_axes else partial(_in_blocks, k=k)

    def on_device(*operands: jax.Array | None) -> Best:
        axes = frozenset(table_axes + query_axes)  # under vmap, JAX fails to mark them in a loop
        return locally(*jax.tree.map(partial(vary_over, axes=axes), operands))

    def on_mesh(queries: jax.Array, exclude: jax.Array | None, table: jax.Array) -> Best:
        by_query, own = P(query_axes or None), mesh_of(table, queries)
        return jax.shard_map(
            on_device,
            mesh=own,  # whose explicit axes `over_rows` has made automatic
            in_specs=(by_query, by_query, P(table_axes or None)),
            out_specs=by_query,
            axis_names=frozenset(own.axis_names) - set(own.manual_axes),
        )(queries, exclude, table)

    return over_rows(on_mesh if table_axes or query_axes else on_device, (queries, exclude), table)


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
    queries: jax.Array, exclude: jax.Array | None, shard: jax.Array, k: int, axes: tuple[str, ...]
) -> Best:
    """Each device searches its own rows. Only queries and each shard's `k` best travel."""
    first, height = lax.axis_index(axes) * len(shard), lax.axis_size(axes) * len(shard)
    own = None if exclude is None else in_range(exclude, height) - first
    scores, ids = _in_blocks(queries, own, shard, k)
    ids = jnp.where(ids < 0, -1, first + ids)
    ids, scores = (x.T for x in gather_across(ids.T, scores.T, axes))
    # Equal scores are in the order of their ids, so the lower place wins a tie rightly.
    places = best_ids(scores, k, jnp.where(ids < 0, jnp.arange(ids.shape[1]), -1))
    return _take(scores, places, -jnp.inf), _take(ids, places, -1)


def _in_blocks(queries: jax.Array, exclude: jax.Array | None, table: jax.Array, k: int) -> Best:
    count, (height, width) = queries.shape[0], table.shape
    most = min(height, max(_TABLE_VALUES // max(width, 1), 1))
    if not isinstance(count, int):  # an export for any batch size
        return _in_chunks(queries, exclude, table, k, min(_MIN_CHUNK, most))
    if count * height <= _SCORES and table.dtype == summing_dtype(queries.dtype, table.dtype):
        return _in_chunks(queries, exclude, table, k, height)  # reads the table with no copy
    chunk = min(max(_SCORES // max(count, 1), _MIN_CHUNK, _ROWS_FOR_EACH_RESULT * k), most)
    if (blocks := math.ceil(count * chunk / _SCORES)) <= 1:
        return _in_chunks(queries, exclude, table, k, chunk)
    size = math.ceil(count / blocks)

    def in_blocks(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, blocks * size - count), (0, 0)], mode="edge")
        return x.reshape(blocks, size, x.shape[1])

    scores, ids = lax.map(
        lambda block: _in_chunks(block[0], block[1], table, k, chunk),
        jax.tree.map(in_blocks, (queries, exclude)),
    )
    return scores.reshape(-1, k)[:count], ids.reshape(-1, k)[:count]


def _in_chunks(
    queries: jax.Array, exclude: jax.Array | None, table: jax.Array, k: int, chunk: int
) -> Best:
    dtype = summing_dtype(queries.dtype, table.dtype)

    def columns(start: jax.Array, size: int) -> jax.Array:
        rows = slice_in_loop(table, start, size).astype(dtype)
        return jnp.inner(queries.astype(dtype), rows, precision="highest")

    scores, ids = best_in_chunks(columns, len(table), chunk, k, exclude)
    is_last = scores == -jnp.inf

    def with_nans() -> jax.Array:
        """A NaN was ranked as -inf, but is reported as it is. Such ids are the first free ones."""
        reach = k if exclude is None else k + exclude.shape[1]
        first = columns(jnp.int32(0), min(len(table), reach))
        return jnp.where(is_last & _take(jnp.isnan(first), ids, False), jnp.nan, scores)

    return lax.cond(is_last.any(), with_nans, lambda: scores), ids


def _take(x: jax.Array, columns: jax.Array, padding: float) -> jax.Array:
    return jnp.where(columns < 0, padding, jnp.take_along_axis(x, columns, axis=1, mode="clip"))
