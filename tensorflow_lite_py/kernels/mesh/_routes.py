"""The kernels' form on a mesh: each device works on its own slots and rows.

A launch becomes one `shard_map` for each set of axes, in which its jobs share their exchanges, and
the kernels take their one-device forms. A job that does not fit here is left to XLA to partition.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ..._arrays import Arrays
from ..._jaxprs import avals_of
from ..backends.base import Context
from ..fusion._launch import Jobs, jobs_of, one_by_one, with_operands
from ..fusion._partition import fuse
from ..fusion._program import RowProgram
from ..fusion._slotwise import has_elements
from ..primitives._kernel import Kernel
from ..primitives._lookups import bags_of, look_up_p, sum_bags_p
from ..primitives._merge import terms_of
from ..primitives._opaque import opaque_p
from ..primitives._sharding import MeshAxes, axes_of, device_count, row_axes
from . import _pair as pair
from . import _rows as rows
from ._layouts import Layouts
from ._merge import group_spread_p, sum_pair_p, sum_spread_p
from ._programs import run_locally, run_programs
from ._spread import Spread

# Inside `shard_map`, `runner(jobs, operands of each, axes)` gives the results of each job.
Runner = Callable[..., Sequence[Arrays]]


class Route(NamedTuple):
    """How one job runs: jobs with the same first three fields share their collectives."""

    runner: Runner
    mesh: AbstractMesh
    axes: MeshAxes
    inputs: Sequence[P]
    outputs: Sequence[P]


def _route(job: ClosedJaxpr, layouts: Layouts) -> Route | None:
    eqn = job.eqns[-1]
    place: Spread | None = eqn.params.get("place")
    meshes = [place.mesh] if place else [x.sharding.mesh for x in job.in_avals]
    mesh = next((x for x in meshes if not x.empty), None)
    if not (mesh and layouts.can_route(mesh) and has_elements(*job.in_avals, *job.out_avals)):
        return None
    if place and eqn.params.get("reads"):
        return Route(rows.read_from_homes, mesh, place.axes, [P(place.axes)] * 2, [P(place.axes)])
    if place:
        return _route_merge(job, place, layouts)
    if mesh.are_all_axes_explicit and not any(map(axes_of, job.in_avals)):
        specs = ([x.sharding.spec for x in avals] for avals in (job.in_avals, job.out_avals))
        return Route(_as_they_are, mesh, (), *specs)
    if eqn.primitive in (look_up_p, sum_bags_p):
        return _route_lookup(job, mesh, layouts)
    return _route_program(job, mesh, layouts)


def _route_merge(job: ClosedJaxpr, place: Spread, layouts: Layouts) -> Route | None:
    eqn, split, devices = job.eqns[-1], P(place.axes), place.devices
    homes = layouts.homes(place.table, place.mesh) if place.table else place.has_homes
    # A dense sum has the same shape, whether each device makes all of it or only its own rows.
    has_homes = place.has_homes or bool(homes and eqn.params.get("count", 1) % devices == 0)
    if homes is None or bool(homes) != has_homes:
        return None
    runner: Runner = rows.sum_at_homes if has_homes else rows.sum_whole
    if place.is_pair and eqn.primitive in (group_spread_p, sum_pair_p):
        runner = pair.group if eqn.primitive is group_spread_p else pair.run_programs
    elif eqn.primitive is group_spread_p:
        runner = rows.group_split if has_homes else rows.group_whole
    elif has_homes and eqn.primitive is sum_spread_p:
        owners, *rest = avals_of(eqn.invars)
        count = sum(term.rows.shape[0] for term in terms_of(rest, eqn.params["layout"]))
        if rows.suits_all(count // devices, owners.size // devices, devices):
            runner = rows.sum_from_all
    # The merged slots and, of a grouping, their owners and `at_home`.
    outputs = rows.wanted(job, [split if has_homes else P(), split, P()][: len(eqn.outvars)])
    return Route(runner, place.mesh, place.axes, [split] * len(job.in_avals), outputs)


def _route_lookup(job: ClosedJaxpr, mesh: AbstractMesh, layouts: Layouts) -> Route | None:
    if (eqn := job.eqns[-1]).invars != job.jaxpr.invars:
        return None
    table, ids, *weights = job.in_avals
    ids, homes = bags_of(ids) if eqn.primitive is sum_bags_p else ids, layouts.homes(table, mesh)
    if mesh.are_all_axes_explicit:
        axes = axes_of(ids) and (homes or axes_of(ids))
    elif homes:
        axes = mesh.axis_names
    else:  # a whole table is read where the ids are
        axes = layouts.homes(job.in_avals[1], mesh) or ()
    place = Spread(mesh, axes, bool(homes))
    if homes is None or not axes or (axis := place.split_axis(ids)) is None:
        return None
    split = P(*[None] * axis, axes)
    bags, slots = (x.size // place.devices for x in (ids, job.in_avals[1]))
    devices = device_count(mesh, homes)
    is_few = eqn.primitive is sum_bags_p and rows.suits_all(bags, slots, devices)
    among_many = rows.read_from_all if is_few else rows.read_from_homes
    runner = {1: rows.read_whole, 2: pair.read}.get(devices, among_many)
    return Route(runner, mesh, homes, [P(homes or None), *[split] * (1 + len(weights))], [split])


def _route_program(job: ClosedJaxpr, mesh: AbstractMesh, layouts: Layouts) -> Route | None:
    """Merged slots lie in the order of their homes, so they are split however their table is."""
    if not ((program := RowProgram.of(job)) and program.ids and program.is_separable):
        return None
    homes = {layouts.homes(table, mesh) for table in avals_of(program.tables)}
    if mesh.are_all_axes_explicit:
        homes.add(row_axes(*avals_of([program.ids])) or None)
    elif not (program.at_home or (program.written and homes == {()})):
        return None
    if len(homes) != 1 or (axes := homes.pop()) is None:
        return None
    # With automatic axes, slots were merged over all of them.
    devices = device_count(mesh, axes) if mesh.are_all_axes_explicit else mesh.size
    in_pair = axes and devices == 2 and (program.at_home or (program.sums and not program.tables))
    if any(eqn.primitive is not sum_pair_p or (axes and not in_pair) for eqn in program.sums):
        return None
    split, whole = P(axes or None), {*program.shared, program.at_home}
    inputs = [P() if var in whole else split for var in job.jaxpr.invars]
    runner: Runner = run_programs if program.tables and axes else _as_they_are
    runner = pair.run_programs if in_pair else runner
    return Route(runner, mesh, axes, inputs, [split] * len(job.out_avals))


def run_on_mesh(kernel: Kernel, context: Context, arrays: Arrays, params: dict[str, Any]) -> Arrays:
    """The kernel's results, or none if all its jobs are left to XLA."""
    jobs = jobs_of(kernel, arrays, params)
    operands, layouts = [own for _, own in with_operands(jobs, arrays)], Layouts(context.module)
    if kernel is opaque_p and params["table"] is not None:
        mesh = (table := jax.typeof(arrays[params["table"]])).sharding.mesh
        can_route = layouts.can_route(mesh) and has_elements(*map(jax.typeof, arrays))
        homes = can_route and layouts.homes(table, mesh)
        return kernel.plain(*arrays, place=Spread(mesh, homes, True), **params) if homes else []
    routes = [
        x if (x := _route(job, layouts)) and context.can_read(job, own, if_unknown=True) else None
        for job, own in zip(jobs, operands, strict=True)
    ]
    if not any(routes):
        return []
    results: dict[int, Arrays] = {}
    together: dict[tuple[Runner, AbstractMesh, MeshAxes], dict[int, Route]] = defaultdict(dict)
    for i, own in enumerate(routes):
        if own is None:
            results[i] = one_by_one(*operands[i], jobs=[jobs[i]])
        else:
            together[own.runner, own.mesh, own.axes][i] = own
    for (runner, mesh, axes), group in together.items():
        made = jax.shard_map(
            fuse(partial(runner, [jobs[i] for i in group], axes=axes)),
            mesh=mesh,
            in_specs=([list(x.inputs) for x in group.values()],),
            out_specs=[list(x.outputs) for x in group.values()],
            check_vma=False,
        )([_resharded(operands[i], own.inputs, mesh) for i, own in group.items()])
        for i, outputs in zip(group, made, strict=True):
            specs = [aval.sharding.spec for aval in jobs[i].out_avals]
            results[i] = _resharded(outputs, specs, mesh)
    return [x for i in range(len(jobs)) for x in results[i]]


def _resharded(arrays: Arrays, specs: Sequence[P], mesh: AbstractMesh) -> Arrays:
    if not mesh.are_all_axes_explicit:
        return arrays
    pairs = zip(arrays, specs, strict=True)
    return [jax.sharding.reshard(x, NamedSharding(mesh, spec)) for x, spec in pairs]


def _as_they_are(jobs: Jobs, operands: Sequence[Arrays], axes: MeshAxes) -> list[Arrays]:
    """Jobs that need no other device."""
    return [run_locally(job, own) for job, own in zip(jobs, operands, strict=True)]
