"""Checks and shapes for the rows of a batch."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from .._arrays import PyTree, as_ids, check_fits
from ..kernels import sharding_of


def check_has_rows(array: jax.Array, name: str) -> jax.Array:
    if array.ndim < 2:
        raise ValueError(
            f"{name} must be [rows, width], got shape {array.shape}. Use x[None] for one row, or "
            "x[:, None] for one id in each row."
        )
    return array


def id_rows(value: ArrayLike, name: str, rows: tuple[int, ...]) -> jax.Array:
    ids = as_ids(value, name)
    if ids.shape == rows:
        return ids[..., None]
    if ids.shape[:-1] != rows:
        raise ValueError(
            f"{name} must have a row for each of predictions' rows, {rows}; got shape {ids.shape}."
        )
    return ids


def as_reals(value: ArrayLike, name: str) -> jax.Array:
    check_fits(value, name)
    array = jnp.asarray(value)
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}. Pass .real or abs.")
    return array


def over_rows(function: Callable[..., PyTree], *arrays: jax.Array) -> PyTree:
    """Runs a function of `[rows, width]` arrays on `[..., width]` ones, wherever their rows lie."""
    rows = arrays[0].shape[:-1]

    def run(*arrays: jax.Array) -> PyTree:
        results = function(*map(_flat, arrays))
        return jax.tree.map(lambda x: x.reshape(rows + x.shape[1:]), results)

    split = next(filter(None, map(sharding_of, arrays)), None)
    if split is None:
        return run(*arrays)
    # On explicit axes JAX refuses searches and scatters, which XLA splits by rows well enough.
    like_rows = NamedSharding(split.mesh, PartitionSpec(*split.spec[: len(rows)]))
    with jax.sharding.use_abstract_mesh(split.mesh.abstract_mesh):
        axes = split.mesh.explicit_axes
        return jax.sharding.auto_axes(run, axes=axes, out_sharding=like_rows)(*arrays)


def _flat(x: jax.Array) -> jax.Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
