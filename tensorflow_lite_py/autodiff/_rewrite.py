"""Runs the pass on a jaxpr, from arrays and `IndexedSlices` to arrays and `IndexedSlices`."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core

from tensorflow_lite_py._arrays import promoting
from tensorflow_lite_py._jaxprs import nested_equations, opened
from tensorflow_lite_py.autodiff import _arithmetic, _calls, _kernels, _ledger, _lookups, _loops
from tensorflow_lite_py.autodiff._forms import Part, Rows, Slots, Value
from tensorflow_lite_py.autodiff._interpreter import Goal, Interpreter
from tensorflow_lite_py.autodiff._lazy_rules import LazyRules
from tensorflow_lite_py.autodiff._scope import summands_of
from tensorflow_lite_py.kernels import fuse
from tensorflow_lite_py.sparse._indexed_slices import (
    Summands,
    from_summands,
    is_merged,
    is_sparse,
    mark_merged,
    restricted,
    summands,
)

# The rules that decide a gradient's type. Programs rely on that type, so new rules go in `_RULES`.
_LOOKUP_RULES = (
    _arithmetic.LOOKUP_RULES
    | _lookups.LOOKUP_RULES
    | _calls.LOOKUP_RULES
    | _loops.LOOKUP_RULES
    | _kernels.LOOKUP_RULES
)
_RULES = _arithmetic.RULES | _lookups.RULES | _calls.RULES | _loops.RULES | _kernels.RULES


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """JAX checked the user's code as it traced it. The pass keeps old tracers only as names."""
    with jax.check_tracer_leaks(False), promoting():
        yield


def interpreter_for(
    jaxpr: Any, arguments: Sequence[Any], goal: Goal, ledger: list[_ledger.Entry] | None = None
) -> Interpreter:
    rules = _LOOKUP_RULES if goal is Goal.LOOKUPS else _RULES
    inner = opened(jaxpr)[0]
    if not all(isinstance(v.aval, jax.core.ShapedArray) for v in (*inner.constvars, *inner.invars)):
        # `rewrite` could not keep a custom rule's derivative: a ref cannot enter a custom_jvp.
        rules = {name: rules[name] for name in rules.keys() - _calls.CUSTOM_CALLS}
    heights = set()
    for eqn in nested_equations(jaxpr):
        if eqn.primitive.name in rules:
            if _lookups.row_access(eqn) or (
                ledger is not None and _lookups.partial_row_lookups(eqn)
            ):
                heights.add(eqn.invars[0].aval.shape[0])
            elif (table := _kernels.table_of(eqn)) is not None:
                heights.add(table.shape[0])
    heights |= {x.dense_shape[0] for x in arguments if is_sparse(x)}
    return Interpreter(rules, frozenset(heights), goal, ledger)


def rewrite(
    jaxpr: Any,
    arguments: Sequence[Any],
    goal: Goal,
    may_be_sparse: Sequence[bool] | None = None,
    lazy: LazyRules | None = None,
) -> list[Any]:
    """Evaluates `jaxpr`. An output marked in `may_be_sparse` is an `IndexedSlices` if it can be."""
    interpreter = interpreter_for(jaxpr, arguments, goal)
    if lazy:
        rules = {**interpreter.rules, **lazy.rules}
        interpreter = Interpreter(rules, interpreter.heights | lazy.heights, goal)
    if not interpreter.heights:
        return core.jaxpr_as_fun(jaxpr)(*arguments)
    inner, constants = opened(jaxpr)
    may_be_sparse = may_be_sparse or [False] * len(inner.outvars)
    inlines_custom_rule = any(
        eqn.primitive.name in _calls.CUSTOM_CALLS
        and eqn.primitive.name in interpreter.rules
        and interpreter.involves_tables(eqn.params["call_jaxpr"])
        for eqn in nested_equations(jaxpr)
    )
    merged_in = [is_sparse(x) and is_merged(x) for x in arguments]
    merged_out = [False] * len(may_be_sparse)  # a flag that pytrees do not carry

    def evaluate(
        constants: Sequence[Any], arguments: Sequence[Any], without: Collection[str] = ()
    ) -> list[Any]:
        @fuse
        def run() -> list[Any]:
            fresh = interpreter.child()
            fresh.rules = {name: rule for name, rule in fresh.rules.items() if name not in without}
            values = list(map(_as_form, arguments, inner.invars, merged_in))
            results = fresh.run(inner, values, constants=constants)
            outputs, merged_out[:] = _as_outputs(fresh, results, may_be_sparse)
            return outputs

        with unchecked():
            results = run()
        return [
            from_summands(x, var.aval.shape) if isinstance(x, Summands) else x
            for x, var in zip(results, inner.outvars, strict=True)
        ]

    def marked(outputs: list[Any]) -> list[Any]:
        return [mark_merged(x) if flag else x for x, flag in zip(outputs, merged_out, strict=True)]

    if not inlines_custom_rule:
        return marked(evaluate(constants, arguments))

    # Inlining a custom_jvp or custom_vjp call loses its rule. So whoever differentiates the
    # rewritten program gets the derivative of the original one.
    def original(constants: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        if lazy:  # the dense program is another optimizer
            return evaluate(constants, arguments, without=_calls.CUSTOM_CALLS)
        dense = [x.to_dense() if is_sparse(x) else x for x in arguments]
        outputs = list(jax.core.eval_jaxpr(inner, constants, *dense))
        if any(may_be_sparse):
            patterns = evaluate(*jax.lax.stop_gradient((constants, arguments)))
            outputs = list(map(restricted, outputs, patterns))
        return outputs

    differentiable = jax.custom_jvp(lambda constants, arguments: evaluate(constants, arguments))
    differentiable.defjvp(lambda primals, tangents: jax.jvp(original, primals, tangents))
    return marked(differentiable(list(constants), list(arguments)))


def _as_form(argument: Any, var: Any, merged: bool) -> Value:
    if not is_sparse(argument):
        return argument
    ids, terms = summands(argument)
    return Rows(var.aval, (Part(Slots(ids, merged), terms),))


def _as_outputs(
    interpreter: Interpreter, results: Sequence[Value], may_be_sparse: Sequence[bool]
) -> tuple[list[Any], list[bool]]:
    """Arrays and `Summands`, and which of those are merged."""
    outputs, merged = list(results), [False] * len(results)
    for index, (value, allowed) in enumerate(zip(results, may_be_sparse, strict=True)):
        parts = interpreter.parts(value) if allowed else None
        if parts or (parts is not None and interpreter.goal is Goal.SPARSITY):
            outputs[index] = summands_of(parts, value.aval)
            merged[index] = len(parts) == 1 and parts[0].slots.merged
    return interpreter.scope.all_whole(outputs, interpreter.site), merged
