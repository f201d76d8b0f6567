"""The clip family as stateless optax transforms, for dense and sparse leaves."""

from collections.abc import Callable

import jax
import optax
from jax.typing import ArrayLike

from .._arrays import check_not_negative
from ..ops import _clip_by_norm, _clip_by_value
from ..sparse._indexed_slices import Gradient, is_sparse


def clip_by_value(
    clip_value_min: ArrayLike, clip_value_max: ArrayLike
) -> optax.GradientTransformation:
    """Applies `tfl.clip_by_value` to each leaf.

    Args:
        clip_value_min, clip_value_max: the bounds.

    Returns:
        A stateless transform.

    >>> tfl.optimizers.clip_by_value(-1.0, 7.0).update(jnp.array([6.0, 8.0]), ())[0].tolist()
    [6.0, 7.0]
    """
    _clip_by_value.check_order(clip_value_min, clip_value_max)
    return _each_leaf(lambda x: _clip_by_value.clip_by_value(x, clip_value_min, clip_value_max))


def clip_by_norm(clip_norm: ArrayLike) -> optax.GradientTransformation:
    """Applies `tfl.clip_by_norm` to each leaf.

    Args:
        clip_norm: the limit for each leaf.

    Returns:
        A stateless transform.

    >>> tfl.optimizers.clip_by_norm(5.0).update(jnp.array([6.0, 8.0]), ())[0].tolist()
    [3.0, 4.0]
    """
    check_not_negative(clip_norm, "clip_norm")
    return _each_leaf(lambda x: _clip_by_norm.clip_by_norm(x, clip_norm))


def clip_by_average_norm(clip_norm: ArrayLike) -> optax.GradientTransformation:
    """Applies `tfl.clip_by_average_norm` to each leaf.

    Args:
        clip_norm: the limit for each leaf.

    Returns:
        A stateless transform.

    >>> tfl.optimizers.clip_by_average_norm(2.5).update(jnp.array([6.0, 8.0]), ())[0].tolist()
    [3.0, 4.0]
    """
    check_not_negative(clip_norm, "clip_norm")
    return _each_leaf(lambda x: _clip_by_norm.clip_by_average_norm(x, clip_norm))


def clip_by_global_norm(clip_norm: ArrayLike) -> optax.GradientTransformation:
    """Applies `tfl.clip_by_global_norm` to the whole tree.

    Args:
        clip_norm: the limit for all leaves together.

    Returns:
        A stateless transform.

    >>> tfl.optimizers.clip_by_global_norm(5.0).update(jnp.array([6.0, 8.0]), ())[0].tolist()
    [3.0, 4.0]
    """
    check_not_negative(clip_norm, "clip_norm")
    return optax.stateless(lambda tree, _: _clip_by_norm.clip_by_global_norm(tree, clip_norm)[0])


def _each_leaf(clip: Callable[[Gradient], Gradient]) -> optax.GradientTransformation:
    return optax.stateless(lambda tree, _: jax.tree.map(clip, tree, is_leaf=is_sparse))
