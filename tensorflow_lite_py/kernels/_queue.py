"""Lines slots up by the device that they are to be sent to."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ._primitive import Kernel


class Queues(NamedTuple):
    """One queue for each device, end to end. Slots keep their order, and the last may not fit."""

    slots: jax.Array  # in each place; the slot count where it is empty
    places: jax.Array  # of each slot; the place count where it has none


def queue(homes: jax.Array, devices: int, capacity: int) -> Queues:
    """A slot whose home is not in `[0, devices)` goes nowhere."""
    return Queues(*queue_p(homes, devices=devices, capacity=capacity))


def _queue(homes: jax.Array, devices: int, capacity: int) -> list[jax.Array]:
    slots, count = lax.iota(jnp.int32, len(homes)), devices * capacity
    homes, origins = lax.sort((homes, slots), num_keys=1, is_stable=True)
    ranks = slots - lax.cummax(jnp.where(homes != jnp.roll(homes, 1), slots, 0))
    fits = (homes >= 0) & (homes < devices) & (ranks < capacity)
    places = jnp.where(fits, homes * capacity + ranks, count)
    empty = jnp.full(count, len(homes), jnp.int32)
    unique = jnp.where(fits, places, count + slots)
    return [
        empty.at[unique].set(origins, mode="drop", unique_indices=True),
        jnp.zeros_like(places).at[origins].set(places, unique_indices=True),
    ]


queue_p = Kernel("queue", _queue)
