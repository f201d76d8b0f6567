"""Draws until there are enough distinct ids, and counts the draws that were repeats."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import kernels
from .._arrays import vary_alike
from ._distributions import Distribution
from ._draws import fraction, random_words

_LEAST_LIMIT_OF_A_ROUND = 4096


def draw_distinct(
    distribution: Distribution, key: jax.Array, count: int
) -> tuple[jax.Array, jax.Array]:
    """The ids in the order in which they first came, and the number of repeats, as a float.

    Both methods give the same distribution. The last ids may take any number of tries, so where
    those could outnumber the range, one pass over the range is made instead.
    """
    tries = float((1 / distribution.tail(np.arange(count))).sum())  # expected, at worst
    if tries > distribution.size:
        return _by_race(distribution, key, count)
    enough = math.ceil(tries + 3 * math.sqrt(max(tries - count, 0)))
    limit = max(4 * count, _LEAST_LIMIT_OF_A_ROUND)
    return _by_rejection(distribution, key, count, min(enough, limit))


def _by_rejection(
    distribution: Distribution, key: jax.Array, count: int, per_round: int
) -> tuple[jax.Array, jax.Array]:
    padding = distribution.size

    def one_round(state: list[jax.Array]) -> list[jax.Array]:
        rounds, ids, found, repeats = state
        drawn = distribution.draw(jax.random.fold_in(key, rounds), per_round)
        is_new = kernels.group_ids(jnp.concatenate([ids, drawn]), padding).ids[count:] != padding
        totals = found + jnp.cumsum(is_new, dtype=jnp.int32)
        # The slot at the end takes the draws that are not kept, or checkify would report them.
        slots = jnp.where(is_new, jnp.minimum(totals - 1, count), count)
        ids = jnp.pad(ids, (0, 1)).at[slots].set(drawn)[:count]
        repeats += jnp.sum(~is_new & (totals < count), dtype="f")
        return [rounds + 1, ids, totals[-1], repeats]

    start = jnp.uint32(0), jnp.full(count, padding, jnp.int32), jnp.int32(0), jnp.float32(0)
    varying = vary_alike(*start, key, *jax.tree.leaves(distribution))[: len(start)]
    _, ids, _, repeats = lax.while_loop(lambda state: state[2] < count, one_round, varying)
    return ids, repeats


def _by_race(distribution: Distribution, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Each id first comes after an exponential wait, at the rate of its probability."""
    size = distribution.size
    chances = fraction(*random_words(key, 2, size + count))
    shares = distribution.probability(lax.iota(jnp.int32, size))
    ids = lax.top_k(shares / -jnp.log1p(-chances[:size]), count)[1]
    # Before each new id, the repeats are geometric. Both masses are summed from their own terms,
    # because one minus the other would round to nothing.
    picked = shares[ids]
    seen = jnp.cumsum(picked)[:-1]
    unseen = shares.at[ids].set(0).sum() + lax.cumsum(picked, reverse=True)[1:]
    log_seen = jnp.where(seen < 0.5, jnp.log(seen), jnp.log1p(-jnp.minimum(unseen, 0.75)))
    return ids, jnp.floor(jnp.log(chances[size + 1 :]) / log_seen).sum()
