"""Merges duplicate ids with static shapes.

The first slot that holds an id *owns* it: the owner receives the sum, and the others become
padding. Every method below finds the same owners, so the choice never shows in a result.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tensorflow_lite_py._arrays import widen
from tensorflow_lite_py._tuned import tuned
from tensorflow_lite_py.sparse import _cpu
from tensorflow_lite_py.sparse._rows import IN_BOUNDS, take_rows, zero_padding
from tensorflow_lite_py.sparse._sharding import replicated

_PAIRWISE_SLOTS = 64
_BUCKETS_PER_SLOT = 8


class Groups(NamedTuple):
    ids: jax.Array  # each distinct id in its owner's slot, and padding elsewhere
    owners: jax.Array  # for each slot, the slot that owns its id


@partial(jax.jit, static_argnames="height")
def group_ids(ids: jax.Array, height: int) -> Groups:
    """Groups int32 ids in `[0, height]`, in time and memory that do not follow `height`."""
    if len(ids) == 0:
        return Groups(ids, ids)
    ids = replicated(ids)
    if len(ids) <= _PAIRWISE_SLOTS:
        owners = jnp.where(ids[:, None] == ids[None], _slots(ids)[None], len(ids)).min(axis=1)
    elif height < _BUCKETS_PER_SLOT * len(ids):
        owners = _first_in_bucket(ids, _slots(ids), height + 1)
    else:
        plain = partial(lax.platform_dependent, cpu=owners_by_hashing, default=owners_by_sorting)
        owners = tuned(plain, _cpu.owners_by_probing, ids)
    return Groups(jnp.where(owners == _slots(ids), ids, height), owners)


@partial(jax.jit, static_argnames=("slots", "height"))
def sum_into_owners(
    ids: jax.Array, values: jax.Array, owners: jax.Array, slots: int, height: int
) -> jax.Array:
    """Sums each id's values into its owner's slot, in at least float32."""
    values = zero_padding(ids, widen(replicated(values)), height)
    sums = jnp.zeros_like(values, shape=(slots, *values.shape[1:]))
    return sums.at[owners].add(values, **IN_BOUNDS)


@partial(jax.jit, static_argnames="height")
def sum_duplicates(ids: jax.Array, values: jax.Array, owners: jax.Array, height: int) -> jax.Array:
    """`sum_into_owners`, where `owners` groups these very slots."""
    plain = partial(sum_into_owners, slots=len(ids), height=height)
    if len(ids) <= _cpu.MERGE_CHUNK:
        return plain(ids, values, owners)

    def on_cpu(ids: jax.Array, values: jax.Array, owners: jax.Array) -> jax.Array:
        return _cpu.sum_duplicates(widen(values), jnp.where(ids < height, owners, len(ids)))

    return tuned(plain, on_cpu, ids, values, owners)


def merge(ids: jax.Array, values: jax.Array, height: int) -> tuple[jax.Array, jax.Array]:
    groups = group_ids(ids, height)
    return groups.ids, sum_duplicates(ids, values, groups.owners, height)


def read_sums(ids: jax.Array, values: jax.Array, wanted: jax.Array, height: int) -> jax.Array:
    """The rows `wanted` of the dense array that `ids` and `values` stand for."""
    owners = group_ids(jnp.concatenate([ids, wanted]), height).owners
    sums = sum_into_owners(ids, values, owners[: len(ids)], len(owners), height)
    return take_rows(sums, owners[len(ids) :])


def owners_by_hashing(ids: jax.Array) -> jax.Array:
    """XLA's CPU sort is slow, so slots race for hash buckets instead.

    The winner of a bucket owns every slot with its id. Ids that lost to another id race again
    under a new hash; about three rounds settle them all. Unlike probing, this can be batched
    and split over devices.
    """
    bits = min((_BUCKETS_PER_SLOT * len(ids) - 1).bit_length(), 30)
    unsettled = len(ids)

    def race(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        multiplier, owners = state
        buckets = (ids.astype(jnp.uint32) * multiplier >> (32 - bits)).astype(jnp.int32)
        racing = owners == unsettled
        winners = _first_in_bucket(buckets, jnp.where(racing, _slots(ids), unsettled), 2**bits)
        owners = jnp.where(racing & (take_rows(ids, winners) == ids), winners, owners)
        return multiplier * jnp.uint32(0x2C1B3C6D), owners

    start = jnp.uint32(0x9E3779B1), jnp.full_like(ids, unsettled)
    return lax.while_loop(lambda state: (state[1] == unsettled).any(), race, start)[1]


def owners_by_sorting(ids: jax.Array) -> jax.Array:
    in_order, origins = lax.sort((ids, _slots(ids)), num_keys=1, is_stable=True)
    run_starts = lax.cummax(jnp.where(in_order != jnp.roll(in_order, 1), _slots(ids), 0))
    return jnp.zeros_like(ids).at[origins].set(origins[run_starts], unique_indices=True)


def _slots(ids: jax.Array) -> jax.Array:
    return lax.iota(jnp.int32, len(ids))


def _first_in_bucket(buckets: jax.Array, slots: jax.Array, count: int) -> jax.Array:
    empty = jnp.full(count, len(slots), jnp.int32)
    firsts = empty.at[buckets].min(slots, **IN_BOUNDS)
    return take_rows(firsts, buckets)
