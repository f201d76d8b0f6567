"""Turns what a user gives a Variable into an array of its type, and refuses to lose anything."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ..._arrays import as_values, check_fits, check_unmasked, concrete, is_array
from ...sparse._indexed_slices import is_sparse
from ._cell import Cell
from ._frame import eagerly
from ._operators import ActsAsArray


def initial_array(initial_value: Any, dtype: DTypeLike | None, label: str) -> jax.Array:
    """An array that nothing else holds. It is traced only if `initial_value` is."""
    if callable(initial_value):
        with eagerly():
            initial_value = initial_value()
    leaves, structure = jax.tree.flatten(initial_value)
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    with contextlib.nullcontext() if traced else eagerly():
        value = jax.tree.unflatten(structure, leaves)
        value = value if dtype is None else converted(value, dtype, label)
        if not isinstance(value, jax.Array):
            value = _from_host(value, f"The initial value of {label}")
        elif not traced:
            value = jnp.copy(value)
        return jnp.asarray(value, value.dtype)  # not weakly typed, so its dtype never drifts


def converted(value: ArrayLike, dtype: DTypeLike, label: str) -> jax.Array:
    """An initial value in `dtype`. Floats may be rounded to a float. Nothing else may be lost."""
    check_unmasked(value := as_values(value), f"The initial value of {label}")
    is_complex = any(map(np.iscomplexobj, jax.tree.leaves(value)))
    if jnp.issubdtype(dtype, jnp.complexfloating if is_complex else jnp.inexact):
        return jnp.asarray(value, dtype)
    stored = jax.dtypes.canonicalize_dtype(dtype)
    if getattr(value, "dtype", None) == stored:
        return jnp.asarray(value, dtype)
    if (host := concrete(value)) is None:
        exact = np.can_cast(jnp.asarray(value).dtype, stored, "same_kind")
    else:
        with np.errstate(invalid="ignore"):
            value = host.real.astype(stored)
        exact = bool((value == host).all())
    if not exact:
        raise TypeError(
            f"The dtype of {label} is {stored}, which cannot hold its initial value. Round and "
            "cast the value, or change dtype."
        )
    return jnp.asarray(value, dtype)


def checked(cell: Cell, value: Any, name: str) -> jax.Array:
    """`value` as an array of the cell's shape and dtype."""
    array = as_operand(cell, value, name)
    cell.check_type(array, name)
    return array


def as_operand(cell: Cell, value: Any, name: str) -> jax.Array:
    """`value` as an array. Only Python numbers are converted to the cell's dtype."""
    value = value.value if isinstance(value, ActsAsArray) else value
    if is_sparse(value):
        raise TypeError(f"{name} is an IndexedSlices. Use scatter_add, or call .to_dense().")
    array = value if isinstance(value, jax.Array) else _from_host(value, name)
    untyped = not is_array(value) or jax.typeof(array).weak_type
    if untyped and _kind(array.dtype) <= _kind(cell.dtype):
        return jnp.asarray(value, cell.dtype)
    return array


def _from_host(value: object, name: str) -> jax.Array:
    """A copy, because JAX may share a NumPy array's memory."""
    for leaf in jax.tree.leaves(value):
        check_fits(leaf, name)
    try:
        return jnp.array(value.copy() if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array or numbers, got {value!r}.") from error


def _kind(dtype: np.dtype) -> int:
    kinds = jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating, jnp.generic
    return next(rank for rank, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind))
