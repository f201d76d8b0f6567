"""What the losses share: the log Q correction, and cross-entropies of true and sampled logits.

Logits are `[..., true]` and `[..., sampled]`. `targets` has each true logit's share of its example,
which is 0 for padding. `hidden` marks the sampled ones that do not count.

A mask on a loss does not stop a NaN in its gradient, as 0 times NaN is NaN. So an example that
cannot be scored is computed from zeros, and its NaN is put in at the end.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from .. import kernels
from .._arrays import Arrays, check_not_negative, concrete


def as_chances(value: ArrayLike, name: str) -> jax.Array:
    """Probabilities or expected counts."""
    if (host := concrete(value)) is not None:
        check_not_negative(host, name, nan_ok=True)
        if host.dtype.kind in "iu":  # large counts would wrap round in 32 bits
            value = host.astype(float)
    return jnp.asarray(value)


def check_chances(chances: jax.Array, name: str, is_padding: ArrayLike) -> None:
    """All but padding's have to have a logarithm."""
    host, spared = concrete(chances), concrete(is_padding)
    if host is None or spared is None:
        return
    with np.errstate(invalid="ignore"):  # bfloat16 warns of a NaN
        wrong = ~((host > 0) & (host < np.inf) | spared)
    if wrong.any():
        raise ValueError(
            f"{name} must be finite and above 0, got {host[wrong].flat[0]}. If it comes from "
            "counts, give every id that can occur a count, as by adding 1 to all."
        )


def log_q(chances: jax.Array, dtype: Any) -> jax.Array:
    """A traced chance cannot raise, so a wrong one spoils the loss for all to see."""
    logs = jnp.log(lax.stop_gradient(chances).astype(jnp.promote_types(chances.dtype, dtype)))
    return jnp.where(jnp.isfinite(logs), logs, jnp.nan).astype(dtype)


def is_finite(rows: jax.Array) -> jax.Array:
    return jnp.isfinite(rows).all(-1)


def only(kept: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, with zeros for the rows that are not kept."""
    return jnp.where(kernels.per_row(kept, x), x, 0)


def settled(losses: jax.Array, counts: jax.Array, is_spoiled: jax.Array) -> jax.Array:
    """0 for padding, NaN for what could not be scored, and no gradient for either."""
    return only(counts, jnp.where(is_spoiled, jnp.nan, losses))


def softmax_entropy(
    true: jax.Array, targets: jax.Array, sampled: jax.Array, hidden: jax.Array
) -> jax.Array:
    lowest = jnp.finfo(sampled.dtype).min
    rivals = jnp.where(targets == 0, lowest, true), jnp.where(hidden, lowest, sampled)
    top = lax.stop_gradient(jnp.maximum(*(x.max(-1) for x in rivals)))[..., None]
    total = jnp.add(*(jnp.exp(x - top).sum(-1) for x in rivals))
    return jnp.log(total) - (targets * (true - top)).sum(-1)


def sigmoid_entropy(
    true: jax.Array, targets: jax.Array, sampled: jax.Array, hidden: jax.Array
) -> jax.Array:
    """As in TensorFlow, several true classes share a target of 1 between them."""
    of_true = _softplus(-true)
    if true.shape[-1] > 1:
        of_true = only(targets > 0, targets * of_true + (1 - targets) * _softplus(true))
    return of_true.sum(-1) + jnp.where(hidden, 0, _softplus(sampled)).sum(-1)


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
