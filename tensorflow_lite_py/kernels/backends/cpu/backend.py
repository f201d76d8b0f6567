"""Gives a launch's jobs to the C++ library. XLA runs those that it cannot take."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from ...._arrays import Arrays
from ...._jaxprs import avals_of
from ...fusion._launch import jobs_of, one_by_one, with_operands
from ...fusion._program import RowProgram
from ...fusion._slotwise import FLOATS, has_elements, slot_operands
from ...primitives._kernel import Kernel
from ...primitives._lookups import READS, sum_bags_p
from ...primitives._pixels import take_pixels
from ...primitives._squares import Axes, add_up
from ..xla import scatter
from ._compiler import Compiled
from ._jobs import DIRECT, Kind
from ._library import load_library
from ._loops import Looping
from ._plan import Buffer, Plan
from ._processes import calm_socket_threads, refuse_compilation_cache

_OLD_XLA = jax.__version_info__ < (0, 12)
_ARRAYS_PER_KERNEL = 16
_MAPPED_AFRESH = 2**24  # bytes, from which glibc seldom has a block to reuse


class Cpu(Looping):
    @classmethod
    def describe(cls) -> str:
        return load_library().description

    @classmethod
    def price_of_a_row(cls, height: int) -> int:
        """Once a table leaves the caches, a dense step waits for memory as the library does."""
        return 1 if load_library().target and height >= 2**14 else super().price_of_a_row(height)

    @classmethod
    def prepare_collectives(cls) -> None:
        if jax.process_count() > 1:
            refuse_compilation_cache()
            calm_socket_threads()

    @classmethod
    def writes_whole_table(cls, dtype: np.dtype) -> bool:
        return load_library().target is None and dtype == jnp.bfloat16 and _OLD_XLA

    @property
    def _library(self) -> str | None:
        return None if self.context.partitioned or self.context.exported else load_library().target

    def run(self, kernel: Kernel, *arrays: jax.Array, **params: Any) -> Arrays:
        library = self._library
        jobs = list(with_operands(jobs_of(kernel, arrays, params), arrays)) if library else []
        if not (library and any(taken := [self._takes(*job) for job in jobs])):
            return super().run(kernel, *arrays, **params)
        plan = Plan(self.context)
        results = [
            x
            for (job, own), is_taken in zip(jobs, taken, strict=True)
            for x in (_write_job(plan, job, own) if is_taken else one_by_one(*own, jobs=[job]))
        ]
        made = plan.run(library)
        return [made[x.position] if isinstance(x, Buffer) else x for x in results]

    def _takes(self, job: ClosedJaxpr, operands: Arrays) -> bool:
        avals = avals_of((eqn := job.eqns[-1]).invars)
        if eqn.primitive in DIRECT:
            return has_elements(*avals) and DIRECT[eqn.primitive].takes(*avals)
        if eqn.primitive not in READS:
            return all(map(slot_operands, job.eqns))
        ids = avals.pop(1)
        fits = has_elements(ids, *avals) and all(x.dtype in FLOATS for x in avals if x.ndim)
        return fits and ids.dtype == jnp.int32 and self.context.can_read(job, operands)

    def set_rows(self, table: jax.Array, ids: jax.Array, rows: jax.Array, *_: object) -> Arrays:
        if table.dtype != jnp.bfloat16 or not _OLD_XLA:
            return super().set_rows(table, ids, rows)
        # Older XLA scatters bfloat16 through a float32 copy of the whole table.
        table_bits, row_bits = (lax.bitcast_convert_type(x, jnp.uint16) for x in (table, rows))
        bits = scatter("set", table_bits, ids, row_bits, self.context.stored_shape(table))
        return [lax.bitcast_convert_type(bits, table.dtype)]

    def sum_squares(self, *squares: jax.Array, axes: Axes) -> Arrays:
        """It is quicker when one kernel reads several arrays of one shape."""
        alike, size = defaultdict(list), 1 if self.context.partitioned else _ARRAYS_PER_KERNEL
        for x in squares:
            alike[x.shape].append(x)
        batches = [x[i : i + size] for x in alike.values() for i in range(0, len(x), size)]
        return [add_up([_add_together(*batch) for batch in batches], axes)]

    def computed_once(self, images: jax.Array) -> Arrays:
        """Large images are written over a result of the library's, which has huge pages.

        XLA's own would cost a page fault for each 4 KiB, and that takes longer than a pool.
        """
        images = _behind_a_gather(images) if _OLD_XLA else images
        if not ((library := self._library) and images.size * images.itemsize >= _MAPPED_AFRESH):
            return [images]
        plan = Plan(self.context)  # with no job
        plan.result(images)
        plan.result(ShapedArray((), np.dtype(np.float32)))
        blank, anything = plan.run(library)
        return [jnp.where((anything < 0) & (anything > 1), blank, images)]


def _behind_a_gather(images: jax.Array) -> jax.Array:
    """Older XLA stores each gather behind an array that has two readers, barrier or not.

    It does not look behind one more gather, so this one moves nothing.
    """
    if images.ndim > 4:
        return jax.vmap(_behind_a_gather)(images)
    return take_pixels(images, *(lax.iota(jnp.int32, length) for length in images.shape[1:3]))


def _add_together(first: jax.Array, *others: jax.Array) -> jax.Array:
    # The idle `where` keeps the additions out of XLA's library reduction, which is slower at them.
    total = sum(others, first)
    return jnp.where(total < 0, 0, total) if others else total


def _write_job(plan: Plan, job: ClosedJaxpr, operands: Arrays) -> list[Buffer]:
    inputs: dict[Any, jax.Array] = dict(zip(job.jaxpr.invars, operands, strict=True))
    if (eqn := job.eqns[-1]).primitive not in READS and (program := RowProgram.of(job)):
        compiled = Compiled(plan, program, inputs)
        plan.write(Kind.PROGRAM, compiled.encoded())
        made = compiled.results
    else:
        given = [jnp.asarray(x.val) if isinstance(x, Literal) else inputs[x] for x in eqn.invars]
        made = dict(zip(eqn.outvars, _write_kernel(plan, eqn, *given), strict=True))
    return [made[var] for var in job.jaxpr.outvars]


def _write_kernel(plan: Plan, eqn: JaxprEqn, *arrays: jax.Array) -> list[Buffer]:
    results, first = list(map(plan.result, avals_of(eqn.outvars))), plan.operand(arrays[0])
    if direct := DIRECT.get(eqn.primitive):
        others, params = map(plan.operand, arrays[1:]), map(eqn.params.get, direct.params)
        plan.write(direct.kind, first, *others, *results, *params)
    elif eqn.primitive is sum_bags_p:
        bags = plan.operand(arrays[1].reshape(-1, arrays[1].shape[-1]))
        weights = plan.operand(arrays[2]) if arrays[2:] else None
        plan.write(Kind.BAGS, first, bags, weights, *results)
    else:
        clamps = eqn.params.get("mode") != "fill"
        plan.write(Kind.LOOKUP, first, plan.operand(arrays[1]), *results, clamps)
    return results
