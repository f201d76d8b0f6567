"""Row programs on one device of a mesh. This runs inside `shard_map`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from .._arrays import Arrays
from .._jaxprs import in_aval, out_aval, walk
from ._exchange import Errand, run_at_homes
from ._launch import Jobs
from ._merge import sum_rows_p
from ._rows import WRITES, take_rows_p, zero_padding_p
from ._sharding import MeshAxes
from ._slotwise import slot_operands


class Roles(NamedTuple):
    """A program's operands. All slots share any other."""

    ids: Var
    height: int
    tables: list[Var]
    rows: list[Var]  # which have a row for each slot
    written: dict[Var, Var]  # each new table, by the old one


def roles_of(job: ClosedJaxpr) -> Roles | None:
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
    return Roles(own, height, list(tables), [x for x in job.jaxpr.invars if x in rows], written)


def run_programs(jobs: Jobs, operands: Sequence[Arrays], axes: MeshAxes) -> list[Arrays]:
    """Sends a program's slots to their homes, where it runs as it does on one device."""

    def errand(job: ClosedJaxpr, roles: Roles, operands: Arrays) -> Errand:
        given = dict(zip(job.jaxpr.invars, operands, strict=True))

        def run(ids: jax.Array, tables: Arrays, rows: Arrays) -> tuple[Arrays, Arrays]:
            own = dict(
                zip([roles.ids, *roles.written, *roles.rows], [ids, *tables, *rows], strict=True)
            )
            results = run_locally(job, list((given | own).values()), len(given[roles.tables[0]]))
            made = dict(zip(job.jaxpr.outvars, results, strict=True))
            return [made.pop(var) for var in roles.written.values()], list(made.values())

        tables, rows = ([given[var] for var in own] for own in (roles.written, roles.rows))
        share = -(-len(ids := given[roles.ids]) // lax.axis_size(axes))  # merged slots have spares
        return Errand(run, ids, roles.height, share, tables, rows)

    roles = [x for x in map(roles_of, jobs) if x]
    results: list[Arrays] = []
    done = run_at_homes(list(map(errand, jobs, roles, operands)), axes)
    for job, own, (tables, answers) in zip(jobs, roles, done, strict=True):
        made, supply = dict(zip(own.written.values(), tables, strict=True)), iter(answers)
        results.append([made[var] if var in made else next(supply) for var in job.jaxpr.outvars])
    return results


def run_locally(job: ClosedJaxpr, operands: Arrays, height: int | None = None) -> Arrays:
    """The job on other numbers of slots and rows than it was traced for, and with no shardings."""
    roles = roles_of(job)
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
