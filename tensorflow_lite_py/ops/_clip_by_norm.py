"""Clipping by L2 norm: per array, per axis, on average, and over a whole tree."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .. import _norms
from .._arrays import PyTree, broadcasts_to, check_not_negative, promoting
from ._operand import Operand


def clip_by_norm(x: Any, clip_norm: ArrayLike, axes: int | Sequence[int] | None = None) -> Any:
    """Scales `x` down until its L2 norm is at most `clip_norm`: `x · min(1, clip_norm / ‖x‖)`.

    Args:
        x: an array or an `IndexedSlices` of floats.
        clip_norm: a scalar, or one limit for each norm, such as `[rows]` or `[rows, 1]` with
            `axes=1`.
        axes: those that each norm is taken over. By default, all.

    Returns:
        The same kind as `x`. A slice under its limit is unchanged; one with an inf or NaN is NaN.

    >>> tfl.clip_by_norm(jnp.array([[6.0, 8.0], [0.0, 1.0]]), 5.0, axes=1).tolist()
    [[3.0, 4.0], [0.0, 1.0]]
    """
    operand = Operand.of_floats(x, "x")
    shape = operand.shape
    every_axis = range(len(shape))
    axes = np.lib.array_utils.normalize_axis_tuple(
        every_axis if axes is None else axes, len(shape), "axes"
    )
    check_not_negative(clip_norm, "clip_norm")
    limit = jnp.asarray(clip_norm, _norms.real_dtype([operand.values]))
    kept = tuple(1 if axis in axes else shape[axis] for axis in every_axis)
    if not broadcasts_to(limit.shape, kept):
        if limit.shape != tuple(shape[axis] for axis in every_axis if axis not in axes):
            raise ValueError(
                f"clip_norm must be a scalar or one limit for each norm, shape {kept}; got shape "
                f"{limit.shape}. For one limit per row, pass the other axes as `axes`."
            )
        limit = limit.reshape(kept)
    return operand.rebuild(_shrink(operand.values, operand.align(limit), axes, 1))


def clip_by_average_norm(x: Any, clip_norm: ArrayLike) -> Any:
    """Scales `x` down until `‖x‖ / x.size` is at most `clip_norm`. That is not the RMS.

    Args:
        x: an array or an `IndexedSlices` of floats.
        clip_norm: a scalar.

    Returns:
        The same kind as `x`.

    >>> tfl.clip_by_average_norm(jnp.array([6.0, 8.0]), 2.5).tolist()
    [3.0, 4.0]
    """
    operand = Operand.of_floats(x, "x")
    limit = _scalar_limit(clip_norm, "clip_norm")
    return operand.rebuild(_shrink(operand.values, limit, None, math.prod(operand.shape)))


def global_norm(tree: PyTree) -> jax.Array:
    """The L2 norm of all the leaves together.

    Args:
        tree: a pytree of arrays and `IndexedSlices`.

    Returns:
        A scalar, in at least float32.

    >>> tfl.global_norm({"a": jnp.array([3.0]), "b": jnp.array([4.0]), "c": None}).item()
    5.0
    """
    return _global_norm([operand.values for operand in Operand.of_tree(tree)[0]])


def clip_by_global_norm(
    tree: PyTree, clip_norm: ArrayLike, use_norm: ArrayLike | None = None
) -> tuple[PyTree, jax.Array]:
    """Scales every leaf by `min(1, clip_norm / norm)`.

    See Pascanu et al., "On the difficulty of training recurrent neural networks" (2013).

    Args:
        tree: a pytree of arrays and `IndexedSlices`.
        clip_norm: a scalar.
        use_norm: used and returned in place of `global_norm(tree)`, if you already have it.

    Returns:
        The clipped tree, and the unclipped norm. An inf or NaN anywhere makes every leaf NaN.

    >>> tree, norm = tfl.clip_by_global_norm([jnp.array([6.0]), jnp.array([8.0])], 5.0)
    >>> [leaf.tolist() for leaf in tree], norm.item()
    ([[3.0], [4.0]], 10.0)
    """
    operands, structure = Operand.of_tree(tree)
    limit = _scalar_limit(clip_norm, "clip_norm")
    known_norm = None if use_norm is None else _scalar_limit(use_norm, "use_norm", nan_ok=True)
    clipped, norm = _shrink_together([operand.values for operand in operands], limit, known_norm)
    return jax.tree.unflatten(structure, map(Operand.rebuild, operands, clipped)), norm


def _scalar_limit(value: ArrayLike, name: str, nan_ok: bool = False) -> ArrayLike:
    if np.ndim(value) != 0:
        raise ValueError(f"{name} must be a scalar, got shape {np.shape(value)}.")
    check_not_negative(value, name, nan_ok)
    return float(value) if isinstance(value, int) else value


_shrink = jax.jit(_norms.shrink_to_norm, static_argnums=(2, 3))


@jax.jit
def _global_norm(arrays: list[jax.Array]) -> jax.Array:
    return _norms.l2_norm(arrays, None)[0]


@jax.jit
@promoting()
def _shrink_together(
    arrays: list[jax.Array], limit: ArrayLike, known_norm: ArrayLike | None
) -> tuple[list[jax.Array], jax.Array]:
    if known_norm is None:
        norm, parts = _norms.l2_norm(arrays, None)
    else:
        norm = jnp.asarray(known_norm)
        norm = norm.astype(jnp.result_type(norm, _norms.real_dtype(arrays)))
        parts = _norms.split(norm)
    shrinkage = _norms.shrinkage(parts, jnp.asarray(limit, norm.dtype))
    return [shrinkage.apply(x) for x in arrays], norm
