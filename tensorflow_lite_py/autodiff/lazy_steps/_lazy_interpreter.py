"""Runs a step, and writes what follows from a row-sparse gradient at that gradient's rows alone.

The pass has deferred the optimizer's arithmetic, since it is row by row. So all that is left is to
find the argument that each such result replaces, and to write its rows as `optimizers.lazy` does.
A table is lazy together with all of its state, or not at all.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from ..._jaxprs import BACKWARD, AnyJaxpr, avals_of, has_label, nested_equations, opened
from ..._primitives import CUSTOM_CALLS, RELABELS
from ...kernels import WRITES
from .._forms import Form, Rows, Stacked, Value, background_of, is_row_sparse
from .._interpreter import Interpreter
from .._layout import Layout
from .._survey import looked_up
from ..rules._indexing import GATHERS, SCATTERS
from ..rules._kernels import ROW_READS
from ._pairing import Update, check_nothing_is_held_back, is_an_optimizers, pair, pair_in_body
from ._sources import Sources, Tracker


class LazyInterpreter(Interpreter):
    def __init__(self, layout: Layout, *args: Any) -> None:
        super().__init__(*args)
        self._layout, self._tracker = layout, Tracker(self.evaluator)
        self._arguments: Sequence[Value] = ()  # of the innermost step
        self._read_whole: list[Value] = []  # those of any step

    def child(self) -> LazyInterpreter:
        child = super().child()
        child._tracker = self._tracker.child(child.evaluator)
        return child

    def run_step(
        self,
        jaxpr: AnyJaxpr,
        arguments: Sequence[Value],
        replaces: Mapping[int, int] | None = None,
        constants: Sequence[jax.Array] | None = None,
    ) -> list[Value]:
        if replaces is not None and (not replaces or has_label(self.site, BACKWARD)):
            return self.run(jaxpr, arguments)
        for x in constants or ():
            self._tracker.note(x, Sources())
        olds = self._arguments = self._noted_arguments(jaxpr, arguments)
        results = self.run(jaxpr, olds, None, constants)
        tables = functools.cache(lambda: looked_up(jaxpr))
        lazy = []
        for outputs in self._by_gradient(results):
            flat = {i: _flat(results[i]) for i in outputs}
            if all(map(_changes_only_its_rows, flat.values())):
                continue
            update = Update(outputs, tables(), [i for i in flat if is_row_sparse(flat[i])])
            check_nothing_is_held_back(update, self._layout if replaces is None else None)
            if self._is_dense(update.sources):
                continue
            pairs = (
                pair(update, self._layout) if replaces is None else pair_in_body(update, replaces)
            )
            if is_an_optimizers(update, pairs):
                lazy += [(i, olds[x], update.sources) for i, x in pairs.items()]
        for i, old, sources in lazy:
            results[i] = self._at_touched_rows(results[i], old, sources)
        return results

    def _is_dense(self, update: Sources) -> bool:
        """A step that visits every row anyway has nothing to gain from a different result."""
        arguments = (self._arguments[i] for i in update.reads)
        is_read_whole = not set(map(id, self._read_whole)).isdisjoint(map(id, arguments))
        return update.dense or is_read_whole or bool(update.gradients & self._tracker.made_whole())

    def _noted_arguments(self, jaxpr: AnyJaxpr, arguments: Sequence[Value]) -> list[Value]:
        noted: list[Value] = []
        for x, aval in zip(arguments, avals_of(opened(jaxpr)[0].invars), strict=True):
            if not isinstance(x, Form) and (self.is_table(aval) or self.is_stack(aval)):
                if any(x is other for other in noted):  # they are told apart by identity
                    x = jnp.copy(x)
                for view in [x, self.evaluator.flat(x)] if self.is_stack(aval) else [x]:
                    self._tracker.note(view, Sources.of_argument(len(noted)))
            noted.append(x)
        return noted

    def _by_gradient(self, results: Sequence[Value]) -> Iterator[dict[int, Sources]]:
        """The results that follow from gradients, in groups that share none."""
        left = {i: self._tracker.sources(x) for i, x in enumerate(results) if self._has_gradient(x)}
        while left:
            group = dict([left.popitem()])
            while True:
                gradients = Sources.joined(list(group.values())).gradients
                if not (linked := [i for i, x in left.items() if x.gradients & gradients]):
                    break
                group |= {i: left.pop(i) for i in linked}
            yield dict(sorted(group.items()))

    def _at_touched_rows(self, new: Value, old: Value, sources: Sources) -> Value:
        if isinstance(new, Stacked):
            flat = self._at_touched_rows(new.flat, self.evaluator.flat(old), sources)
            return Stacked(new.aval, flat)
        new = self.evaluator.cheapest(new)
        if not isinstance(new, Form) or new.background.base is old:
            return new
        selection = self.evaluator.select(sources.support, new.aval.shape[0])
        return self.evaluator.overwritten(old, new, selection)

    def _has_rows(self, value: Value) -> bool:
        aval = value.aval if isinstance(value, Form) else jax.typeof(value)
        return self.is_table(aval) or self.is_stack(aval)

    def _has_gradient(self, value: Value) -> bool:
        return self._has_rows(value) and bool(self._tracker.sources(value).gradients)

    def _step(self, eqn: JaxprEqn, operands: list[Value]) -> Sequence[Value]:
        on_gradient = any(map(self._has_gradient, operands))
        if on_gradient and eqn.primitive in CUSTOM_CALLS and eqn.primitive not in self.rules:
            raise ValueError(
                "lazy=True cannot follow a gradient through a custom_jvp or custom_vjp function "
                "in a step that is itself differentiated, or that uses refs. Drop lazy=True."
            )
        is_backward = has_label((*self.site, eqn), BACKWARD)
        if on_gradient and not is_backward and _can_run_every_branch(eqn):
            return self._select_branch(eqn, *operands)
        results = super()._step(eqn, operands)
        if not (any(isinstance(x, Form) for x in results) or _costs_only_rows(eqn)):
            for x in filter(self._has_rows, operands):
                if not background_of(_flat(x)).is_known:
                    self._read_whole += [self._arguments[i] for i in self._tracker.sources(x).reads]
        for x, aval in zip(results, avals_of(eqn.outvars), strict=True):
            if x is None or self._tracker.knows(x := _flat(x)):
                continue
            if self.is_table(aval) or self.is_stack(aval):
                self._note_table(eqn, operands, x, is_backward)
            elif getattr(aval, "shape", None) == ():
                self._tracker.note_scalar(eqn, operands, x)
        return results

    def _note_table(
        self, eqn: JaxprEqn, operands: list[Value], result: Value, is_backward: bool
    ) -> None:
        """The tracker works out a deferred op of the optimizer by itself."""
        tracker = self._tracker
        inherited = Sources.joined([tracker.sources(x) for x in operands if self._has_gradient(x)])
        if is_row_sparse(result) and (is_backward or isinstance(result, Rows)):
            tokens, support = inherited.gradients, result.background.support
            if is_backward or _takes_gradients(eqn):
                tokens = frozenset([result] if support else [])
            tracker.note(result, Sources.of_gradient(tokens, support) if tokens else Sources())
        elif is_backward:
            tracker.note(result, Sources(dense=True))
        elif not isinstance(result, Form):
            is_same = eqn.primitive in (*RELABELS, lax.stop_gradient_p) and len(operands) == 1
            sources = tracker.sources(operands[0]) if is_same else inherited._replace(dense=True)
            tracker.note(result, sources)

    def _select_branch(self, eqn: JaxprEqn, index: Value, *operands: Value) -> list[Value]:
        """A `cond` in an optimizer runs as under `vmap`, so that its results can be deferred."""
        enclosing, self.site = self.site, (*self.site, eqn)
        branches = [self.run(x, operands, eqn.outvars) for x in eqn.params["branches"]]
        which = self.whole(index)
        which = which != 0 if len(branches) == 2 else which
        results = []
        for aval, *cases in zip(avals_of(eqn.outvars), *branches, strict=True):
            if any(x is None for x in cases) or all(x is cases[0] for x in cases):
                results.append(cases[0])
            else:
                select = jax.make_jaxpr(lax.select_n)(which, *[aval] * len(cases))
                results += self.run(select, [which, *cases])
        self.site = enclosing
        return results


def _flat(value: Value) -> Value:
    return value.flat if isinstance(value, Stacked) else value


def _changes_only_its_rows(value: Value) -> bool:
    return isinstance(value, Form) and (is_row_sparse(value) or value.background.base is not None)


def _costs_only_rows(eqn: JaxprEqn) -> bool:
    """Or it has a body, whose equations are judged one by one."""
    is_view = eqn.primitive in (*RELABELS, lax.stop_gradient_p, lax.reshape_p)
    has_body = any(True for _ in jaxprs_in_params(eqn.params))
    return is_view or has_body or eqn.primitive in (*GATHERS, *ROW_READS, *SCATTERS, *WRITES)


def _takes_gradients(eqn: JaxprEqn) -> bool:
    inner = (x for body in jaxprs_in_params(eqn.params) for x in nested_equations(body))
    return any(has_label((x,), BACKWARD) for x in inner)


def _can_run_every_branch(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not lax.cond_p or eqn.effects or eqn.params.get("branches_platforms"):
        return False
    inner = (x for branch in eqn.params["branches"] for x in nested_equations(branch))
    return all(x.primitive is not lax.while_p for x in inner)  # it may not end if not meant to run
