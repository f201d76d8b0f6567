"""Where an axis of `length` elements is cut into `count` cells: drawn from a key, or from seeds.

Boundaries run from 0 to `length`, and every gap is `length // count` or one more.
"""

import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

_WORD = 2**32


def drawn_boundaries(
    key: jax.Array, lengths: tuple[int, ...], counts: tuple[int, ...], pseudo_random: bool
) -> tuple[jax.Array, ...]:
    """Boundaries for each axis with the distribution of TensorFlow's, in integer arithmetic."""
    # One draw serves both axes: the generator takes longer to compile than the pool.
    words = jax.random.bits(key, (len(counts), max(counts)), jnp.uint32)
    recipe = _drawn_pseudo_random if pseudo_random else _drawn_random
    return tuple(map(recipe, words, lengths, counts))


def _drawn_random(words: jax.Array, length: int, count: int) -> jax.Array:
    narrow, extra = divmod(length, count)
    widths = narrow + (jnp.arange(count) < extra).astype(jnp.int32)
    # In JAX 0.10, argsort and sort_key_val forget that their keys vary under shard_map.
    _, widths = jax.lax.sort((words[:count], widths), num_keys=1)
    return jnp.cumulative_sum(widths, dtype=jnp.int32, include_initial=True)


def _drawn_pseudo_random(words: jax.Array, length: int, count: int) -> jax.Array:
    # TensorFlow's ceil(length / count · (i + u)) − 1 equals (length·i + shift) // count for
    # shift = floor(length·u), and its range for u makes that shift uniform below `shifts`.
    extra = length % count
    shifts = min(2 * count - extra, count + extra)
    shift = (words[0] % shifts).astype(jnp.int32)
    whole, part = np.divmod(length * np.arange(1, count, dtype=np.int64), count)
    inner = whole.astype(np.int32) + (part.astype(np.int32) + shift) // count
    return jnp.pad(inner, 1, constant_values=(0, length))


@functools.lru_cache(maxsize=256)
def seeded_boundaries(
    seed: int, seed2: int, lengths: tuple[int, ...], counts: tuple[int, ...], pseudo_random: bool
) -> tuple[np.ndarray, ...]:
    """TensorFlow's own boundaries for each axis in turn, worked out on the host."""
    blocks = _philox_blocks(seed, seed2)
    recipe = _seeded_pseudo_random if pseudo_random else _seeded_random
    return tuple(
        np.array(recipe(blocks, length, count), np.int32)
        for length, count in zip(lengths, counts, strict=True)
    )


def _seeded_random(blocks: Iterator[tuple[int, ...]], length: int, count: int) -> list[int]:
    narrow, extra = divmod(length, count)
    widths = [narrow + 1] * extra + [narrow] * (count - extra)
    words = [word for block in itertools.islice(blocks, -(-count // 4)) for word in block]
    for i in range(count - 1):
        j = i + words[i] % (count - i)
        widths[i], widths[j] = widths[j], widths[i]
    return list(itertools.accumulate(widths, initial=0))


def _seeded_pseudo_random(blocks: Iterator[tuple[int, ...]], length: int, count: int) -> list[int]:
    # The order of the float64 operations is TensorFlow's, so that they round alike.
    high, low, *_ = next(blocks)
    uniform = (high % 2**20 * _WORD + low) / 2**52
    narrow, ratio = length // count, length / count
    u = uniform * min((narrow + 2) / ratio - 1, (length + 1 - narrow) / ratio - (count - 1))
    return [0, *(np.ceil(ratio * (np.arange(1, count) + u)) - 1), length]


def _philox_blocks(seed: int, seed2: int) -> Iterator[tuple[int, ...]]:
    """The Philox 4×32-10 stream, four words at a time, seeded as TensorFlow seeds it."""
    for block in itertools.count():
        k1, k0 = divmod(seed % _WORD**2, _WORD)
        c1, c0 = divmod(block, _WORD)
        c3, c2 = divmod(seed2 % _WORD**2, _WORD)
        for _ in range(10):
            p_high, p_low = divmod(0xD2511F53 * c0, _WORD)
            q_high, q_low = divmod(0xCD9E8D57 * c2, _WORD)
            c0, c1, c2, c3 = q_high ^ c1 ^ k0, q_low, p_high ^ c3 ^ k1, p_low
            k0, k1 = (k0 + 0x9E3779B9) % _WORD, (k1 + 0xBB67AE85) % _WORD
        yield c0, c1, c2, c3
