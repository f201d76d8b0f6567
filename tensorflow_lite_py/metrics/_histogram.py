"""A histogram of scores for each label, with a sketch of where they lie inside its buckets.

`psum` has to merge states, so no bucket can move to where the scores are. Instead each bucket is
split into 64 parts, and so are those, three levels deep, which leaves a part for each float32. The
parts of a level share a count-min sketch: each adds its weight to three cells, and weighs at most
the least of them. A part that is heavy enough to matter stands out from the rest of its cells.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._arrays import promoting
from .._hashing import mixed
from ._scales import PLACE_BITS, Scale
from ._totals import two_sum

# Stored states depend on these, and on `_cells` and `_part_name`.
_PART_BITS, _COPIES = 6, 3
_LEVELS, _PARTS = PLACE_BITS // _PART_BITS, 2**_PART_BITS
_CELLS = 3449  # for each copy. It is prime, so the parts of one whole never share a cell.
_COLUMNS = 31105
_CLOCK = 0, -1  # a spare cell, which counts the batches

_GOLDEN = np.uint32(0x9E3779B9)  # 2**32 over the golden ratio, whose multiples spread evenly
_RUN = 8192  # a longer run of float32 additions to one cell would drift
_TRIMS = 8  # they are Newton's steps, so a few are enough
_OPENED = 256  # leaving all but so many of a level shut costs the area at most 1 / (8 * _OPENED)


class AUCState(NamedTuple):
    """The state of `AUC`: a pytree of 0.5 MB, with the weight of each label at each score.

    Its fields are private. Stored states keep loading in later releases.
    """

    # Users store this, so its layout is fixed.
    leading: jax.Array  # float32[2, buckets]
    # float32[2, 31105], the sketches. Some stored states hold only the rounding errors of `leading`
    # here. Those are too light to count, and weight that no sketch places is tied in its bucket.
    remainder: jax.Array


def empty(scale: Scale) -> AUCState:
    return AUCState(*(jnp.zeros((2, size), jnp.float32) for size in (scale.buckets, _COLUMNS)))


def of_batch(
    scale: Scale, buckets: jax.Array, places: jax.Array, labels: jax.Array, weights: jax.Array
) -> AUCState:
    """Takes four vectors. Each run of examples fills a histogram of its own."""
    count = buckets.shape[0]
    rows = jnp.arange(count) // _RUN * 2 + labels

    def tally(columns: jax.Array, size: int) -> jax.Array:
        runs = jnp.zeros(((count + _RUN - 1) // _RUN * 2, size), weights.dtype)
        return runs.at[rows, columns].add(weights).reshape(-1, 2, size).sum(0).astype(jnp.float32)

    names, sketches = buckets.astype(jnp.uint32), []
    for level in reversed(range(_LEVELS)):
        parts = ((places >> level * _PART_BITS) % _PARTS).astype(jnp.uint32)
        sketches += [tally(_cells(names, parts, copy), _CELLS) for copy in range(_COPIES)]
        names = _part_name(names, parts)
    spare = jnp.zeros((2, _COLUMNS - len(sketches) * _CELLS), jnp.float32).at[_CLOCK].set(1)
    return AUCState(tally(buckets, scale.buckets), jnp.concatenate([*sketches, spare], 1))


@jax.jit
def add(a: AUCState, b: AUCState) -> AUCState:
    """Rounds away from the nearest float as often as is fair, so no sum stalls or drifts."""
    a, b = lax.stop_gradient((a, b))
    clock = (a.remainder[_CLOCK] + b.remainder[_CLOCK]) % 2**23
    dither = (clock.astype(jnp.uint32) * _GOLDEN).astype(jnp.float32) * 2.0**-32

    def rounded_sum(x: jax.Array, y: jax.Array) -> jax.Array:
        nearest, lost = two_sum(x, y)
        # `nextafter` towards what was lost, by its bits, which is quicker.
        outwards = jnp.where((lost > 0) == (nearest > 0), np.int32(1), np.int32(-1))
        other = (nearest.view(jnp.int32) + outwards).view(jnp.float32)
        return jnp.where(abs(lost) > dither * abs(other - nearest), other, nearest)

    leading, sketches = map(rounded_sum, a, b)
    return AUCState(leading, sketches.at[_CLOCK].set(clock))


@jax.jit
@promoting()
def area(histogram: AUCState) -> jax.Array:
    """Orders the pairs in different buckets, then those in the buckets that hold the most pairs."""
    totals = histogram.leading.sum(1, keepdims=True)
    # As shares of each label's weight, so that no product can overflow.
    shares, sketches = (x / jnp.where(totals == 0, 1, totals) for x in histogram)
    sketches = sketches[:, : _LEVELS * _COPIES * _CELLS].reshape(2, _LEVELS, -1)
    names, parts = (lax.iota(jnp.uint32, size) for size in (shares.shape[1], _PARTS))
    lead = _lead(shares)
    for sketch in jnp.unstack(sketches, axis=1):
        opened = lax.top_k(shares.prod(0), _OPENED)[1]
        wholes = names[opened, None]
        cells = jnp.stack([_cells(wholes, parts, copy) + copy * _CELLS for copy in range(_COPIES)])
        shares = jax.vmap(_read, (0, 0, None))(sketch, shares[:, opened], cells)
        lead += _lead(shares)
        names, shares = _part_name(wholes, parts).ravel(), shares.reshape(2, -1)
    return jnp.where(totals.min() == 0, 0 * lead, jnp.clip((1 + lead) / 2, 0, 1))


def _part_name(wholes: jax.Array, parts: jax.Array) -> jax.Array:
    return mixed(wholes + _GOLDEN) + parts


def _cells(wholes: jax.Array, parts: jax.Array, copy: int) -> jax.Array:
    hashed = mixed(mixed(wholes) + np.uint32(copy + 1))
    first, stride = hashed % _CELLS, hashed // _CELLS % (_CELLS - 1) + 1
    return ((first + parts * stride) % _CELLS).astype(jnp.int32)


def _read(sketch: jax.Array, wholes: jax.Array, cells: jax.Array) -> jax.Array:
    """The weight of each part of each whole. `cells` is `[copies, wholes, parts]`."""
    most = jnp.clip(sketch[cells].min(0), 0, wholes[:, None])
    # A part that could hold its whole does, as when scores are equal. Several such are only noise.
    holds_all = most >= 0.9999 * wholes[:, None]
    most = jnp.where(holds_all.sum(1, keepdims=True) > holds_all, 0, most)

    def refined(_: int, parts: jax.Array) -> jax.Array:
        """What one part explains of a cell is no longer read as another's."""
        a, b, c = sketch.at[cells].subtract(parts)[cells]
        missing = jnp.clip(a, jnp.minimum(b, c), jnp.maximum(b, c))  # their median
        return _trimmed(jnp.clip(parts + missing, 0, most), wholes)

    return lax.fori_loop(0, 2, refined, _trimmed(most, wholes))


def _trimmed(parts: jax.Array, wholes: jax.Array) -> jax.Array:
    """Takes the same off every part, as far as it has any, until they add up to the whole."""

    def trim(_: int, parts: jax.Array) -> jax.Array:
        excess = jnp.maximum(parts.sum(1) - wholes, 0) / jnp.maximum((parts > 0).sum(1), 1)
        return jnp.maximum(parts - excess[:, None], 0)

    return lax.fori_loop(0, _TRIMS, trim, parts)


def _lead(shares: jax.Array) -> jax.Array:
    """The pairs along the last axis whose positive is later, less those in which it is earlier."""
    negatives, positives = shares
    up_to = negatives.cumsum(-1)
    return (positives * (2 * up_to - negatives - up_to[..., -1:])).sum()
