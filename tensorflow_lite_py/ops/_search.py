"""The best rows of a table for each query, on one device or with a share on each of many."""

import math
from collections.abc import Container
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from .._arrays import Arrays, vary_over
from ..kernels import best_ids, gather_across, in_shard, top_k_p
from ._over_rows import mesh_of, over_rows


def search(
    table: jax.Array,
    queries: jax.Array,
    exclude: jax.Array,
    allowed: jax.Array | None,
    k: int,
    bits: int,
) -> Arrays:
    """`top_k_p`, wherever the table and the queries lie."""
    # A type does not tell how automatic axes are used. Taking them to split rows, as `shard_table`
    # does, moves nothing if they do, and only shares out the work if the table is on every device.
    mesh, count = mesh_of(table, queries), math.prod(queries.shape[:-1])
    table_axes = _dividing(len(table), mesh, {*_named_axes(table), *mesh.auto_axes})
    others = {*_named_axes(queries), *mesh.auto_axes} - set(table_axes)
    query_axes = _dividing(count, mesh, others)
    mask_shape = () if allowed is None else allowed.shape[:-1]
    mask_count = math.prod(mask_shape)

    def on_device(asked: Arrays, shard: jax.Array, masks: jax.Array | None) -> Arrays:
        """Each device searches its own rows. Only queries and each shard's `k` best travel."""
        axes = frozenset(table_axes + query_axes)  # under vmap, JAX fails to mark them in a loop
        queries, exclude, mask = (vary_over(x, axes) for x in asked)
        if masks is not None:  # which may be just those of this device's queries
            mask %= masks.shape[0]
        exclude = in_shard(exclude, len(shard), table_axes) if table_axes else exclude
        scores, ids = top_k_p(shard, queries, jnp.sort(exclude), mask, masks, k=k, bits=bits)
        return _best_of_all(scores, ids, len(shard), table_axes) if table_axes else (scores, ids)

    def on_mesh(
        queries: jax.Array,
        exclude: jax.Array,
        mask: jax.Array,
        table: jax.Array,
        masks: jax.Array | None,
    ) -> Arrays:
        by_query, by_row, own = query_axes or None, table_axes or None, mesh_of(table, queries)
        by_mask = by_query if mask_count == count else None
        run = on_device
        if by_query or by_row:
            run = jax.shard_map(
                on_device,
                mesh=own,  # whose explicit axes `over_rows` has made automatic
                in_specs=(P(by_query), P(by_row), P(by_mask, by_row)),
                out_specs=P(by_query),
                axis_names=frozenset(own.axis_names) - set(own.manual_axes),
            )
        masks = None if masks is None else masks.reshape(mask_count, len(table))
        return run((queries, exclude, mask), table, masks)

    # Each query has the number of its mask, so that `allowed` is never broadcast.
    mask = jnp.arange(mask_count, dtype=jnp.int32).reshape(*mask_shape, 1)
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


def _best_of_all(scores: jax.Array, ids: jax.Array, height: int, axes: tuple[str, ...]) -> Arrays:
    k, ids = ids.shape[1], jnp.where(ids < 0, -1, lax.axis_index(axes) * height + ids)
    ids, scores = (x.T for x in gather_across(ids.T, scores.T, axes))
    # Equal scores are in the order of their ids, so the lower place wins a tie rightly.
    places = best_ids(scores, k, jnp.where(ids < 0, jnp.arange(ids.shape[1]), -1))
    take = partial(jnp.take_along_axis, indices=places, axis=1, mode="clip")
    return jnp.where(places < 0, -jnp.inf, take(scores)), jnp.where(places < 0, -1, take(ids))
