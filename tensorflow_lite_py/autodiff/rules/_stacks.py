"""Rules for stacked tables, `[fields, rows, ...]`, which `vmap` also makes of a single one.

A stack is one tall table with its rows split over two axes. So each rule here says what its op is
on that table, and leaves the rest to the ordinary rules.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, primitives

from ... import kernels
from ..._jaxprs import avals_of, bind, in_aval, out_aval
from ..._primitives import pvary_p
from .._forms import (
    Background,
    Form,
    Part,
    Rows,
    Slots,
    Stacked,
    Value,
    background_of,
    defer,
    flat_aval,
    is_row_sparse,
)
from .._interpreter import Interpreter, Results, Rule, is_cheaper_dense
from ._backgrounds import ELEMENTWISE, after_moving
from ._indexing import Indexing, indexing_of
from ._kernels import table_of
from ._reductions import REDUCERS

Stack = tuple[int, ...]  # how many fields, and how many rows in each


def stacks_in(
    equations: Sequence[JaxprEqn],
    shapes: Collection[object],
    heights: Collection[int],
    for_speed: bool,
) -> set[Stack]:
    """Those that are looked up, directly or after a reshape to one of the `heights`, and those that
    a loop makes of gradients. `shapes` are those of the program's inputs and outputs."""
    stacks, from_loops = [], []
    for eqn in equations:
        if access := stack_access(eqn):
            is_small = is_cheaper_dense(access.slots, math.prod(access.table.shape[:2]))
            stacks += [] if is_small and for_speed else [access.table]
        elif eqn.primitive is lax.reshape_p and flattens(eqn, in_aval(eqn), out_aval(eqn)):
            stacks += [in_aval(eqn)] if out_aval(eqn).shape[0] in heights else []
        elif eqn.primitive is lax.scan_p:
            made = (x for x in avals_of(eqn.outvars) if x.shape[:1] == (eqn.params["length"],))
            from_loops += [
                x
                for x in made
                if x.ndim > 1
                and x.shape[1] in heights
                and x.shape[1:] in shapes
                and 0 < math.prod(x.shape[:2]) <= kernels.MAX_HEIGHT
            ]

    def is_given(x: ShapedArray) -> bool:  # or it is an activation
        if x.ndim == 2:  # of biases
            return x.shape in shapes and x.shape[0] < x.shape[1]
        return x.shape in shapes or x.shape[1:] in shapes

    read_by_rows = {table.shape[:2] for table in map(table_of, equations) if table is not None}
    stacks = [*filter(is_given, stacks), *from_loops]
    return {x.shape[:2] for x in stacks if not _may_be_split(x)} - read_by_rows


def stack_access(eqn: JaxprEqn) -> Indexing | None:
    """None unless the equation reads or adds rows of a stack, or parts of them."""
    access = indexing_of(eqn) if eqn.primitive in (lax.gather_p, lax.scatter_add_p) else None
    if not (access and access.table.ndim > 1 and access.picks(2)) or access.picks_whole(1):
        return None
    fields, rows = access.table.shape[:2]  # otherwise it is a part of a row on the first axis
    return access if access.picks_whole(2) or (fields < rows and 1 in access.indexed) else None


def with_stacks(rules: Mapping[Primitive, Rule]) -> dict[Primitive, Rule]:
    """The rules, each tried only if the op cannot be done on a flat table."""

    def rule(own: Rule, interpreter: Interpreter, eqn: JaxprEqn, *operands: Value) -> Results:
        avals = avals_of([*eqn.invars[:2], *eqn.outvars])
        on_stack = any(map(interpreter.is_stack, avals)) and own(interpreter, eqn, *operands)
        usual = rules.get(eqn.primitive)
        return on_stack or (usual(interpreter, eqn, *operands) if usual else None)

    return {**rules, **{primitive: partial(rule, own) for primitive, own in _RULES.items()}}


def flattens(eqn: JaxprEqn, stack: ShapedArray, table: ShapedArray) -> bool:
    sizes = stack.shape
    is_plain = eqn.params.get("dimensions") is None and all(isinstance(n, int) for n in sizes)
    is_stack = is_plain and len(sizes) > 1 and min(sizes[:2]) > 1
    return is_stack and table.shape == (sizes[0] * sizes[1], *sizes[2:])


def _may_be_split(aval: ShapedArray) -> bool:
    """Over devices, so that joining two of its axes would move it."""
    mesh = aval.sharding.mesh
    return any(size > 1 and name not in mesh.manual_axes for name, size in mesh.shape.items())


def _aval(value: Value) -> ShapedArray:
    return value.aval if isinstance(value, Form) else jax.typeof(value)


def _run(interpreter: Interpreter, function: Callable[..., jax.Array], *operands: Value) -> Value:
    return interpreter.run(jax.make_jaxpr(function)(*map(_aval, operands)), operands)[0]


def _elementwise(interpreter: Interpreter, eqn: JaxprEqn, *operands: Value) -> Results:
    aval, flat = out_aval(eqn), []
    if in_aval(eqn).ndim not in (0, aval.ndim):  # a bit cast that changes the shape
        return None
    for x, own in zip(operands, avals_of(eqn.invars), strict=True):
        if own.shape[:2] in ((), (1, 1), aval.shape[:2]):
            flat.append(interpreter.evaluator.flat(x) if own.shape else x)
        elif spread := _spread(interpreter, x, (*aval.shape[:2], *own.shape[2:]), range(own.ndim)):
            flat += spread
    if len(flat) < len(operands):
        return None
    return [Stacked(aval, _run(interpreter, lambda *flat: bind(eqn, flat)[0], *flat))]


def _broadcast(interpreter: Interpreter, eqn: JaxprEqn, x: Value, *sizes: Value) -> Results:
    aval, axes = out_aval(eqn), eqn.params["broadcast_dimensions"]
    if sizes or not interpreter.is_stack(aval) or list(axes) != sorted(axes):
        return None
    flat = _spread(interpreter, x, aval.shape, axes)
    return flat and [Stacked(aval, flat[0])]


def _spread(
    interpreter: Interpreter, x: Value, shape: tuple[int, ...], axes: Sequence[int]
) -> Results:
    """`broadcast_in_dim(x, shape, axes)`, flat."""
    sizes = dict(zip(axes, _aval(x).shape, strict=True))
    fields, rows, *rest = (sizes.get(axis, 1) for axis in range(len(shape)))
    height, inner = shape[0] * shape[1], [axis - 1 for axis in axes if axis > 1]
    is_stack = (fields, rows) == shape[:2] and 0 in sizes and 1 in sizes
    known = after_moving(background_of(x))
    if known.fills and len(known.fills) == 1 and not known.support:
        return [_run(interpreter, partial(jnp.full, (height, *shape[2:]), known.fills[0]))]
    if is_stack or (fields, rows) == (1, 1):

        def spread(x: jax.Array) -> jax.Array:
            x = x if is_stack else lax.squeeze(x, range(x.ndim - len(inner)))
            return lax.broadcast_in_dim(x, (height, *shape[2:]), [0] * is_stack + inner)

        return [_run(interpreter, spread, interpreter.evaluator.flat(x) if is_stack else x)]

    def on_rows(ids: jax.Array, x: jax.Array) -> jax.Array:
        own = ids // shape[1] if fields > 1 else ids % shape[1]
        picked = kernels.take_rows(x.reshape(fields * rows, *rest), own)
        return jnp.broadcast_to(picked, (len(ids), *shape[2:]))

    on_whole = jax.jit(lambda x: lax.collapse(lax.broadcast_in_dim(x, shape, tuple(axes)), 0, 2))
    eqn = jax.make_jaxpr(on_whole)(_aval(x)).eqns[0]
    return defer(eqn, [x], [False], on_rows, Background())


def _reshape(interpreter: Interpreter, eqn: JaxprEqn, x: Value, *sizes: Value) -> Results:
    old, new = in_aval(eqn), out_aval(eqn)
    if sizes or (eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is not None):
        return None
    shapes = [flat_aval(a).shape if interpreter.is_stack(a) else a.shape for a in (old, new)]
    if shapes[0][:1] != shapes[1][:1]:
        return None
    flat = interpreter.evaluator.flat(x) if interpreter.is_stack(old) else x
    flat = _run(interpreter, lambda x: x.reshape(shapes[1]), flat)
    return [Stacked(new, flat) if interpreter.is_stack(new) else flat]


def _reduce(interpreter: Interpreter, eqn: JaxprEqn, x: Value) -> Results:
    aval, axes = out_aval(eqn), eqn.params["axes"]
    if not isinstance(x, Stacked):
        return None
    flat = interpreter.evaluator.flat(x)
    if (0 in axes) == (1 in axes):
        flat_axes = tuple(sorted({max(axis - 1, 0) for axis in axes}))
        result = _run(interpreter, lambda x: REDUCERS[eqn.primitive](x, flat_axes), flat)
        return [result if 0 in axes else Stacked(aval, result)]
    if eqn.primitive is not lax.reduce_sum_p or not (rows := interpreter.as_rows(flat)):
        return None
    (fields, height), joined = x.aval.shape[:2], rows.summands().gathered()
    if 1 in axes:  # as for the norm of each example's gradient
        sums = joined.values.sum([axis - 1 for axis in axes if axis > 1])
        return [jax.ops.segment_sum(sums, joined.ids // height, fields)]
    # The gradient of a table that `vmap` or a loop made into a stack of copies.
    if tuple(axes) != (0,) or not interpreter.is_table(aval):
        return None
    ids = jnp.where(joined.ids < rows.aval.shape[0], joined.ids % height, height)
    return [interpreter.dense_if_small(Rows(aval, (Part(Slots(ids), joined.terms),)))]


def _weighted_sum(interpreter: Interpreter, eqn: JaxprEqn, *operands: Value) -> Results:
    """`tensordot(weights, stack, 1)`, as for gradients that are clipped one example at a time."""
    weights, stack = sorted(operands, key=lambda x: _aval(x).ndim)
    is_sum = (
        eqn.params["dimension_numbers"] == (((0,), (0,)), ((), ())) and _aval(weights).ndim == 1
    )
    if not (is_sum and isinstance(stack, Stacked) and is_row_sparse(stack.flat)):
        return None

    def add_up(weights: jax.Array, stack: jax.Array) -> jax.Array:
        return (stack * kernels.per_row(weights, stack)).sum(0).astype(out_aval(eqn).dtype)

    return [_run(interpreter, add_up, weights, stack)]


def _touched(interpreter: Interpreter, eqn: JaxprEqn, gradient: Value, *_: Value) -> Results:
    if not (
        eqn.params["axes"] == 2 and isinstance(gradient, Stacked) and is_row_sparse(gradient.flat)
    ):
        return None
    on_flat = partial(kernels.touched_rows, pattern=eqn.params["pattern"])
    return [Stacked(out_aval(eqn), _run(interpreter, on_flat, gradient.flat))]


def _keep(interpreter: Interpreter, eqn: JaxprEqn, *operands: Value) -> Results:
    if not (isinstance(operands[2], Stacked) and interpreter.is_stack(out_aval(eqn))):
        return None
    flat = map(interpreter.evaluator.flat, operands)
    return [Stacked(out_aval(eqn), _run(interpreter, lambda *x: kernels.keep_p(*x)[0], *flat))]


def _gather(interpreter: Interpreter, eqn: JaxprEqn, table: Value, indices: Value) -> Results:
    if not ((access := stack_access(eqn)) and interpreter.is_stack(access.table)):
        return None
    if not access.picks_whole(2):
        return [_on_parts_of_rows(interpreter, eqn, access, table, indices)]
    options = (
        {"mode": "clip"}
        if access.clamps
        else {"mode": "fill", "fill_value": eqn.params["fill_value"]}
    )

    def read(table: jax.Array, ids: jax.Array) -> jax.Array:
        return table.at[ids].get(wrap_negative_indices=False, **options)

    ids = access.ids(interpreter.whole(indices), 2)
    rows = _run(interpreter, read, interpreter.evaluator.flat(table), ids)
    return [access.to_block(interpreter.whole(rows))]


def _scatter(interpreter: Interpreter, eqn: JaxprEqn, table: Value, *rest: Value) -> Results:
    if not (access := stack_access(eqn)):
        return None
    if not access.picks_whole(2):
        return [Stacked(out_aval(eqn), _on_parts_of_rows(interpreter, eqn, access, table, *rest))]

    def add(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        return table.at[ids].add(rows, mode="drop", wrap_negative_indices=False)

    indices, block = interpreter.all_whole(rest)
    operands = interpreter.evaluator.flat(table), access.ids(indices, 2), access.to_rows(block, 2)
    return [Stacked(out_aval(eqn), _run(interpreter, add, *operands))]


def _on_parts_of_rows(
    interpreter: Interpreter, eqn: JaxprEqn, access: Indexing, table: Value, *rest: Value
) -> Value:
    """The same op on `[fields * rows, 1, ...]`, with one index in place of the first two."""
    indices, *block = interpreter.all_whole(rest)
    ids = access.ids(indices, 2).reshape(indices.shape[:-1])
    inner = {axis: i for i, axis in enumerate(access.indexed) if axis > 1}
    columns = kernels.saturate_ids(jnp.asarray(indices), max(access.table.shape))
    columns = jnp.stack([ids, *(columns[..., i] for i in inner.values())], -1)
    window_axes, implied, _, batched, _ = numbers = eqn.params["dimension_numbers"]
    params = eqn.params | {
        "dimension_numbers": type(numbers)(window_axes, (*sorted(implied + batched),), (0, *inner)),
        "mode": lax.GatherScatterMode.CLIP if access.clamps else lax.GatherScatterMode.FILL_OR_DROP,
        "indices_are_sorted": False,
        "unique_indices": False,
    }

    def on_flat(flat: jax.Array, *rest: jax.Array) -> jax.Array:
        (result,) = bind(eqn.replace(params=params), [flat[:, None], *rest])
        return result.reshape(flat.shape) if block else result

    return _run(interpreter, on_flat, interpreter.evaluator.flat(table), columns, *block)


_RULES: dict[Primitive, Rule] = {
    **dict.fromkeys([*ELEMENTWISE, lax.bitcast_convert_type_p], _elementwise),
    **dict.fromkeys([lax.copy_p, lax.stop_gradient_p, primitives.name_p, pvary_p], _elementwise),
    **dict.fromkeys([lax.reshape_p, lax.squeeze_p], _reshape),
    **dict.fromkeys(REDUCERS, _reduce),
    lax.broadcast_in_dim_p: _broadcast,
    lax.dot_general_p: _weighted_sum,
    kernels.touched_p: _touched,
    kernels.keep_p: _keep,
    lax.gather_p: _gather,
    lax.scatter_add_p: _scatter,
}
