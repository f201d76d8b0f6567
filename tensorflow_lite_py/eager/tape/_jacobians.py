"""Jacobians, from a function that pulls one cotangent of the target back to the sources."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._arrays import concrete
from ...kernels import per_row

PullBack = Callable[[jax.Array], Any]


def whole(pull_back: PullBack, target: jax.Array) -> Any:
    """What `pull_back` gives for each element of `target`, under the target's own axes."""
    rows = jax.vmap(pull_back)(_basis(target.shape, target.dtype))
    return jax.tree.map(lambda x: x.reshape(target.shape + x.shape[1:]), rows)


def by_example(pull_back: PullBack, target: jax.Array) -> jax.Array | None:
    """Each example's own Jacobian, or None if the target does not depend on the source.

    One pass serves an output of all the examples at once. That would add their gradients up if
    they were to affect each other, so more passes check that they do not.
    """
    batch, *outputs = target.shape
    rows = jax.vmap(lambda one: pull_back(jnp.broadcast_to(one[None], target.shape)))(
        _basis(tuple(outputs), target.dtype)
    )
    if rows is None:
        return None
    jacobian = jnp.moveaxis(rows, 0, 1).reshape(target.shape + rows.shape[2:])
    if batch < 2 or not jacobian.size:
        return jacobian
    mixes = _mixes_examples(pull_back, target)
    if concrete(mixes):
        raise ValueError(
            "batch_jacobian needs each target[i] to depend on source[i] alone, but these examples "
            "affect each other, as under batch normalization in training. Use jacobian."
        )
    return jacobian * jnp.where(mixes, jnp.nan, 1).astype(jacobian.dtype)  # its gradient is NaN too


def _basis(shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    size = math.prod(shape)
    return jnp.eye(size, dtype=dtype).reshape(size, *shape)


def _mixes_examples(pull_back: PullBack, target: jax.Array) -> jax.Array:
    """Whether a cotangent on half of the examples reaches the others, beyond rounding.

    Each bit of the index halves them, so any two examples are parted at least once.
    """
    bits = np.arange((len(target) - 1).bit_length())
    halves = (np.arange(len(target)) >> bits[:, None]) % 2 == 0
    weights = jnp.asarray(np.random.default_rng(0).uniform(0.5, 1.5, target.shape), target.dtype)

    def leaks(half: jax.Array) -> jax.Array:
        sizes = abs(pull_back(jnp.where(per_row(half, weights), weights, 0)))
        sizes = jnp.where(jnp.isfinite(sizes), sizes, 0)
        elsewhere = jnp.where(per_row(half, sizes), 0, sizes)
        return elsewhere.max() > math.sqrt(jnp.finfo(sizes.dtype).eps) * sizes.max()

    return jax.vmap(leaks)(jnp.asarray(np.concatenate([halves, ~halves]))).any()
