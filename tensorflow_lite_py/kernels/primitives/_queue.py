"""Lines slots up by the device that they are to be sent to."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ._ids import pad_out_of_range
from ._kernel import Kernel

_SLOTS_PER_BLOCK = 64


class Queues(NamedTuple):
    """One queue for each device, end to end. Slots keep their order, and the last may not fit."""

    slots: jax.Array  # in each place; the slot count where it is empty
    places: jax.Array  # of each slot; the place count where it has none


def queue(homes: jax.Array, devices: int, capacity: int) -> Queues:
    """A slot whose home is not in `[0, devices)` goes nowhere."""
    return Queues(*queue_p(homes, devices=devices, capacity=capacity))


def packed(is_wanted: jax.Array) -> jax.Array:
    """The wanted slots, in order, and then the slot count."""
    return queue(jnp.where(is_wanted, jnp.int32(0), 1), 1, len(is_wanted)).slots


def _queue(homes: jax.Array, devices: int, capacity: int) -> list[jax.Array]:
    slots, count = lax.iota(jnp.int32, len(homes)), devices * capacity
    homes = pad_out_of_range(homes, devices)
    ranks = _earlier_with_same_home(homes, devices)
    fits = (homes < devices) & (ranks < capacity)
    places = jnp.where(fits, homes * capacity + ranks, count)
    empty, unique = jnp.full(count, len(homes), jnp.int32), jnp.where(fits, places, count + slots)
    return [empty.at[unique].set(slots, mode="drop", unique_indices=True), places]


def _earlier_with_same_home(homes: jax.Array, devices: int) -> jax.Array:
    """Counts in blocks. A sort would do, but takes seconds to compile for a GPU."""
    if devices == 1:
        return jnp.cumsum(homes == 0, dtype=jnp.int32) - 1
    blocks = jnp.pad(homes, (0, -len(homes) % _SLOTS_PER_BLOCK)).reshape(-1, _SLOTS_PER_BLOCK)
    within = jnp.tril(blocks[:, :, None] == blocks[:, None], -1).sum(2, jnp.int32)
    where = lax.broadcasted_iota(jnp.int32, blocks.shape, 0), blocks
    counts = jnp.zeros((len(blocks), devices + 1), jnp.int32).at[where].add(1)
    return (within + (counts.cumsum(0) - counts)[where]).ravel()[: len(homes)]


queue_p = Kernel("queue", _queue, is_job=True)
