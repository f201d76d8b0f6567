"""Lets a function of `[rows, width]` arrays take `[..., width]` ones, wherever their rows lie."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from .._arrays import PyTree
from ..kernels import sharding_of


def over_rows(
    function: Callable[..., PyTree], batch: Sequence[jax.Array | None], *whole: PyTree
) -> PyTree:
    """`function(*batch, *whole)`, with the leading axes of `batch` joined for the call."""
    arrays = jax.tree.leaves(batch)
    rows = arrays[0].shape[:-1]

    def run(batch: Sequence[jax.Array | None], *whole: PyTree) -> PyTree:
        flat = jax.tree.map(lambda x: x.reshape(math.prod(rows), x.shape[-1]), batch)
        return jax.tree.map(lambda x: x.reshape(rows + x.shape[1:]), function(*flat, *whole))

    split = next(filter(None, map(sharding_of, jax.tree.leaves((batch, whole)))), None)
    if split is None:
        return run(batch, *whole)
    # On explicit axes JAX refuses searches and scatters, which XLA splits by rows well enough.
    spec = split.spec[: len(rows)] if any(map(sharding_of, arrays)) else ()
    like_rows, axes = NamedSharding(split.mesh, PartitionSpec(*spec)), split.mesh.explicit_axes
    with jax.sharding.use_abstract_mesh(split.mesh.abstract_mesh):
        return jax.sharding.auto_axes(run, axes=axes, out_sharding=like_rows)(batch, *whole)


def mesh_of(*arrays: jax.Array) -> AbstractMesh:
    """The mesh in force, or else the one that the arrays are on. It may be empty."""
    current = jax.sharding.get_abstract_mesh()
    meshes = current, *(jax.typeof(x).sharding.mesh for x in arrays)
    return next((x for x in meshes if not x.empty), current)


def in_mesh_of(*arrays: jax.Array) -> AbstractContextManager[object]:
    """For a call of a jitted loop, which `vmap` maps over an explicit axis only inside its mesh."""
    mesh = mesh_of(*arrays)
    return jax.sharding.use_abstract_mesh(mesh) if mesh.explicit_axes else nullcontext()
