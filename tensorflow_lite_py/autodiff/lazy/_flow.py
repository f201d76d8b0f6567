"""How rows flow through a step: from its arguments and gradients to its results."""

import functools
from collections.abc import Callable, Collection, Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from jax import lax
from jax.core import Atom
from jax.extend.core import JaxprEqn, Primitive, Var

from ... import kernels
from ..._jaxprs import BACKWARD, FORWARD, AnyJaxpr, bodies_of, equations_in, has_label, opened
from ..._primitives import ADDS, CUSTOM_CALLS, RELABELS
from .._reach import WRITES, Reaches
from ..rules._backgrounds import ELEMENTWISE
from ..rules._indexing import READS
from ..rules._reductions import REDUCERS

SUMS, SCALINGS = (*ADDS, lax.sub_p), (lax.mul_p, lax.div_p, lax.neg_p)
_SAME = *RELABELS, lax.convert_element_type_p, lax.reshape_p, lax.squeeze_p, kernels.keep_p
_UNSCALED = {*_SAME, *SUMS, *WRITES, lax.select_n_p, lax.max_p, lax.min_p, lax.clamp_p}
BY_ROW = {*_SAME, *ELEMENTWISE, *REDUCERS, *CUSTOM_CALLS, lax.broadcast_in_dim_p}
BY_ROW |= {lax.stop_gradient_p, lax.bitcast_convert_type_p}


def shape_of(atom: Atom) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def arrays_in(atoms: Iterable[Atom]) -> list[Var]:
    return [x for x in atoms if isinstance(x, Var) and shape_of(x)]


def is_bool(var: Var) -> bool:
    return getattr(var.aval, "dtype", None) == np.bool_


def is_in_loss(eqn: JaxprEqn) -> bool:
    return has_label((eqn,), FORWARD) or has_label((eqn,), BACKWARD)


def lacks_rows(eqn: JaxprEqn) -> bool:
    """Whether `optimizers.lazy` asks here for the rows of a gradient that it got as an array."""
    return eqn.primitive is kernels.touched_p and eqn.params["pattern"] is None


class Flow:
    """For a `flattened` jaxpr.

    A value's *generation* is the position of the latest gradient that it follows from, or -1.
    A lookup passes none on, and nor does a scalar.
    """

    def __init__(self, jaxpr: AnyJaxpr) -> None:
        self.jaxpr, self.reaches = opened(jaxpr)[0], Reaches(jaxpr)
        self.makers = {var: eqn for eqn in self.jaxpr.eqns for var in eqn.outvars}
        self.gradients: set[Var] = set()
        self.in_loss: set[Var] = set()  # what is read under `grad`
        self._positions = {var: position for position, var in enumerate(self.makers)}
        self._generations: dict[Var, int] = {}
        self._sources: dict[Var, list[Var]] = {}
        gathered: list[Var] = []
        for eqn in self.jaxpr.eqns:
            arrays, is_backward = arrays_in(eqn.invars), has_label((eqn,), BACKWARD)
            takes_gradient = any(has_label((x,), BACKWARD) for x in equations_in(eqn))
            if has_label((eqn,), FORWARD) or takes_gradient:
                self.in_loss.update(arrays)
            gathered += arrays if eqn.primitive in READS else []
            for var in arrays_in(eqn.outvars):
                reach = self.reaches[var]
                if is_backward or (takes_gradient and reach.partial) or self._is_unread(var):
                    self.gradients.add(var)
                    self._generations[var] = self.position(var)
                else:
                    self._sources[var] = _sources(eqn, var)
                    given = self._sources[var] if eqn.primitive in READS else arrays
                    self._generations[var] = max(map(self.generation, given), default=-1)
        self.masks = masks = {x for x in self._sources if is_bool(x)}
        weights = (x for x in self.in_loss - masks if self.generation(x) < 0)
        self.differentiated = {*self.cone(weights, masks)}
        tables = self.cone(x for x in gathered if self.generation(x) < 0)
        self.looked_up = self.differentiated.union(tables)

    def generation(self, var: Var) -> int:
        return self._generations.get(var, -1)

    def position(self, var: Var) -> int:
        return self._positions.get(var, -1)

    def op(self, var: Var) -> Primitive | None:
        return self.makers[var].primitive if var in self.makers else None

    def sources(self, var: Var) -> list[Var]:
        """The operands whose rows it is made of. A gradient has none."""
        return self._sources.get(var, [])

    def cone(self, ends: Iterable[Var], stops: Collection[Var] = ()) -> list[Var]:
        """These values and all their sources, in order, back to any of `stops`."""
        found = set(pending := list(ends))
        while pending:
            sources = {*self.sources(pending.pop())} - found
            found |= sources
            pending += [x for x in sources if x not in stops]
        return sorted(found, key=self.position)

    def needs(self, ends: Iterable[Var], passes: Callable[[Var], bool] = bool) -> set[Var]:
        """These values and all that they are computed from, scalars too, as far as `passes`."""
        found, pending = set(), list(ends)
        while pending:
            if (var := pending.pop()) not in found and passes(var):
                found.add(var)
                operands = self.makers[var].invars if var in self.makers else []
                pending += [x for x in operands if isinstance(x, Var)]
        return found

    def callers(self, var: Var) -> list[Any]:
        """The frames in which it was made."""
        traceback = self.makers[var].source_info.traceback
        return traceback.frames if traceback else []

    def row_axes(self, var: Var) -> int:
        """0 unless it is a gradient, or follows from one, and is zero in the rows not read."""
        return self.reaches[var].row_axes(shape_of(var)) if self.generation(var) >= 0 else 0

    def entries(self, cone: Iterable[Var], shape: tuple[int, ...]) -> list[Var]:
        """The gradients of that shape, as they are made or when they gain rows."""
        keeps_rows = BY_ROW - {lax.reduce_sum_p, lax.reshape_p, lax.squeeze_p}
        return [
            x
            for x in cone
            if shape_of(x) == shape
            if x in self.gradients or (self.row_axes(x) and self.op(x) not in keeps_rows)
        ]

    def unscaled(self, var: Var) -> Var:
        while self.op(var) in (*SCALINGS, *_SAME) and len(self.sources(var)) == 1:
            (var,) = self.sources(var)
        return var

    def carriers(self, cone: Iterable[Var], old: Var) -> set[Var]:
        """The values that are computed from `old`, and not merely chosen by it."""
        found = {old}
        for var in cone:
            if not is_bool(var) and not found.isdisjoint(self.sources(var)):
                found.add(var)
        return found

    def bare(self, cone: Iterable[Var], old: Var) -> set[Var]:
        """The values that are `old` plus or minus something, or are what the loss sees of it."""
        found = {old}
        for var in sorted(self.carriers(cone, old) - found, key=self.position):
            taken = arrays_in(self.makers[var].invars[1:]) if self.op(var) is lax.sub_p else []
            keeps = self.op(var) in _UNSCALED and not found.isdisjoint(self.sources(var))
            if (keeps and found.isdisjoint(taken)) or var in self.in_loss:
                found.add(var)
        return found

    def history(self, new: Var, old: Var, stops: Collection[Var] = ()) -> list[Var]:
        """The values that `old` goes through to become `new`. It is empty if there is no such way.

        What is added on the way, such as an update, is off the history even if it reads `old`.
        """
        cone = [x for x in self.cone([new], stops) if x is new or x not in stops]
        bare, carriers = self.bare(cone, old), self.carriers(cone, old)
        history, frontier = [], {new} & carriers
        while frontier:
            var = max(frontier, key=self.position)
            history += [var] if len(frontier) == 1 else []
            sources = [x for x in self.sources(var) if x in carriers]
            frontier = frontier - {var} | {*self._main(var, sources, bare)}
        return history[::-1]

    def update_in(self, new: Var, old: Var) -> tuple[Var, Var] | None:
        """The last update and its sum with the table, if `new` is `old` after an update."""
        bare, is_scaled = self.bare(self.cone([new]), old), False
        for var, before in pairwise(self.history(new, old)[::-1]):
            sources = self.sources(var)
            if self.op(var) is lax.mul_p and before in bare and self.op(sources[-1]) is lax.exp_p:
                return None if is_scaled else (sources[-1], var)  # a multiplicative update
            is_sum = self.op(var) in SUMS and before in sources
            if is_sum and self.generation(var) > self.generation(before):
                # `0.99 * w - step` is a new table. `step + 0.1 * w`, scaled or not, is an update.
                update, is_first = sources[sources[0] is before], sources[0] is before
                is_table = var in bare or (is_first and not is_scaled and update not in bare)
                return (update, var) if is_table else None
            is_scaled |= self.op(var) in SCALINGS and len(sources) == 1
        return None

    def _main(self, var: Var, sources: list[Var], bare: set[Var]) -> list[Var]:
        """Of the sources that follow from the start, those that the history goes on through."""
        generations = list(map(self.generation, sources))
        if self.op(var) in SUMS and len({*generations}) == 2:
            older, newer = sorted(sources, key=self.generation)
            return [newer if self.unscaled(newer) in bare else older]
        if self.op(var) in SUMS and var in bare:
            return [x for x in sources if x in bare] or sources
        if self.op(var) in (lax.select_n_p, kernels.keep_p):  # the older case skips the update
            return [x for x in sources if self.generation(x) == max(generations)]
        return sources[:1] if self.op(var) in WRITES else sources

    def _is_unread(self, var: Var) -> bool:
        """JAX gives an input that the loss ignores a gradient of zeros, with no label."""
        frames = self.callers(var) if self.reaches[var].is_zero else []
        return any(frame.function_name == "instantiate_zeros" for frame in frames)


def _sources(eqn: JaxprEqn, result: Var) -> list[Var]:
    op, shape, operands = eqn.primitive, shape_of(result), eqn.invars
    axis = int(len(shape) > 2 and shape[0] < shape[1])  # that of a stack's rows is the second
    if op in READS:  # rows pass on only if all are read: permuted, or one table of a stack
        whole = shape_of(operands[0])
        reads_all = shape == whole or (whole[2:] and shape == (1, *whole[1:]))
        operands = operands[:1] if reads_all else []
    elif op in (*WRITES, kernels.keep_p):
        operands = [x for x in operands if shape_of(x) == shape]
    elif op is lax.broadcast_in_dim_p:
        sizes = dict(zip(eqn.params["broadcast_dimensions"], shape_of(operands[0]), strict=True))
        operands = operands if sizes.get(axis) == shape[axis] else []
    elif op in ELEMENTWISE:
        operands = [x for x in operands if shape_of(x)[axis : axis + 1] == (shape[axis],)]
    elif len(eqn.outvars) > 1 and (bodies := bodies_of(eqn, list(operands))):
        operands = []
        for body, given in bodies:
            cone = {*_flow_of(body).cone(arrays_in([body.outvars[eqn.outvars.index(result)]]))}
            operands += [x for x, own in zip(given, body.invars, strict=True) if own in cone]
    return arrays_in(operands)


_flow_of = functools.lru_cache(maxsize=8)(Flow)
