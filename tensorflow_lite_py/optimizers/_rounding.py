"""Stochastic rounding, so that steps too small for a 16-bit weight still add up.

A draw is a hash of the seed, the step and the element's place. So it costs only the touched rows,
and is the same by every route and on any number of devices.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from .. import kernels
from .._arrays import PyTree, as_int, promoting
from .._hashing import mixed
from ._sparse import as_transform, sparse

_ODD = np.uint32(0x9E3779B1)


class StochasticRoundingState(NamedTuple):
    """The state of `stochastic_rounding`.

    Attributes:
        step: the steps taken, on which the random draws depend.
        inner_state: the state of the wrapped transform.
    """

    step: jax.Array
    inner_state: PyTree


class KeyedRoundingState(NamedTuple):
    """The state of `stochastic_rounding` in a `RowStore`'s cache, whose rows change places.

    Attributes:
        step: as in `StochasticRoundingState`.
        inner_state: likewise.
        row_numbers: one for each row, which moves with it and decides its draws.
    """

    step: jax.Array
    inner_state: PyTree
    row_numbers: jax.Array


def with_numbered_rows(tree: PyTree, numbers: jax.Array) -> PyTree:
    """Has each rounding in `tree` draw by these numbers, for the tables of their height."""

    def is_state(x: object) -> bool:
        return isinstance(x, StochasticRoundingState)

    return jax.tree.map(
        lambda x: KeyedRoundingState._make((*x, numbers)) if is_state(x) else x,
        tree,
        is_leaf=is_state,
    )


def stochastic_rounding(
    inner: optax.GradientTransformation, *, seed: int = 0
) -> optax.GradientTransformationExtraArgs:
    """Runs a transform in float32, and rounds each 16-bit weight up or down at random.

    Rounded to nearest, a bfloat16 weight of 1.0 ignores any step under 0.002. Random rounding has
    no such bias. See Gupta et al., "Deep Learning with Limited Numerical Precision" (2015).

    Args:
        inner: any transform that `sparse` takes. It sees float32, so has float32 state.
        seed: with the step count, which is in the state, it decides the draws.

    Returns:
        A transform that needs the parameters, and stays sparse where `sparse(inner)` would. It
        must come last in a chain, and its updates go straight to `optax.apply_updates`.

    >>> weights = jnp.ones(10_000, jnp.bfloat16)
    >>> tx = tfl.optimizers.stochastic_rounding(optax.sgd(1e-3))
    >>> updates, _ = tx.update(jnp.ones_like(weights), tx.init(weights), weights)
    >>> round(optax.apply_updates(weights, updates).mean(dtype=jnp.float32).item(), 3)
    0.999
    """
    inner = as_transform(inner)
    high, low = np.array(divmod(as_int(seed, "seed") % 2**64, 2**32), np.uint32)

    def init_fn(params: PyTree) -> StochasticRoundingState:
        return StochasticRoundingState(jnp.zeros((), jnp.uint32), inner.init(_widened(params)))

    def update_fn(
        updates: PyTree, state: StochasticRoundingState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, StochasticRoundingState]:
        if params is None:
            raise ValueError(
                "stochastic_rounding needs the parameters: call update(gradients, state, params)."
            )
        updates, inner_state = inner.update(
            _widened(updates), state.inner_state, _widened(params), **extra_args
        )
        salt = mixed(mixed(mixed(jnp.asarray(high)) + low) + state.step)
        structure: jax.tree_util.PyTreeDef
        leaves, structure = jax.tree.flatten(updates, lambda x: x is None)
        for i, param in enumerate(structure.flatten_up_to(params)):
            if leaves[i] is not None and _is_narrow(param):
                numbers = getattr(state, "row_numbers", None)
                leaves[i] = _rounded(leaves[i], param, mixed(salt + np.uint32(i)), numbers)
        state = state._replace(step=state.step + 1, inner_state=inner_state)
        return structure.unflatten(leaves), state

    return sparse(optax.GradientTransformationExtraArgs(init_fn, update_fn))


def _is_narrow(x: object) -> bool:
    return getattr(x, "dtype", None) in (jnp.bfloat16, jnp.float16)


def _widened(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.astype(jnp.float32) if _is_narrow(x) else x, tree)


@jax.jit
@promoting()
def _rounded(update: jax.Array, param: jax.Array, salt: jax.Array, numbers: Any) -> jax.Array:
    """The step from `param` to one of the two numbers of its dtype around `param + update`."""
    weight, update = param.astype(jnp.float32), update.astype(jnp.float32)
    if split := kernels.explicit_sharding(jax.typeof(param)):
        update = jax.sharding.reshard(update, split)
    target = weight + update
    (rounded,) = kernels.round_at_random_p(
        target, *_salts(param.shape, salt, numbers), dtype=param.dtype
    )
    step = jnp.where(jnp.isfinite(target), rounded - weight, update)
    # A zero stays the same zero, which keeps the update sparse.
    return jnp.where(abs(update) > 0, step, update).astype(param.dtype)


def _salts(shape: tuple[int, ...], salt: jax.Array, numbers: Any) -> tuple[jax.Array, jax.Array]:
    """One for each row, and one for each column."""
    if not shape:
        return salt, jnp.zeros_like(salt)
    numbers = numbers if np.shape(numbers) == shape[:1] else lax.iota(jnp.uint32, shape[0])
    rows = mixed(numbers * _ODD + salt)
    columns = lax.iota(jnp.uint32, math.prod(shape[1:])).reshape(1, *shape[1:])
    return lax.expand_dims(rows, range(1, len(shape))), columns * _ODD
