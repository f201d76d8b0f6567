"""Runs the pass on a jaxpr, from arrays and `IndexedSlices` to arrays and `IndexedSlices`."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun

from .. import kernels
from .._arrays import promoting
from .._jaxprs import avals_of, in_aval, nested_equations, opened, shapes_given, trace
from .._primitives import CUSTOM_CALLS
from ..sparse._indexed_slices import Gradient, IndexedSlices, from_summands, is_sparse, summands
from ..sparse._summands import Summands
from ._caches import is_cache
from ._forms import Part, Rows, Slots, Value, support_of
from ._interpreter import Interpreter, Rule, is_cheaper_dense
from ._ledger import Ledger
from ._traffic import pays
from .rules import RULES
from .rules._indexing import partial_access
from .rules._kernels import table_of
from .rules._lazy import is_mask
from .rules._stacks import Stack, stacks_in, with_stacks

_Operands = Sequence[jax.Array | Summands]
_ALWAYS_GAIN = {kernels.launch_p, kernels.spread_bags_p, *kernels.WRITES}  # from the pass


def rewrite(
    jaxpr: ClosedJaxpr,
    arguments: Sequence[Gradient],
    *,
    may_be_sparse: Sequence[bool] = (),
    for_speed: bool = False,
    retreats: bool = True,
) -> list[Gradient]:
    """Evaluates `jaxpr`.

    Args:
        may_be_sparse: marks the outputs that are an `IndexedSlices` if they can be.
        for_speed: leave a table dense if it is so small that this is cheaper.
        retreats: run as written any gradient that ends up dense all the same.
    """
    inner, constants = opened(jaxpr)
    rules: Mapping[Primitive, Rule] = RULES
    if not all(isinstance(var.aval, ShapedArray) for var in (*inner.constvars, *inner.invars)):
        # Opening a custom call needs the `custom_jvp` below, which cannot take a ref.
        rules = {op: rule for op, rule in RULES.items() if op not in CUSTOM_CALLS}
    equations = [eqn for eqn in nested_equations(jaxpr) if eqn.primitive in rules]
    allowed = may_be_sparse or [False] * len(inner.outvars)
    sparse: list[Any] = [*filter(is_sparse, arguments), *compress(avals_of(inner.outvars), allowed)]
    heights, stacks = _tables_in(equations, shapes_given(jaxpr), for_speed)
    if not (heights := heights | {x.shape[0] for x in sparse}):
        return jaxpr_as_fun(jaxpr)(*arguments)
    rules = with_stacks(rules) if stacks else rules
    is_masked = any(map(is_mask, equations))
    can_be_plain = not any(map(is_sparse, arguments)) and _ALWAYS_GAIN.isdisjoint(
        x.primitive for x in equations
    )
    can_be_plain &= not any(map(is_cache, heights))

    engine = partial(Interpreter, rules, heights, stacks, for_speed, is_masked)

    def evaluate(constants: Sequence[jax.Array], operands: _Operands) -> _Operands:
        def run(ledger: Ledger) -> _Operands:
            values, interpreter = map(_as_value, operands, avals_of(inner.invars)), engine(ledger)
            results = interpreter.run(inner, list(values), None, constants)
            return list(map(partial(_as_output, interpreter), results, allowed))

        # The user's code was checked as it was traced. The pass's caches outlive nested traces.
        with jax.check_tracer_leaks(False), promoting():
            traced = trace(partial(run, ledger := Ledger()))
            if not retreats:
                return kernels.run_fused(traced)
            # A write gains nothing if its table has to be copied first.
            copies = ledger.lost and not is_masked and kernels.needed_after_writes(traced.jaxpr)
            gained = set() if copies else ledger.gained
            is_plain = can_be_plain and not gained and (ledger.lost or ledger.has_small)
            if not is_plain and (wasted := ledger.lost - gained):
                traced = trace(partial(run, Ledger(wasted)))
            if is_plain or (
                can_be_plain and ledger.has_dense_work and not pays(traced.jaxpr, jaxpr)
            ):
                return jax.core.eval_jaxpr(inner, constants, *operands)
            return kernels.run_fused(traced)

    # Inlining a custom_jvp or custom_vjp call loses its rule. So whoever differentiates the
    # rewritten program gets the derivative of the original one.
    def original(constants: Sequence[jax.Array], operands: _Operands) -> _Operands:
        dense = [from_summands(x).to_dense() if isinstance(x, Summands) else x for x in operands]
        outputs = jax.core.eval_jaxpr(inner, constants, *dense)
        if not any(allowed):
            return outputs
        patterns = evaluate(*jax.lax.stop_gradient((constants, operands)))
        return list(map(_in_slots_of, patterns, outputs))

    operands = [summands(x) if isinstance(x, IndexedSlices) else x for x in arguments]
    custom = (eqn.params["call_jaxpr"] for eqn in equations if eqn.primitive in CUSTOM_CALLS)
    if any(map(engine(Ledger()).involves_tables, custom)):
        differentiable = jax.custom_jvp(lambda *inputs: _joined(evaluate(*inputs)))
        differentiable.defjvp(lambda primals, tangents: jax.jvp(original, primals, tangents))
        outputs = differentiable(list(constants), _joined(operands))
    else:
        outputs = evaluate(constants, operands)
    return [from_summands(x) if isinstance(x, Summands) else x for x in outputs]


def _tables_in(
    equations: Sequence[JaxprEqn], given: set[object], for_speed: bool
) -> tuple[frozenset[int], set[Stack]]:
    """The heights of the tables, and the stacks."""
    heights = {table.shape[0] for table in map(table_of, equations) if table is not None}
    heights |= {in_aval(x).shape[0] for x in equations if is_mask(x) and x.params["axes"] == 1}
    stacks = stacks_in(equations, given, heights, for_speed)
    heights |= {height for fields, rows in stacks for height in (rows, fields * rows)}
    for access in filter(None, map(partial_access, equations)):
        shape = access.table.shape
        is_wanted = (shape in given and not for_speed) or not is_cheaper_dense(
            access.slots, shape[0]
        )
        heights |= {shape[0]} if is_wanted and shape[:2] not in stacks else set()
    return frozenset(heights), stacks


def _as_value(operand: jax.Array | Summands, aval: ShapedArray) -> Value:
    if not isinstance(operand, Summands):
        return operand
    return Rows(aval, (Part(Slots(operand.ids, operand.merged, operand.spread), operand.terms),))


def _as_output(interpreter: Interpreter, value: Value, may_be_sparse: bool) -> jax.Array | Summands:
    if not (may_be_sparse and (rows := interpreter.as_rows(value))):
        return interpreter.whole(value)
    interpreter.evaluator.ledger.gain(support_of([value]))
    return rows.summands()


def _joined(operands: _Operands) -> _Operands:
    """With one term each, so that a function and its derivative rule agree on the structure."""
    return [x.with_values(x.values) if isinstance(x, Summands) else x for x in operands]


def _in_slots_of(pattern: jax.Array | Summands, dense: jax.Array) -> jax.Array | Summands:
    if not isinstance(pattern, Summands):
        return dense
    ids = kernels.group_ids(kernels.unsplit(pattern.ids), len(dense)).ids
    rows = kernels.zero_padding(ids, kernels.take_rows(dense, ids), len(dense))
    ids, rows = (kernels.split_like(x, pattern.ids) for x in (ids, rows))
    return dataclasses.replace(pattern.with_values(rows), ids=ids)
