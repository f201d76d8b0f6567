"""Merges duplicate ids among slots that are split over devices.

If the table is split too, each id's sum goes to its *home*, the device that holds its row, so that
the update needs no further exchange. Each device then has some more slots than before. If one is
home to too many, each sum stays with one of the devices that looked the id up instead.

In a pair of devices, each has room for all the slots, so every sum is at home. A slot's entry among
the owners is then two: its own, and that of the slot in its place on the other device.

If the table is whole on every device, it has few rows, and each of them gets a slot.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp

from ..._arrays import Arrays
from ..primitives._kernel import Kernel
from ..primitives._merge import (
    Groups,
    Summing,
    Term,
    TermLayout,
    group_ids,
    layout_of,
    sum_rows,
    terms_of,
)
from ..primitives._rows import picked
from ..primitives._sharding import on_mesh, replicated, split_like, unsplit
from ._spread import Spread, joined_values


def capacity(slots: int, devices: int) -> int:
    """How many of a device's slots go to each other device in one round.

    An even share, an eighth more for uneven homes, and five standard deviations more for chance.
    """
    share = slots / devices
    return min(slots, math.ceil(1.125 * share + 5 * math.sqrt(share)) + 4)


def homes_of(ids: jax.Array, height: int, devices: int) -> jax.Array:
    """Under automatic axes, the table may be split over fewer devices, and not divide over all."""
    return jnp.where(ids < height, ids // -(-height // devices), devices)


def group_spread(
    ids: jax.Array, height: int, spread: Spread | None
) -> tuple[Groups, Spread | None]:
    """`group_ids`, and how the distinct ids are spread."""
    if spread is None:
        return group_ids(ids, height), None
    distinct, owners, *at_home = group_spread_p(ids, height=height, place=spread.place)
    merged = replace(spread, merged_from=ids, at_home=next(iter(at_home), None))
    return Groups(distinct, owners), merged


def sum_spread(
    owners: jax.Array, terms: Sequence[Term], count: int, spread: Spread | None
) -> jax.Array:
    """`sum_rows`, where `spread` is that of the owners and the terms."""
    if spread is None:
        return sum_rows(owners, jax.tree.map(replicated, terms), count)
    params = {"layout": layout_of(terms), "count": count, "place": spread.place}
    kernel = sum_pair_p if spread.is_pair else sum_spread_p
    return kernel(owners, *jax.tree.leaves(terms), **params)[0]


def gather_spread(
    ids: jax.Array, rows: jax.Array, height: int, spread: Spread
) -> tuple[jax.Array, jax.Array]:
    """The slots that one device would have, in the same order, whole on every device."""
    if spread.merged_from is None:
        return spread.in_order(ids), spread.in_order(rows)
    wanted = group_ids(spread.in_order(spread.merged_from), height).ids
    owners = group_ids(jnp.concatenate([unsplit(ids), wanted]), height).owners
    return wanted, picked(unsplit(rows), owners[len(ids) :], 0)


def shown_slots(ids: jax.Array, rows: jax.Array, height: int, spread: Spread) -> Arrays:
    """The same slots. Those of a split table are split too, so they can leave a `scan` as such."""
    stay = spread.has_homes and spread.slots % spread.devices == 0
    if stay and spread.merged_from is None and spread.is_even:
        return [spread.split_in_order(ids), spread.split_in_order(rows)]
    return [spread.placed(x) if stay else x for x in gather_spread(ids, rows, height, spread)]


def _group(ids: jax.Array, height: int, place: Spread) -> list[jax.Array]:
    if not place.has_homes:
        rows = jnp.arange(height, dtype=jnp.int32)
        counts = sum_rows(unsplit(ids), [Term(jnp.ones(len(ids), jnp.float32))], height)
        return [jnp.where(counts > 0, rows, height), ids]
    devices, own = place.devices, len(ids) // place.devices
    distinct, owners = group_ids(ids, height)
    if place.is_pair:
        homes = homes_of(distinct, height, 2)
        distinct = jnp.stack([jnp.where(homes == home, distinct, height) for home in range(2)])
        owners += picked(homes, owners, 1) * len(ids)
        owners = jnp.stack([owners, jnp.roll(owners, own)], 1)
    else:
        room = devices * capacity(own, devices)
        spare = [(0, 0), (0, room - own)]
        distinct = jnp.pad(distinct.reshape(devices, own), spare, constant_values=height)
        owners = owners // own * room + owners % own
    at_home = on_mesh(jnp.asarray(place.is_pair), place.mesh)
    return [split_like(distinct.ravel(), ids), split_like(owners, ids), at_home]


def _sum(
    owners: jax.Array, *operands: jax.Array, layout: TermLayout, count: int, place: Spread
) -> list[jax.Array]:
    values = joined_values(terms_of(operands, layout), place)
    if not place.has_homes:
        return [sum_rows(unsplit(owners), [Term(unsplit(values))], count)]
    whole = replicated(owners)
    if place.is_pair:  # only a slot's home need know its owner
        whole = jnp.minimum(whole[:, 0], jnp.roll(whole[:, 1], len(whole) // 2))
    return [place.placed(sum_rows(whole, [Term(replicated(values))], count))]


group_spread_p = Kernel("group_spread", _group, is_job=True)
sum_spread_p = Kernel("sum_spread", _sum, is_job=True)
sum_pair_p = Summing("sum_pair", _sum, is_job=True)
