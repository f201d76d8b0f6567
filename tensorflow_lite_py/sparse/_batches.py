"""Gives a batch of keys to a vocabulary's state: all of it, or to each device its own share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .. import kernels
from .._arrays import PyTree
from ._keys import PADDING_WORD, hash_ids


class Batch(NamedTuple):
    keys: jax.Array  # [count, 2]
    order: jax.Array  # each one's place in the whole batch
    times: jax.Array  # how many of the batch's keys it stands for
    shards: kernels.Shards


def by_rows(state: PyTree, axes: tuple[str, ...]) -> PyTree:
    return jax.tree.map(lambda x: jax.P(*[None, axes][2 - x.ndim :]), state)


def for_batch(function: Any, state: PyTree, table: jax.Array, keys: jax.Array) -> Any:
    """`rows, fresh, state = function(state, batch)`. `table` is one of the state's vectors."""
    ids, whole = jax.typeof(keys[..., 0]), kernels.Shards(len(table))

    def in_shares(place: kernels.Spread, state: PyTree, keys: jax.Array) -> Any:
        def on_device(state: PyTree, keys: jax.Array, order: jax.Array) -> Any:
            keys, shards = (
                keys.reshape(-1, 2),
                kernels.Shards(whole.own // place.devices, place.axes),
            )
            times = jnp.zeros(len(keys), jnp.int32).at[owners := _first_copies(keys)].add(1)
            keys = jnp.where(times[:, None] > 0, keys, PADDING_WORD)
            rows, fresh, state = function(state, Batch(keys, order.ravel(), times, shards))
            return rows[owners].reshape(order.shape), fresh.reshape(order.shape), state

        axis = place.split_axis(jax.typeof(keys[..., 0])) or 0
        specs = by_rows(state, place.axes), *[jax.P(*[None] * axis, place.axes)] * 2
        return jax.shard_map(
            on_device, mesh=place.mesh, in_specs=specs, out_specs=specs[::-1], check_vma=False
        )(state, place.placed(keys, axis), place.placed(_order(keys), axis))

    def run(place: kernels.Spread | None, state: PyTree, keys: jax.Array) -> Any:
        if place is None:
            flat = kernels.replicated(keys).reshape(-1, 2)
            batch = Batch(flat, _order(flat), jnp.ones(ids.size, jnp.int32), whole)
            *rows, new = function(jax.tree.map(kernels.unsplit, state), batch)
            rows = [_placed(x.reshape(ids.shape), keys[..., 0]) for x in rows]
            return *rows, jax.tree.map(_placed, new, state)
        if place.split_axis(ids) is not None:
            return in_shares(place, state, keys)
        *rows, state = in_shares(place, state, ~place.split(~keys, ids))  # pads with all ones
        return *(kernels.unsplit(x)[: ids.size].reshape(ids.shape) for x in rows), state

    rows, fresh, state = kernels.call_opaque(run, table, state, keys)
    if (spread := kernels.Spread.of(jax.typeof(table), ids)) and ids.size % spread.devices == 0:
        return rows, spread.split(fresh, ids), state
    return rows, kernels.unsplit(fresh).ravel(), state


def _order(keys: jax.Array) -> jax.Array:
    return jnp.arange(keys.size // 2, dtype=jnp.int32).reshape(keys.shape[:-1])


def _first_copies(keys: jax.Array) -> jax.Array:
    """So that a popular key is sent once. One whose hash clashes is merely left unmerged."""
    owners = kernels.group_ids(hash_ids(keys, kernels.MAX_HEIGHT), kernels.MAX_HEIGHT).owners
    return jnp.where((owners < len(keys)) & (keys[owners] == keys).all(1), owners, _order(keys))


def _placed(x: jax.Array, like: jax.Array) -> jax.Array:
    return jax.sharding.reshard(x, split) if (split := kernels.sharding_of(like)) else x
