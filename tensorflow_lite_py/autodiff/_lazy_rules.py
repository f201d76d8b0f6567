"""Rules that make `optimizers.lazy` cost, and see, only the touched rows.

`lazy` traces its transform at the tables' real shapes, between `on_touched` marks. A mark on the
way in gives a value that is zero outside the gradient's rows, and a mark on the way out evaluates
a result at those rows alone. In between, a sum, a mean or an extreme is of those rows.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tensorflow_lite_py._jaxprs import Equation, bind, has_label
from tensorflow_lite_py.autodiff import _arithmetic
from tensorflow_lite_py.autodiff._arithmetic import Results, defer
from tensorflow_lite_py.autodiff._forms import (
    Background,
    Deferred,
    Part,
    Rows,
    Slots,
    Value,
    background_of,
    is_row_sparse,
)
from tensorflow_lite_py.autodiff._interpreter import Interpreter, Rule
from tensorflow_lite_py.kernels import on_touched_p, per_row, set_rows, zero_padding

INSIDE_LAZY = "lazy"  # labels the equations between the marks

Leaf = tuple[tuple[Any, ...], tuple[int, ...]]  # a gradient's path and shape


class _Sum(NamedTuple):
    array: jax.Array  # held, so that its id stays its own
    terms: int  # how many it would have, were every row touched
    share: jax.Array  # of the rows that are


class LazyRules:
    """For one run of the pass. `sparse` are the gradients that came in as `IndexedSlices`."""

    def __init__(self, sparse: Collection[Leaf]) -> None:
        self.heights = frozenset(shape[0] for _, shape in sparse)
        self._sparse = sparse
        self._inside: dict[Slots, Slots] = {}  # a gradient's rows, and their twin between the marks
        self._sums: dict[int, _Sum] = {}

    @property
    def rules(self) -> dict[str, Rule]:
        return {
            on_touched_p.name: self._on_touched,
            **dict.fromkeys(_arithmetic.REDUCERS, self._reduce),
            "broadcast_in_dim": self._broadcast,
            "div": self._divide,
            "reshape": self._reshape,
            "dot_general": self._dot,
            "random_bits": _random_bits,
            **dict.fromkeys(["shift_right_logical", "bitcast_convert_type"], _on_bits),
        }

    def _on_touched(
        self, interpreter: Interpreter, eqn: Equation, x: Value, gradient: Value, *old: Value
    ) -> Results:
        aval, path, scope = eqn.outvars[0].aval, eqn.params["path"], interpreter.scope
        came_sparse = (path, eqn.invars[1].aval.shape) in self._sparse
        if not (is_row_sparse(gradient) and (came_sparse or gradient.background.support)):
            if came_sparse:
                raise ValueError(
                    f"The gradient{jax.tree_util.keystr(path)} is dense by the time it reaches "
                    "lazy, so every row would move. If weight decay or momentum comes before it, "
                    "put the whole chain inside lazy(...). In place of MultiSteps, or of a "
                    "stack of gradients, add their IndexedSlices up."
                )
            return None
        if refusal := eqn.params["refusal"]:
            raise ValueError(refusal)
        outer = scope.select(gradient.background.support, aval.shape[0])
        inside = self._inside.setdefault(outer.slots, Slots(outer.ids, merged=True))
        entering = eqn.params["entering"]
        at = outer if entering else scope.select([inside], aval.shape[0])
        rows = scope.rows(x, at, interpreter.site)
        if old:
            return [set_rows(interpreter.whole(old[0]).astype(aval.dtype), outer.ids, rows)]
        if not (entering and isinstance(x, Rows)):
            rows = zero_padding(outer.ids, rows, aval.shape[0])
        return [Rows(aval, (Part.of(inside if entering else outer.slots, rows),))]

    def _slots_of(self, value: Value) -> Slots | None:
        """The touched rows that a value between the marks is computed from."""
        pending, seen = [value], set()
        while pending:
            value = pending.pop()
            if isinstance(value, Rows):
                for part in value.parts:
                    if part.slots in self._inside.values():
                        return part.slots
            elif isinstance(value, Deferred) and value not in seen:
                seen.add(value)
                pending += [x for x, flag in zip(value.operands, value.by_row, strict=True) if flag]
        return None

    def _reduce(self, interpreter: Interpreter, eqn: Equation, x: Value) -> Results:
        aval, axes, name = eqn.invars[0].aval, eqn.params["axes"], eqn.primitive.name
        if 0 not in axes or (slots := self._slots_of(x)) is None:
            return _arithmetic.reduce(interpreter, eqn, x)
        rows, touched = _rows_at(interpreter, x, slots), slots.ids < aval.shape[0]
        if name != "reduce_sum":
            ignored = _ignored_by(name, aval.dtype)
            rows = jnp.where(per_row(touched, rows), rows, ignored)
            rows = jnp.concatenate([rows, jnp.full_like(rows, ignored, shape=(1, *rows.shape[1:]))])
            return [_arithmetic.REDUCERS[name](rows, axes)]
        total = lax.reduce_sum(zero_padding(slots.ids, rows, aval.shape[0]), axes)
        terms = math.prod(aval.shape[axis] for axis in axes)
        share = jnp.maximum(touched.sum(), 1).astype(float) / aval.shape[0]
        self._sums[id(total)] = _Sum(total, terms, share)
        return [total]

    def _broadcast(self, interpreter: Interpreter, eqn: Equation, *operands: Value) -> Results:
        total = self._sums.get(id(operands[0]))
        if total is None or eqn.outvars[0].aval.size != total.array.size:
            return _arithmetic.broadcast(interpreter, eqn, *operands)
        (result,) = interpreter.bind(eqn, operands)  # as `keepdims` does
        self._sums[id(result)] = total._replace(array=result)
        return [result]

    def _divide(self, interpreter: Interpreter, eqn: Equation, x: Value, by: Value) -> Results:
        """A sum that is divided by its number of terms is a mean."""
        total, known = self._sums.get(id(x)), background_of(by, by_row=False).fills
        if not (total and known and known[0] == known[0].dtype.type(total.terms)):
            return _arithmetic.elementwise(interpreter, eqn, x, by)
        return [x / (total.share * float(total.terms)).astype(x.dtype)]

    def _reshape(self, interpreter: Interpreter, eqn: Equation, *operands: Value) -> Results:
        """A `ravel` waits, in case it is for a `vdot`."""
        aval = eqn.outvars[0].aval
        ravels = aval.ndim == 1 and eqn.params["dimensions"] is None
        if not (ravels and self._slots_of(operands[0])) or interpreter.is_table(aval):
            return _arithmetic.reshape(interpreter, eqn, *operands)
        return defer(interpreter, eqn, operands, [False], lambda *_: NotImplemented, Background())

    def _dot(self, interpreter: Interpreter, eqn: Equation, *vectors: Value) -> Results:
        if eqn.outvars[0].aval.shape:
            return None
        tables = [
            x.operands[0] if isinstance(x, Deferred) and x.by_row == (False,) else x
            for x in vectors
        ]
        slots, other = map(self._slots_of, tables)
        if slots is None or slots is not other:
            return None
        height = tables[0].aval.shape[0]
        rows = (zero_padding(slots.ids, _rows_at(interpreter, x, slots), height) for x in tables)
        return bind(eqn, *(x.ravel() for x in rows))


def _rows_at(interpreter: Interpreter, value: Value, slots: Slots) -> jax.Array:
    selection = interpreter.scope.select([slots], value.aval.shape[0])
    return interpreter.scope.rows(value, selection, interpreter.site)


def _ignored_by(reducer: str, dtype: Any) -> jax.Array:
    wants_largest = reducer in ("reduce_max", "reduce_or")
    if jnp.issubdtype(dtype, jnp.inexact):
        return jnp.array(-jnp.inf if wants_largest else jnp.inf, dtype)
    if reducer in ("reduce_or", "reduce_and") or dtype == jnp.bool_:
        return jnp.zeros((), dtype) if wants_largest else ~jnp.zeros((), dtype)
    return jnp.array(jnp.iinfo(dtype).min if wants_largest else jnp.iinfo(dtype).max, dtype)


def _random_bits(interpreter: Interpreter, eqn: Equation, key: Value) -> Results:
    """Noise is drawn for the touched rows alone."""
    aval = eqn.outvars[0].aval
    inside = any(has_label(call, INSIDE_LAZY) for call in interpreter.site.equations)
    if not (inside and interpreter.is_table(aval)) or eqn.invars[0].aval.shape:
        return None

    def on_rows(count: int, key: jax.Array) -> jax.Array:
        return bind(eqn.replace(params=eqn.params | {"shape": (count, *aval.shape[1:])}), key)[0]

    return defer(interpreter, eqn, [key], [False], on_rows, Background())


def _on_bits(interpreter: Interpreter, eqn: Equation, *operands: Value) -> Results:
    keeps_shape = eqn.invars[0].aval.shape == eqn.outvars[0].aval.shape
    return _arithmetic.elementwise(interpreter, eqn, *operands) if keeps_shape else None
