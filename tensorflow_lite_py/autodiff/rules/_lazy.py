"""Rules that make `optimizers.lazy` cost, and see, only the touched rows.

`lazy` traces its transform at the tables' real shapes, between `on_touched` marks. A mark on the
way in gives a value that is zero outside the gradient's rows, and a mark on the way out evaluates
a result at those rows alone. In between, a sum, a mean or an extreme is of those rows.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, primitives
from jax.tree_util import KeyPath

from ..._jaxprs import bind, has_label, in_aval, out_aval
from ...kernels import on_touched_p, per_row, sharding_of, zero_padding
from .._forms import (
    Background,
    Deferred,
    Part,
    Rows,
    Slots,
    Value,
    background_of,
    defer,
    is_row_sparse,
)
from .._interpreter import Interpreter, Results, Rule
from . import _arithmetic, _reductions, _shapes

INSIDE_LAZY = "lazy"  # labels the equations between the marks

Leaf = tuple[KeyPath, tuple[int, ...]]  # a gradient's path and shape


class _Sum(NamedTuple):
    """A sum over the touched rows, remembered in case it is for a mean."""

    array: jax.Array  # held, so that no other array can take its id
    terms: int  # in the sum over the whole table
    share: jax.Array  # the fraction of the rows that are touched


class LazyRules:
    """For one run of the pass. `sparse` are the gradients that came in as `IndexedSlices`."""

    def __init__(self, sparse: Collection[Leaf]) -> None:
        self.heights = frozenset(shape[0] for _, shape in sparse)
        self._sparse = sparse
        # Between the marks the same ids get a new `Slots`, which tells those values from others.
        self._inside: dict[Slots, Slots] = {}
        self._sums: dict[int, _Sum] = {}

    @property
    def rules(self) -> dict[Primitive, Rule]:
        return {
            on_touched_p: self._on_touched,
            **dict.fromkeys(_reductions.REDUCERS, self._reduce),
            lax.broadcast_in_dim_p: self._broadcast,
            lax.div_p: self._divide,
            lax.reshape_p: self._reshape,
            lax.dot_general_p: self._dot,
            primitives.random_bits_p: _random_bits,
        }

    def _on_touched(
        self, interpreter: Interpreter, eqn: JaxprEqn, x: Value, gradient: Value, *old: Value
    ) -> Results:
        aval, path, evaluator = out_aval(eqn), eqn.params["path"], interpreter.evaluator
        came_sparse = (path, in_aval(eqn, 1).shape) in self._sparse
        if not (is_row_sparse(gradient) and (came_sparse or gradient.background.support)):
            if came_sparse:
                raise ValueError(
                    f"The gradient{jax.tree_util.keystr(path)} is dense by the time it reaches "
                    "lazy, so every row would move. If weight decay or momentum comes before it, "
                    "put the whole chain inside lazy(...). In place of MultiSteps, stack the "
                    "micro-batches' IndexedSlices with lax.map, and call their .sum(0) or .mean(0)."
                )
            return None
        if refusal := eqn.params["refusal"]:
            raise ValueError(refusal)
        outer = evaluator.select(gradient.background.support, aval.shape[0])
        inside = self._inside.setdefault(outer.slots, dataclasses.replace(outer.slots))
        entering = eqn.params["entering"]
        at = outer if entering else evaluator.select([inside], aval.shape[0])
        if old:
            return [evaluator.overwritten(old[0], x, at)]
        rows = evaluator.rows(x, at)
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

    def _reduce(self, interpreter: Interpreter, eqn: JaxprEqn, x: Value) -> Results:
        aval, axes, op = in_aval(eqn), eqn.params["axes"], eqn.primitive
        if 0 not in axes or (slots := self._slots_of(x)) is None:
            return _reductions.reduce(interpreter, eqn, x)
        rows, touched = _rows_at(interpreter, x, slots, aval.shape[0]), slots.ids < aval.shape[0]
        if op is not lax.reduce_sum_p:
            ignored = _reductions.REDUCERS[op](jnp.zeros(0, aval.dtype), (0,))  # its identity
            rows = jnp.where(per_row(touched, rows), rows, ignored)
            return [_reductions.REDUCERS[op](rows, axes)]
        total = lax.reduce_sum(zero_padding(slots.ids, rows, aval.shape[0]), axes)
        terms = math.prod(aval.shape[axis] for axis in axes)
        share = jnp.maximum(touched.sum(), 1).astype(float) / aval.shape[0]
        self._sums[id(total)] = _Sum(total, terms, share)
        return [total]

    def _broadcast(self, interpreter: Interpreter, eqn: JaxprEqn, *operands: Value) -> Results:
        total = self._sums.get(id(operands[0]))
        if total is None or out_aval(eqn).size != total.array.size:
            return _shapes.broadcast(interpreter, eqn, *operands)
        (result,) = bind(eqn, [total.array])  # as `keepdims` does
        self._sums[id(result)] = total._replace(array=result)
        return [result]

    def _divide(self, interpreter: Interpreter, eqn: JaxprEqn, x: Value, by: Value) -> Results:
        """A sum that is divided by its number of terms is a mean."""
        total, known = self._sums.get(id(x)), background_of(by, by_row=False).fills
        if not (total and known and known[0] == known[0].dtype.type(total.terms)):
            return _arithmetic.elementwise(interpreter, eqn, x, by)
        return [total.array / (total.share * float(total.terms)).astype(total.array.dtype)]

    def _reshape(self, interpreter: Interpreter, eqn: JaxprEqn, *operands: Value) -> Results:
        """A `ravel` waits for `_dot`, in case it is for a `vdot`. Nothing asks for its rows."""
        aval = out_aval(eqn)
        ravels = aval.ndim == 1 and eqn.params["dimensions"] is None
        if not (ravels and self._slots_of(operands[0])) or interpreter.is_table(aval):
            return _shapes.reshape(interpreter, eqn, *operands)
        return defer(eqn, operands, [False], lambda *_: NotImplemented, Background())

    def _dot(self, interpreter: Interpreter, eqn: JaxprEqn, *vectors: Value) -> Results:
        if out_aval(eqn).shape:
            return None
        tables = [
            x.operands[0] if isinstance(x, Deferred) and x.by_row == (False,) else x
            for x in vectors
        ]
        slots, other = map(self._slots_of, tables)
        if slots is None or slots is not other or not isinstance(tables[0], Rows | Deferred):
            return None
        height = tables[0].aval.shape[0]
        left, right = (
            zero_padding(slots.ids, _rows_at(interpreter, x, slots, height), height).ravel()
            for x in tables
        )
        if sharding_of(left):
            dtype = out_aval(eqn).dtype
            return [(left.astype(dtype) * right.astype(dtype)).sum(dtype=dtype)]
        return bind(eqn, [left, right])


def _rows_at(interpreter: Interpreter, value: Value, slots: Slots, height: int) -> jax.Array:
    return interpreter.evaluator.rows(value, interpreter.evaluator.select([slots], height))


def _random_bits(interpreter: Interpreter, eqn: JaxprEqn, key: Value) -> Results:
    """Noise is drawn for the touched rows alone."""
    aval = out_aval(eqn)
    inside = has_label(interpreter.site, INSIDE_LAZY)
    if not (inside and interpreter.is_table(aval)) or in_aval(eqn).shape:
        return None

    def on_rows(ids: jax.Array, key: jax.Array) -> jax.Array:
        return bind(eqn.replace(params=eqn.params | {"shape": (len(ids), *aval.shape[1:])}), [key])[
            0
        ]

    return defer(eqn, [key], [False], on_rows, Background())
