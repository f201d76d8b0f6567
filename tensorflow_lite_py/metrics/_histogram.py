"""A histogram of probabilities for each label, whose buckets narrow towards 0 and towards 1."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from . import _totals

# Stored states depend on these. A probability's distance from the nearer of 0 and 1 is bucketed by
# its float32 bits, so by no rounding that differs between platforms. Each zone runs from one power
# of two to another, and keeps this many bits of the mantissa.
_ZONES = (-127, -25, 5), (-25, -9, 8), (-9, -1, 10)
_HALF = sum(high - low << kept for low, high, kept in _ZONES)
_BUCKETS = 2 * _HALF + 1  # the middle one holds 0.5
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_RUN = 8192  # a longer run of float32 additions to one bucket would drift


class Histogram(NamedTuple):
    """The state of `AUC`: a pytree of 0.5 MB, with the weight of each label in each bucket.

    Its fields are private. Stored states keep loading in later releases.
    """

    # Users store this, so its layout is fixed.
    leading: jax.Array  # float32[2, 31105]
    remainder: jax.Array  # what `leading` lost to rounding


def empty() -> Histogram:
    return Histogram(*(jnp.zeros((2, _BUCKETS), jnp.float32) for _ in Histogram._fields))


def bucket_of(distance: jax.Array, is_high: jax.Array) -> jax.Array:
    """Rises with the probability, which is `1 - distance` where `is_high`, and else `distance`."""
    bits = lax.bitcast_convert_type(distance.astype(jnp.float32), jnp.int32)
    steps = jnp.zeros_like(bits)
    for low, high, kept in _ZONES:
        start, stop = (power + _EXPONENT_BIAS << _MANTISSA_BITS for power in (low, high))
        steps += jnp.clip(bits, start, stop) - start >> _MANTISSA_BITS - kept
    return jnp.where(is_high, 2 * _HALF - steps, steps)


def of_batch(buckets: jax.Array, labels: jax.Array, weights: jax.Array) -> Histogram:
    """Takes three vectors. Each run of examples fills a histogram of its own."""
    count = buckets.shape[0]
    runs = jnp.zeros(((count + _RUN - 1) // _RUN, 2, _BUCKETS), weights.dtype)
    runs = runs.at[jnp.arange(count) // _RUN, labels.astype(jnp.int32), buckets].add(weights)
    return Histogram(*_totals.as_pair(runs.sum(0)))


@jax.jit
def add(a: Histogram, b: Histogram) -> Histogram:
    return Histogram(*_totals.add_pairs(a, b))


def values(histogram: Histogram) -> jax.Array:
    dtype = jnp.result_type(float)
    return histogram.leading.astype(dtype) + histogram.remainder.astype(dtype)
