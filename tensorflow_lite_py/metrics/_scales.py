"""Where a score lies: its bucket, and its place in that bucket. Stored states depend on both.

They follow from the score's float32 bits, so from no rounding that differs between platforms.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

PLACE_BITS = 18  # enough to tell apart all the floats of the widest bucket
_MANTISSA_BITS = 23
_INFINITY, _ALL_BUT_SIGN = 0x7F800000, 0x7FFFFFFF


class Scale(NamedTuple):
    """Buckets that mirror each other round a middle one, which holds a single score."""

    # From either end inwards: so many powers of two, which keep so many bits of the mantissa.
    zones: tuple[tuple[int, int], ...]

    @property
    def buckets(self) -> int:
        return 2 * sum(powers << kept for powers, kept in self.zones) + 1

    def locate(self, depth: jax.Array, is_high: jax.Array) -> tuple[jax.Array, jax.Array]:
        """`depth` counts the floats between a score and the nearer end of the scale."""
        bucket, place, start = jnp.zeros_like(depth), jnp.zeros_like(depth), 0
        for powers, kept in self.zones:
            length, dropped = powers << _MANTISSA_BITS, _MANTISSA_BITS - kept
            inside = jnp.clip(depth - start, 0, length)
            bucket += inside >> dropped
            place += inside % 2**dropped << PLACE_BITS - dropped
            start += length
        return (
            jnp.where(is_high, self.buckets - 1 - bucket, bucket),
            jnp.where(is_high, 2**PLACE_BITS - 1 - place, place),
        )


PROBABILITIES = Scale(((102, 5), (16, 8), (8, 10)))  # finest from 2**-9 to 0.5
LOGITS = Scale(((122, 5), (14, 9), (119, 5)))  # finest from 2**6 to 2**-8


def locate_probabilities(scores: jax.Array, is_flipped: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Where `is_flipped`, `scores` holds the complement."""
    is_high = scores > 0.5
    depth = _bits(jnp.where(is_high, 1 - scores, scores)) & _ALL_BUT_SIGN
    return PROBABILITIES.locate(depth, is_high | is_flipped)


def locate_logits(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    bits = _bits(scores)
    return LOGITS.locate(_INFINITY - (bits & _ALL_BUT_SIGN), bits > 0)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
