"""Running sums that neither overflow nor stall without x64, and that `psum` merges."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

_LIMBS, _LIMB_BITS = 4, 16
_LIMB_MASK = 2**_LIMB_BITS - 1


class MetricState(NamedTuple):
    """The state of every metric but `AUC`: a pytree of running sums.

    Its fields are private. Stored states keep loading in later releases.
    """

    # A row for each sum. Users store this, so its layout is fixed.
    limbs: jax.Array  # int32[sums, 4]: counts in base 2**16, with room to add 2**14 states
    weighted: jax.Array  # float32[sums, 2]: sums of floats, each a leading part and its remainder


def empty(sums: int) -> MetricState:
    return MetricState(jnp.zeros((sums, _LIMBS), jnp.int32), jnp.zeros((sums, 2), jnp.float32))


def of_sums(counts: jax.Array, floats: jax.Array) -> MetricState:
    """Each total is a count plus a float."""
    limbs = jnp.pad(counts.astype(jnp.int32)[:, None], [(0, 0), (0, _LIMBS - 1)])
    leading = floats.astype(jnp.float32)
    remainder = _unless_infinite(leading, floats - leading)  # zero, unless x64 is on
    return MetricState(_carried(limbs), jnp.stack([leading, remainder], axis=1, dtype=jnp.float32))


@jax.jit
def add(a: MetricState, b: MetricState) -> MetricState:
    leading, error = two_sum(a.weighted[:, 0], b.weighted[:, 0])
    weighted = two_sum(leading, error + a.weighted[:, 1] + b.weighted[:, 1])
    return MetricState(_carried(_carried(a.limbs) + _carried(b.limbs)), jnp.stack(weighted, axis=1))


def values(totals: MetricState) -> jax.Array:
    dtype = jnp.result_type(float)
    place_values = jnp.array([2.0 ** (_LIMB_BITS * place) for place in range(_LIMBS)], dtype)
    return (totals.limbs * place_values).sum(1) + totals.weighted.astype(dtype).sum(1)


def _carried(limbs: jax.Array) -> jax.Array:
    """Moves each limb's excess up one place, which leaves every limb below 2**17."""
    excess = jnp.pad(limbs[:, :-1] >> _LIMB_BITS, [(0, 0), (1, 0)])
    return jnp.concatenate([limbs[:, :-1] & _LIMB_MASK, limbs[:, -1:]], axis=1) + excess


def two_sum(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Knuth's: the rounded sum, and exactly what the rounding lost."""
    total = a + b
    from_b = total - a
    return total, _unless_infinite(total, (a - (total - from_b)) + (b - from_b))


def _unless_infinite(total: jax.Array, remainder: jax.Array) -> jax.Array:
    return jnp.where(jnp.isinf(total), 0, remainder)  # or the sum would turn to NaN
