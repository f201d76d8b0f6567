"""A set-associative table of keys. A key lives in one of its two *homes*, buckets of 32 rows.

An entry's position is its row. A batch's keys are `[count, 2]`, and a row of -1 means none.

A device may hold only some of the rows and keys: `shards` takes each question to its row.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .. import kernels
from .._arrays import Arrays, batch_max
from ..kernels import Shards
from ._batches import Batch
from ._keys import PADDING_WORD, hash_ids, is_padding

_WAY_BITS, _SEED = 5, 0x766F6361  # stored tables depend on these
WAYS = 2**_WAY_BITS
FEW_EMPTY = 8  # a key goes to its first home, unless that has fewer empty rows


class Buckets(NamedTuple):
    keys: jax.Array  # [2, rows], so that no restore can grow it: a bucket follows from the height
    last_seen: jax.Array  # [rows], the step


def empty(rows: int) -> Buckets:
    return Buckets(jnp.full((2, rows), PADDING_WORD), jnp.zeros(rows, jnp.uint32))


def homes_of(keys: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """Each key's two buckets, which differ unless there is only one. Padding has -1."""
    buckets, first = -(-rows // WAYS), hash_ids(keys, rows, seed=_SEED) >> _WAY_BITS
    second = first + 1 + hash_ids(keys, max(buckets - 1, 1), seed=_SEED + 1)
    return first, jnp.where(second < buckets, second, second - buckets)


def find(table: Buckets, keys: jax.Array, shards: Shards) -> jax.Array:
    def row_in(starts: jax.Array, keys: jax.Array) -> Arrays:
        return [_row_of(keys, *words_in(starts))]

    words_in, (first, second) = _windows(table.keys, shards), homes_of(keys, shards.height)
    (rows,) = shards.ask(row_in, first * WAYS, keys)
    # A key that has been found reads the last bucket next, which stays in the cache.
    (others,) = shards.ask(row_in, jnp.where(rows < 0, second * WAYS, -1), keys)
    return jnp.where(first < 0, -1, jnp.maximum(rows, others))


def seen(table: Buckets, rows: jax.Array, step: jax.Array, shards: Shards) -> Buckets:
    return Buckets(table.keys, shards.write(lambda x, i: x.at[i].set(step), table.last_seen, rows))


def insert(
    table: Buckets, batch: Batch, wanted: jax.Array, step: jax.Array
) -> tuple[Buckets, jax.Array, jax.Array]:
    """Adds the wanted keys as if one by one, in order. No key seen in this step makes way.

    Returns the table, those keys' rows, and the rows that changed hands, each named once.

    On one device they pass through a window, so the work follows their number and not the batch's.
    """
    (keys, order, _, shards), count = batch, len(wanted)
    # Wide enough for few turns, and narrow enough that few keys want one bucket at once.
    buckets = shards.own // WAYS
    size = max(32, count // 256, min(128, buckets // 2), min(count // 32, buckets // 4))
    size = count if shards.axes else min(count, size)
    queue, places = kernels.packed(wanted), lax.iota(jnp.int32, size)

    def turn(state: Any) -> Any:
        slots, entered, table, rows, fresh = state
        own = kernels.picked(keys, slots, PADDING_WORD), kernels.picked(order, slots, 0)
        table, found, taken, waits = _try(table, *own, step, shards)
        rows, fresh = rows.at[slots].set(jnp.maximum(found, taken)), fresh.at[slots].set(taken)
        staying = waits.sum(dtype=jnp.int32)
        slots = jnp.where(
            places < staying,
            kernels.picked(slots, kernels.packed(waits), count),
            kernels.picked(queue, entered + places - staying, count),
        )
        return slots, entered + size - staying, table, rows, fresh

    nothing = jnp.full_like(queue, -1)
    start = queue[:size], jnp.full_like(queue[0], size), table, nothing, nothing
    return lax.while_loop(lambda state: anywhere(state[0][0] < count, shards) > 0, turn, start)[2:]


def with_keys(table: Buckets, rows: jax.Array, keys: Any, step: jax.Array) -> Buckets:
    stored = table.keys.at[jnp.arange(2), rows[:, None]].set(keys)
    return Buckets(stored, table.last_seen.at[rows].set(step))


def anywhere(flag: jax.Array, shards: Shards) -> jax.Array:
    """1 if it is set on any device, or anywhere in a `vmap`; or else 0."""
    flag = flag.astype(jnp.int32)
    return batch_max(lax.pmax(flag, shards.axes) if shards.axes else flag)


def _try(
    table: Buckets, keys: jax.Array, order: jax.Array, step: jax.Array, shards: Shards
) -> tuple[Buckets, jax.Array, jax.Array, jax.Array]:
    """The table, the rows found, the rows taken, and which keys wait for an earlier one.

    Each key reserves both its homes, and goes ahead if no earlier key could change its choice.
    So the result does not depend on how many are tried at once, or on how many devices.
    """

    def ticket(starts: jax.Array) -> jax.Array:  # buckets that share one only cause a wait
        return jnp.where(starts < shards.own, (starts >> _WAY_BITS) % count, count)

    def probe(starts: jax.Array, keys: jax.Array) -> Arrays:
        (rows, words), ages = words_in(starts), step - stamps_in(starts)[1]
        is_own = rows >> _WAY_BITS == (shards.first + starts[:, None]) >> _WAY_BITS
        is_empty = is_own & is_padding(words[:, 0], words[:, 1])
        ages = jnp.where(is_empty, PADDING_WORD, jnp.where(is_own, ages, 0))
        stalest = jnp.where((ages > 0) & (ages == ages.max(1, keepdims=True)), rows, -1).max(1)
        room = is_empty.sum(1, jnp.int32)
        return [_row_of(keys, rows, words), stalest, room, earliest[ticket(starts)]]

    words_in, stamps_in = (_windows(x, shards) for x in table)
    starts = jnp.concatenate(homes_of(keys, shards.height)) * WAYS
    count = min(shards.own // WAYS + 1, 64 * len(keys))
    nobody, twice = jnp.full(count, kernels.MAX_HEIGHT, jnp.int32), jnp.tile(order, 2)
    earliest = shards.write(lambda x, at, order: x.at[ticket(at)].min(order), nobody, starts, twice)
    answers = shards.ask(probe, starts, jnp.tile(keys, (2, 1)))
    found, (first, second), (room, other_room), holders = (x.reshape(2, -1) for x in answers)
    is_key, holds = ~is_padding(*keys.T), holders == order
    found = jnp.where(is_key, found.max(0), -1)
    is_crowded = (first < 0) | ((room < FEW_EMPTY) & (other_room > room))
    best = jnp.where(is_key & (found < 0), jnp.where(is_crowded, second, first), -1)
    taken = jnp.where(holds[0] & (holds[1] | ~is_crowded), best, -1)
    table = shards.write(partial(with_keys, step=step), table, taken, keys)
    return table, found, taken, best != taken


def _row_of(keys: jax.Array, rows: jax.Array, words: jax.Array) -> jax.Array:
    return jnp.where((words[:, 0] == keys[:, :1]) & (words[:, 1] == keys[:, 1:]), rows, -1).max(1)


def _windows(array: jax.Array, shards: Shards) -> Any:
    """A function from where buckets start to rows that include each one's, and `array` at those."""
    own, ways = shards.own, min(WAYS, shards.own)
    # A bucket may run on into the next devices' rows.
    spare = min(WAYS - 1, shards.height - own) if own % WAYS else 0
    later = [shards.from_later(array[..., :spare], 1 + i // own) for i in range(0, spare, own)]

    def read(start: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = shards.first + (start := jnp.minimum(start, own - ways)) + lax.iota(jnp.int32, ways)
        values = lax.dynamic_slice_in_dim(array, start, ways, -1)
        if later:
            rows = jnp.append(
                rows, (shards.first + own + lax.iota(jnp.int32, spare)) % shards.height
            )
            values = jnp.concatenate([values, *later], -1)[..., : len(rows)]
        return rows, values

    return jax.vmap(read)
