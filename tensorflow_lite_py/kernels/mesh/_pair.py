"""Work on a table that is split over just two devices. This runs inside `shard_map`.

Each device shows the other all its slots, and skips those that are not its own. So there are no
rounds, whatever the skew, and an update is the same one pass over its rows as on one device.
"""

import jax
import jax.numpy as jnp
from jax import lax

from ..._arrays import Arrays
from ..fusion._launch import Jobs
from ..fusion._program import RowProgram
from ..primitives._ids import in_shard, per_row
from ..primitives._merge import Term, group_ids, sum_rows
from ..primitives._sharding import MeshAxes
from ._exchange import among_all, trade
from ._merge import homes_of
from ._programs import run_locally
from ._rows import Operands, ShardRead, Sum, wanted


def read(jobs: Jobs, operands: Operands, axes: MeshAxes) -> list[Arrays]:
    def combine(x: ShardRead, theirs: jax.Array) -> Arrays:
        own = x.share(axes, x.ids, x.weights)
        is_here = x.ids // len(x.shard) == lax.axis_index(axes)
        return [own + theirs if x.is_bag else jnp.where(per_row(is_here, own), own, theirs)]

    lookups = list(map(ShardRead.of, jobs, operands))
    requests = trade([(x.ids, x.weights) for x in lookups], axes)
    replies = trade([x.share(axes, *own) for x, own in zip(lookups, requests, strict=True)], axes)
    return list(map(combine, lookups, replies))


def group(jobs: Jobs, operands: Operands, axes: MeshAxes) -> list[Arrays]:
    results, here = [], lax.axis_index(axes)
    for job, (own,), (theirs,) in zip(jobs, operands, trade(operands, axes), strict=True):
        ids, height = jnp.concatenate([own, theirs]), job.eqns[-1].params["height"]
        ids, owners = group_ids(jnp.where(homes_of(ids, height, 2) == here, ids, height), height)
        owners = among_all(owners, here, 2).reshape(2, -1).T
        results.append(wanted(job, [ids, owners, jnp.asarray(True)]))
    return results


def run_programs(jobs: Jobs, operands: Operands, axes: MeshAxes) -> list[Arrays]:
    """Those on merged slots, which are at home. Only the terms of their sums travel."""

    def add(x: Sum, theirs: list[Term]) -> jax.Array:
        owners = in_shard(x.owners.T.ravel(), x.sums // 2, axes)
        return sum_rows(owners, [*x.terms, *theirs], x.sums // 2)

    def run(x: RowProgram, operands: Arrays, sums: list[Sum], theirs: list[list[Term]]) -> Arrays:
        given = dict(zip(x.job.jaxpr.invars, operands, strict=True))
        own = [in_shard(a, x.height // 2, axes) if var is x.ids else a for var, a in given.items()]
        return run_locally(x.job, own, x.height // 2, list(map(add, sums, theirs)))

    programs = [x for x in map(RowProgram.of, jobs) if x]
    pairs = zip(programs, operands, strict=True)
    sums = [[Sum.of(x.job, own, eqn) for eqn in x.sums] for x, own in pairs]
    theirs = trade([[x.terms for x in own] for own in sums], axes)
    return list(map(run, programs, operands, sums, theirs))
