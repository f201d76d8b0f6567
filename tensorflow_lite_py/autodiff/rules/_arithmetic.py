"""Rules for elementwise ops."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from ..._arrays import vary_alike
from ..._jaxprs import avals_of, bind, in_aval, out_aval
from ..._primitives import ADDS
from ...kernels import Term
from .._forms import (
    Form,
    Part,
    Patch,
    Rows,
    Running,
    Value,
    background_of,
    defer,
    is_row_sparse,
    support_of,
)
from .._interpreter import Interpreter, Results
from ._backgrounds import ELEMENTWISE, after_elementwise, after_moving
from ._registry import rule_for


@rule_for(*ELEMENTWISE.keys() - {*ADDS, lax.sub_p, lax.convert_element_type_p})
def elementwise(
    interpreter: Interpreter,
    eqn: JaxprEqn,
    *operands: Value,
    sum_of: tuple[Value, Form] | None = None,
) -> Results:
    aval, shapes = out_aval(eqn), [x.shape for x in avals_of(eqn.invars)]
    if aval.shape and not interpreter.is_table(aval):
        return None
    # A patch that meets other rows is written now, or each step of a loop would redo the earlier.
    patches = (x for x in operands if isinstance(x, Patch))
    interpreter.all_whole([x for x in patches if set() < support_of([x]) < support_of(operands)])
    operands = tuple(map(interpreter.evaluator.cheapest, operands))
    by_row = [bool(aval.shape) and shape[:1] == aval.shape[:1] for shape in shapes]
    backgrounds = [  # an operand that is broadcast cannot be the array that the result patches
        background if shape == aval.shape else after_moving(background)
        for background, shape in zip(map(background_of, operands, by_row), shapes, strict=True)
    ]
    if not aval.shape and not all(background.fills for background in backgrounds):
        return None  # scalars are followed only while their value is known

    def on_rows(ids: jax.Array, *rows: jax.Array) -> jax.Array:
        if eqn.primitive is lax.convert_element_type_p:  # its parameters hold the table's sharding
            return lax.convert_element_type(rows[0], aval.dtype)
        return bind(eqn, vary_alike(*rows))[0]

    return defer(eqn, operands, by_row, on_rows, after_elementwise(eqn, backgrounds), sum_of)


def add_parts(
    interpreter: Interpreter, aval: ShapedArray, total: Value, parts: tuple[Part, ...]
) -> Results:
    """`total` plus rows, or None if `total` is neither row-sparse nor a loop's running sum."""
    if isinstance(total, Running):
        return [Running(aval, total.carry, total.parts + parts)]
    own = interpreter.as_rows(total)
    return [interpreter.dense_if_small(Rows(aval, own.parts + parts))] if own else None


@rule_for(*ADDS, lax.sub_p)
def add(interpreter: Interpreter, eqn: JaxprEqn, x: Value, y: Value) -> Results:
    """Sparse plus sparse joins their rows; dense plus sparse is a patch."""
    aval, subtracts = out_aval(eqn), eqn.primitive is lax.sub_p
    if not interpreter.is_table(aval) or any(a.shape != aval.shape for a in avals_of(eqn.invars)):
        return elementwise(interpreter, eqn, x, y)
    for total, addend in [(x, y)] if subtracts else [(x, y), (y, x)]:
        if not is_row_sparse(addend):
            continue
        if not (is_row_sparse(total) or isinstance(total, Running)):
            return elementwise(interpreter, eqn, x, y, sum_of=(total, addend))
        same_rows = set(total.background.support) == set(addend.background.support)
        if same_rows and not isinstance(total, Running):
            break  # joining would merge the same ids again
        if rows := interpreter.as_rows(addend):
            parts = tuple(part.map(jnp.negative) if subtracts else part for part in rows.parts)
            if results := add_parts(interpreter, aval, total, parts):
                return results
    return elementwise(interpreter, eqn, x, y)


@rule_for(lax.convert_element_type_p)
def convert(interpreter: Interpreter, eqn: JaxprEqn, x: Value) -> Results:
    aval, old_dtype = out_aval(eqn), in_aval(eqn).dtype
    if isinstance(x, Rows | Running) and aval.dtype == old_dtype:
        return [dataclasses.replace(x, aval=aval)]
    floats = all(jnp.issubdtype(dtype, jnp.floating) for dtype in (old_dtype, aval.dtype))
    if not (floats and isinstance(x, Rows)):
        return elementwise(interpreter, eqn, x)
    parts = x.parts
    if parts and aval.dtype.itemsize <= old_dtype.itemsize:  # round each sum, not its terms
        parts = (interpreter.evaluator.merged_part(x),)

    def cast(term: Term) -> Term:  # a bag keeps its one row
        return dataclasses.replace(term, rows=term.rows.astype(aval.dtype))

    return [Rows(aval, tuple(Part(slots, tuple(map(cast, terms))) for slots, terms in parts))]


@rule_for(lax.bitcast_convert_type_p)
def bitcast(interpreter: Interpreter, eqn: JaxprEqn, x: Value) -> Results:
    keeps_shape = in_aval(eqn).shape == out_aval(eqn).shape
    return elementwise(interpreter, eqn, x) if keeps_shape else None
