"""Turns random 32-bit words into ids. Integers do it, as float32 cannot reach every large id."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .. import kernels

_COLUMN = 2**32  # the mass in one column of an alias table


def random_words(key: jax.Array, each: int, count: int) -> jax.Array:
    return jax.random.bits(key, (each, count), jnp.uint32)


def below(limit: ArrayLike, high: jax.Array, low: jax.Array) -> jax.Array:
    """Uniform in `[0, limit)`. `jax.random.randint` is not, for large limits: it uses one word."""
    limit = jnp.asarray(limit, jnp.uint32)
    rest = high * limit
    carries = rest + _high_word(low, limit) < rest
    return _high_word(high, limit).astype(jnp.int32) + carries.astype(jnp.int32)


def _high_word(a: jax.Array, b: jax.Array) -> jax.Array:
    """Of the 64-bit product. On JAX 0.10, `lax.mulhi` does not compile for a mesh."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a_high * b_low + ((a_low * b_low) >> 16)
    return a_high * b_high + (middle >> 16) + ((a_low * b_high + (middle & 0xFFFF)) >> 16)


def fraction(high: jax.Array, low: jax.Array) -> jax.Array:
    """Uniform in `(0, 1)`, with all of float32's precision near 0."""
    scaled = high.astype(jnp.float32) + (low.astype(jnp.float32) + 0.5) * 2.0**-32
    return jnp.minimum(scaled * 2.0**-32, 1 - 2.0**-24)


def read(table: ArrayLike, ids: jax.Array) -> jax.Array:
    """`table[ids]`, also where the ids are split over a mesh."""
    return kernels.look_up(jnp.asarray(table), ids, "clip")


class AliasTable(NamedTuple):
    """Walker's method: pick a column, then toss a coin between its own id and its alias."""

    thresholds: ArrayLike  # a coin under this keeps the column's own id
    aliases: ArrayLike

    @classmethod
    def of(cls, probabilities: np.ndarray) -> Self:
        """Light ids are filled up in order by heavy ones, which running totals find at once."""
        masses = _whole_masses(probabilities)
        light, heavy = np.flatnonzero(masses < _COLUMN), np.flatnonzero(masses >= _COLUMN)
        needed = np.append(0, np.cumsum(_COLUMN - masses[light]))
        spare = np.cumsum(masses[heavy] - _COLUMN)
        aliases = np.arange(len(masses), dtype=np.int32)
        aliases[light] = heavy[np.searchsorted(spare, needed[:-1], "right")]
        # A heavy id fills its last column whole, and the next heavy id makes up what that cost it.
        overdrawn = needed[np.searchsorted(needed, spare)] - spare
        short = np.flatnonzero(overdrawn)
        aliases[heavy[short]] = heavy[short + 1]
        masses[heavy] = _COLUMN - overdrawn
        return cls(masses.clip(max=_COLUMN - 1).astype(np.uint32), aliases)

    def draw(self, high: jax.Array, low: jax.Array, coin: jax.Array) -> jax.Array:
        column = below(np.size(self.aliases), high, low)
        return jnp.where(coin < read(self.thresholds, column), column, read(self.aliases, column))


def _whole_masses(probabilities: np.ndarray) -> np.ndarray:
    """Integers that fill the columns exactly, so rounding gives no mass to an id that has none."""
    total = len(probabilities) * _COLUMN
    masses = (probabilities * total).astype(np.int64)
    masses[np.flatnonzero(probabilities)[: max(total - int(masses.sum()), 0)]] += 1
    masses[masses.argmax()] += total - int(masses.sum())
    return masses
