"""Rules for calls, branches and `shard_map`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tensorflow_lite_py._arrays import vary_over, varying_axes
from tensorflow_lite_py._jaxprs import Equation, stage
from tensorflow_lite_py.autodiff import _ledger
from tensorflow_lite_py.autodiff._arithmetic import Results
from tensorflow_lite_py.autodiff._forms import (
    Part,
    Slots,
    Value,
    is_row_sparse,
)
from tensorflow_lite_py.autodiff._interpreter import Interpreter, Rule
from tensorflow_lite_py.autodiff._scope import densify, joined_parts
from tensorflow_lite_py.kernels import Term
from tensorflow_lite_py.sparse._indexed_slices import Summands

CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call")


def call(interpreter: Interpreter, eqn: Equation, *operands: Value) -> Results:
    jaxpr = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
    if not interpreter.involves_tables(jaxpr):
        return None
    return interpreter.run(jaxpr, operands, interpreter.used_outputs)


def jit(interpreter: Interpreter, eqn: Equation, *operands: Value) -> Results:
    """Inlines the call. The shardings that it declares become constraints."""

    def constrained(values: Sequence[Value], shardings: Sequence[Any]) -> list[Value]:
        return [
            interpreter.related(lax.with_sharding_constraint(interpreter.whole(x), sharding), x)
            if isinstance(sharding, jax.sharding.Sharding) and not (x is None or is_row_sparse(x))
            else x
            for x, sharding in zip(values, shardings, strict=True)
        ]

    if not interpreter.involves_tables(eqn.params["jaxpr"]):
        return None
    results = call(interpreter, eqn, *constrained(operands, eqn.params["in_shardings"]))
    return constrained(results or [], eqn.params["out_shardings"])


def checkpoint(interpreter: Interpreter, eqn: Equation, *operands: Value) -> Results:
    """Inlines the call, behind the barrier that stops XLA from undoing the recomputation."""
    if not interpreter.involves_tables(eqn.params["jaxpr"]):
        return None
    values = dict(enumerate(operands))
    if eqn.params["differentiated"] and eqn.params["prevent_cse"]:
        # One barrier for each `shard_map` type, since a barrier makes its operands vary alike.
        activations: dict[Any, dict[int, jax.Array]] = defaultdict(dict)
        for index, x in values.items():
            if isinstance(x, jax.Array) and not interpreter.is_table(eqn.invars[index].aval):
                activations[varying_axes(x)][index] = x
        for group in activations.values():
            values |= lax.optimization_barrier(group)
    return call(interpreter, eqn, *values.values())


def cond(interpreter: Interpreter, eqn: Equation, index: Value, *operands: Value) -> Results:
    """An output that is row-sparse in every branch stays so, padded to the longest."""
    branches, avals = eqn.params["branches"], [var.aval for var in eqn.outvars]
    if not any(map(interpreter.involves_tables, branches)):
        return None
    if eqn.params.get("branches_platforms"):  # chosen at lowering
        results = interpreter.bind(eqn, [index, *operands])
        return [interpreter.related(result, *operands) for result in results]
    operands = interpreter.written(operands)
    made: list[list[Value]] = []

    def run_branch(jaxpr: Any) -> list[Any]:
        inner = interpreter.child()
        made.append(results := inner.run(jaxpr, operands))
        parts = list(map(inner.parts, results))
        dense = [x for x, found in zip(results, parts, strict=True) if found is None]
        wholes = iter(inner.scope.all_whole(dense, inner.site))
        return [
            next(wholes) if found is None else joined_parts(found, aval)
            for found, aval in zip(parts, avals, strict=True)
        ]

    replays, types = zip(
        *(stage(interpreter.fuse(partial(run_branch, jaxpr))) for jaxpr in branches), strict=True
    )
    slots = [
        max(ids.shape[0] for ids, _ in kinds) if all(isinstance(k, tuple) for k in kinds) else None
        for kinds in zip(*types, strict=True)
    ]

    def agree(replay: Callable[[], list[Any]]) -> list[Any]:
        return list(map(_as_branch_output, replay(), avals, slots))

    outputs = lax.switch(interpreter.whole(index), [partial(agree, replay) for replay in replays])
    results = []
    for output, aval, sources in zip(outputs, avals, zip(*made, strict=True), strict=True):
        if isinstance(output, tuple):
            parts = (Part.of(Slots(output[0]), output[1]),) if len(output[0]) else ()
            output = interpreter.from_parts(aval, parts)
        elif any(is_row_sparse(x) and x.background.support for x in sources):
            interpreter.scope.note(_ledger.DenseWork(output, interpreter.site))
        results.append(interpreter.related(output, *sources))
    return results


def _as_branch_output(output: Any, aval: Any, slots: int | None) -> Any:
    if not isinstance(output, tuple):
        return output
    ids, values = output
    if slots is None:
        return densify(aval, Summands(ids, (Term(values),)))
    spare = [(0, slots - len(ids))]
    ids = jnp.pad(ids, spare, constant_values=aval.shape[0])
    values = jnp.pad(values, spare + [(0, 0)] * (values.ndim - 1))
    return tuple(vary_over(x, aval.manual_axis_type.varying) for x in (ids, values))


def shard_map(interpreter: Interpreter, eqn: Equation, *operands: Value) -> Results:
    """Operands and results are dense, and the body is rewritten."""
    params = eqn.params
    if not interpreter.involves_tables(params["jaxpr"]):
        return None
    wholes, shards_out = interpreter.scope.all_whole(operands, interpreter.site), []

    @jax.shard_map(
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    @interpreter.fuse
    def run(*shards: Any) -> tuple[Any, ...]:
        inner = interpreter.child()
        for shard, whole in zip(shards, wholes, strict=True):
            inner.derived(shard, whole)
        shards_out.extend(inner.scope.all_whole(inner.run(params["jaxpr"], shards), inner.site))
        return tuple(shards_out)

    results = run(*wholes)
    return list(map(interpreter.derived, results, shards_out))


LOOKUP_RULES: dict[str, Rule] = {
    "jit": jit,
    "closed_call": call,
    "eval_jaxpr": call,
    "remat2": checkpoint,
    "checkpoint": checkpoint,
    "cond": cond,
}
RULES: dict[str, Rule] = {
    **LOOKUP_RULES,
    **dict.fromkeys(CUSTOM_CALLS, call),
    "shard_map": shard_map,
}
