"""A launch: independent jobs that the CPU runs in one call, and other platforms one by one.

A job is a jaxpr of row kernels and the arithmetic between them. The launch's operands are each
job's in turn, and so are its results.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress, islice
from typing import Any, TypeVar

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from .._jaxprs import bind, walk
from ._primitive import Kernel
from ._rows import WRITES, take_rows_p
from ._xla import ordered_after

Jobs = Sequence[core.ClosedJaxpr]
Item = TypeVar("Item")


def with_operands(
    jobs: Jobs, operands: Sequence[Item]
) -> Iterator[tuple[core.ClosedJaxpr, list[Item]]]:
    supply = iter(operands)
    return ((job, list(islice(supply, len(job.in_avals)))) for job in jobs)


def _one_by_one(*arrays: jax.Array, jobs: Jobs) -> list[jax.Array]:
    return [x for job, own in with_operands(jobs, arrays) for x in _reads_first(job, own)]


def _reads_first(job: core.ClosedJaxpr, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Runs the job's equations, with each write made to wait for the reads of its table."""
    reads: dict[int, list[jax.Array]] = defaultdict(list)

    def step(eqn: core.JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        if eqn.primitive in WRITES:
            inputs[1] = ordered_after(inputs[1], reads[id(eqn.invars[0])])
        outputs = bind(eqn, inputs)
        if eqn.primitive is take_rows_p:
            reads[id(eqn.invars[0])] += outputs
        return outputs

    return walk(job, operands, step)


class _Launch(Kernel):
    def reached(self, inputs: Sequence[bool], **params: Any) -> list[bool]:
        def step(eqn: core.JaxprEqn, flags: list[bool]) -> list[bool]:
            return [any(flags)] * len(eqn.outvars)

        pairs = with_operands(params["jobs"], inputs)
        return [flag for job, own in pairs for flag in walk(job, own, step, lambda *_: False)]


def _without_dead_code(used: list[bool], *rest: Any) -> tuple[list[bool], core.JaxprEqn | None]:
    """A write whose result nobody wants would still copy its table."""
    eqn = rest[-1]  # JAX 0.12 passes an argument before it
    supply, jobs, needed = iter(used), [], []
    for job in eqn.params["jobs"]:
        wanted = list(islice(supply, len(job.out_avals)))
        live, inputs = partial_eval.dce_jaxpr(job.jaxpr, wanted)
        jobs += [core.ClosedJaxpr(live, ())] if any(wanted) else []
        needed += inputs
    invars, outvars = list(compress(eqn.invars, needed)), list(compress(eqn.outvars, used))
    smaller = eqn.replace(invars=invars, outvars=outvars, params={"jobs": tuple(jobs)})
    return needed, smaller if jobs else None


launch_p = _Launch("launch", _one_by_one)
launch_p.def_abstract_eval(lambda *_, jobs: [aval for job in jobs for aval in job.out_avals])
partial_eval.dce_rules[launch_p] = _without_dead_code
