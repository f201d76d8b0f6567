"""Rules for this library's own kernels."""

from typing import Any

import numpy as np

from tensorflow_lite_py import kernels
from tensorflow_lite_py._jaxprs import Equation
from tensorflow_lite_py.autodiff import _ledger
from tensorflow_lite_py.autodiff._arithmetic import Results
from tensorflow_lite_py.autodiff._forms import (
    Form,
    Part,
    Running,
    Slots,
    Value,
    is_patch,
    is_row_sparse,
)
from tensorflow_lite_py.autodiff._interpreter import Interpreter, Rule

_READS = kernels.look_up_p, kernels.sum_bags_p, kernels.take_rows_p
_WRITES = kernels.add_rows_p, kernels.set_rows_p


def table_of(eqn: Equation) -> Any:
    """The type of the table whose rows a kernel reads or writes, or None."""
    if eqn.primitive is kernels.spread_bags_p:
        return eqn.outvars[0].aval
    return eqn.invars[0].aval if eqn.primitive in (*_READS, *_WRITES) else None


def plain_if(needed: bool, interpreter: Interpreter, eqn: Equation, *operands: Value) -> Results:
    """Keeps the kernel, unless other rules need to see its plain form. `explain` always does."""
    if not needed and interpreter.scope.ledger is None:
        return interpreter.bind(eqn, operands)
    plain = kernels.trace_form(eqn.primitive.plain, [var.aval for var in eqn.invars], eqn.params)
    return interpreter.run(plain, operands, interpreter.used_outputs)


def read(interpreter: Interpreter, eqn: Equation, table: Value, *rest: Value) -> Results:
    is_unbuilt = isinstance(table, Form) and not is_patch(table)
    return plain_if(is_unbuilt, interpreter, eqn, table, *rest)


def write(interpreter: Interpreter, eqn: Equation, table: Value, *rest: Value) -> Results:
    stays_sparse = is_row_sparse(table) or isinstance(table, Running)
    return plain_if(stays_sparse, interpreter, eqn, table, *rest)


def sum_squares(interpreter: Interpreter, eqn: Equation, *squares: Value) -> Results:
    return plain_if(any(isinstance(x, Form) for x in squares), interpreter, eqn, *squares)


def launch(interpreter: Interpreter, eqn: Equation, *operands: Value) -> Results:
    """Takes the launch apart. The whole program is fused again afterwards."""
    used, results = iter(interpreter.used_outputs), []
    for job, own in kernels.with_operands(eqn.params["jobs"], operands):
        results += interpreter.run(job, own, [next(used) for _ in job.out_avals])
    return results


def on_touched(interpreter: Interpreter, eqn: Equation, *operands: Value) -> Results:
    """To the plain step this gradient is dense, so only a -0.0 can mark a row as untouched."""
    x, gradient = operands[:2]
    if not is_row_sparse(gradient):
        return None
    negative = np.signbit(np.real(gradient.background.fills))
    if not negative.all():
        interpreter.scope.note(_ledger.ReachedLazy(gradient))
    if not negative.any():
        return [x]
    return plain_if(True, interpreter, eqn, *operands)


def spread_bags(interpreter: Interpreter, eqn: Equation, *operands: Value) -> Results:
    """The bags' gradient, with one row for each bag."""
    aval = eqn.outvars[0].aval
    if not all(isinstance(size, int) for size in (*aval.shape, *eqn.invars[1].aval.shape)):
        return None
    sums, ids, *weights = (kernels.unsplit(interpreter.whole(x)) for x in operands)
    term = kernels.Term(
        sums.reshape(-1, *aval.shape[1:]), weights[0].ravel() if weights else None, ids.shape[-1]
    )
    if sums.dtype != aval.dtype:  # each slot's share is rounded to the table's dtype
        term = kernels.Term(term.values()) if weights else term
        term = kernels.Term(term.rows.astype(aval.dtype), repeats=term.repeats)
    slots = Slots(kernels.pad_out_of_range(ids.ravel(), aval.shape[0]))
    return [interpreter.from_parts(aval, (Part(slots, (term,)),))]


LOOKUP_RULES: dict[str, Rule] = {
    **{kernel.name: write for kernel in _WRITES},
    kernels.launch_p.name: launch,
    kernels.spread_bags_p.name: spread_bags,
}
RULES: dict[str, Rule] = {
    **LOOKUP_RULES,
    **{kernel.name: read for kernel in _READS},
    kernels.sum_squares_p.name: sum_squares,
    kernels.on_touched_p.name: on_touched,
}
