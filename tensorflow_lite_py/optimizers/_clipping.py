"""The clip family as stateless optax transforms, for dense and sparse leaves."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from tensorflow_lite_py._arrays import check_not_negative
from tensorflow_lite_py.ops import _clip_by_norm, _clip_by_value
from tensorflow_lite_py.sparse._indexed_slices import is_sparse


def clip_by_value(
    clip_value_min: ArrayLike, clip_value_max: ArrayLike
) -> optax.GradientTransformation:
    """Applies `tfl.clip_by_value` to each leaf."""
    _clip_by_value.check_order(clip_value_min, clip_value_max)
    return _each_leaf(lambda x: _clip_by_value.clip_by_value(x, clip_value_min, clip_value_max))


def clip_by_norm(clip_norm: ArrayLike) -> optax.GradientTransformation:
    """Applies `tfl.clip_by_norm` to each leaf."""
    check_not_negative(clip_norm, "clip_norm")
    return _each_leaf(lambda x: _clip_by_norm.clip_by_norm(x, clip_norm))


def clip_by_average_norm(clip_norm: ArrayLike) -> optax.GradientTransformation:
    """Applies `tfl.clip_by_average_norm` to each leaf."""
    check_not_negative(clip_norm, "clip_norm")
    return _each_leaf(lambda x: _clip_by_norm.clip_by_average_norm(x, clip_norm))


def clip_by_global_norm(clip_norm: ArrayLike) -> optax.GradientTransformation:
    """Applies `tfl.clip_by_global_norm` to the whole tree."""
    check_not_negative(clip_norm, "clip_norm")
    return optax.stateless(lambda tree, _: _clip_by_norm.clip_by_global_norm(tree, clip_norm)[0])


def _each_leaf(clip: Callable[[Any], Any]) -> optax.GradientTransformation:
    return optax.stateless(lambda tree, _: jax.tree.map(clip, tree, is_leaf=is_sparse))
