"""The engine of the pass: evaluates a jaxpr, holding table-shaped values in cheap forms.

A primitive with no rule, or whose rule declines, gets dense operands and runs as written. So a
missing rule costs time, and never correctness.
"""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Self, TypeGuard

import jax
import numpy as np
from jax.core import AbstractValue, ShapedArray
from jax.extend import source_info_util
from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Primitive, Var

from .._arrays import is_inexact, vary_over
from .._jaxprs import AnyJaxpr, Site, bind, live_equations, nested_equations, opened, walk
from ..kernels import explicit_sharding, sum_rows, sum_spread
from ._evaluator import Evaluator, densify
from ._forms import Deferred, Form, Patch, Rows, Stacked, Value, is_row_sparse

Results = Sequence[Value] | None  # None declines
Rule = Callable[..., Results]  # (interpreter, equation, *operands)


class Goal(enum.Enum):
    LOOKUPS = enum.auto()  # sparse exactly where lookups made it so: the type is part of the API
    SPARSITY = enum.auto()  # sparse wherever the arithmetic allows
    SPEED = enum.auto()  # the same, unless the table is so small that dense is cheaper
    LAZY = enum.auto()  # all that `SPEED` follows, at any size: a dense table gets another result


def is_cheaper_dense(slots: int, height: int) -> bool:
    """A touched row costs about four times what a row of a dense step does."""
    return 4 * slots > height


class Interpreter:
    """One run of the pass. Values with one of the `heights` as their row count are tables, and
    those whose shape starts with one of the `stacks` are stacks of tables."""

    def __init__(
        self,
        rules: Mapping[Primitive, Rule],
        heights: frozenset[int],
        goal: Goal,
        stacks: Collection[tuple[int, ...]] = (),
    ) -> None:
        self.rules, self.heights, self.goal, self.stacks = rules, heights, goal, stacks
        self.evaluator = Evaluator()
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

    def run_step(
        self,
        jaxpr: AnyJaxpr,
        arguments: Sequence[Value],
        replaces: Mapping[int, int] | None = None,
        constants: Sequence[jax.Array] | None = None,
    ) -> list[Value]:
        """Runs the whole program, or a body in which these results replace these arguments."""
        return self.run(jaxpr, arguments, None, constants)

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
        if not (is_row_sparse(value) and self.is_table(value.aval) and is_inexact(value.aval)):
            return False
        is_computed = isinstance(value, Deferred) and value.background.support
        return not (is_computed and self.goal is Goal.LOOKUPS)

    def as_rows(self, value: Value) -> Rows | None:
        """The value as a sum of rows, or None if it is not row-sparse."""
        if not self.can_be_rows(value):
            return None
        if isinstance(value, Rows):
            return value
        parts = (self.evaluator.merged_part(value),) if value.background.support else ()
        return Rows(value.aval, parts)

    def prefers_dense(self, slots: int, aval: ShapedArray) -> bool:
        return self.goal is Goal.SPEED and is_cheaper_dense(slots, aval.shape[0])

    def dense_if_small(self, rows: Rows) -> Value:
        if not self.prefers_dense(rows.slot_count, aval := rows.aval):
            return rows
        joined = rows.summands()
        if explicit_sharding(aval) or (
            joined.spread and (joined.spread.has_homes or joined.merged)
        ):
            return densify(rows)
        # The result has a row for every id, so there are no duplicates to find.
        add_up = partial(sum_spread, spread=joined.spread) if joined.spread else sum_rows
        sums = add_up(joined.ids, joined.terms, aval.shape[0]).astype(aval.dtype)
        return vary_over(sums, aval.manual_axis_type.varying)

    def _step(self, eqn: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        operands = list(map(self.evaluator.cheapest, operands))
        rule, enclosing = self.rules.get(eqn.primitive), self.site
        self.site = (*enclosing, eqn)
        # Whatever stands in for the equation gets its mesh and its source line.
        with eqn.ctx.manager, source_info_util.user_context(eqn.source_info.traceback):
            results = rule(self, eqn, *operands) if rule else None
            results = bind(eqn, self.all_whole(operands)) if results is None else results
        self.site = enclosing
        return results
