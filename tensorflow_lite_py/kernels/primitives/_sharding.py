"""Where rows live on a mesh: what an array's type says of that, and how to change it.

With automatic axes the type says nothing. With explicit axes, each gather and scatter has to name
its result's sharding.
"""

import math
from collections.abc import Hashable

import jax
from jax import lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from ..._arrays import vary_over

MeshAxes = tuple[str, ...]


def axes_of(aval: ShapedArray, dims: slice = slice(None)) -> MeshAxes:
    """The mesh axes that split these dimensions. None unless all the mesh's axes are explicit."""
    mesh, entries = aval.sharding.mesh, tuple(aval.sharding.spec)[dims]
    names = tuple(x for entry in entries if entry for x in jax.tree.leaves(entry))
    return names if mesh.are_all_axes_explicit and device_count(mesh, names) > 1 else ()


def row_axes(aval: ShapedArray) -> MeshAxes:
    """Those that split its rows, if none splits anything else."""
    return () if any(tuple(aval.sharding.spec)[1:]) else axes_of(aval, slice(1))


def device_count(mesh: AbstractMesh | Mesh, axes: MeshAxes) -> int:
    return math.prod(mesh.shape[name] for name in axes)


def explicit_sharding(aval: ShapedArray) -> NamedSharding | None:
    """The sharding in an array's type, if it is split over any explicit axis."""
    return aval.sharding if any(aval.sharding.spec) else None


def sharding_of(array: jax.Array) -> NamedSharding | None:
    return explicit_sharding(jax.typeof(array))


def lookup_sharding(table: jax.Array, ids: jax.Array) -> NamedSharding | None:
    """The explicit sharding of `table[ids]`: split like the ids, then like the table's columns."""
    columns, slots = jax.typeof(table).sharding, jax.typeof(ids).sharding
    # Even if neither type is split: `vmap` hides the axis that it maps, which may be.
    mesh = next((x.mesh for x in (columns, slots) if x.mesh.explicit_axes), None)
    return mesh and NamedSharding(mesh, PartitionSpec(*slots.spec, *columns.spec[1:]))


def unsplit(x: jax.Array) -> jax.Array:
    """`x`, whole on every device of its explicit mesh."""
    split = sharding_of(x)
    return x if split is None else on_mesh(x, split.mesh)


def split_like(rows: jax.Array, ids: jax.Array) -> jax.Array:
    """A row for each id, whole on the device that holds the id."""
    if (split := sharding_of(ids)) is None:
        return unsplit(rows)
    is_there = row_axes(jax.typeof(rows)) == row_axes(jax.typeof(ids))
    return rows if is_there else jax.sharding.reshard(rows, split)


def on_mesh(x: jax.Array, mesh: AbstractMesh | Mesh) -> jax.Array:
    return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))


def replicated(x: jax.Array) -> jax.Array:
    """Like `unsplit`, and tells XLA the same for automatic axes."""
    mesh = jax.typeof(x).sharding.mesh
    if mesh.empty or not mesh.are_all_axes_auto:
        return unsplit(x)
    return lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec()))


def gather_across(
    ids: jax.Array, rows: jax.Array, axis_name: Hashable
) -> tuple[jax.Array, jax.Array]:
    """Every replica's ids and rows, end to end, on every replica."""
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    by_shard_map = set(names) <= set(jax.sharding.get_abstract_mesh().manual_axes)  # or by vmap
    if not by_shard_map:
        return lax.all_gather((ids, rows), axis_name, tiled=True)
    parts = tuple(vary_over(x, frozenset(names)) for x in (ids, rows))
    return lax.all_gather(parts, axis_name, tiled=True, to="invarying")
