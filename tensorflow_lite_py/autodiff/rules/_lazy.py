"""Rules that make lazy's masks cost only the rows that they keep."""

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from ... import kernels
from ..._jaxprs import in_aval, out_aval
from .._forms import Background, Part, Rows, Value, background_of, defer, is_row_sparse
from .._interpreter import Interpreter, Results
from ._kernels import run_plain
from ._registry import rule_for


def is_mask(eqn: JaxprEqn) -> bool:
    """Whether it gives a gradient's rows. With no pattern, it stands for all rows."""
    return eqn.primitive is kernels.touched_p and eqn.params["pattern"] is not None


@rule_for(kernels.touched_p)
def touched(interpreter: Interpreter, eqn: JaxprEqn, gradient: Value, *rest: Value) -> Results:
    """A gradient that is held by rows names them, so its pattern need not run."""
    if not (is_mask(eqn) and eqn.params["axes"] == 1):
        return None
    if not is_row_sparse(gradient):
        return run_plain(interpreter, eqn, gradient, *rest)
    support = gradient.background.support
    parts = (Part.of(slots, jnp.ones_like(slots.ids, jnp.float32)) for slots in support)
    return [Rows(out_aval(eqn), tuple(parts))]


@rule_for(kernels.keep_p)
def keep(interpreter: Interpreter, eqn: JaxprEqn, new: Value, old: Value, mask: Value) -> Results:
    if not is_row_sparse(mask) or in_aval(eqn, 2).ndim > 1:
        return None
    aval, evaluator, support = out_aval(eqn), interpreter.evaluator, mask.background.support
    evaluator.ledger.gain(support)
    after, before = background_of(new), background_of(old)
    stays_within = set(after.support) <= set(support)
    if is_zero := before.is_zero and not before.support:
        if stays_within and (rows := interpreter.as_rows(new)):
            return [rows]
    elif stays_within and after.base is old:
        return [new]
    selection = evaluator.select(support, aval.shape[0])
    if is_zero:
        values = kernels.zero_padding(selection.ids, evaluator.rows(new, selection), aval.shape[0])
        return [Rows(aval, (Part.of(selection.slots, values),))]

    def on_rows(ids: jax.Array, *rows: jax.Array) -> jax.Array:
        return rows[0] if ids is selection.ids else kernels.keep_p.plain(*rows)[0]

    base = interpreter.whole(old) if before.base is None or before.support else before.base
    return defer(eqn, [new, old, mask], [True] * 3, on_rows, Background(support, base=base))
