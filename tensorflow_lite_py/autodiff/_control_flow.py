"""Rules for calls, branches and loops."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tensorflow_lite_py._arrays import vary_over, varying_axes
from tensorflow_lite_py.autodiff import _ledger
from tensorflow_lite_py.autodiff._arithmetic import Results, add_parts
from tensorflow_lite_py.autodiff._forms import (
    Carry,
    Form,
    Part,
    Running,
    Slots,
    Value,
    is_patch,
    is_row_sparse,
    slot_count,
)
from tensorflow_lite_py.autodiff._interpreter import Interpreter, Rule
from tensorflow_lite_py.autodiff._jaxprs import Equation, opened, stage
from tensorflow_lite_py.autodiff._scope import densify, joined_parts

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
    if eqn.params.get("branches_platforms"):  # chosen at lowering; used here for in-place writes
        results = interpreter.bind(eqn, [index, *operands])
        return [interpreter.related(result, *operands) for result in results]
    operands = _written(interpreter, operands)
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

    replays, types = zip(*(stage(partial(run_branch, jaxpr)) for jaxpr in branches), strict=True)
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
            parts = (Part(Slots(output[0]), output[1]),) if len(output[0]) else ()
            output = interpreter.from_parts(aval, parts)
        elif any(is_row_sparse(x) and x.background.support for x in sources):
            interpreter.scope.note(_ledger.DenseWork(output, interpreter.site))
        results.append(interpreter.related(output, *sources))
    _note_reads(interpreter, operands, results)
    return results


def _as_branch_output(output: Any, aval: Any, slots: int | None) -> Any:
    if not isinstance(output, tuple):
        return output
    if slots is None:
        return densify(aval, *output)
    ids, values = output
    spare = [(0, slots - len(ids))]
    ids = jnp.pad(ids, spare, constant_values=aval.shape[0])
    values = jnp.pad(values, spare + [(0, 0)] * (values.ndim - 1))
    return tuple(vary_over(x, aval.manual_axis_type.varying) for x in (ids, values))


def scan(interpreter: Interpreter, eqn: Equation, *operands: Value) -> Results:
    """A carry that only collects rows becomes the stack of each iteration's rows.

    Which carries do is found by trial: the body is traced on the guess that every carry that
    starts row-sparse does, and again without those that proved otherwise.
    """
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    layout = _scan_layout(eqn)
    if layout is None or not interpreter.involves_tables(body):
        return None
    first_carry, first_x = layout
    constants = _written(interpreter, operands[:first_carry])
    starts = operands[first_carry:first_x]
    avals = [var.aval for var in opened(body)[0].invars]
    carry_avals = avals[first_carry:first_x]
    guessed = {
        i for i, x in enumerate(starts) if isinstance(x, Running) or interpreter.can_list_rows(x)
    }

    def run_body(inner: Interpreter, sums: dict[int, Carry], dense: dict[int, Any], xs: Any) -> Any:
        carries = [
            inner.related(Running(aval, sums[i]) if i in sums else dense[i], starts[i])
            for i, aval in enumerate(carry_avals)
        ]
        results = inner.run(body, [*constants, *carries, *xs])
        added = {}
        for i, (before, after) in enumerate(zip(carries, results, strict=False)):
            inner.related(after, before)
            if i not in sums:
                continue
            if isinstance(after, Running) and after.carry is sums[i]:
                added[i] = joined_parts(after.parts, after.aval) if after.parts else None
                slots = length * slot_count(after.parts)
                if not inner.worth_keeping_sparse(slots, after.aval):
                    too_small.append(_ledger.TooSmall(starts[i], slots))
                    sums[i].spoiled = True
            else:
                sums[i].spoiled = True
        kept = [*(results[i] for i in dense), *results[len(carries) :]]
        wholes = inner.scope.all_whole(kept, inner.site)
        return dict(zip(dense, wholes, strict=False)), (wholes[len(dense) :], added)

    too_small: list[_ledger.Entry] = []
    ledger = interpreter.scope.ledger
    while True:
        inner, sums, entries = interpreter.child(), {i: Carry() for i in guessed}, len(ledger or ())
        dense_avals = {i: aval for i, aval in enumerate(carry_avals) if i not in sums}
        replay, _ = stage(partial(run_body, inner, sums), dense_avals, avals[first_x:])
        guessed = {i for i, carry in sums.items() if not carry.spoiled}
        invariant = [x for x in _forms_in(constants) if x in inner.scope.wholes.maps[0]]
        if len(guessed) == len(sums) and not invariant:
            break
        del (ledger or [])[entries:]
        interpreter.scope.all_whole(invariant, interpreter.site)  # once, not in every iteration
    for entry in too_small:
        interpreter.scope.note(entry)

    dense_starts = {i: interpreter.whole(starts[i]) for i in dense_avals}
    for i, start in dense_starts.items():
        if is_row_sparse(starts[i]):
            interpreter.scope.note(_ledger.DenseWork(start, interpreter.site))
    finals, (ys, added) = lax.scan(
        replay,
        dense_starts,
        [interpreter.whole(x) for x in operands[first_x:]],
        length=length,
        reverse=eqn.params["reverse"],
        unroll=eqn.params["unroll"],
    )
    for i, stacked in added.items():
        finals[i] = starts[i]
        if stacked is not None:
            ids, values = (lax.collapse(x, 0, 2) for x in stacked)
            part = Part(Slots(ids), values)
            finals[i] = add_parts(interpreter, carry_avals[i], starts[i], (part,))
    results = [*(interpreter.related(finals[i], x) for i, x in enumerate(starts)), *ys]
    _note_reads(interpreter, constants, results)
    return results


def _scan_layout(eqn: Equation) -> tuple[int, int] | None:
    """Where the carries and the scanned operands start. Ranks tell, on every JAX version."""
    body = opened(eqn.params["jaxpr"])[0]
    if (len(eqn.invars), len(eqn.outvars)) != (len(body.invars), len(body.outvars)):
        return None
    if not all(hasattr(var.aval, "shape") for var in (*eqn.invars, *eqn.outvars)):
        return None

    def stacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(
            len(a.aval.shape) != len(b.aval.shape) for a, b in zip(outer, inner, strict=True)
        )

    first_x = len(eqn.invars) - stacked(eqn.invars, body.invars)
    first_carry = first_x - len(eqn.outvars) + stacked(eqn.outvars, body.outvars)
    arrays = all(isinstance(var.aval, jax.core.ShapedArray) for var in eqn.invars[first_carry:])
    return (first_carry, first_x) if arrays else None


def while_loop(interpreter: Interpreter, eqn: Equation, *operands: Value) -> Results:
    """The trip count is unknown, so carries are dense; each iteration is still rewritten."""
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    batched = opened(test)[0].outvars[0].aval.shape  # by vmap, which has its own semantics
    if batched or not interpreter.involves_tables(body):
        return None
    first_constant = eqn.params["cond_nconsts"]
    first_carry = first_constant + eqn.params["body_nconsts"]
    wholes = interpreter.scope.all_whole(operands, interpreter.site)
    starts = wholes[first_carry:]

    def run(jaxpr: Any, constants: Sequence[Any], carries: list[Any]) -> list[Any]:
        inner = interpreter.child()
        results = inner.run(jaxpr, [*constants, *map(inner.related, carries, starts)])
        return inner.scope.all_whole(list(map(inner.related, results, carries)), inner.site)

    finals = lax.while_loop(
        lambda carries: run(test, wholes[:first_constant], carries)[0],
        partial(run, body, wholes[first_constant:first_carry]),
        starts,
    )
    _note_reads(interpreter, wholes[:first_carry], finals)
    return list(map(interpreter.related, finals, starts))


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
    def run(*shards: Any) -> tuple[Any, ...]:
        inner = interpreter.child()
        for shard, whole in zip(shards, wholes, strict=True):
            inner.derived(shard, whole)
        shards_out.extend(inner.scope.all_whole(inner.run(params["jaxpr"], shards), inner.site))
        return tuple(shards_out)

    results = run(*wholes)
    return list(map(interpreter.derived, results, shards_out))


def _written(interpreter: Interpreter, values: Sequence[Value]) -> tuple[Value, ...]:
    """Finishes pending in-place writes: one made both inside and outside would copy its table."""
    interpreter.scope.all_whole([x for x in values if is_patch(x)], interpreter.site)
    return tuple(map(interpreter.scope.settled, values))


def _forms_in(values: Sequence[Value]) -> list[Form]:
    """The table-shaped forms among `values`, and those that they are built from."""
    found: dict[Form, None] = {}
    pending = list(values)
    while pending:
        value = pending.pop()
        if isinstance(value, Form) and value.aval.shape and value not in found:
            found[value] = None
            pending += getattr(value, "operands", ())
    return list(found)


def _note_reads(interpreter: Interpreter, constants: Sequence[Value], results: Any) -> None:
    floats = [
        x for x in results if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)
    ]
    for table in constants:
        if floats and isinstance(table, jax.Array):
            interpreter.scope.note_read(table, floats[0])


LOOKUP_RULES: dict[str, Rule] = {
    "jit": jit,
    "closed_call": call,
    "eval_jaxpr": call,
    "remat2": checkpoint,
    "checkpoint": checkpoint,
    "cond": cond,
    "scan": scan,
}
RULES: dict[str, Rule] = {
    **LOOKUP_RULES,
    **dict.fromkeys(CUSTOM_CALLS, call),
    "shard_map": shard_map,
    "while": while_loop,
}
