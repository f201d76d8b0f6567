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
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ..._arrays import Arrays
from ..._jaxprs import avals_of
from ..backends.base import Context
from ..fusion._launch import Jobs, jobs_of, with_operands
from ..fusion._partition import fuse
from ..fusion._slotwise import has_elements
from ..primitives._kernel import Kernel
from ..primitives._lookups import bags_of, look_up_p, sum_bags_p
from ..primitives._merge import terms_of
from ..primitives._sharding import MeshAxes, axes_of, device_count, row_axes
from . import _rows as rows
from ._merge import group_spread_p, sum_spread_p
from ._programs import run_locally, run_programs, separable
from ._spread import split_slots, unsplit_slots

# Inside `shard_map`, `runner(jobs, operands of each, axes)` gives the results of each job.
Runner = Callable[..., Sequence[Arrays]]


class Route(NamedTuple):
    """How one job runs: jobs with the same first three fields share their collectives."""

    runner: Runner
    mesh: AbstractMesh
    axes: MeshAxes
    inputs: Sequence[P]
    outputs: Sequence[P]
    ids: ShapedArray | None = None  # for a lookup, the type of its ids before they are flattened


def _route(job: ClosedJaxpr) -> Route | None:
    eqn, first = job.eqns[-1], job.in_avals[0]
    mesh = next((x.sharding.mesh for x in job.in_avals if not x.sharding.mesh.empty), None)
    if not (mesh and mesh.are_all_axes_explicit and has_elements(*job.in_avals, *job.out_avals)):
        return None
    inputs, outputs = ([x.sharding.spec for x in avals] for avals in (job.in_avals, job.out_avals))
    if eqn.primitive in (group_spread_p, sum_spread_p):
        return Route(_merger(job, mesh), mesh, row_axes(first), inputs, outputs)
    if not any(map(axes_of, job.in_avals)):
        return Route(_as_they_are, mesh, (), inputs, outputs)
    if eqn.primitive in (look_up_p, sum_bags_p):
        return _route_lookup(job, mesh)
    program = separable(job)
    if not (program and program.ids and (axes := row_axes(*avals_of([program.ids])))):
        return None
    if any(row_axes(table) != axes for table in avals_of(program.tables)):
        return None
    split = {program.ids, *program.tables, *program.rows}
    inputs = [P(axes) if var in split else P() for var in job.jaxpr.invars]
    runner = run_programs if program.tables else _as_they_are
    return Route(runner, mesh, axes, inputs, [P(axes)] * len(job.out_avals))


def _merger(job: ClosedJaxpr, mesh: AbstractMesh) -> Runner:
    eqn = job.eqns[-1]
    if eqn.primitive is group_spread_p:
        return rows.group_split if eqn.params["has_homes"] else rows.group_whole
    if not eqn.params["has_homes"]:
        return rows.sum_whole
    owners, *rest = avals_of(eqn.invars)
    devices = device_count(mesh, row_axes(owners))
    count = sum(term.rows.shape[0] for term in terms_of(rest, eqn.params["layout"]))
    is_few = rows.suits_all(count // devices, owners.size // devices, devices)
    return rows.sum_from_all if is_few else rows.sum_at_homes


def _route_lookup(job: ClosedJaxpr, mesh: AbstractMesh) -> Route | None:
    if (eqn := job.eqns[-1]).invars != job.jaxpr.invars:
        return None
    table, ids, *weights = job.in_avals
    ids = bags_of(ids) if eqn.primitive is sum_bags_p else ids
    homes = row_axes(table)
    if not axes_of(ids) or (axes_of(table) and not homes):
        return None
    axes = homes or axes_of(ids)
    inputs = [P(homes or None), *[P(axes)] * (1 + len(weights))]
    devices = device_count(mesh, axes)
    is_few = rows.suits_all(ids.size // devices, job.in_avals[1].size // devices, devices)
    runner = rows.read_from_all if is_few else rows.read_from_homes
    return Route(runner if homes else rows.read_whole, mesh, axes, inputs, [P(axes)], ids)


def run_on_mesh(kernel: Kernel, context: Context, arrays: Arrays, params: dict[str, Any]) -> Arrays:
    """The kernel's results, or none if all its jobs are left to XLA."""
    jobs = jobs_of(kernel, arrays, params)
    operands = [own for _, own in with_operands(jobs, arrays)]
    routes = [
        route if (route := _route(job)) and context.can_read(job, own, if_unknown=True) else None
        for job, own in zip(jobs, operands, strict=True)
    ]
    if not any(routes):
        return []
    results: dict[int, Arrays] = {}
    together: dict[tuple[Runner, AbstractMesh, MeshAxes], dict[int, Route]] = defaultdict(dict)
    for i, own in enumerate(routes):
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


def _placed(arrays: Arrays, route: Route) -> Arrays:
    if route.ids:
        table, *by_slot = arrays
        arrays = [table, *(split_slots(x, route.ids, route.mesh, route.axes) for x in by_slot)]
    return _resharded(arrays, route.inputs, route.mesh)


def _resharded(arrays: Arrays, specs: Sequence[P], mesh: AbstractMesh) -> Arrays:
    pairs = zip(arrays, specs, strict=True)
    return [jax.sharding.reshard(x, NamedSharding(mesh, spec)) for x, spec in pairs]


def _as_they_are(jobs: Jobs, operands: Sequence[Arrays], axes: MeshAxes) -> list[Arrays]:
    """Jobs that need no other device."""
    return [run_locally(job, own) for job, own in zip(jobs, operands, strict=True)]
