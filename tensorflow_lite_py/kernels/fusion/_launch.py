"""A launch: independent jobs, which a back end may run together.

A job is a jaxpr: one kernel, or a row program. The launch's operands are each job's in turn, and so
are its results.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, islice
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

from ..._arrays import Arrays, varying_axes
from ..._jaxprs import bind, walk
from ..primitives._kernel import Kernel, trace_form
from ..primitives._rows import WRITES, take_rows_p
from ..primitives._sharding import sharding_of

Jobs = Sequence[core.ClosedJaxpr]
Item = TypeVar("Item")


def with_operands(
    jobs: Jobs, operands: Sequence[Item]
) -> Iterator[tuple[core.ClosedJaxpr, list[Item]]]:
    supply = iter(operands)
    return ((job, list(islice(supply, len(job.in_avals)))) for job in jobs)


def jobs_of(kernel: Kernel, arrays: Arrays, params: dict[str, Any]) -> Jobs:
    """A launch's jobs. A kernel on its own is one job, or none."""
    if kernel is launch_p:
        return params["jobs"]
    return [trace_form(kernel.bind, list(map(jax.typeof, arrays)), params)] if kernel.is_job else []


def ordered_after(ids: jax.Array, reads: Iterable[jax.Array]) -> jax.Array:
    """`ids` unchanged, but not computed before `reads` are.

    XLA copies a whole table rather than update it in place, unless every read of the old table
    provably comes first. It cannot see through the impossible condition below, and on the CPU
    it drops an `optimization_barrier` too early for that to serve.
    """
    for read in reads:
        mesh = jax.typeof(read).sharding.mesh
        around = jax.sharding.get_abstract_mesh(), jax.typeof(ids).sharding.mesh
        is_here = mesh.empty or all(x.axis_types in ((), mesh.axis_types) for x in around)
        if (
            read.size
            and is_here
            and not sharding_of(read)
            and varying_axes(read) <= varying_axes(ids)
        ):
            ids = _after(ids, read)
    return ids


@jax.jit
def _after(ids: jax.Array, read: jax.Array) -> jax.Array:
    first = lax.slice(read, (0,) * read.ndim, (1,) * read.ndim).reshape(()).real.astype(jnp.float32)
    return jnp.where((first < 0) & (first > 1), jnp.zeros((), ids.dtype), ids)


def one_by_one(*arrays: jax.Array, jobs: Jobs, run: Callable[..., Arrays] = bind) -> Arrays:
    """Calls `run(eqn, operands)` on each equation. A write waits for the reads of its table."""
    reads: dict[int, list[jax.Array]] = defaultdict(list)

    def step(eqn: core.JaxprEqn, inputs: list[jax.Array]) -> Arrays:
        if eqn.primitive in WRITES:
            inputs[1] = ordered_after(inputs[1], reads.pop(id(eqn.invars[0]), ()))
        outputs = run(eqn, inputs)
        if eqn.primitive is take_rows_p:
            if jax.sharding.get_abstract_mesh().manual_axes:  # or XLA reads again for each user
                outputs = lax.optimization_barrier(outputs)
            reads[id(eqn.invars[0])] += outputs
        return outputs

    return [x for job, own in with_operands(jobs, arrays) for x in walk(job, own, step)]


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


launch_p = _Launch("launch", one_by_one)
launch_p.def_abstract_eval(lambda *_, jobs: [aval for job in jobs for aval in job.out_avals])
partial_eval.dce_rules[launch_p] = _without_dead_code
