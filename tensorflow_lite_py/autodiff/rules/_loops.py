"""Rules for loops."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Atom, ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn

from ..._arrays import PyTree
from ..._jaxprs import avals_of, opened, trace
from ...kernels import fuse
from ...sparse._summands import Summands
from .._forms import Carry, Form, Part, Rows, Running, Slots, Stacked, Value, flat_aval
from .._interpreter import Interpreter, Results
from ._arithmetic import add_parts
from ._registry import rule_for


@rule_for(lax.scan_p)
def scan(interpreter: Interpreter, eqn: JaxprEqn, *operands: Value) -> Results:
    """A carry that only collects rows becomes the stack of each iteration's rows.

    Which carries do is found by trial: the body is traced on the guess that every carry that
    starts row-sparse does, and again without those that proved otherwise.
    """
    body, length = eqn.params["jaxpr"], eqn.params["length"]
    layout = scan_layout(eqn)
    if layout is None or not interpreter.involves_tables(body):
        return None
    first_carry, first_x = layout
    constants = interpreter.with_patches_written(operands[:first_carry])
    starts = operands[first_carry:first_x]
    avals = avals_of(opened(body)[0].invars)
    carry_avals = avals[first_carry:first_x]
    guessed = {
        i for i, x in enumerate(starts) if isinstance(x, Running) or interpreter.can_be_rows(x)
    }

    def run_body(
        inner: Interpreter, sums: dict[int, Carry], dense: dict[int, jax.Array], xs: list[jax.Array]
    ) -> PyTree:
        carries = [
            Running(x, sums[i]) if i in sums else dense[i] for i, x in enumerate(carry_avals)
        ]
        results, added = inner.run(body, [*constants, *carries, *xs]), {}
        for i, carry in sums.items():
            if not (isinstance(after := results[i], Running) and after.carry is carry):
                carry.wrong = True
            elif after.parts:
                added[i] = rows = _turns_rows(inner, Rows(after.aval, after.parts), length)
                carry.wrong |= inner.prefers_dense(length * len(rows.ids), after.aval)
        ys: dict[int, PyTree] = {}
        for i in range(len(carries), len(results)):
            if inner.is_stack(eqn.outvars[i].aval) and (y := inner.as_rows(results[i])):
                rows = y.summands().gathered()
                ys[i] = rows.ids, rows.values
            else:
                ys[i] = inner.whole(results[i])
        return {i: inner.whole(results[i]) for i in dense}, (ys, added)

    while True:
        inner, sums = interpreter.child(), {i: Carry() for i in sorted(guessed)}
        dense_avals = {i: aval for i, aval in enumerate(carry_avals) if i not in sums}
        traced = trace(fuse(partial(run_body, inner, sums)), dense_avals, avals[first_x:])
        guessed = {i for i, carry in sums.items() if not carry.wrong}
        invariant = [x for x in _forms_in(constants) if x in inner.evaluator.wholes.maps[0]]
        if len(guessed) == len(sums) and not invariant:
            break
        interpreter.all_whole(invariant)  # once, not in every iteration

    finals, (ys, added) = lax.scan(
        lambda carries, xs: traced(carries, xs),
        {i: interpreter.whole(starts[i]) for i in dense_avals},
        interpreter.all_whole(operands[first_x:]),
        length=length,
        reverse=eqn.params["reverse"],
        unroll=eqn.params["unroll"],
    )
    results: dict[int, Value] = dict(enumerate(starts)) | finals
    for i, stacked in added.items():
        if stacked.spread:
            ids, values, spread = stacked.spread.stacked(stacked.ids, stacked.values)
        else:
            ids, values, spread = stacked.ids.ravel(), lax.collapse(stacked.values, 0, 2), None
        parts = (Part.of(Slots(ids, spread=spread), values),)
        (results[i],) = add_parts(interpreter, carry_avals[i], starts[i], parts) or ()
    for i, y in ys.items():
        results[i] = _stacked(avals_of(eqn.outvars)[i], *y) if isinstance(y, tuple) else y
    return [*results.values()]


def _turns_rows(interpreter: Interpreter, rows: Rows, turns: object) -> Summands:
    """As one term. Split slots stay split, unless they are merged and their order may be seen."""
    own = rows.summands()
    if own.spread and own.merged and own.spread.has_homes and interpreter.for_speed:
        own = replace(own, merged=False, spread=own.spread.place)
    if own.merged or not (isinstance(turns, int) and turns):
        own = own.gathered()
    return own.with_values(own.values)


def _stacked(aval: ShapedArray, ids: jax.Array, values: jax.Array) -> Stacked:
    """From the rows that each turn gave."""
    turns, height = aval.shape[:2]
    ids = jnp.where(
        ids < height, ids + height * lax.iota(ids.dtype, turns)[:, None], turns * height
    )
    return Stacked(aval, Rows.of(flat_aval(aval), ids.ravel(), lax.collapse(values, 0, 2)))


def scan_layout(eqn: JaxprEqn) -> tuple[int, int] | None:
    """Where the carries and the scanned operands start. Ranks tell, on every JAX version."""
    body = opened(eqn.params["jaxpr"])[0]
    if (len(eqn.invars), len(eqn.outvars)) != (len(body.invars), len(body.outvars)):
        return None
    if not all(hasattr(var.aval, "shape") for var in (*eqn.invars, *eqn.outvars)):
        return None

    def stacked(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
        pairs = zip(avals_of(outer), avals_of(inner), strict=True)
        return sum(len(a.shape) != len(b.shape) for a, b in pairs)

    first_x = len(eqn.invars) - stacked(eqn.invars, body.invars)
    first_carry = first_x - len(eqn.outvars) + stacked(eqn.outvars, body.outvars)
    arrays = all(isinstance(var.aval, ShapedArray) for var in eqn.invars[first_carry:])
    return (first_carry, first_x) if arrays else None


@rule_for(lax.while_p)
def while_loop(interpreter: Interpreter, eqn: JaxprEqn, *operands: Value) -> Results:
    """The trip count is unknown, so carries are dense; each iteration is still rewritten."""
    test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    batched = test.out_avals[0].shape  # by vmap, which has its own semantics
    if batched or not interpreter.involves_tables(body):
        return None
    first_constant = eqn.params["cond_nconsts"]
    first_carry = first_constant + eqn.params["body_nconsts"]
    wholes = interpreter.all_whole(operands)

    def run(
        jaxpr: ClosedJaxpr, constants: list[jax.Array], carries: list[jax.Array]
    ) -> list[jax.Array]:
        inner = interpreter.child()
        return inner.all_whole(inner.run(jaxpr, [*constants, *carries]))

    return lax.while_loop(
        lambda carries: run(test, wholes[:first_constant], carries)[0],
        fuse(partial(run, body, wholes[first_constant:first_carry])),
        wholes[first_carry:],
    )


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
