"""Runs the pass on a jaxpr, from arrays and `IndexedSlices` to arrays and `IndexedSlices`."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun

from .. import kernels
from .._arrays import promoting
from .._jaxprs import avals_of, nested_equations, opened
from .._primitives import CUSTOM_CALLS
from ..sparse._indexed_slices import Gradient, IndexedSlices, from_summands, is_sparse, summands
from ..sparse._summands import Summands
from ._forms import Part, Rows, Slots, Value
from ._interpreter import Goal, Interpreter, Rule, is_cheaper_dense
from .rules import GRADIENT_RULES, RULES
from .rules._indexing import partial_access
from .rules._kernels import table_of
from .rules._lazy import LazyRules
from .rules._stacks import Stack, stacks_in, with_stacks

_Operands = Sequence[jax.Array | Summands]


def rewrite(
    jaxpr: ClosedJaxpr,
    arguments: Sequence[Gradient],
    goal: Goal,
    may_be_sparse: Sequence[bool] | None = None,
    lazy: LazyRules | None = None,
    engine: Callable[..., Interpreter] = Interpreter,
) -> list[Gradient]:
    """Evaluates `jaxpr`. An output marked in `may_be_sparse` is an `IndexedSlices` if it can be."""
    inner, constants = opened(jaxpr)
    rules = GRADIENT_RULES if goal is Goal.LOOKUPS else RULES
    if not all(isinstance(var.aval, ShapedArray) for var in (*inner.constvars, *inner.invars)):
        rules = _without(rules, CUSTOM_CALLS)  # a ref cannot enter the custom_jvp below
    equations = [eqn for eqn in nested_equations(jaxpr) if eqn.primitive in rules]
    heights = {table.shape[0] for table in map(table_of, equations) if table is not None}
    heights |= {x.dense_shape[0] for x in arguments if is_sparse(x)}
    stacks: set[Stack] = set()
    if goal in (Goal.SPEED, Goal.LAZY):
        inputs = avals_of([*inner.constvars, *inner.invars])
        if stacks := stacks_in(equations, inputs, heights, goal):
            rules = with_stacks(rules)
            heights |= {height for fields, rows in stacks for height in (rows, fields * rows)}
        trained = {getattr(x, "shape", None) for x in inputs if goal is Goal.LAZY}
        heights |= {
            x.table.shape[0]
            for x in map(partial_access, equations)
            if x and x.table.shape[:2] not in stacks
            if x.table.shape in trained or not is_cheaper_dense(x.slots, x.table.shape[0])
        }
    if lazy:
        rules, heights = {**rules, **lazy.rules}, heights | lazy.heights
    if not heights:
        return jaxpr_as_fun(jaxpr)(*arguments)
    root = Interpreter(rules, frozenset(heights), goal, stacks)
    allowed = may_be_sparse or [False] * len(inner.outvars)

    def evaluate(
        constants: Sequence[jax.Array], operands: _Operands, without: Collection[Primitive] = ()
    ) -> _Operands:
        @kernels.fuse
        def run() -> _Operands:
            interpreter = engine(_without(rules, without), root.heights, goal, stacks)
            values = list(map(_as_value, operands, avals_of(inner.invars)))
            return _as_outputs(
                interpreter, interpreter.run_step(inner, values, None, constants), allowed
            )

        # The user's code was checked as it was traced. The pass's caches outlive nested traces.
        with jax.check_tracer_leaks(False), promoting():
            return run()

    # Inlining a custom_jvp or custom_vjp call loses its rule. So whoever differentiates the
    # rewritten program gets the derivative of the original one.
    def original(constants: Sequence[jax.Array], operands: _Operands) -> _Operands:
        if (
            lazy or goal is Goal.LAZY
        ):  # the program as written is the dense optimizer, which has other results
            return _joined(evaluate(constants, operands, without=CUSTOM_CALLS))
        dense = [from_summands(x).to_dense() if isinstance(x, Summands) else x for x in operands]
        outputs = jax.core.eval_jaxpr(inner, constants, *dense)
        if not any(allowed):
            return outputs
        patterns = evaluate(*jax.lax.stop_gradient((constants, operands)))
        return list(map(_in_slots_of, patterns, outputs))

    operands = [summands(x) if isinstance(x, IndexedSlices) else x for x in arguments]
    custom = (eqn.params["call_jaxpr"] for eqn in equations if eqn.primitive in CUSTOM_CALLS)
    if any(map(root.involves_tables, custom)):
        differentiable = jax.custom_jvp(lambda *inputs: _joined(evaluate(*inputs)))
        differentiable.defjvp(lambda primals, tangents: jax.jvp(original, primals, tangents))
        outputs = differentiable(list(constants), _joined(operands))
    else:
        outputs = evaluate(constants, operands)
    return [from_summands(x) if isinstance(x, Summands) else x for x in outputs]


def _without(
    rules: Mapping[Primitive, Rule], primitives: Collection[Primitive]
) -> dict[Primitive, Rule]:
    return {primitive: rule for primitive, rule in rules.items() if primitive not in primitives}


def _as_value(operand: jax.Array | Summands, aval: ShapedArray) -> Value:
    if not isinstance(operand, Summands):
        return operand
    return Rows(aval, (Part(Slots(operand.ids, operand.merged, operand.spread), operand.terms),))


def _as_outputs(
    interpreter: Interpreter, results: Sequence[Value], may_be_sparse: Sequence[bool]
) -> _Operands:
    sparse = {}
    for index, allowed in enumerate(may_be_sparse):
        rows = interpreter.as_rows(results[index]) if allowed else None
        if rows and (rows.parts or interpreter.goal is Goal.SPARSITY):
            sparse[index] = rows.summands()
    return [sparse.get(index) or interpreter.whole(x) for index, x in enumerate(results)]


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
