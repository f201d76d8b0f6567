"""What one device does to work on rows that others hold. All of this runs inside `shard_map`.

Shapes are static, so a round has a fixed capacity for each pair of devices, and what does not fit
waits for the next round. So skew costs time, and never drops an id. Every table shares each round.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._arrays import Arrays, PyTree
from ._fusion import fuse
from ._ids import in_range, pad_out_of_range
from ._merge import Groups, group_ids
from ._queue import Queues, queue
from ._rows import picked, set_rows, take_rows
from ._sharding import MeshAxes
from ._spread_merge import capacity


class Errand(NamedTuple):
    """Work that has to be done where its rows are.

    `run(ids, tables, rows)` gets ids into one shard, with a row of each of `rows` for each. It
    gives the new tables, and its answers, which have a row for each id.
    """

    run: Callable[[jax.Array, Arrays, Arrays], tuple[Arrays, Arrays]]
    ids: jax.Array
    height: int  # of the whole table
    capacity: int  # of a round, for each other device
    tables: Arrays
    rows: Arrays = ()


def swap(tree: PyTree, axes: MeshAxes) -> PyTree:
    """Sends each device its equal share of every array, by one collective for each dtype."""
    devices = lax.axis_size(axes)
    return _packed(tree, devices, lambda x: lax.all_to_all(x, axes, 0, 0))


def gather_from_all(tree: PyTree, axes: MeshAxes) -> PyTree:
    """Every device's arrays, end to end."""
    return _packed(tree, 1, lambda x: lax.all_gather(x, axes, tiled=True))


def add_across(tree: PyTree, axes: MeshAxes) -> PyTree:
    return _packed(tree, 1, lambda x: lax.psum(x, axes))


def run_at_homes(errands: Sequence[Errand], axes: MeshAxes) -> list[tuple[Arrays, Arrays]]:
    """Each errand's new tables and answers. A device's own rows come first, and are not sent."""
    devices, here = lax.axis_size(axes), lax.axis_index(axes)
    results, waiting = [], []
    for run, ids, height, _, tables, rows in errands:
        homes, in_shard = divmod(pad_out_of_range(ids, height), shard := height // devices)
        results.append(run(jnp.where(homes == here, in_shard, shard), tables, rows))
        waiting.append(jnp.where(homes == here, devices, homes))

    @fuse
    def one_round(state: PyTree) -> PyTree:
        _, waiting, results = state
        queues = [
            queue(homes, devices, x.capacity) for homes, x in zip(waiting, errands, strict=True)
        ]
        waiting = [_left(*pair, devices) for pair in zip(waiting, queues, strict=True)]
        requests = [_request(x, own.slots, devices) for x, own in zip(errands, queues, strict=True)]
        more, requests = _swap_with_flags(_any_left(waiting, devices).any(), requests, axes)
        done = [
            errand.run(ids, tables, rows)
            for errand, (ids, rows), (tables, _) in zip(errands, requests, results, strict=True)
        ]
        replies = swap([answers for _, answers in done], axes)
        results = [
            (tables, [set_rows(old, own.slots, new) for old, new in zip(olds, news, strict=True)])
            for (tables, _), (_, olds), news, own in zip(
                done, results, replies, queues, strict=True
            )
        ]
        return more, waiting, results

    needed = ~jnp.stack([_are_all_home(x.ids, x.height) for x in errands]).all()
    return lax.while_loop(lambda state: state[0], one_round, (needed, waiting, results))[2]


def group_at_homes(ids: Arrays, heights: Sequence[int], axes: MeshAxes) -> list[Groups]:
    """The fast form of `group_spread`, for tables that are split."""
    devices, here = lax.axis_size(axes), lax.axis_index(axes)
    local = list(map(group_ids, ids, heights))
    queues, full, requests = [], [], []
    for (distinct, _), height in zip(local, heights, strict=True):
        homes, room = distinct // (height // devices), capacity(len(distinct), devices)
        queues.append(queue(homes, devices, room))
        requests.append(picked(distinct, queues[-1].slots, height))
        # A full queue counts too, so that the last slot is free for the mark.
        full.append((requests[-1].reshape(devices, room)[:, -1] < height).any())
    overflows, requests = _swap_with_flags(jnp.stack(full), requests, axes)
    at_home = list(map(group_ids, requests, heights))
    replies = swap([_among_all(x.owners, here, devices) for x in at_home], axes)

    waiting = [jnp.where(a, x.ids, h) for a, x, h in zip(overflows, local, heights, strict=True)]
    elected = _elect(waiting, heights, overflows.any(), axes)
    results = []
    for i, height in enumerate(heights):
        (distinct, owners), room = local[i], len(replies[i])
        is_elected = elected[i] == here * room + lax.iota(jnp.int32, len(distinct))
        kept = jnp.where(is_elected, distinct, height)
        kept = jnp.pad(kept, (0, room - len(kept)), constant_values=height)
        owner = picked(replies[i], queues[i].places, devices * room)
        merged = jnp.where(overflows[i], kept, _marked_all_home(at_home[i].ids, height))
        owner = jnp.where(overflows[i], elected[i], owner)
        results.append(Groups(merged, picked(owner, owners, devices * room)))
    return results


def _elect(ids: Arrays, heights: Sequence[int], needed: jax.Array, axes: MeshAxes) -> Arrays:
    """For each of a device's distinct ids, one slot, among all devices', that holds it too.

    Its home chooses, so has to see all its copies at once. Ids are sent in rising order, so a home
    has seen all copies of those up to the least that ends a queue. The rest are sent again.
    """
    devices, here = lax.axis_size(axes), lax.axis_index(axes)
    rooms = [devices * capacity(len(x), devices) for x in ids]

    def request(ids: jax.Array, height: int, room: int) -> tuple[PyTree, jax.Array]:
        in_order, origins = lax.sort((ids, lax.iota(jnp.int32, len(ids))), num_keys=1)
        sent = queue(in_order // (height // devices), devices, room // devices).slots
        slots = picked(origins, sent, len(ids))
        return (picked(ids, slots, height), here * room + slots), slots

    def reply(request: PyTree, height: int, room: int) -> jax.Array:
        # Each home prefers another device, or the first would own every popular id.
        turn = here * (room // devices)
        ids, slots = (jnp.roll(x, -turn) for x in request)
        chosen = picked(slots, group_ids(ids, height).owners, devices * room)
        is_complete = ids <= ids.reshape(devices, -1)[:, -1].min()
        return jnp.roll(jnp.where(is_complete, chosen, devices * room), turn)

    @fuse
    def one_round(state: PyTree) -> PyTree:
        _, waiting, elected = state
        requests, sent = zip(*map(request, waiting, heights, rooms), strict=True)
        replies = swap(list(map(reply, swap(requests, axes), heights, rooms)), axes)
        elected = list(map(set_rows, elected, sent, replies))
        waiting = [
            jnp.where(chosen < devices * room, height, own)
            for chosen, own, height, room in zip(elected, waiting, heights, rooms, strict=True)
        ]
        left = jnp.stack([(x < h).any() for x, h in zip(waiting, heights, strict=True)]).any()
        return lax.psum(left.astype(jnp.int32), axes) > 0, waiting, elected

    nobody = [jnp.full_like(x, devices * room) for x, room in zip(ids, rooms, strict=True)]
    return lax.while_loop(lambda state: state[0], one_round, (needed, ids, nobody))[2]


def _marked_all_home(ids: jax.Array, height: int) -> jax.Array:
    """Tells every later kernel, with no collective, that no device needs a round.

    All devices must agree. So no other ids that reach `run_at_homes` may be above the height.
    """
    return jnp.where(lax.iota(jnp.int32, len(ids)) == len(ids) - 1, height + 1, ids)


def _are_all_home(ids: jax.Array, height: int) -> jax.Array:
    return ids[-1] == height + 1


def _among_all(slots: jax.Array, here: jax.Array, devices: int) -> jax.Array:
    count = len(slots)
    return jnp.where(in_range(slots, count), here * count + slots, devices * count)


def _request(errand: Errand, slots: jax.Array, devices: int) -> tuple[jax.Array, Arrays]:
    shard = errand.height // devices
    return picked(errand.ids % shard, slots, shard), [take_rows(x, slots) for x in errand.rows]


def _left(homes: jax.Array, queues: Queues, devices: int) -> jax.Array:
    return jnp.where(queues.places < len(queues.slots), devices, homes)


def _any_left(waiting: Arrays, devices: int) -> jax.Array:
    return jnp.stack([(homes < devices).any() for homes in waiting])


def _swap_with_flags(flags: jax.Array, tree: PyTree, axes: MeshAxes) -> tuple[jax.Array, PyTree]:
    """Also finds which flags any device has set. They travel with the ids."""
    copies = lax.broadcast(flags.astype(jnp.int32), [lax.axis_size(axes)])
    copies, tree = swap((copies, tree), axes)
    return copies.any(0), tree


def _packed(tree: PyTree, shares: int, collective: Callable[[jax.Array], jax.Array]) -> PyTree:
    leaves, structure = jax.tree.flatten(tree)
    by_dtype = defaultdict(list)
    for i, x in enumerate(leaves):
        by_dtype[x.dtype].append(i)
    for indices in by_dtype.values():
        parts = [leaves[i].reshape(shares, leaves[i].size // shares) for i in indices]
        moved = lax.split(collective(lax.concatenate(parts, 1)), [x.shape[1] for x in parts], 1)
        for i, x in zip(indices, moved, strict=True):
            leaves[i] = x.reshape(len(x) * len(leaves[i]) // shares, *leaves[i].shape[1:])
    return jax.tree.unflatten(structure, leaves)
