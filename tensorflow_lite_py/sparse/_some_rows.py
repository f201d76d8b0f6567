"""Computes some rows of the tables that a function makes, at the cost of those rows.

The function is traced twice. The trace at the real height gives every value. The trace at a short
height, with a row for each id, shows which axis holds the rows and gives each op its shapes.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Atom, ShapedArray
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params, primitives

from .. import kernels
from .._arrays import Arrays, promoting, vary_alike
from .._jaxprs import AnyJaxpr, avals_of, opened
from .._primitives import CALLS, CUSTOM_CALLS, RELABELS

_CALLS = {primitives.jit_p, *CALLS, *CUSTOM_CALLS}
_SLICES = lax.slice_p, lax.dynamic_slice_p
_MIXERS = "conv_general", "fft", "reduce_window"  # these keep a table's shape, and name no axis
_DROPPING = {
    "mode": lax.GatherScatterMode.FILL_OR_DROP,
    "indices_are_sorted": False,
    "unique_indices": False,
}


class NotByRowsError(ValueError):
    """The op that it names cannot make a row without the others."""


class _RowAxis(NamedTuple):
    axis: int
    each: int  # entries on it for each row, which is more than 1 in a flattened table


class SomeRows:
    """Evaluates `tall` at `ids`. `short` is the same function, traced with `len(ids)` rows."""

    def __init__(
        self, tall: AnyJaxpr, short: AnyJaxpr, height: int, ids: jax.Array, inputs: Arrays = ()
    ) -> None:
        (self.tall, constants), self.short = opened(tall), opened(short)[0]
        self.height, self.ids = height, ids
        given = zip([*self.tall.constvars, *self.tall.invars], [*constants, *inputs], strict=True)
        self.values = {id(var): value for var, value in given}
        self.makers = {
            id(x): eqn for eqn in (*self.tall.eqns, *self.short.eqns) for x in eqn.outvars
        }
        self.bodies: dict[int, SomeRows] = {}

    def output(self, position: int) -> jax.Array:
        return self._value(self.tall.outvars[position], self.short.outvars[position])

    def _value(self, tall: Atom, short: Atom) -> Any:
        """What `tall` holds, in the shape of `short`."""
        if isinstance(tall, Literal):
            value = tall.val  # NumPy's copy forgets the mesh that it was traced on
            value = value if isinstance(value, jax.Array) else np.array(value, _aval(tall).dtype)
        else:
            if id(tall) not in self.values:
                self.values[id(tall)] = self._computed(tall, short)
            value = self.values[id(tall)]
        rows = np.shape(value) != _shape(short) and self._row_axis("constant", tall, short)
        return _taken(value, self._positions(rows), rows.axis) if rows else value

    def _computed(self, tall: Any, short: Any) -> jax.Array:
        eqn, twin = self.makers[id(tall)], self.makers.get(id(short))
        if twin and twin.primitive in _SLICES and _shape(twin.invars[0]) == _shape(tall):
            return self._value(tall, twin.invars[0])  # a slice of every row leaves no op
        if twin is None or (twin.primitive, len(twin.invars)) != (eqn.primitive, len(eqn.invars)):
            raise NotByRowsError(eqn.primitive.name)
        position, operands = eqn.outvars.index(tall), map(self._value, eqn.invars, twin.invars)
        if eqn.primitive not in _CALLS:
            return self._run(eqn, twin, list(operands))[position]
        if id(eqn) not in self.bodies:
            body, short_body = (
                x.params.get("jaxpr") or x.params["call_jaxpr"] for x in (eqn, twin)
            )
            self.bodies[id(eqn)] = SomeRows(body, short_body, self.height, self.ids, list(operands))
        return self.bodies[id(eqn)].output(position)

    def _run(self, eqn: JaxprEqn, twin: JaxprEqn, operands: list[Any]) -> list[jax.Array]:
        if eqn.primitive in RELABELS:
            return operands
        name = eqn.primitive.name
        given = list(map(partial(self._row_axis, name), eqn.invars, twin.invars))
        made = list(map(partial(self._row_axis, name), eqn.outvars, twin.outvars))
        rows = made[0]
        if not any(given):
            if rows is None or eqn.primitive in _SLICES:
                return _bind(eqn, operands)
            if name == "iota":
                index = self._index(twin.params["shape"], rows, eqn.params["dimension"])
                return [index.astype(eqn.params["dtype"])]
            if name in ("random_bits", "random_split"):
                return [self._random(eqn, twin, operands[0], rows)]
        elif rows and name.startswith("scatter") and given == [rows, None, None]:
            return [self._scattered(eqn, rows, *operands)]
        if not (rows and all(made) and _is_row_by_row(eqn, given, rows)):
            raise NotByRowsError(name)
        return _bind(twin, operands)

    def _row_axis(self, name: str, tall: Atom, short: Atom) -> _RowAxis | None:
        if (whole := _shape(tall)) == (part := _shape(short)):
            return None
        for axis, size in enumerate(whole):
            each, rest = divmod(size, self.height)
            if not rest and part == (*whole[:axis], each * len(self.ids), *whole[axis + 1 :]):
                return _RowAxis(axis, each)
        raise NotByRowsError(name)

    def _positions(self, rows: _RowAxis) -> jax.Array:
        starts = self.ids.astype(jnp.uint32)[:, None] * rows.each
        return (starts + lax.iota(jnp.uint32, rows.each)[None]).ravel()

    def _index(self, shape: Sequence[int], rows: _RowAxis, axis: int) -> jax.Array:
        """Where each entry lies along `axis` in the whole array."""
        along = self._positions(rows) if axis == rows.axis else lax.iota(jnp.uint32, shape[axis])
        return lax.broadcast_in_dim(along, shape, [axis])

    def _random(self, eqn: JaxprEqn, twin: JaxprEqn, keys: jax.Array, rows: _RowAxis) -> jax.Array:
        """Folds each entry's flat index into the key, which is what JAX's own generator does."""
        whole, part = eqn.params["shape"], twin.params["shape"]
        rows = rows._replace(axis=rows.axis - keys.ndim)
        flat = jnp.zeros(part, jnp.uint32)
        for axis, size in enumerate(whole):
            flat = flat * np.uint32(size % 2**32) + self._index(part, rows, axis)
        each = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)), (0, None))
        folded = each(keys.ravel(), flat.ravel()).reshape(*keys.shape, *part)
        if eqn.primitive.name == "random_split":
            return folded
        words = jax.random.key_data(folded).astype(f"uint{eqn.params['bit_width']}")
        high, low = words[..., 0], words[..., 1]
        return high << 32 | low if words.itemsize == 8 else high ^ low

    def _scattered(self, eqn: JaxprEqn, rows: _RowAxis, *operands: jax.Array) -> jax.Array:
        """A write to chosen rows, such as a padding row's zeros. Each row is tried on its own."""
        (table, indices, updates), numbers = operands, eqn.params["dimension_numbers"]
        is_row = np.equal(numbers.scatter_dims_to_operand_dims, rows.axis)
        is_slice = rows.axis not in numbers.inserted_window_dims
        is_one_slice_of_rows = indices.shape == (1,) and rows.axis == 0 and is_row.all()
        if eqn.params["mode"].name == "CLIP" or (is_slice and not is_one_slice_of_rows):
            raise NotByRowsError(eqn.primitive.name)

        @promoting()
        def one(row: jax.Array, position: jax.Array) -> jax.Array:
            offsets = position.astype(indices.dtype) - indices
            own = lax.dynamic_slice_in_dim(updates, offsets[0], 1) if is_slice else updates
            misses = ~kernels.in_range(offsets, len(updates) if is_slice else 1)
            operands = jnp.expand_dims(row, rows.axis), jnp.where(is_row, misses, indices), own
            return _bind(eqn, operands, **_DROPPING)[0].squeeze(rows.axis)

        return jax.vmap(one, (rows.axis, 0), rows.axis)(table, self._positions(rows))


def _is_row_by_row(eqn: JaxprEqn, given: list[_RowAxis | None], made: _RowAxis) -> bool:
    """Whether each row of the result follows from that row of the operands, wherever it lies."""
    name, params = eqn.primitive.name, eqn.params
    if (first := next(filter(None, given), None)) is None:
        repeats_row = name == "tile" and _shape(eqn.invars[0])[made.axis] == made.each
        return name == "broadcast_in_dim" or repeats_row
    if name == "reshape":
        before, after = _shape(eqn.invars[0])[: first.axis], _shape(eqn.outvars[0])[: made.axis]
        return params["dimensions"] is None and math.prod(before) == math.prod(after)
    if any(x and x.each != made.each for x in given):
        return False
    if name == "gather":
        return not all(given)
    if name.startswith("scatter"):
        return given[1] is None and None not in given[::2]
    if name == "dynamic_update_slice":
        return all(given[:2])
    if name == "pad":
        return not any(params["padding_config"][made.axis])
    along = [params.get("axis"), params.get("dimension"), *params.get("dimensions", ())]
    runs_along_rows = first.axis == made.axis and made.axis in along
    return not (runs_along_rows or name.startswith(_MIXERS) or list(jaxprs_in_params(params)))


def _bind(eqn: JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[jax.Array]:
    """Runs the op with no sharding, since every device has to write every row."""
    params = eqn.params | {key: None for key in eqn.params if key.endswith("sharding")} | changes
    result = eqn.primitive.bind(*vary_alike(*operands), **eqn.primitive.get_bind_params(params))
    return list(result) if eqn.primitive.multiple_results else [result]


def _taken(table: Any, positions: jax.Array, axis: int) -> jax.Array:
    """Some rows of a stored table. One that NumPy filled alike need not be kept in the program."""
    if not isinstance(table, jax.Array):
        first = np.take(table, [0], axis)
        table = first if (table == first).all() else table
    table = jnp.moveaxis(jnp.asarray(table), axis, 0)
    rows = table.at[positions].get(
        mode="clip", out_sharding=kernels.lookup_sharding(table, positions)
    )
    return jnp.moveaxis(kernels.unsplit(rows), 0, axis)


def _aval(atom: Atom) -> ShapedArray:
    return avals_of([atom])[0]


def _shape(atom: Atom) -> tuple[int, ...]:
    return _aval(atom).shape
