"""Lookups and sums on one device of a mesh. This runs inside `shard_map`.

As a rule, a distinct id goes to its home, in rounds. But among a few devices, if a bag's ids share
one row, it takes fewer bytes and no rounds to show each to *all* of them.
"""

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ..._arrays import Arrays
from ..fusion._launch import Item, Jobs
from ..primitives._ids import in_range, in_shard
from ..primitives._lookups import look_up, sum_bags, sum_bags_p
from ..primitives._merge import Term, group_ids, sum_rows, terms_of
from ..primitives._rows import take_rows, zero_padding
from ..primitives._sharding import MeshAxes
from ._exchange import RemoteCall, add_across, gather_from_all, group_at_homes, run_at_homes, swap
from ._merge import capacity
from ._segments import segments_p

Operands = Sequence[Arrays]


def suits_all(rows: int, slots: int, devices: int) -> bool:
    """Whether `rows` for every device is at most twice a round's bytes, which take more copying."""
    return rows <= 2 * capacity(slots, devices)


class ShardRead(NamedTuple):
    shard: jax.Array
    height: int
    ids: jax.Array
    is_bag: bool
    weights: jax.Array | None

    @classmethod
    def of(cls, job: ClosedJaxpr, operands: Arrays) -> "ShardRead":
        (shard, ids, *weights), height, eqn = operands, job.in_avals[0].shape[0], job.eqns[-1]
        ids = ids if eqn.params.get("mode", "fill") == "fill" else jnp.clip(ids, 0, height - 1)
        shard = lax.optimization_barrier(shard)  # tells the lowering that it is in memory
        return cls(shard, height, ids, eqn.primitive is sum_bags_p, next(iter(weights), None))

    def read(self, rows: jax.Array, places: jax.Array) -> jax.Array:
        """The same lookup among other rows. A wrong id stays wrong."""
        places = jnp.where(in_range(self.ids, self.height + 1), places, -1)
        return sum_bags(rows, places, self.weights) if self.is_bag else look_up(rows, places)

    def share(self, axes: MeshAxes, ids: jax.Array, weights: jax.Array | None) -> jax.Array:
        """What this device's rows give for those ids."""
        mine = in_shard(ids, len(self.shard), axes)
        return self._replace(ids=ids, weights=weights).read(self.shard, mine)


def read_whole(jobs: Jobs, operands: Operands, axes: MeshAxes) -> list[Arrays]:
    """The table is whole on every device."""
    return [[x.read(x.shard, x.ids)] for x in map(ShardRead.of, jobs, operands)]


def read_from_homes(jobs: Jobs, operands: Operands, axes: MeshAxes) -> list[Arrays]:
    def fetch(shard: jax.Array, ids: jax.Array, *_: Arrays) -> tuple[Arrays, Arrays]:
        return [], [zero_padding(ids, take_rows(shard, ids), len(shard))]

    lookups, calls, places = list(map(ShardRead.of, jobs, operands)), [], []
    for x in lookups:
        distinct, owners = group_ids(x.ids.ravel(), x.height)
        room = capacity(len(distinct), lax.axis_size(axes))
        calls.append(RemoteCall(partial(fetch, x.shard), distinct, x.height, room, []))
        places.append(owners.reshape(x.ids.shape))
    fetched = (rows for _, (rows,) in run_at_homes(calls, axes))
    return [[x] for x in map(ShardRead.read, lookups, fetched, places)]


def read_from_all(jobs: Jobs, operands: Operands, axes: MeshAxes) -> list[Arrays]:
    """For bags."""
    lookups = list(map(ShardRead.of, jobs, operands))
    everyones = gather_from_all([(x.ids, x.weights) for x in lookups], axes)
    shares = swap([x.share(axes, *own) for x, own in zip(lookups, everyones, strict=True)], axes)
    return [[reduce(jnp.add, jnp.split(x, lax.axis_size(axes)))] for x in shares]


def group_split(jobs: Jobs, operands: Operands, axes: MeshAxes) -> list[Arrays]:
    heights = [job.eqns[-1].params["height"] for job in jobs]
    return list(map(wanted, jobs, group_at_homes([ids for (ids,) in operands], heights, axes)))


def group_whole(jobs: Jobs, operands: Operands, axes: MeshAxes) -> list[Arrays]:
    """Row `i` gets slot `i`, if any device has looked it up."""
    heights = [job.eqns[-1].params["height"] for job in jobs]
    marks = [
        jnp.zeros(height, jnp.int32).at[ids].set(1, mode="drop")
        for height, (ids,) in zip(heights, operands, strict=True)
    ]
    groups = [
        [jnp.where(total > 0, lax.iota(jnp.int32, len(total)), len(total)), ids]
        for total, (ids,) in zip(add_across(marks, axes), operands, strict=True)
    ]
    return list(map(wanted, jobs, groups))


def wanted(job: ClosedJaxpr, results: Sequence[Item]) -> Sequence[Item]:
    """A job loses any result that is not used."""
    made = dict(zip(job.eqns[-1].outvars, results, strict=True))
    return [made[var] for var in job.jaxpr.outvars]


class Sum(NamedTuple):
    owners: jax.Array
    terms: list[Term]
    sums: int  # on all devices

    @classmethod
    def of(cls, job: ClosedJaxpr, operands: Arrays, eqn: JaxprEqn | None = None) -> "Sum":
        given, eqn = dict(zip(job.jaxpr.invars, operands, strict=True)), eqn or job.eqns[-1]
        arrays = [given[var] for var in eqn.invars]
        if eqn.primitive is segments_p:
            return cls(arrays[1], [Term(arrays[0])], eqn.params["count"])
        return cls(arrays[0], terms_of(arrays[1:], eqn.params["layout"]), eqn.params["count"])


def sum_at_homes(jobs: Jobs, operands: Operands, axes: MeshAxes) -> list[Arrays]:
    def add(owners: jax.Array, totals: Arrays, rows: Arrays) -> tuple[Arrays, Arrays]:
        return [totals[0] + sum_rows(owners, [Term(rows[0])], len(totals[0]))], []

    calls, devices = [], lax.axis_size(axes)
    for job, (owners, terms, count) in zip(jobs, map(Sum.of, jobs, operands), strict=True):
        distinct, local_owners = group_ids(owners, count)
        sums = sum_rows(local_owners, terms, len(owners))
        nothing = jnp.zeros_like(sums, shape=(count // devices, *sums.shape[1:]))
        # As a rule, a segment's slots are on its home already.
        sent = len(nothing) if job.eqns[-1].primitive is segments_p else len(owners)
        calls.append(RemoteCall(add, distinct, count, capacity(sent, devices), [nothing], [sums]))
    return [totals for totals, _ in run_at_homes(calls, axes)]


def sum_from_all(jobs: Jobs, operands: Operands, axes: MeshAxes) -> list[Arrays]:
    def add(x: Sum, owners: Arrays, terms: list[Term]) -> Arrays:
        count = x.sums // lax.axis_size(axes)
        return [sum_rows(in_shard(lax.concatenate(owners, 0), count, axes), terms, count)]

    sums = list(map(Sum.of, jobs, operands))
    owners = [lax.split(x.owners, [len(t.rows) * t.repeats for t in x.terms]) for x in sums]
    return list(map(add, sums, *gather_from_all((owners, [x.terms for x in sums]), axes)))


def sum_whole(jobs: Jobs, operands: Operands, axes: MeshAxes) -> list[Arrays]:
    return add_across([[sum_rows(*x)] for x in map(Sum.of, jobs, operands)], axes)
