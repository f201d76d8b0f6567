"""Hands jobs to the C++ library."""

import enum
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, jaxpr_as_fun

from .._jaxprs import avals_of
from ._launch import Jobs, with_operands
from ._lookups import look_up_p, sum_bags_p
from ._merge import group_ids_p
from ._plan import Buffer, Plan
from ._program import Program
from ._queue import queue_p
from ._rows import take_rows_p
from ._slotwise import FLOATS, STARTS_PROGRAM, has_elements, slot_operands
from ._xla import Stack


class _Kind(enum.IntEnum):  # as in cpu/library.cc
    LOOKUP = 0
    BAGS = 1
    GROUPING = 2
    PROGRAM = 3
    QUEUES = 4


def is_whole_job(eqn: JaxprEqn) -> bool:
    """Whether the library has a job that is just this equation."""
    if eqn.primitive not in (take_rows_p, look_up_p, sum_bags_p, group_ids_p, queue_p):
        return False
    avals = avals_of(eqn.invars)
    ids = avals.pop(0 if eqn.primitive in (group_ids_p, queue_p) else 1)
    return (
        ids.dtype == jnp.int32
        and has_elements(ids)
        and all(has_elements(aval) and aval.dtype in FLOATS for aval in avals)
    )


def is_native(eqn: JaxprEqn) -> bool:
    return is_whole_job(eqn) or (eqn.primitive in STARTS_PROGRAM and slot_operands(eqn) is not None)


def run(
    library: str,
    jobs: Jobs,
    suited: Sequence[bool],
    stacks: Sequence[Stack],
    arrays: Sequence[jax.Array],
) -> list[jax.Array]:
    """Runs the jobs marked in `suited` in one call of the library, and leaves the rest to XLA."""
    plan = Plan({id(x): shape for x, shape in zip(arrays, stacks, strict=True) if shape})
    results: list[Buffer | jax.Array] = []
    for (job, operands), is_suited in zip(with_operands(jobs, arrays), suited, strict=True):
        results += _write_job(plan, job, operands) if is_suited else jaxpr_as_fun(job)(*operands)
    made = plan.run(library)
    return [made[x.position] if isinstance(x, Buffer) else x for x in results]


def _write_job(plan: Plan, job: ClosedJaxpr, operands: Sequence[jax.Array]) -> list[Buffer]:
    inputs = dict(zip(job.jaxpr.invars, operands, strict=True))
    if is_whole_job(eqn := job.eqns[-1]):
        given = [jnp.asarray(x.val) if isinstance(x, Literal) else inputs[x] for x in eqn.invars]
        made = dict(zip(eqn.outvars, _write_whole_job(plan, eqn, *given), strict=True))
    else:
        program = Program(plan, job.jaxpr, inputs)
        plan.write(_Kind.PROGRAM, program.encoded())
        made = program.results
    return [made[var] for var in job.jaxpr.outvars]


def _write_whole_job(plan: Plan, eqn: JaxprEqn, *arrays: jax.Array) -> list[Buffer]:
    results = list(map(plan.result, avals_of(eqn.outvars)))
    if eqn.primitive is group_ids_p:
        plan.write(_Kind.GROUPING, plan.operand(arrays[0]), *results, eqn.params["height"])
    elif eqn.primitive is queue_p:
        plan.write(_Kind.QUEUES, plan.operand(arrays[0]), *results, eqn.params["capacity"])
    elif eqn.primitive is sum_bags_p:
        table, ids, *weights = arrays
        bags = plan.operand(ids.reshape(-1, ids.shape[-1]))
        shares = plan.operand(weights[0]) if weights else None
        plan.write(_Kind.BAGS, plan.operand(table), bags, shares, *results)
    else:
        clamps = eqn.params.get("mode") != "fill"
        plan.write(_Kind.LOOKUP, *map(plan.operand, arrays), *results, clamps)
    return results
