"""What one device does to work on rows that others hold. All of this runs inside `shard_map`.

Shapes are static, so a round has a fixed capacity for each pair of devices, and what does not fit
waits for the next round. So skew costs time, and never drops an id. Every table shares each round.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..._arrays import Arrays, PyTree
from ..fusion._partition import fuse
from ..primitives._ids import in_range, pad_out_of_range
from ..primitives._merge import group_ids
from ..primitives._queue import Queues, queue
from ..primitives._rows import picked, set_rows, take_rows
from ..primitives._sharding import MeshAxes
from ._merge import capacity, homes_of


class RemoteCall(NamedTuple):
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
    at_home: jax.Array | None = None  # whether every device is known to hold only its own ids


def swap(tree: PyTree, axes: MeshAxes) -> PyTree:
    """Sends each device its equal share of every array."""
    return _packed(tree, lax.axis_size(axes), lambda x: lax.all_to_all(x, axes, 0, 0))


def trade(tree: PyTree, axes: MeshAxes) -> PyTree:
    """The other device's arrays, of a pair. Unlike a ring, this copies nothing that stays here."""
    return _packed(tree, 1, lambda x: lax.ppermute(x, axes, [(0, 1), (1, 0)]))


def gather_from_all(tree: PyTree, axes: MeshAxes) -> PyTree:
    """Every device's arrays, end to end."""
    return _packed(tree, 1, lambda x: lax.all_gather(x, axes, tiled=True))


def add_across(tree: PyTree, axes: MeshAxes) -> PyTree:
    return _packed(tree, 1, lambda x: lax.psum(x, axes), adds=True)


def run_at_homes(calls: Sequence[RemoteCall], axes: MeshAxes) -> list[tuple[Arrays, Arrays]]:
    """Each call's new tables and answers. A device's own rows come first, and are not sent."""
    devices, here = lax.axis_size(axes), lax.axis_index(axes)
    results, waiting = [], []
    for run, ids, height, _, tables, rows, _ in calls:
        homes, in_shard = divmod(pad_out_of_range(ids, height), shard := height // devices)
        results.append(run(jnp.where(homes == here, in_shard, shard), tables, rows))
        waiting.append(jnp.where(homes == here, devices, homes))

    @fuse
    def one_round(state: PyTree) -> PyTree:
        _, waiting, results = state
        queues = [queue(own, devices, x.capacity) for own, x in zip(waiting, calls, strict=True)]
        waiting = [_left(*pair, devices) for pair in zip(waiting, queues, strict=True)]
        requests = [_request(x, own.slots, devices) for x, own in zip(calls, queues, strict=True)]
        more, requests = _swap_with_flags(_any_left(waiting, devices).any(), requests, axes)
        done = [
            call.run(ids, tables, rows)
            for call, (ids, rows), (tables, _) in zip(calls, requests, results, strict=True)
        ]
        replies = swap([answers for _, answers in done], axes)
        results = [
            (tables, [set_rows(old, own.slots, new) for old, new in zip(olds, news, strict=True)])
            for (tables, _), (_, olds), news, own in zip(
                done, results, replies, queues, strict=True
            )
        ]
        return more, waiting, results

    needed = ~jnp.array([x.at_home is not None and x.at_home for x in calls]).all()
    return lax.while_loop(lambda state: state[0], one_round, (needed, waiting, results))[2]


def group_at_homes(ids: Arrays, heights: Sequence[int], axes: MeshAxes) -> list[Arrays]:
    """The fast form of `group_spread_p`, for tables that are split."""
    devices, here = lax.axis_size(axes), lax.axis_index(axes)
    local = list(map(group_ids, ids, heights))
    queues, flags, requests = [], [], []
    for (distinct, _), height in zip(local, heights, strict=True):
        homes, room = homes_of(distinct, height, devices), capacity(len(distinct), devices)
        queues.append(queue(homes, devices, room))
        requests.append(picked(distinct, queues[-1].slots, height))
        waiting = [_left(homes, queues[-1], devices), jnp.where(homes == here, devices, homes)]
        flags.append(_any_left(waiting, devices))
    # Ids that are all at home already, as after an earlier merge, overflow but need no election.
    (overflows, have_strays), requests = _swap_with_flags(jnp.stack(flags, 1), requests, axes)
    at_home = list(map(group_ids, requests, heights))
    replies = swap([among_all(x.owners, here, devices) for x in at_home], axes)

    waiting = [jnp.where(a, x.ids, h) for a, x, h in zip(overflows, local, heights, strict=True)]
    elected = _elect(waiting, heights, (overflows & have_strays).any(), axes)
    results: list[Arrays] = []
    for i, height in enumerate(heights):
        (distinct, owners), room = local[i], len(replies[i])
        own = here * room + lax.iota(jnp.int32, len(distinct))
        chosen = jnp.where(have_strays[i], elected[i], own)
        kept = jnp.where(chosen == own, distinct, height)
        kept = jnp.pad(kept, (0, room - len(kept)), constant_values=height)
        owner = picked(replies[i], queues[i].places, devices * room)
        merged = jnp.where(overflows[i], kept, at_home[i].ids)
        owner = jnp.where(overflows[i], chosen, owner)
        is_at_home = ~(overflows[i] & have_strays[i]) & (height % devices == 0)
        results.append([merged, picked(owner, owners, devices * room), is_at_home])
    return results


def _elect(ids: Arrays, heights: Sequence[int], needed: jax.Array, axes: MeshAxes) -> Arrays:
    """Picks one slot to own each id, among all the devices that hold it.

    The id's home picks, and has to see every device's copy in the same round. So devices send their
    ids in rising order. If the queues that reach a home end at 40, 70 and 55, it has all copies of
    the ids up to 40, and answers for those. The others are sent again in the next round.
    """
    devices, here = lax.axis_size(axes), lax.axis_index(axes)
    rooms = [devices * capacity(len(x), devices) for x in ids]

    def request(ids: jax.Array, height: int, room: int) -> tuple[PyTree, jax.Array]:
        in_order, origins = lax.sort((ids, lax.iota(jnp.int32, len(ids))), num_keys=1)
        sent = queue(homes_of(in_order, height, devices), devices, room // devices).slots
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


def among_all(slots: jax.Array, here: jax.Array, devices: int) -> jax.Array:
    """A device's slot numbers as those of all the devices' slots."""
    count = len(slots)
    return jnp.where(in_range(slots, count), here * count + slots, devices * count)


def _request(call: RemoteCall, slots: jax.Array, devices: int) -> tuple[jax.Array, Arrays]:
    shard = call.height // devices
    return picked(call.ids % shard, slots, shard), [take_rows(x, slots) for x in call.rows]


def _left(homes: jax.Array, queues: Queues, devices: int) -> jax.Array:
    return jnp.where(queues.places < len(queues.slots), devices, homes)


def _any_left(waiting: Arrays, devices: int) -> jax.Array:
    return jnp.stack([(homes < devices).any() for homes in waiting])


def _swap_with_flags(flags: jax.Array, tree: PyTree, axes: MeshAxes) -> tuple[jax.Array, PyTree]:
    """Also finds which flags any device has set. They travel with the ids."""
    copies = lax.broadcast(flags.astype(jnp.int32), [lax.axis_size(axes)])
    copies, tree = swap((copies, tree), axes)
    return copies.any(0), tree


def _packed(
    tree: PyTree, shares: int, collective: Callable[..., Any], adds: bool = False
) -> PyTree:
    """One message for each dtype. Unless they are to be added, floats travel with ids, as bits."""
    given, structure = jax.tree.flatten(tree)
    as_bits = not adds and any(x.dtype == jnp.int32 for x in given)
    leaves = [x.view(jnp.int32) if as_bits and x.dtype == jnp.float32 else x for x in given]
    by_dtype = defaultdict(list)
    for i, x in enumerate(leaves):
        by_dtype[x.dtype].append(i)
    for indices in by_dtype.values():
        parts = [leaves[i].reshape(shares, leaves[i].size // shares) for i in indices]
        moved = lax.split(collective(lax.concatenate(parts, 1)), [x.shape[1] for x in parts], 1)
        for i, x in zip(indices, moved, strict=True):
            leaves[i] = x.reshape(len(x) * len(leaves[i]) // shares, *leaves[i].shape[1:])
    return jax.tree.unflatten(structure, map(lambda x, y: x.view(y.dtype), leaves, given))
