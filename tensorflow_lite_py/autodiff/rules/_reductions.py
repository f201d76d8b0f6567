"""Rules for reductions: along a row, over the rows, and over replicas."""

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from ..._arrays import widen
from ..._jaxprs import in_aval, out_aval
from ..._primitives import PSUMS
from ...kernels import explicit_sharding, gather_across, per_row, unsplit, zero_padding
from .._evaluator import Selection
from .._forms import Deferred, Rows, Slots, Value, background_of, defer
from .._interpreter import Interpreter, Results
from ._backgrounds import after_moving
from ._registry import rule_for

REDUCERS = {
    lax.reduce_sum_p: lax.reduce_sum,
    lax.reduce_max_p: lax.reduce_max,
    lax.reduce_min_p: lax.reduce_min,
    lax.reduce_and_p: lax.reduce_and,
    lax.reduce_or_p: lax.reduce_or,
}


@rule_for(*REDUCERS)
def reduce(interpreter: Interpreter, eqn: JaxprEqn, x: Value) -> Results:
    aval, axes = in_aval(eqn), tuple(eqn.params["axes"])
    if not interpreter.is_table(aval) or aval.size == 0:
        return None
    reducer, sums = REDUCERS[eqn.primitive], eqn.primitive is lax.reduce_sum_p
    background = after_moving(background_of(x))
    if 0 not in axes:
        if sums and not background.is_zero:  # an extreme is one of the fills, but a sum is not
            background = background._replace(fills=None)
        return defer(eqn, [x], [True], lambda _, rows: reducer(rows, axes), background)

    height, evaluator = aval.shape[0], interpreter.evaluator
    slots = sum(slots.count for slots in background.support)
    # A zero times an inf is NaN. A touched row would show that; with none, it has to be computed.
    is_zero = background.is_zero and slots > 0
    if not (is_zero or (background.uniform and slots < height)):
        return _in_two_parts(interpreter, eqn, x)
    selection = evaluator.select(background.support, height)
    rows, touched = evaluator.rows(x, selection), selection.ids < height
    if sums and is_zero:
        rows = rows if isinstance(x, Rows) else zero_padding(selection.ids, rows, height)
        return [reducer(rows, axes)]

    if background.uniform:
        padding = Selection(Slots(jnp.full(1, height, jnp.int32), merged=True), {})
        untouched_row = evaluator.rows(x, padding)
    else:
        untouched_row = jnp.zeros_like(rows, shape=(1, *aval.shape[1:]))
    untouched = height - touched.sum()
    if sums:
        # In 16 bits, the count alone could overflow or be rounded.
        each, total = (
            reducer(widen(x), axes)
            for x in (untouched_row, zero_padding(selection.ids, rows, height))
        )
        rest = jnp.where(untouched > 0, untouched.astype(each.dtype) * each, 0)
        return [(total + rest).astype(aval.dtype)]
    # These reducers ignore repeats, so any row of the table can stand in for padding.
    if slots >= height:
        untouched_row = jnp.where(
            untouched > 0, untouched_row, unsplit(rows)[unsplit(touched).argmax()]
        )
    rows = jnp.where(per_row(touched, rows), rows, untouched_row)
    return [reducer(jnp.concatenate([reducer(rows, (0,))[None], untouched_row]), axes)]


def _in_two_parts(interpreter: Interpreter, eqn: JaxprEqn, x: Value) -> Results:
    """A norm of a dense update, as in LAMB, reads the other rows once and stores none of them."""
    aval, evaluator, support = in_aval(eqn), interpreter.evaluator, dict[Slots, None]()
    if (
        not isinstance(x, Deferred)
        or x.background.is_known
        or aval.dtype.itemsize < 4
        or explicit_sharding(aval)
    ):
        return None
    reducer, axes, height = REDUCERS[eqn.primitive], eqn.params["axes"], aval.shape[0]
    idle = evaluator.idle(x, support, {})
    if not support:
        return [reducer(idle, axes)]
    selection = evaluator.select([*support], height)
    ids, rows = unsplit(selection.ids), unsplit(evaluator.rows(x, selection))
    others = jnp.ones(height, bool).at[ids].set(False, mode="drop")
    nothing = reducer(jnp.zeros(0, aval.dtype), (0,))
    parts = []
    for own, values in (others, idle), (ids < height, rows):
        values = reducer(values, [axis for axis in axes if axis])
        parts.append(reducer(jnp.where(per_row(own, values), values, nothing), (0,)))
    return [reducer(jnp.stack(parts), (0,))]


@rule_for(*PSUMS)
def psum(interpreter: Interpreter, eqn: JaxprEqn, *operands: Value) -> Results:
    """Replicas sum a row-sparse value by exchanging its rows."""
    axes = eqn.params["axes"]
    named = not any(isinstance(axis, int) for axis in axes)
    if len(operands) != 1 or not named or eqn.params.get("axis_index_groups"):
        return None
    if not ((rows := interpreter.as_rows(operands[0])) and rows.parts):
        return None
    own = rows.summands().gathered()
    ids, values = gather_across(own.ids, own.values, axes)
    return [interpreter.dense_if_small(Rows.of(out_aval(eqn), ids, values))]
