"""Rules for ops that work row by row, and for reductions over the rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tensorflow_lite_py._arrays import vary_alike, vary_over, widen
from tensorflow_lite_py._jaxprs import Equation, bind
from tensorflow_lite_py.autodiff._backgrounds import ELEMENTWISE, after_elementwise
from tensorflow_lite_py.autodiff._forms import (
    Background,
    Deferred,
    Form,
    Part,
    RowFunction,
    Rows,
    Running,
    Slots,
    Value,
    aval_of,
    background_of,
    is_patch,
    is_row_sparse,
)
from tensorflow_lite_py.autodiff._interpreter import Goal, Interpreter, Rule
from tensorflow_lite_py.autodiff._scope import Selection, joined_parts
from tensorflow_lite_py.kernels import gather_across, on_mesh, per_row, zero_padding

_MAX_DEPTH = 100  # deferred ops are evaluated recursively

Results = list[Value] | None


def defer(
    interpreter: Interpreter,
    eqn: Equation,
    operands: Sequence[Value],
    by_row: Sequence[bool],
    on_rows: RowFunction,
    background: Background,
    addend: int | None = None,
) -> Results:
    depth = 1 + max((x.depth for x in operands if isinstance(x, Deferred)), default=0)
    if depth > _MAX_DEPTH:
        return None
    result = Deferred(
        aval=eqn.outvars[0].aval,
        operands=tuple(operands),
        by_row=tuple(by_row),
        on_whole=lambda *wholes: bind(eqn, *wholes)[0],
        on_rows=on_rows,
        background=background,
        site=interpreter.site,
        depth=depth,
        addend=addend,
    )
    return [interpreter.related(result, *operands)]


def elementwise(
    interpreter: Interpreter, eqn: Equation, *operands: Value, addend: int | None = None
) -> Results:
    aval, name = eqn.outvars[0].aval, eqn.primitive.name
    if aval.shape and not interpreter.is_table(aval):
        return None
    by_row = [bool(aval.shape) and var.aval.shape[:1] == aval.shape[:1] for var in eqn.invars]
    backgrounds = [  # an operand that is broadcast cannot be the array that the result patches
        (background_of if var.aval.shape == aval.shape else _without_base)(x, is_by_row)
        for x, var, is_by_row in zip(operands, eqn.invars, by_row, strict=True)
    ]
    if not aval.shape and not all(background.fills for background in backgrounds):
        return None  # scalars are followed only while their value is known

    def on_rows(count: int, *rows: Any) -> jax.Array:
        if name == "convert_element_type":  # its parameters may hold the whole table's sharding
            return lax.convert_element_type(rows[0], aval.dtype)
        return bind(eqn, *vary_alike(*rows))[0]

    background = after_elementwise(name, eqn.params, backgrounds, aval.dtype)
    return defer(interpreter, eqn, operands, by_row, on_rows, background, addend)


def add_parts(interpreter: Interpreter, aval: Any, total: Value, parts: tuple[Part, ...]) -> Value:
    """`total` plus rows, or None if `total` is neither row-sparse nor a loop's running sum."""
    if isinstance(total, Running):
        return interpreter.related(Running(aval, total.carry, total.parts + parts), total)
    own = interpreter.parts(total)
    return None if own is None else interpreter.from_parts(aval, own + parts, total)


def add(interpreter: Interpreter, eqn: Equation, *operands: Value) -> Results:
    """Sparse plus sparse joins their rows; dense plus sparse becomes a scatter."""
    aval, subtracts = eqn.outvars[0].aval, eqn.primitive.name == "sub"
    if not interpreter.is_table(aval) or any(var.aval.shape != aval.shape for var in eqn.invars):
        return elementwise(interpreter, eqn, *operands)
    for index in (1,) if subtracts else (1, 0):
        addend, total = operands[index], operands[1 - index]
        if not is_row_sparse(addend):
            continue
        if not (is_row_sparse(total) or isinstance(total, Running)):
            return elementwise(interpreter, eqn, *operands, addend=index)
        same_rows = set(total.background.support) == set(addend.background.support)
        if same_rows and interpreter.goal is not Goal.LOOKUPS and not isinstance(total, Running):
            break  # joining would merge the same ids again
        if (parts := interpreter.parts(addend)) is not None:
            parts = tuple(part.map(jnp.negative) for part in parts) if subtracts else parts
            if (result := add_parts(interpreter, aval, total, parts)) is not None:
                return [interpreter.related(result, addend)]
    return elementwise(interpreter, eqn, *operands)


def convert(interpreter: Interpreter, eqn: Equation, x: Value) -> Results:
    aval = eqn.outvars[0].aval
    old_dtype = eqn.invars[0].aval.dtype
    if isinstance(x, Rows | Running) and aval.dtype == old_dtype:
        return [interpreter.related(dataclasses.replace(x, aval=aval), x)]
    if not (
        isinstance(x, Rows)
        and all(jnp.issubdtype(d, jnp.floating) for d in (old_dtype, aval.dtype))
    ):
        return elementwise(interpreter, eqn, x)
    parts = x.parts
    if parts and aval.dtype.itemsize <= old_dtype.itemsize:  # round each sum, not its terms
        parts = (interpreter.scope.merged_part(x, interpreter.site),)
    cast = tuple(part.map(lambda rows: rows.astype(aval.dtype)) for part in parts)
    return [interpreter.related(Rows(aval, cast), x)]


def relabel(interpreter: Interpreter, eqn: Equation, *operands: Value) -> Results:
    """Ops that change where or how a value is held, but none of its elements."""
    if len(operands) != 1 or not isinstance(eqn.outvars[0].aval, jax.core.ShapedArray):
        return None
    (x,), aval = operands, eqn.outvars[0].aval
    mesh, old_mesh = aval.sharding.mesh, aval_of(x).sharding.mesh
    switches_axis_types = not (old_mesh.empty or mesh.empty) and mesh != old_mesh
    if switches_axis_types and isinstance(x, Rows):
        parts = tuple(
            Part.of(Slots(on_mesh(part.slots.ids, mesh)), on_mesh(part.values, mesh))
            for part in x.parts
        )
        return [interpreter.related(Rows(aval, parts), x)]
    if not isinstance(x, Form) or is_patch(x) or switches_axis_types:
        return [interpreter.related(interpreter.bind(eqn, operands)[0], x)]

    def on_rows(count: int, rows: jax.Array) -> jax.Array:
        if eqn.primitive.name == "stop_gradient":
            return lax.stop_gradient(rows)
        return vary_over(rows, aval.manual_axis_type.varying)

    if isinstance(x, Rows):
        parts = tuple(part.map(lambda rows: on_rows(len(rows), rows)) for part in x.parts)
        return [interpreter.related(Rows(aval, parts), x)]
    return defer(interpreter, eqn, [x], [bool(aval.shape)], on_rows, _without_base(x))


def broadcast(interpreter: Interpreter, eqn: Equation, x: Value, *sizes: Value) -> Results:
    aval, axes = eqn.outvars[0].aval, tuple(eqn.params["broadcast_dimensions"])
    if sizes or not interpreter.is_table(aval):
        return None
    by_row = axes[:1] == (0,) and aval_of(x).shape[0] == aval.shape[0]
    if 0 in axes[1:]:
        return None

    def on_rows(count: int, rows: jax.Array) -> jax.Array:
        return lax.broadcast_in_dim(rows, (count, *aval.shape[1:]), axes)

    return defer(interpreter, eqn, [x], [by_row], on_rows, _without_base(x, by_row))


def reshape(interpreter: Interpreter, eqn: Equation, x: Value, *sizes: Value) -> Results:
    aval = eqn.outvars[0].aval
    permutes = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    if (
        sizes
        or permutes
        or not interpreter.is_table(aval)
        or aval_of(x).shape[:1] != aval.shape[:1]
    ):
        return None

    def on_rows(count: int, rows: jax.Array) -> jax.Array:
        return rows.reshape(count, *aval.shape[1:])

    return defer(interpreter, eqn, [x], [True], on_rows, _without_base(x))


REDUCERS = {
    "reduce_sum": lax.reduce_sum,
    "reduce_max": lax.reduce_max,
    "reduce_min": lax.reduce_min,
    "reduce_and": lax.reduce_and,
    "reduce_or": lax.reduce_or,
}


def reduce(interpreter: Interpreter, eqn: Equation, x: Value) -> Results:
    aval, axes = eqn.invars[0].aval, tuple(eqn.params["axes"])
    if not interpreter.is_table(aval) or aval.size == 0:
        return None
    reducer, sums = REDUCERS[eqn.primitive.name], eqn.primitive.name == "reduce_sum"
    background = _without_base(x)
    if 0 not in axes:
        if sums and not background.is_zero:
            background = background._replace(fills=None)
        return defer(interpreter, eqn, [x], [True], lambda _, rows: reducer(rows, axes), background)

    height, scope, site = aval.shape[0], interpreter.scope, interpreter.site
    slots = sum(len(slots.ids) for slots in background.support)
    # With no touched row to show it, an inf or NaN behind a zero has to be computed.
    is_zero = background.is_zero and slots > 0
    if not (is_zero or (background.uniform and slots < height)):
        return None
    selection = scope.select(background.support, height)
    rows, touched = scope.rows(x, selection, site), selection.ids < height
    if sums and is_zero:
        rows = rows if isinstance(x, Rows) else zero_padding(selection.ids, rows, height)
        return [reducer(rows, axes)]

    if background.uniform:
        padding = Selection(Slots(jnp.full(1, height, jnp.int32), merged=True), {})
        untouched_row = scope.rows(x, padding, site)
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
        untouched_row = jnp.where(untouched > 0, untouched_row, rows[touched.argmax()])
    rows = jnp.where(per_row(touched, rows), rows, untouched_row)
    return [reducer(jnp.concatenate([rows, untouched_row]), axes)]


def psum(interpreter: Interpreter, eqn: Equation, *operands: Value) -> Results:
    """Replicas sum a row-sparse value by exchanging its rows."""
    axes, aval = eqn.params["axes"], eqn.outvars[0].aval
    named = not any(isinstance(axis, int) for axis in axes)
    if len(operands) != 1 or not named or eqn.params.get("axis_index_groups"):
        return None
    if not (parts := interpreter.parts(operands[0])):
        return None
    ids, values = gather_across(*joined_parts(parts, aval), axes)
    return [interpreter.from_parts(aval, (Part.of(Slots(ids), values),), *operands)]


def _without_base(x: Value, by_row: bool = True) -> Background:
    background = background_of(x, by_row)
    return (
        background._replace(base=None) if background.uniform or background.fills else Background()
    )


LOOKUP_RULES: dict[str, Rule] = {
    "add": add,
    "add_any": add,
    "broadcast_in_dim": broadcast,
    "convert_element_type": convert,
    **dict.fromkeys(["psum", "psum_invariant"], psum),
    **dict.fromkeys(
        ["copy", "device_put", "name", "pvary", "reshard", "sharding_constraint"], relabel
    ),
}
RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, elementwise),
    **dict.fromkeys(REDUCERS, reduce),
    **LOOKUP_RULES,
    "reshape": reshape,
    "squeeze": reshape,
    "stop_gradient": relabel,
    "sub": add,
}
