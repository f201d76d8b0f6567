"""Checks and shapes for the rows of a batch."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._arrays import as_ids, check_fits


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
