"""Rules for ops that change a value's shape or its place, and keep its rows."""

from dataclasses import replace

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, primitives
from jax.extend.random import threefry2x32_p
from jax.sharding import AbstractMesh

from ..._arrays import vary_alike, vary_over
from ..._jaxprs import bind, in_aval, out_aval
from ..._primitives import RELABELS
from ...kernels import on_mesh, row_axes, sharding_of, unsplit
from .._forms import (
    Background,
    Form,
    Part,
    Patch,
    Rows,
    Running,
    Slots,
    Value,
    background_of,
    defer,
)
from .._interpreter import Interpreter, Results
from ._backgrounds import after_moving
from ._registry import rule_for


@rule_for(*RELABELS, lax.stop_gradient_p)
def relabel(interpreter: Interpreter, eqn: JaxprEqn, *operands: Value) -> Results:
    if len(operands) != 1 or not isinstance(x := operands[0], Form):
        return None
    aval = out_aval(eqn)
    mesh, old_mesh = aval.sharding.mesh, x.aval.sharding.mesh
    if not (old_mesh.empty or mesh.empty) and mesh != old_mesh:  # the axes change their types
        with jax.sharding.use_abstract_mesh(old_mesh):  # under which its ops were traced
            if (rows := x if isinstance(x, Rows | Running) else interpreter.as_rows(x)) is None:
                return bind(eqn, [interpreter.whole(x)])
        parts = tuple(_on_mesh_of(aval, part, old_mesh) for part in rows.parts)
        return [replace(rows, aval=aval, parts=parts)]
    if isinstance(x, Patch) and x.background.base is not None:  # it is cheap to write
        return None

    def relabelled(rows: jax.Array) -> jax.Array:
        if eqn.primitive is lax.stop_gradient_p:
            return lax.stop_gradient(rows)
        return vary_over(rows, aval.manual_axis_type.varying)

    if isinstance(x, Rows):
        return [Rows(aval, tuple(part.map(relabelled) for part in x.parts))]
    return defer(
        eqn, [x], [bool(aval.shape)], lambda _, r: relabelled(r), after_moving(x.background)
    )


def _on_mesh_of(table: ShapedArray, part: Part, old_mesh: AbstractMesh) -> Part:
    """Slots stay split if the table's rows turn out to be split alike."""
    own, mesh = part.summands(table.shape), table.sharding.mesh
    stays = own.spread and not own.merged and own.spread.axes == row_axes(table)
    with jax.sharding.use_abstract_mesh(old_mesh):
        own = own if stays else own.gathered()
        ids, values = own.ids, own.values
    if own.spread is None:
        return Part.of(Slots(on_mesh(ids, mesh)), on_mesh(values, mesh))
    spread = replace(own.spread, mesh=mesh, has_homes=True, table=None)
    return Part.of(Slots(spread.placed(ids), spread=spread), spread.placed(values))


@rule_for(lax.broadcast_in_dim_p)
def broadcast(interpreter: Interpreter, eqn: JaxprEqn, x: Value, *sizes: Value) -> Results:
    aval, axes = out_aval(eqn), tuple(eqn.params["broadcast_dimensions"])
    known = after_moving(background_of(x))
    if (
        aval.shape[:1] == (1,)
        and 1 not in interpreter.heights
        and known.fills
        and not known.support
        and in_aval(eqn).shape
    ):
        return defer(eqn, [x], [False], lambda _, x: bind(eqn, [x])[0], known)  # for a stack
    if sizes or not interpreter.is_table(aval) or 0 in axes[1:]:
        return None
    by_row = axes[:1] == (0,) and in_aval(eqn).shape[0] == aval.shape[0]

    def on_rows(ids: jax.Array, rows: jax.Array) -> jax.Array:
        shape = len(ids), *aval.shape[1:]
        return lax.broadcast_in_dim(rows, shape, axes, out_sharding=sharding_of(ids))

    return defer(eqn, [x], [by_row], on_rows, after_moving(background_of(x, by_row)))


@rule_for(lax.reshape_p, lax.squeeze_p)
def reshape(interpreter: Interpreter, eqn: JaxprEqn, x: Value, *sizes: Value) -> Results:
    aval = out_aval(eqn)
    permutes = eqn.primitive is lax.reshape_p and eqn.params["dimensions"] is not None
    keeps_rows = not (sizes or permutes) and in_aval(eqn).shape[:1] == aval.shape[:1]
    if not (keeps_rows and interpreter.is_table(aval)):
        return None

    def on_rows(ids: jax.Array, rows: jax.Array) -> jax.Array:
        return rows.reshape(len(ids), *aval.shape[1:])

    return defer(eqn, [x], [True], on_rows, after_moving(background_of(x)))


@rule_for(lax.iota_p)
def iota(interpreter: Interpreter, eqn: JaxprEqn, *sizes: Value) -> Results:
    """Row numbers, as in a mask `arange(height) != 0`, are the ids themselves."""
    aval = out_aval(eqn)
    if sizes or eqn.params["dimension"] != 0 or not interpreter.is_table(aval):
        return None

    def on_rows(ids: jax.Array) -> jax.Array:
        return lax.broadcast_in_dim(ids.astype(aval.dtype), (len(ids), *aval.shape[1:]), [0])

    return defer(eqn, [], [], on_rows, Background())


@rule_for(primitives.random_bits_p)
def random_bits(interpreter: Interpreter, eqn: JaxprEqn, key: Value) -> Results:
    """By default a draw is a hash of its place, so noise can be drawn for some rows alone."""
    aval, is_by_place = out_aval(eqn), jax.threefry_partitionable.value
    if not (is_by_place and str(in_aval(eqn).dtype) == "key<fry>" and interpreter.is_table(aval)):
        return None
    if in_aval(eqn).shape or aval.size > 2**32 or aval.dtype.itemsize > 4:
        return None

    def on_rows(ids: jax.Array, key: jax.Array) -> jax.Array:
        width = aval.size // aval.shape[0]
        places = unsplit(ids).astype("uint32")[:, None] * width + lax.iota("uint32", width)
        high, low = threefry2x32_p.bind(*vary_alike(*jax.random.key_data(key), 0 * places, places))
        return (high ^ low).astype(aval.dtype).reshape(len(ids), *aval.shape[1:])

    return defer(eqn, [key], [False], on_rows, Background())
