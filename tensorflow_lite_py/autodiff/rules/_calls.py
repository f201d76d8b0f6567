"""Rules for calls, branches and `shard_map`."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, primitives

from ..._arrays import AxisNames, vary_over, varying_axes
from ..._jaxprs import Traced, avals_of, trace
from ..._primitives import CALLS, CUSTOM_CALLS, shard_map_p
from ...kernels import fuse
from .._evaluator import densify
from .._forms import Rows, Stacked, Value, flat_aval, is_row_sparse
from .._interpreter import Interpreter, Results
from ._registry import rule_for

# How a value leaves a branch: as an array, or as ids and rows.
_Output = jax.Array | tuple[jax.Array, jax.Array]


@rule_for(*CALLS, *CUSTOM_CALLS)
def call(interpreter: Interpreter, eqn: JaxprEqn, *operands: Value) -> Results:
    jaxpr = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
    if not interpreter.involves_tables(jaxpr):
        return None
    return interpreter.run(jaxpr, operands, eqn.outvars)


@rule_for(primitives.jit_p)
def jit(interpreter: Interpreter, eqn: JaxprEqn, *operands: Value) -> Results:
    """Inlines the call. The shardings that it declares become constraints."""

    def constrained(values: Sequence[Value], shardings: Sequence[object]) -> list[Value]:
        return [
            lax.with_sharding_constraint(interpreter.whole(x), sharding)
            if isinstance(sharding, jax.sharding.Sharding) and not (x is None or is_row_sparse(x))
            else x
            for x, sharding in zip(values, shardings, strict=True)
        ]

    if not interpreter.involves_tables(eqn.params["jaxpr"]):
        return None
    results = call(interpreter, eqn, *constrained(operands, eqn.params["in_shardings"]))
    return constrained(results or [], eqn.params["out_shardings"])


@rule_for(primitives.remat_p)
def checkpoint(interpreter: Interpreter, eqn: JaxprEqn, *operands: Value) -> Results:
    """Inlines the call, behind the barrier that stops XLA from undoing the recomputation."""
    if not interpreter.involves_tables(eqn.params["jaxpr"]):
        return None
    values = dict(enumerate(operands))
    if eqn.params["differentiated"] and eqn.params["prevent_cse"]:
        # One barrier for each `shard_map` type, since a barrier makes its operands vary alike.
        activations: dict[AxisNames, dict[int, jax.Array]] = defaultdict(dict)
        for index, x in values.items():
            if isinstance(x, jax.Array) and not interpreter.is_table(eqn.invars[index].aval):
                activations[varying_axes(x)][index] = x
        for group in activations.values():
            values |= lax.optimization_barrier(group)
    return call(interpreter, eqn, *values.values())


@rule_for(lax.cond_p)
def cond(interpreter: Interpreter, eqn: JaxprEqn, index: Value, *operands: Value) -> Results:
    """An output that is row-sparse in every branch stays so, padded to the longest."""
    branches, avals = eqn.params["branches"], avals_of(eqn.outvars)
    chosen_at_lowering = eqn.params.get("branches_platforms")
    if chosen_at_lowering or not any(map(interpreter.involves_tables, branches)):
        return None
    arguments = interpreter.with_patches_written(operands)

    def run_branch(jaxpr: ClosedJaxpr) -> list[_Output]:
        inner = interpreter.child()
        results = inner.run(jaxpr, arguments)
        flat = (x.flat if isinstance(x, Stacked) else x for x in results)
        sparse = [rows.summands().gathered() if rows else None for rows in map(inner.as_rows, flat)]
        return [
            (rows.ids, rows.values) if rows else jnp.asarray(inner.whole(x))
            for x, rows in zip(results, sparse, strict=True)
        ]

    traced = [trace(fuse(partial(run_branch, jaxpr))) for jaxpr in branches]
    slots = [
        _common_slots(types)
        for types in zip(*(x.rebuild(x.jaxpr.out_avals) for x in traced), strict=True)
    ]

    def in_common_type(branch: Traced) -> list[_Output]:
        return list(map(_with_slots, branch(), avals, slots))

    outputs = lax.switch(interpreter.whole(index), [partial(in_common_type, x) for x in traced])
    results: list[Value] = []
    for x, aval in zip(outputs, avals, strict=True):
        if isinstance(x, tuple):
            rows = _as_rows(aval, *x)
            x = interpreter.dense_if_small(rows)
            x = x if rows.aval is aval else Stacked(aval, x)
        results.append(x)
    return results


def _common_slots(outputs: Sequence[_Output]) -> int | None:
    """None unless every branch gives rows, and all of the table or all of the flat stack."""
    pairs = [x for x in outputs if isinstance(x, tuple)]
    agree = len(pairs) == len(outputs) and len({values.ndim for _, values in pairs}) == 1
    return max(ids.size for ids, _ in pairs) if agree else None


def _as_rows(aval: ShapedArray, ids: jax.Array, values: jax.Array) -> Rows:
    aval = flat_aval(aval) if values.ndim < aval.ndim else aval
    return Rows.of(aval, ids, values) if len(ids) else Rows(aval, ())


def _with_slots(output: _Output, aval: ShapedArray, slots: int | None) -> _Output:
    """A row-sparse output, padded to that many slots or, for None, made dense."""
    if not isinstance(output, tuple):
        return output
    ids, values = output
    rows = _as_rows(aval, ids, values)
    if slots is None:
        return densify(rows).reshape(aval.shape)
    spare, axes = [(0, slots - len(ids))], aval.manual_axis_type.varying
    ids = jnp.pad(ids, spare, constant_values=rows.aval.shape[0])
    values = jnp.pad(values, spare + [(0, 0)] * (values.ndim - 1))
    return vary_over(ids, axes), vary_over(values, axes)


@rule_for(shard_map_p)
def shard_map(interpreter: Interpreter, eqn: JaxprEqn, *operands: Value) -> Results:
    """Operands and results are dense, and the body is rewritten."""
    params = eqn.params
    if not interpreter.involves_tables(params["jaxpr"]):
        return None

    @jax.shard_map(
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    @fuse
    def run(*shards: jax.Array) -> tuple[jax.Array, ...]:
        inner = interpreter.child()
        return tuple(inner.all_whole(inner.run(params["jaxpr"], shards)))

    return run(*interpreter.all_whole(operands))
