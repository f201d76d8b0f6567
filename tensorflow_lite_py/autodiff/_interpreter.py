"""The engine of the pass: evaluates a jaxpr, holding table-shaped values in cheap forms.

A primitive with no rule, or whose rule declines, gets dense operands and runs as written. So a
missing rule costs time, and never correctness.
"""

from __future__ import annotations

import copy
import enum
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tensorflow_lite_py import kernels
from tensorflow_lite_py._jaxprs import (
    Equation,
    bind,
    live_equations,
    nested_equations,
    opened,
)
from tensorflow_lite_py.autodiff import _ledger
from tensorflow_lite_py.autodiff._forms import (
    Deferred,
    Part,
    Rows,
    Site,
    Value,
    aval_of,
    is_patch,
    is_row_sparse,
    slot_count,
)
from tensorflow_lite_py.autodiff._scope import Scope, densify_small, summands_of

# rule(interpreter, equation, *operands) -> outputs, or None to decline
Rule = Callable[..., Sequence[Value] | None]

# A touched row costs about this many times what a row of a dense step does.
_DENSE_ROWS_PER_SLOT = 4


class Goal(enum.Enum):
    LOOKUPS = enum.auto()  # sparse exactly where lookups made it so: the type is part of the API
    SPARSITY = enum.auto()  # sparse wherever the arithmetic allows
    SPEED = enum.auto()  # the same, unless the table is so small that dense is cheaper


class Interpreter:
    def __init__(
        self,
        rules: Mapping[str, Rule],
        heights: frozenset[int],
        goal: Goal,
        ledger: list[_ledger.Entry] | None = None,
    ) -> None:
        self.rules, self.heights, self.goal = rules, heights, goal
        self.scope = Scope(ledger)
        self.site = Site((), 0)
        self.used_outputs: Sequence[bool] = ()  # of the equation being evaluated
        self._order = itertools.count()
        self._involved: dict[Any, bool] = {}

    def child(self) -> Interpreter:
        """An interpreter for use inside a nested trace."""
        child = copy.copy(self)
        child.scope = Scope(self.scope.ledger, self.scope)
        return child

    def fuse(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Fusing replaces every array, and the ledger knows arrays by their identity."""
        return kernels.fuse(function) if self.scope.ledger is None else function

    def run(
        self,
        jaxpr: Any,
        arguments: Sequence[Value],
        wanted: Sequence[bool] | None = None,
        constants: Sequence[Any] | None = None,
    ) -> list[Value]:
        jaxpr, own_constants = opened(jaxpr)
        constants = own_constants if constants is None else constants
        wanted = [True] * len(jaxpr.outvars) if wanted is None else wanted
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atom: Any) -> Value:
            return atom.val if isinstance(atom, core.Literal) else self.scope.settled(env[atom])

        enclosing = self.site.equations
        # A linear loss's gradient needs no lookup, but the ledger names tables by their lookups.
        keep = _looks_up if self.scope.ledger is not None else lambda _: False
        for eqn, used_outputs, ending in live_equations(jaxpr, wanted, keep):
            self.used_outputs = used_outputs
            self.site = Site((*enclosing, eqn), next(self._order))
            operands = [read(atom) for atom in eqn.invars]
            rule = self.rules.get(eqn.primitive.name)
            with eqn.ctx.manager:  # the mesh, among other things
                results = rule(self, eqn, *operands) if rule else None
            if results is None:
                results = self._run_dense(eqn, operands)
            env.update(zip(eqn.outvars, results, strict=True))
            for var in ending:
                del env[var]
        self.site = Site(enclosing, next(self._order))
        return [
            read(atom) if want else None for atom, want in zip(jaxpr.outvars, wanted, strict=True)
        ]

    def is_table(self, aval: Any) -> bool:
        """Whether a value has as many rows as something that the program looks up."""
        shape: Any = aval.shape if isinstance(aval, jax.core.ShapedArray) else ()
        return bool(shape) and shape[0] in self.heights and isinstance(aval.dtype, np.dtype)

    def involves_tables(self, jaxpr: Any) -> bool:
        jaxpr = opened(jaxpr)[0]
        if jaxpr not in self._involved:
            made = (var for eqn in nested_equations(jaxpr) for var in eqn.outvars)
            variables = itertools.chain(jaxpr.constvars, jaxpr.invars, made)
            self._involved[jaxpr] = any(self.is_table(var.aval) for var in variables)
        return self._involved[jaxpr]

    def whole(self, value: Value) -> Any:
        return self.scope.whole(value, self.site)

    def bind(self, eqn: Equation, operands: Sequence[Value]) -> list[Any]:
        """Runs the equation as written."""
        return bind(eqn, *self.scope.all_whole(operands, self.site))

    def written(self, values: Sequence[Value]) -> tuple[Value, ...]:
        """Finishes pending writes before a nested trace: one made twice would copy its table."""
        self.scope.all_whole([x for x in values if is_patch(x)], self.site)
        return tuple(map(self.scope.settled, values))

    def can_list_rows(self, value: Value) -> bool:
        if not (is_row_sparse(value) and self.is_table(value.aval)):
            return False
        computed = isinstance(value, Deferred) and value.background.support
        return jnp.issubdtype(value.aval.dtype, jnp.inexact) and not (
            computed and self.goal is Goal.LOOKUPS
        )

    def parts(self, value: Value) -> tuple[Part, ...] | None:
        """The value as a sum of rows, or None if it is not row-sparse."""
        if not self.can_list_rows(value):
            return None
        if isinstance(value, Rows):
            return value.parts
        return (self.scope.merged_part(value, self.site),) if value.background.support else ()

    def worth_keeping_sparse(self, slots: int, aval: Any) -> bool:
        return self.goal is not Goal.SPEED or slots * _DENSE_ROWS_PER_SLOT <= aval.shape[0]

    def from_parts(self, aval: Any, parts: tuple[Part, ...], *sources: Value) -> Value:
        slots = slot_count(parts)
        result: Value = Rows(aval, parts)
        if not self.worth_keeping_sparse(slots, aval):
            result = densify_small(aval, summands_of(parts, aval))
            self.scope.note(_ledger.TooSmall(result, slots))
        self.scope.note(_ledger.Touched(result, slots))
        return self.related(result, *sources)

    def related(self, result: Value, *sources: Value) -> Value:
        if self.scope.ledger is not None and self.is_table(aval := aval_of(result)):
            for source in sources:
                if getattr(aval_of(source), "shape", ())[:1] == aval.shape[:1]:
                    self.scope.note(_ledger.Related(result, source))
        return result

    def derived(self, result: Value, *sources: Value) -> Value:
        """Like `related`, for a result that holds its sources' rows, but more or fewer."""
        for source in sources:
            if self.is_table(aval_of(result)) or self.is_table(aval_of(source)):
                self.scope.note(_ledger.Related(result, source))
        return result

    def _run_dense(self, eqn: Equation, operands: Sequence[Value]) -> list[Any]:
        results = self.bind(eqn, operands)
        for var, value in zip([*eqn.invars, *eqn.outvars], [*operands, *results], strict=True):
            if self.is_table(var.aval):
                self.scope.note(_ledger.DenseWork(value, self.site))
        if eqn.primitive.name in ("concatenate", "pad") and self.is_table(eqn.outvars[0].aval):
            return [self.derived(results[0], *(x for x in operands if aval_of(x).shape))]
        return [self.related(result, *operands) for result in results]


def _looks_up(eqn: Equation) -> bool:
    inner = (e for jaxpr in core.jaxprs_in_params(eqn.params) for e in nested_equations(jaxpr))
    names = "gather", "dynamic_slice", kernels.look_up_p.name, kernels.sum_bags_p.name
    return any(e.primitive.name in names for e in (eqn, *inner))
