"""A set-associative table of keys. A key lives in one of its two *homes*, buckets of 32 rows.

An entry's position is its row. A batch's keys are `[count, 2]`, and a row of -1 means none.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .. import kernels
from .._arrays import batch_max
from ._keys import PADDING_WORD, hash_ids, is_padding

_WAY_BITS, _SEED = 5, 0x766F6361  # stored tables depend on these
WAYS = 2**_WAY_BITS
FEW_EMPTY = 8  # a key goes to its first home, unless that has fewer empty rows


class Buckets(NamedTuple):
    keys: jax.Array  # [2, rows], so that no restore can grow it: a bucket follows from the height
    last_seen: jax.Array  # [rows], the step


def empty(rows: int) -> Buckets:
    return Buckets(jnp.full((2, rows), PADDING_WORD), jnp.zeros(rows, jnp.uint32))


def occupied(table: Buckets) -> jax.Array:
    return ~is_padding(*table.keys)


def homes_of(keys: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """Each key's two buckets, which differ unless there is only one. Padding has -1."""
    buckets, first = -(-rows // WAYS), hash_ids(keys, rows, seed=_SEED) >> _WAY_BITS
    second = first + 1 + hash_ids(keys, max(buckets - 1, 1), seed=_SEED + 1)
    return first, jnp.where(second < buckets, second, second - buckets)


def find(table: Buckets, keys: jax.Array) -> jax.Array:
    def row_in(buckets: jax.Array) -> jax.Array:
        rows, words = _windows(table.keys, buckets)
        matches = (words[:, 0] == keys[:, :1]) & (words[:, 1] == keys[:, 1:])
        return jnp.where(buckets < 0, -1, jnp.where(matches, rows, -1).max(1))

    first, second = homes_of(keys, len(table.last_seen))
    # A key that has been found reads bucket 0 next, which stays in the cache.
    return jnp.maximum(rows := row_in(first), row_in(jnp.where(rows < 0, second, -1)))


def seen(table: Buckets, rows: jax.Array, step: jax.Array) -> Buckets:
    return table._replace(last_seen=write(table.last_seen.at[rows].set, step))


def insert(
    table: Buckets, keys: jax.Array, wanted: jax.Array, step: jax.Array
) -> tuple[Buckets, jax.Array, jax.Array]:
    """Finds or adds the wanted keys. No key that has been seen in this step makes way.

    Returns the table, those keys' rows, and the rows that changed hands, each named once.

    The keys pass through a window, so that the work follows their number and not the batch's.
    """
    count, buckets = len(keys), len(table.last_seen) // WAYS
    # Wide enough for few turns, and narrow enough that few keys want one bucket at once.
    size = min(count, max(128, count // 256, min(count // 32, buckets // 4)))
    queue, places = kernels.packed(wanted), lax.iota(jnp.int32, size)

    def turn(state: Any) -> Any:
        slots, entered, table, rows, fresh = state
        table, found, taken, waits = _try(table, kernels.picked(keys, slots, PADDING_WORD), step)
        rows = write(rows.at[slots].set, jnp.maximum(found, taken))
        staying = waits.sum(dtype=jnp.int32)
        slots, fresh = (
            jnp.where(
                places < staying,
                kernels.picked(slots, kernels.packed(waits), count),
                kernels.picked(queue, entered + places - staying, count),
            ),
            write(fresh.at[slots].set, taken),
        )
        return slots, entered + size - staying, table, rows, fresh

    nothing = jnp.full_like(queue, -1)
    start = queue[:size], jnp.full_like(queue[0], size), table, nothing, nothing
    return lax.while_loop(lambda state: batch_max(state[0][0] < count), turn, start)[2:]


def remove(table: Buckets, rows: jax.Array) -> Buckets:
    return table._replace(keys=_with_keys(table.keys, rows, jnp.full((len(rows), 2), PADDING_WORD)))


def write(method: Any, values: object) -> jax.Array:
    """Calls a method of `array.at[rows]`, so that a row of -1 is skipped."""
    return method(values, mode="drop", wrap_negative_indices=False)


def _try(
    table: Buckets, keys: jax.Array, step: jax.Array
) -> tuple[Buckets, jax.Array, jax.Array, jax.Array]:
    """The table, the rows found, the rows taken, and which keys lost theirs to an earlier one."""
    found, height = find(table, keys), len(table.last_seen)
    table = seen(table, found, step)
    homes = homes_of(keys, height)
    (first, room), (second, other_room) = (_best_in(table, home, step) for home in homes)
    is_crowded = (first < 0) | ((room < FEW_EMPTY) & (other_room > room))
    best = jnp.where(found < 0, jnp.where(is_crowded, second, first), -1)
    taken = jnp.where(kernels.group_ids(best, height).ids < height, best, -1)
    table = seen(table._replace(keys=_with_keys(table.keys, taken, keys)), taken, step)
    return table, found, taken, best != taken


def _best_in(table: Buckets, buckets: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An empty row, or else the one seen longest ago; and how many are empty."""
    rows, words = _windows(table.keys, buckets)
    is_own = rows >> _WAY_BITS == buckets[:, None]
    is_empty = is_own & is_padding(words[:, 0], words[:, 1])
    ages = jnp.where(is_own, step - _windows(table.last_seen, buckets)[1], 0)
    ages = jnp.where(is_empty, PADDING_WORD, ages)
    is_stalest = (ages > 0) & (ages == ages.max(1, keepdims=True))
    return jnp.where(is_stalest, rows, -1).max(1), is_empty.sum(1, jnp.int32)


def _windows(array: jax.Array, buckets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each bucket's rows, and the array at those. A short last bucket comes after some others."""
    ways = min(WAYS, height := array.shape[-1])
    starts = jnp.clip(buckets * WAYS, 0, height - ways)
    read = jax.vmap(lambda start: lax.dynamic_slice_in_dim(array, start, ways, -1))(starts)
    return starts[:, None] + lax.iota(jnp.int32, ways), read


def _with_keys(stored: jax.Array, rows: jax.Array, keys: jax.Array) -> jax.Array:
    return write(stored.at[jnp.arange(2), rows[:, None]].set, keys)
