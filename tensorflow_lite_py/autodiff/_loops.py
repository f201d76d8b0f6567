"""Rules for loops."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import lax

from tensorflow_lite_py._jaxprs import Equation, opened, stage
from tensorflow_lite_py.autodiff import _ledger
from tensorflow_lite_py.autodiff._arithmetic import Results, add_parts
from tensorflow_lite_py.autodiff._forms import (
    Carry,
    Form,
    Part,
    Running,
    Slots,
    Value,
    is_row_sparse,
    slot_count,
)
from tensorflow_lite_py.autodiff._interpreter import Interpreter, Rule
from tensorflow_lite_py.autodiff._scope import joined_parts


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
    constants = interpreter.written(operands[:first_carry])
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
        replay, _ = stage(
            interpreter.fuse(partial(run_body, inner, sums)), dense_avals, avals[first_x:]
        )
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
            part = Part.of(Slots(ids), values)
            finals[i] = add_parts(interpreter, carry_avals[i], starts[i], (part,))
    return [*(interpreter.related(finals[i], x) for i, x in enumerate(starts)), *ys]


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
        interpreter.fuse(partial(run, body, wholes[first_constant:first_carry])),
        starts,
    )
    return list(map(interpreter.related, finals, starts))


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


LOOKUP_RULES: dict[str, Rule] = {"scan": scan}
RULES: dict[str, Rule] = {**LOOKUP_RULES, "while": while_loop}
