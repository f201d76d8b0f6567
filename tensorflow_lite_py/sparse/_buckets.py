"""A set-associative table of keys: a key lives in one small bucket, whose stalest key makes way.

An entry's position is its row. Keys are `[count, 2]`, and a row of -1 means none.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import kernels
from .._arrays import vary_alike
from ._keys import PADDING_WORD, hash_ids, is_padding

# Stored tables depend on these. Three quarters full, buckets of 32 turn away 0.5% of keys.
_WAYS, _SEED = 32, 0x766F6361
_OLDEST = 2**31 // _WAYS - 2  # so that an age and a way fit in one number


class Buckets(NamedTuple):
    keys: jax.Array  # [2, rows], so that no restore can grow it: a bucket follows from the height
    last_seen: jax.Array  # [rows], the step


class Probe(NamedTuple):
    """What each key's bucket holds."""

    keys: jax.Array
    bucket: jax.Array
    start: jax.Array  # of the window that was read. The last bucket may be only the end of it.
    is_empty: jax.Array
    rows: jax.Array


def empty(rows: int) -> Buckets:
    return Buckets(jnp.full((2, rows), PADDING_WORD), jnp.zeros(rows, jnp.uint32))


def find(table: Buckets, keys: jax.Array) -> Probe:
    height = len(table.last_seen)
    bucket, ways = hash_ids(keys, height, seed=_SEED) // _WAYS, min(_WAYS, height)
    start = jnp.clip(bucket * _WAYS, 0, height - ways)
    high, low = jnp.unstack(_windows(table.keys, start), axis=1)
    matches = (high == keys[:, :1]) & (low == keys[:, 1:])
    way = jnp.where(matches, lax.iota(jnp.int32, ways), -1).max(1)
    rows = jnp.where((bucket >= 0) & (way >= 0), start + way, -1)
    return Probe(keys, bucket, start, is_padding(high, low), rows)


def insert(
    table: Buckets, probe: Probe, wanted: jax.Array, step: jax.Array
) -> tuple[Buckets, jax.Array, jax.Array]:
    """Marks the keys found as seen, and adds the wanted others where no key of this batch is.

    Returns the table, every key's row, and the rows that changed hands, each named once.
    """
    height = len(table.last_seen)
    last_seen = written(table.last_seen, distinct(probe.rows, height), step)
    ways = lax.broadcasted_iota(jnp.int32, probe.is_empty.shape, 1)
    ages = jnp.minimum(step - _windows(last_seen, probe.start), np.uint32(_OLDEST - 1))
    ages = jnp.where(probe.is_empty, _OLDEST, ages.astype(jnp.int32))
    in_bucket = probe.start[:, None] + ways >= probe.bucket[:, None] * _WAYS
    staleness = jnp.where(in_bucket & (ages > 0), ages * _WAYS + ways, -1)
    taken = _take_stalest(probe, staleness, wanted & (probe.rows < 0) & (probe.bucket >= 0), height)
    fresh = distinct(taken, height)
    table = Buckets(_with_keys(table.keys, fresh, probe.keys), written(last_seen, fresh, step))
    return table, jnp.maximum(probe.rows, taken), fresh


def remove(table: Buckets, rows: jax.Array) -> Buckets:
    """`rows` are distinct."""
    nothing = jnp.full((len(rows), 2), PADDING_WORD)
    return table._replace(keys=_with_keys(table.keys, rows, nothing))


def distinct(rows: jax.Array, height: int) -> jax.Array:
    firsts = kernels.group_ids(rows, height).ids
    return jnp.where(firsts < height, firsts, -1)


def written(column: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """`rows` are distinct."""
    rows = kernels.pad_out_of_range(rows, len(column))
    return kernels.set_rows(column, rows, jnp.broadcast_to(values, rows.shape))


def _take_stalest(probe: Probe, staleness: jax.Array, waiting: jax.Array, height: int) -> jax.Array:
    """In each turn, each bucket's first waiting key takes its next stalest entry."""
    buckets = -(-height // _WAYS)

    def turn(state: list[jax.Array]) -> list[jax.Array]:
        waiting, last, rows = state
        best = jnp.where(staleness < last[:, None], staleness, -1).max(1)
        first = kernels.group_ids(jnp.where(waiting, probe.bucket, buckets), buckets).owners
        takes = waiting & (best >= 0) & (kernels.take_rows(probe.keys, first) == probe.keys).all(1)
        rows = jnp.where(takes, probe.start + best % _WAYS, rows)
        return [waiting & (best >= 0) & ~takes, best, rows]

    nothing = jnp.full_like(probe.rows, -1)
    unlimited = jnp.full_like(nothing, jnp.iinfo(jnp.int32).max)
    start = vary_alike(waiting, unlimited, nothing, staleness)[:3]
    return lax.while_loop(lambda state: state[0].any(), turn, start)[2]


def _windows(array: jax.Array, starts: jax.Array) -> jax.Array:
    ways = min(_WAYS, array.shape[-1])
    return jax.vmap(lambda start: lax.dynamic_slice_in_dim(array, start, ways, -1))(starts)


def _with_keys(stored: jax.Array, rows: jax.Array, keys: jax.Array) -> jax.Array:
    words = jnp.concatenate([rows, jnp.where(rows < 0, -1, rows + stored.shape[1])])
    return written(stored.ravel(), words, keys.T.ravel()).reshape(stored.shape)
