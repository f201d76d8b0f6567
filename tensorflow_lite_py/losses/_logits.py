"""What the losses share: the log Q correction, and cross-entropies of true and sampled logits.

Logits are `[..., true]` and `[..., sampled]`. `hidden` marks the sampled ones that do not count.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from .._arrays import Arrays, check_not_negative, concrete


def check_real(array: Any, name: str) -> None:
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"{name} must hold real floats, got {array.dtype}. Cast it with .astype(jnp.float32)."
        )


def as_chances(value: ArrayLike, name: str) -> jax.Array:
    """Probabilities or expected counts, which have to have a logarithm."""
    if (host := concrete(value)) is not None:
        check_not_negative(host, name)
        if (wrong := (host == 0) | (host == float("inf"))).any():
            raise ValueError(
                f"{name} must be finite and above 0, got {host[wrong].flat[0]}. If it comes from "
                "counts, give every id that can occur a count, as by adding 1 to all."
            )
        if host.dtype.kind in "iu":  # large counts would wrap round in 32 bits
            value = host.astype(float)
    return jnp.asarray(value)


def log_q(chances: jax.Array, dtype: Any) -> jax.Array:
    """A traced chance cannot raise, so a wrong one spoils the loss for all to see."""
    logs = jnp.log(lax.stop_gradient(chances).astype(jnp.promote_types(chances.dtype, dtype)))
    return jnp.where(jnp.isfinite(logs), logs, jnp.nan).astype(dtype)


def softmax_entropy(true: jax.Array, sampled: jax.Array, hidden: jax.Array | None) -> jax.Array:
    if hidden is not None:
        sampled = jnp.where(hidden, jnp.finfo(sampled.dtype).min, sampled)
    top = lax.stop_gradient(jnp.maximum(true.max(-1), sampled.max(-1)))[..., None]
    true, sampled = true - top, sampled - top
    return jnp.log(jnp.exp(true).sum(-1) + jnp.exp(sampled).sum(-1)) - true.mean(-1)


def sigmoid_entropy(true: jax.Array, sampled: jax.Array, hidden: jax.Array | None) -> jax.Array:
    """As in TensorFlow, several true classes share a target of 1 between them."""
    target = 1 / true.shape[-1]
    of_true, of_sampled = _softplus(-true), _softplus(sampled)
    if target != 1:
        of_true = target * of_true + (1 - target) * _softplus(true)
    if hidden is not None:
        of_sampled = jnp.where(hidden, 0, of_sampled)
    return of_true.sum(-1) + of_sampled.sum(-1)


@jax.custom_jvp
def _softplus(x: jax.Array) -> jax.Array:
    """`jax.nn.softplus`, with one exponential for both the value and the slope."""
    return _softplus_and_slope(x)[0]


@_softplus.defjvp
def _softplus_jvp(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    value, slope = _softplus_and_slope(primals[0])
    return value, slope * tangents[0]


def _softplus_and_slope(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    rises = x >= 0
    small = jnp.exp(jnp.where(rises, -x, x))
    return jnp.where(rises, x, 0) + jnp.log1p(small), jnp.where(rises, 1, small) / (1 + small)
