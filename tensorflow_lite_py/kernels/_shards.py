"""The kernels' form on a mesh with explicit axes: each device works on its own slots and rows.

A launch becomes one `shard_map` for each set of axes, in which its jobs share their exchanges, and
the kernels take their one-device forms. A job that does not fit here is left to XLA to partition.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var, jaxpr_as_fun
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from .._arrays import Arrays
from .._jaxprs import avals_of, in_aval, out_aval, walk
from ._exchange import Errand, add_across, group_at_homes, run_at_homes
from ._fusion import fuse
from ._ids import in_range
from ._launch import Jobs, with_operands
from ._lookups import bags_of, look_up, look_up_p, sum_bags, sum_bags_p
from ._merge import Term, group_ids, sum_rows, sum_rows_p, terms_of
from ._rows import WRITES, take_rows, take_rows_p, zero_padding, zero_padding_p
from ._sharding import MeshAxes, axes_of, row_axes
from ._slotwise import slot_operands
from ._spread import split_slots, unsplit_slots
from ._spread_merge import capacity, group_spread_p, sum_spread_p

# Runs all the jobs of one kind on one device: (jobs, their operands, axes) to their results.
Runner = Callable[..., Sequence[Arrays]]


class Plan(NamedTuple):
    runner: Runner
    mesh: AbstractMesh
    axes: MeshAxes
    inputs: Sequence[P]
    outputs: Sequence[P]
    ids: ShapedArray | None = None  # a lookup's, whose shape the slots do not have


def plan(job: ClosedJaxpr) -> Plan | None:
    eqn, first = job.eqns[-1], job.in_avals[0]
    mesh = next((x.sharding.mesh for x in job.in_avals if not x.sharding.mesh.empty), None)
    sizes = [size for x in (*job.in_avals, *job.out_avals) for size in x.shape]
    if not (mesh and mesh.are_all_axes_explicit and all(isinstance(n, int) and n for n in sizes)):
        return None
    inputs, outputs = ([x.sharding.spec for x in avals] for avals in (job.in_avals, job.out_avals))
    if eqn.primitive in (group_spread_p, sum_spread_p):
        runners = (_group, _mark_rows) if eqn.primitive is group_spread_p else (_sum, _sum_whole)
        return Plan(runners[not eqn.params["has_homes"]], mesh, row_axes(first), inputs, outputs)
    if not any(map(axes_of, job.in_avals)):
        return Plan(_as_they_are, mesh, (), inputs, outputs)
    if eqn.primitive in (look_up_p, sum_bags_p):
        return _plan_lookup(job, mesh)
    roles = _roles(job)
    if not (roles and (axes := row_axes(*avals_of([roles.ids])))):
        return None
    if any(row_axes(table) != axes for table in avals_of(roles.tables)):
        return None
    split = {roles.ids, *roles.tables, *roles.rows}
    inputs = [P(axes) if var in split else P() for var in job.jaxpr.invars]
    runner = _programs if roles.tables else _as_they_are
    return Plan(runner, mesh, axes, inputs, [P(axes)] * len(job.out_avals))


def _plan_lookup(job: ClosedJaxpr, mesh: AbstractMesh) -> Plan | None:
    if (eqn := job.eqns[-1]).invars != job.jaxpr.invars:
        return None
    table, ids, *weights = job.in_avals
    ids = bags_of(ids) if eqn.primitive is sum_bags_p else ids
    homes = row_axes(table)
    if not axes_of(ids) or (axes_of(table) and not homes):
        return None
    axes = homes or axes_of(ids)
    inputs = [P(homes or None), *[P(axes)] * (1 + len(weights))]
    return Plan(_read if homes else _as_they_are, mesh, axes, inputs, [P(axes)], ids)


def run(jobs: Jobs, plans: Sequence[Plan | None], arrays: Arrays) -> list[jax.Array]:
    operands = [own for _, own in with_operands(jobs, arrays)]
    results: dict[int, Arrays] = {}
    together: dict[tuple[Runner, AbstractMesh, MeshAxes], dict[int, Plan]] = defaultdict(dict)
    for i, own in enumerate(plans):
        if own is None:
            results[i] = jaxpr_as_fun(jobs[i])(*operands[i])
        else:
            together[own.runner, own.mesh, own.axes][i] = own
    for (runner, mesh, axes), group in together.items():
        made = jax.shard_map(
            fuse(partial(runner, [jobs[i] for i in group], axes=axes)),
            mesh=mesh,
            in_specs=([list(x.inputs) for x in group.values()],),
            out_specs=[list(x.outputs) for x in group.values()],
            check_vma=False,
        )([_placed(operands[i], own) for i, own in group.items()])
        for (i, own), outputs in zip(group.items(), made, strict=True):
            outputs = [unsplit_slots(x, own.ids) for x in outputs] if own.ids else outputs
            specs = [aval.sharding.spec for aval in jobs[i].out_avals]
            results[i] = _resharded(outputs, specs, mesh)
    return [x for i in range(len(jobs)) for x in results[i]]


def _placed(arrays: Arrays, plan: Plan) -> Arrays:
    if plan.ids:
        table, *by_slot = arrays
        arrays = [table, *(split_slots(x, plan.ids, plan.mesh, plan.axes) for x in by_slot)]
    return _resharded(arrays, plan.inputs, plan.mesh)


def _resharded(arrays: Arrays, specs: Sequence[P], mesh: AbstractMesh) -> Arrays:
    pairs = zip(arrays, specs, strict=True)
    return [jax.sharding.reshard(x, NamedSharding(mesh, spec)) for x, spec in pairs]


def _as_they_are(jobs: Jobs, operands: Sequence[Arrays], axes: MeshAxes) -> list[Arrays]:
    """Jobs that need no other device."""
    return [_run_locally(job, own) for job, own in zip(jobs, operands, strict=True)]


def _read(jobs: Jobs, operands: Sequence[Arrays], axes: MeshAxes) -> list[Arrays]:
    """Fetches each distinct row once, and then looks up among those."""

    def fetch(
        ids: jax.Array, tables: Arrays, _: Arrays, *, shard: jax.Array
    ) -> tuple[Arrays, Arrays]:
        return [], [zero_padding(ids, take_rows(shard, ids), len(shard))]

    errands, places = [], []
    for job, (shard, ids, *_) in zip(jobs, operands, strict=True):
        height = job.in_avals[0].shape[0]
        if job.eqns[-1].params.get("mode", "fill") != "fill":
            ids = jnp.clip(ids, 0, height - 1)
        distinct, owners = group_ids(ids.ravel(), height)
        errands.append(
            Errand(
                partial(fetch, shard=shard),
                distinct,
                height,
                capacity(len(distinct), lax.axis_size(axes)),
                [],
            )
        )
        places.append(jnp.where(in_range(ids, height + 1), owners.reshape(ids.shape), -1))
    fetched = [rows for _, (rows,) in run_at_homes(errands, axes)]
    return [
        [
            look_up(rows, own)
            if job.eqns[-1].primitive is look_up_p
            else sum_bags(rows, own, weights[0] if weights else None)
        ]
        for job, rows, own, (_, _, *weights) in zip(jobs, fetched, places, operands, strict=True)
    ]


def _group(jobs: Jobs, operands: Sequence[Arrays], axes: MeshAxes) -> list[Arrays]:
    heights = [job.eqns[-1].params["height"] for job in jobs]
    return list(map(list, group_at_homes([ids for (ids,) in operands], heights, axes)))


def _mark_rows(jobs: Jobs, operands: Sequence[Arrays], axes: MeshAxes) -> list[Arrays]:
    counts = [
        sum_rows(ids, [Term(jnp.ones(len(ids), jnp.float32))], job.eqns[-1].params["height"])
        for job, (ids,) in zip(jobs, operands, strict=True)
    ]
    return [
        [jnp.where(total > 0, lax.iota(jnp.int32, len(total)), len(total)), ids]
        for total, (ids,) in zip(add_across(counts, axes), operands, strict=True)
    ]


def _owners_and_terms(job: ClosedJaxpr, operands: Arrays) -> tuple[jax.Array, list[Term]]:
    given = dict(zip(job.jaxpr.invars, operands, strict=True))
    owners, *rest = (given[var] for var in job.eqns[-1].invars)
    return owners, terms_of(rest, job.eqns[-1].params["layout"])


def _sum(jobs: Jobs, operands: Sequence[Arrays], axes: MeshAxes) -> list[Arrays]:
    """Each device sums its own duplicates, and sends those sums to their owners."""

    def add(owners: jax.Array, totals: Arrays, rows: Arrays) -> tuple[Arrays, Arrays]:
        return [totals[0] + sum_rows(owners, [Term(rows[0])], len(totals[0]))], []

    errands = []
    for job, own in zip(jobs, operands, strict=True):
        (owners, terms), count = _owners_and_terms(job, own), job.eqns[-1].params["count"]
        distinct, local_owners = group_ids(owners, count)
        sums = sum_rows(local_owners, terms, len(owners))
        nothing = jnp.zeros_like(sums, shape=(count // lax.axis_size(axes), *sums.shape[1:]))
        errands.append(
            Errand(add, distinct, count, len(nothing) // lax.axis_size(axes), [nothing], [sums])
        )
    return [totals for totals, _ in run_at_homes(errands, axes)]


def _sum_whole(jobs: Jobs, operands: Sequence[Arrays], axes: MeshAxes) -> list[Arrays]:
    sums = [
        [sum_rows(*_owners_and_terms(job, own), job.eqns[-1].params["count"])]
        for job, own in zip(jobs, operands, strict=True)
    ]
    return add_across(sums, axes)


class _Roles(NamedTuple):
    """A program's operands. All slots share any other."""

    ids: Var
    height: int
    tables: list[Var]
    rows: list[Var]  # which have a row for each slot
    written: dict[Var, Var]  # each new table, by the old one


def _roles(job: ClosedJaxpr) -> _Roles | None:
    ids, rows, shared = {}, set(), set()
    tables: dict[Any, None] = {}
    written: dict[Any, Var] = {}
    for eqn in job.eqns:
        if eqn.primitive in (take_rows_p, *WRITES):
            table, own, *by_slot = eqn.invars
            ids[own], tables[table] = in_aval(eqn).shape[0], None
            written |= {table: eqn.outvars[0]} if by_slot else {}
        elif eqn.primitive is zero_padding_p:
            own, *by_slot = eqn.invars
            ids[own] = eqn.params["height"]
        elif eqn.primitive is not sum_rows_p and (flags := slot_operands(eqn)):
            atoms = [
                (x, flag) for x, flag in zip(eqn.invars, flags, strict=True) if isinstance(x, Var)
            ]
            by_slot = [x for x, flag in atoms if flag]
            shared |= {x for x, flag in atoms if not flag}
        else:
            return None
        rows |= set(by_slot)
    if len(ids) != 1 or shared & rows or (rows | shared) & tables.keys():
        return None
    ((own, height),) = ids.items()
    return _Roles(own, height, list(tables), [x for x in job.jaxpr.invars if x in rows], written)


def _programs(jobs: Jobs, operands: Sequence[Arrays], axes: MeshAxes) -> list[Arrays]:
    """Sends a program's slots to their homes, where it runs as it does on one device."""

    def errand(job: ClosedJaxpr, roles: _Roles, operands: Arrays) -> Errand:
        given = dict(zip(job.jaxpr.invars, operands, strict=True))

        def run(ids: jax.Array, tables: Arrays, rows: Arrays) -> tuple[Arrays, Arrays]:
            own = dict(
                zip([roles.ids, *roles.written, *roles.rows], [ids, *tables, *rows], strict=True)
            )
            results = _run_locally(job, list((given | own).values()), len(given[roles.tables[0]]))
            made = dict(zip(job.jaxpr.outvars, results, strict=True))
            return [made.pop(var) for var in roles.written.values()], list(made.values())

        tables, rows = ([given[var] for var in own] for own in (roles.written, roles.rows))
        share = -(-len(ids := given[roles.ids]) // lax.axis_size(axes))  # merged slots have spares
        return Errand(run, ids, roles.height, share, tables, rows)

    roles = [x for x in map(_roles, jobs) if x]
    results: list[Arrays] = []
    done = run_at_homes(list(map(errand, jobs, roles, operands)), axes)
    for job, own, (tables, answers) in zip(jobs, roles, done, strict=True):
        made, supply = dict(zip(own.written.values(), tables, strict=True)), iter(answers)
        results.append([made[var] if var in made else next(supply) for var in job.jaxpr.outvars])
    return results


def _run_locally(job: ClosedJaxpr, operands: Arrays, height: int | None = None) -> Arrays:
    """The job on other numbers of slots and rows than it was traced for, and with no shardings."""
    roles = _roles(job)
    slots = len(operands[job.jaxpr.invars.index(roles.ids)]) if roles else None

    def step(eqn: JaxprEqn, xs: list[Any]) -> Arrays:
        op, params, aval = eqn.primitive, eqn.params, out_aval(eqn)
        shape = (slots or aval.shape[0], *aval.shape[1:]) if aval.shape else ()
        if op is lax.broadcast_in_dim_p:
            return [lax.broadcast_in_dim(xs[0], shape, params["broadcast_dimensions"])]
        if op in (lax.reshape_p, lax.squeeze_p):
            return [lax.reshape(xs[0], shape)]
        if op is lax.convert_element_type_p:
            return [lax.convert_element_type(xs[0], aval.dtype)]
        if op is lax.reduce_sum_p:
            return [lax.reduce_sum(xs[0], params["axes"])]
        results = op.bind(
            *xs, **params | ({"height": height} if height and "height" in params else {})
        )
        return results if op.multiple_results else [results]

    return walk(job, operands, step)
