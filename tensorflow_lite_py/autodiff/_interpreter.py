"""The engine of the pass: evaluates a jaxpr, holding table-shaped values in cheap forms.

A primitive with no rule, or whose rule declines, gets dense operands and runs as written. So a
missing rule costs time, and never correctness.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Self, TypeGuard

import jax
import numpy as np
from jax.core import AbstractValue, ShapedArray
from jax.extend import source_info_util
from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Primitive, Var, primitives

from .._arrays import is_inexact, vary_over
from .._jaxprs import AnyJaxpr, Site, bind, live_equations, nested_equations, opened, walk
from .._primitives import CALLS, CUSTOM_CALLS
from ..kernels import backend_for, explicit_sharding, launch_p, sum_rows, sum_spread
from ._caches import is_cache
from ._evaluator import Evaluator, densify
from ._forms import Form, Patch, Rows, Stacked, Value, is_row_sparse, support_of
from ._ledger import Ledger, key_of

Results = Sequence[Value] | None  # None declines
_OPENED = primitives.jit_p, primitives.remat_p, launch_p, *CALLS, *CUSTOM_CALLS
Rule = Callable[..., Results]  # (interpreter, equation, *operands)


def is_cheaper_dense(slots: int, height: int, masked: bool = False) -> bool:
    """A touched row costs about as much as one that lazy masks. On a few rows, calling the kernels
    at all costs more."""
    if is_cache(height):
        return False
    if masked:
        return slots > height or height < 16
    return backend_for().price_of_a_row(height) * slots > height


class Interpreter:
    """One run of the pass. Values with one of the `heights` as their row count are tables, and
    those whose shape starts with one of the `stacks` are stacks of tables. With `for_speed`, small
    ones are left dense. A program is `masked` if it holds a lazy optimizer."""

    def __init__(
        self,
        rules: Mapping[Primitive, Rule],
        heights: frozenset[int],
        stacks: Collection[tuple[int, ...]],
        for_speed: bool,
        masked: bool,
        ledger: Ledger,
    ) -> None:
        self.rules, self.heights, self.stacks, self.for_speed = rules, heights, stacks, for_speed
        self._masked = masked
        self.evaluator = Evaluator(ledger, writes_all=for_speed and not masked)
        self.site: Site = ()  # of the equation being evaluated
        self._involved: dict[Jaxpr, bool] = {}

    def child(self) -> Self:
        """An interpreter for use inside a nested trace."""
        child = copy.copy(self)
        child.evaluator = self.evaluator.child()
        return child

    def run(
        self,
        jaxpr: AnyJaxpr,
        arguments: Sequence[Value],
        results: Sequence[Var] | None = None,
        constants: Sequence[jax.Array] | None = None,
    ) -> list[Value]:
        """`results` are those of the call being inlined. The ones that it drops are not made."""
        wanted = [not isinstance(var, DropVar) for var in results or opened(jaxpr)[0].outvars]
        live = live_equations(jaxpr, wanted)
        outputs = walk(jaxpr, arguments, self._step, constants=constants, equations=live)
        return list(map(self.evaluator.cheapest, outputs))

    def is_table(self, aval: AbstractValue) -> bool:
        has_rows = isinstance(aval, ShapedArray) and aval.shape and aval.shape[0] in self.heights
        return bool(has_rows) and isinstance(getattr(aval, "dtype", None), np.dtype)

    def is_stack(self, aval: AbstractValue) -> bool:
        is_array = isinstance(aval, ShapedArray) and isinstance(aval.dtype, np.dtype)
        return is_array and getattr(aval, "shape", ())[:2] in self.stacks

    def involves_tables(self, jaxpr: AnyJaxpr) -> bool:
        jaxpr = opened(jaxpr)[0]
        if jaxpr not in self._involved:
            made = (var for eqn in nested_equations(jaxpr) for var in eqn.outvars)
            avals = [var.aval for var in (*jaxpr.constvars, *jaxpr.invars, *made)]
            self._involved[jaxpr] = any(self.is_table(x) or self.is_stack(x) for x in avals)
        return self._involved[jaxpr]

    def whole(self, value: Value) -> jax.Array:
        return self.evaluator.whole(value)

    def all_whole(self, values: Sequence[Value]) -> list[jax.Array]:
        return list(map(self.evaluator.whole, values))

    def with_patches_written(self, values: Sequence[Value]) -> list[Value]:
        """For use before a nested trace: a write made there and again here copies its table."""
        flat = (x.flat if isinstance(x, Stacked) else x for x in values)
        self.all_whole([x for x in flat if isinstance(x, Patch)])
        return list(map(self.evaluator.cheapest, values))

    def can_be_rows(self, value: Value) -> TypeGuard[Form]:
        return is_row_sparse(value) and self.is_table(value.aval) and is_inexact(value.aval)

    def as_rows(self, value: Value) -> Rows | None:
        """The value as a sum of rows, or None if it is not row-sparse."""
        if not self.can_be_rows(value):
            return None
        if isinstance(value, Rows):
            return value
        parts = (self.evaluator.merged_part(value),) if value.background.support else ()
        return Rows(value.aval, parts)

    def prefers_dense(self, slots: int, aval: ShapedArray) -> bool:
        return self.for_speed and is_cheaper_dense(slots, aval.shape[0], self._masked)

    def dense_if_small(self, rows: Rows) -> Value:
        if not self.prefers_dense(rows.slot_count, aval := rows.aval):
            return rows
        joined = rows.summands()
        self.evaluator.ledger.has_small |= joined.spread is None
        if explicit_sharding(aval) or (joined.spread and joined.merged):
            return densify(rows)
        # The result has a row for every id, so there are no duplicates to find.
        spread = joined.spread and replace(joined.spread, has_homes=False)
        add_up = partial(sum_spread, spread=spread) if spread else sum_rows
        sums = add_up(joined.ids, joined.terms, aval.shape[0]).astype(aval.dtype)
        return vary_over(sums, aval.manual_axis_type.varying)

    def _step(self, eqn: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        operands = list(map(self.evaluator.cheapest, operands))
        enclosing, self.site, ledger = self.site, (*self.site, eqn), self.evaluator.ledger
        rule = None if key_of(self.site) in ledger.declined else self.rules.get(eqn.primitive)
        # Whatever stands in for the equation gets its mesh and its source line.
        with eqn.ctx.manager, source_info_util.user_context(eqn.source_info.traceback):
            results = rule(self, eqn, *operands) if rule else None
            results = bind(eqn, self.all_whole(operands)) if results is None else results
        if eqn.primitive not in _OPENED:
            ledger.note(self.site, support_of(operands), support_of(results))
        self.site = enclosing
        return results
