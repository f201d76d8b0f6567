"""XLA's forms for a CPU, where long work runs as a loop over a few slots at a time.

XLA stores all that a gather reads or a scatter writes, padding included. Arrays with a row for each
slot leave the caches, and from 32 MiB in all they are mapped afresh in every call.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ...._arrays import Arrays, widen
from ...._jaxprs import bind
from ...fusion._launch import Jobs, one_by_one, with_operands
from ...fusion._program import RowProgram
from ...fusion._slotwise import width_of
from ...primitives._ids import in_range
from ...primitives._lookups import sum_bags_p
from ...primitives._merge import Term, TermLayout, slot_values, sum_rows_p, terms_of
from ...primitives._queue import queue
from ...primitives._rows import gather, picked
from ..xla import Xla, scatter

_LONG, _TURNS = 2**20, 8  # floats; the most turns of a row program


class Looping(Xla):
    def sum_bags(self, table: jax.Array, ids: jax.Array, *weights: jax.Array) -> Arrays:
        def add(sums: jax.Array, column: Arrays) -> tuple[jax.Array, None]:
            return sums + sum_bags_p.plain(table, *column)[0], None

        if not (self._is_long(ids, [table]) and self.context.holds(table)):
            return sum_bags_p.plain(table, ids, *weights)
        columns = [jnp.moveaxis(x, -1, 0)[..., None] for x in (ids, *weights)]
        sums = jnp.zeros_like(jax.eval_shape(sum_bags_p.plain, table, ids, *weights)[0])
        return [lax.scan(add, sums, columns)[0]]

    def sum_rows(
        self, owners: jax.Array, *operands: jax.Array, layout: TermLayout, count: int
    ) -> Arrays:
        """Padding is dropped, so it needs no mask."""

        def add(sums: jax.Array, column: Sequence[Any]) -> tuple[jax.Array, None]:
            rows = widen(Term(term.rows, column[1]).values())
            return sums.at[column[0]].add(rows, mode="drop", wrap_negative_indices=False), None

        terms, start = terms_of(operands, layout), 0
        if not self._is_long(owners, operands[:1]):
            terms = [Term(slot_values(operands, layout))]
        sums = jnp.zeros_like(widen(terms[0].rows), shape=(count, *operands[0].shape[1:]))
        for term in terms:
            own = owners[start : (start := start + term.rows.shape[0] * term.repeats)], term.weights
            columns = [x if x is None else x.reshape(-1, term.repeats).T for x in own]
            sums, _ = lax.scan(add, sums, columns) if term.repeats > 1 else add(sums, own)
        return [sums]

    def launch(self, *arrays: jax.Array, jobs: Jobs) -> Arrays:
        pairs = with_operands(jobs, arrays)
        results = (self._in_turns(job, own) or one_by_one(*own, jobs=[job]) for job, own in pairs)
        return [x for own in results for x in own]

    def _is_long(self, slots: jax.Array, tables: Arrays) -> bool:
        is_here = not (self.context.partitioned or self.context.exported)
        fit = is_here and all(x.dtype == jnp.float32 for x in tables)
        return fit and slots.size * max(width_of(jax.typeof(x)) for x in tables) >= _LONG

    def _in_turns(self, job: ClosedJaxpr, operands: Arrays) -> Arrays | None:
        """A program, on its live slots alone. None if it is short, or a table plays two parts."""
        given: dict[Any, jax.Array] = dict(zip(job.jaxpr.invars, operands, strict=True))
        if not ((program := RowProgram.of(job)) and (written := program.written)):
            return None
        ids, tables = given[program.ids], [given[x] for x in written.values()]
        if not (program.is_separable and self._is_long(ids, tables)):
            return None
        size, is_live = -(-len(ids) // _TURNS), in_range(ids, program.height)
        live, places = queue(jnp.where(is_live, jnp.int32(0), 1), 1, _TURNS * size)

        def turn(index: jax.Array, results: list[jax.Array]) -> list[jax.Array]:
            def run(eqn: JaxprEqn, inputs: Arrays) -> Arrays:
                if eqn.primitive is sum_rows_p:
                    owners, *terms = (given[x] for x in eqn.invars)
                    owners = picked(places, owners, -1) - index * size
                    return sum_rows_p(owners, *terms, **eqn.params | {"count": size})
                shapes = {
                    k: (size, *eqn.params[k][1:]) for k in {"shape", "new_sizes"} & {*eqn.params}
                }
                return bind(eqn.replace(params=eqn.params | shapes), inputs)

            slots = lax.dynamic_slice_in_dim(live, index * size, size)
            olds = dict(zip(job.jaxpr.outvars, results, strict=True))
            own = {x: gather(y, slots) if x in program.rows else y for x, y in given.items()}
            own |= {old: olds[new].reshape(given[old].shape) for new, old in written.items()}
            own[program.ids] = picked(ids, slots, program.height)
            news = one_by_one(*own.values(), jobs=[job], run=run)
            return [
                new.reshape(old.shape)
                if x in written
                else scatter("set", old, slots, new, old.shape)
                for (x, old), new in zip(olds.items(), news, strict=True)
            ]

        starts = {x: jnp.zeros_like(x.aval) for x in job.jaxpr.outvars}
        starts |= {
            x: y.reshape(self.context.stored_shape(y)) for x, y in zip(written, tables, strict=True)
        }
        results = lax.fori_loop(0, -(-is_live.sum() // size), turn, [*starts.values()])
        return [x.reshape(aval.shape) for x, aval in zip(results, job.out_avals, strict=True)]
