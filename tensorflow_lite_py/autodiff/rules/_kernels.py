"""Rules for this library's own kernels. Each stays a kernel, unless an operand is a form that
other rules can keep cheap: then its plain form is run through those."""

from itertools import islice

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from ... import kernels
from ..._jaxprs import avals_of, in_aval, out_aval
from .._forms import Form, Part, Patch, Rows, Running, Slots, Value, is_row_sparse
from .._interpreter import Interpreter, Results
from ._indexing import row_access
from ._registry import rule_for


def table_of(eqn: JaxprEqn) -> ShapedArray | None:
    """The type of the table whose rows the equation reads or writes, if it does."""
    if eqn.primitive is kernels.spread_bags_p:
        return out_aval(eqn)
    is_by_rows = eqn.primitive in (*kernels.READS, *kernels.WRITES) or row_access(eqn)
    return in_aval(eqn) if is_by_rows else None


def run_plain(interpreter: Interpreter, eqn: JaxprEqn, *operands: Value) -> Results:
    assert isinstance(eqn.primitive, kernels.Kernel)
    plain = kernels.trace_form(eqn.primitive.plain, avals_of(eqn.invars), eqn.params)
    return interpreter.run(plain, operands, eqn.outvars)


@rule_for(*kernels.READS)
def read(interpreter: Interpreter, eqn: JaxprEqn, table: Value, *rest: Value) -> Results:
    need_not_exist = isinstance(table, Form) and not isinstance(table, Patch)
    return run_plain(interpreter, eqn, table, *rest) if need_not_exist else None


@rule_for(*kernels.WRITES)
def write(interpreter: Interpreter, eqn: JaxprEqn, table: Value, *rest: Value) -> Results:
    """Its plain form steers padding to the last row, which a gradient would then seem to read."""
    stays_sparse = is_row_sparse(table) or isinstance(table, Running)
    adds = eqn.primitive is kernels.add_rows_p and in_aval(eqn).dtype == in_aval(eqn, 2).dtype
    if not (stays_sparse and adds):
        return None

    def add(table: jax.Array, ids: jax.Array, rows: jax.Array, *_: object) -> list[jax.Array]:
        at, split = table.at[ids], kernels.sharding_of(table)
        return [at.add(rows, mode="drop", wrap_negative_indices=False, out_sharding=split)]

    return interpreter.run(kernels.trace_form(add, avals_of(eqn.invars), {}), [table, *rest])


@rule_for(kernels.sum_squares_p)
def sum_squares(interpreter: Interpreter, eqn: JaxprEqn, *squares: Value) -> Results:
    has_form = any(isinstance(x, Form) for x in squares)
    return run_plain(interpreter, eqn, *squares) if has_form else None


@rule_for(kernels.launch_p)
def launch(interpreter: Interpreter, eqn: JaxprEqn, *operands: Value) -> Results:
    """Takes the launch apart. The whole program is fused again afterwards."""
    outvars, results = iter(eqn.outvars), []
    for job, own in kernels.with_operands(eqn.params["jobs"], operands):
        results += interpreter.run(job, own, list(islice(outvars, len(job.out_avals))))
    return results


@rule_for(kernels.spread_bags_p)
def spread_bags(interpreter: Interpreter, eqn: JaxprEqn, *operands: Value) -> Results:
    """The bags' gradient, with one row for each bag."""
    aval = out_aval(eqn)
    if not all(isinstance(size, int) for size in (*aval.shape, *in_aval(eqn, 1).shape)):
        return None
    sums, ids, *weights = interpreter.all_whole(operands)
    bags, height = kernels.bags_of(jax.typeof(ids)), aval.shape[0]
    if spread := kernels.Spread.of(aval, bags, ids.shape[-1]):
        sums, *weights = (spread.split(x, bags) for x in (sums, *weights))
        ids = spread.split(ids, bags, height)
    else:
        sums, ids, *weights = map(kernels.unsplit, (sums, ids, *weights))
        sums = sums.reshape(-1, *aval.shape[1:])
    term = kernels.Term(sums, weights[0].ravel() if weights else None, ids.shape[-1])
    if sums.dtype != aval.dtype:  # each slot's share is rounded to the table's dtype
        term = kernels.Term(term.values()) if weights else term
        term = kernels.Term(term.rows.astype(aval.dtype), repeats=term.repeats)
    slots = Slots(kernels.pad_out_of_range(ids.ravel(), height), spread=spread)
    return [interpreter.dense_if_small(Rows(aval, (Part(slots, (term,)),)))]
