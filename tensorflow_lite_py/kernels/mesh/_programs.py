"""Row programs on one device of a mesh. This runs inside `shard_map`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ..._arrays import Arrays
from ..._jaxprs import out_aval, walk
from ..fusion._launch import Jobs
from ..fusion._program import RowProgram
from ..primitives._sharding import MeshAxes
from ._exchange import RemoteCall, run_at_homes
from ._merge import sum_pair_p


def run_programs(jobs: Jobs, operands: Sequence[Arrays], axes: MeshAxes) -> list[Arrays]:
    """Sends a program's slots to their homes, where it runs as it does on one device."""

    def call(program: RowProgram, operands: Arrays) -> RemoteCall:
        job = program.job
        given: dict[Any, jax.Array] = dict(zip(job.jaxpr.invars, operands, strict=True))
        olds, by_slot = [*program.written.values()], [var for var in given if var in program.rows]

        def run(ids: jax.Array, tables: Arrays, rows: Arrays) -> tuple[Arrays, Arrays]:
            own = zip([program.ids, *olds, *by_slot], [ids, *tables, *rows], strict=True)
            height = len(given[program.tables[0]])
            results = run_locally(job, list((given | dict(own)).values()), height)
            made: dict[Any, jax.Array] = dict(zip(job.jaxpr.outvars, results, strict=True))
            return [made.pop(var) for var in program.written], list(made.values())

        tables, rows = ([given[var] for var in own] for own in (olds, by_slot))
        ids = given[program.ids]
        share = -(-len(ids) // lax.axis_size(axes))  # merged slots have spares already
        return RemoteCall(run, ids, program.height, share, tables, rows, given.get(program.at_home))

    programs = [x for x in map(RowProgram.of, jobs) if x]
    results: list[Arrays] = []
    done = run_at_homes(list(map(call, programs, operands)), axes)
    for x, (tables, answers) in zip(programs, done, strict=True):
        made, supply = dict(zip(x.written, tables, strict=True)), iter(answers)
        results.append([made[var] if var in made else next(supply) for var in x.job.jaxpr.outvars])
    return results


def run_locally(
    job: ClosedJaxpr, operands: Arrays, height: int | None = None, sums: Arrays = ()
) -> Arrays:
    """The job on other numbers of slots and rows than it was traced for, and with no shardings.

    `sums` are the results of its sums, if those need another device.
    """
    supply = list(sums)
    ids = (program := RowProgram.of(job)) and program.ids
    slots = len(operands[job.jaxpr.invars.index(ids)]) if ids else None

    def step(eqn: JaxprEqn, xs: list[Any]) -> Arrays:
        op, params, aval = eqn.primitive, eqn.params, out_aval(eqn)
        shape = (slots or aval.shape[0], *aval.shape[1:]) if aval.shape else ()
        if op is sum_pair_p:
            return [supply.pop(0)] if sums else sum_pair_p.plain(*xs, **params)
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
