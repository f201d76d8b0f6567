"""Tells, before run time, which values are zero except where a lookup's gradient wrote them.

This is what "the rows that a gradient reads" means. It follows from the program alone, and not
from whether the pass can hold that gradient by rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jax.core import Atom
from jax.extend.core import JaxprEqn, Literal

from .. import kernels
from .._jaxprs import (
    BACKWARD,
    AnyJaxpr,
    avals_of,
    bodies_of,
    has_label,
    in_aval,
    opened,
    out_aval,
    walk,
)
from .._primitives import PSUMS, RELABELS, pvary_p
from ._forms import Background, Fills
from .rules._backgrounds import ELEMENTWISE, after_elementwise
from .rules._indexing import SCATTERS, indexing_of
from .rules._loops import scan_layout

WRITES = *SCATTERS, lax.scatter_p, *kernels.WRITES
_MAKE_ROWS = kernels.spread_bags_p, kernels.sum_rows_p, kernels.sum_spread_p, kernels.sum_pair_p
_KEEP_AXES = (
    *(*RELABELS, *PSUMS, lax.stop_gradient_p),
    *(lax.slice_p, lax.split_p, lax.rev_p, lax.concatenate_p),
)


class Reach(NamedTuple):
    partial: bool = False  # it is zero, but for some places along `axes`
    axes: frozenset[int] = frozenset()
    fixed: tuple[range, ...] | None = ()  # those places, unless ids choose them
    constant: Fills | None = None
    counts: int | None = None  # the axis along which it is 0, 1, 2 and so on
    is_hot: bool = False  # it is made of one-hots, so a product with it is a lookup

    @property
    def is_zero(self) -> bool:
        return self.partial and not self.axes

    def moved(self, axes: Iterable[int]) -> Reach:
        """After an op that puts its `axes` there. With none left, it may be nonzero anywhere."""
        if not self.axes:
            return self
        return self._replace(axes=new) if (new := frozenset(axes)) else Reach()

    def row_axes(self, shape: tuple[int, ...]) -> int:
        """How many leading axes name a row: two for a stack, and none if it reads every row."""
        if 1 in self.axes and (len(shape) > 2 or (0 in self.axes and shape[0] < shape[1])):
            return 2
        return int(bool(shape) and (0 in self.axes or self.is_zero))


ZERO = Reach(True)
UNCONNECTED = Reach(True)  # by identity: JAX's zeros for an input that the output ignores
LOOKUPS = Reach(True, frozenset([0]), None)


class Reaches:
    """Of each value in a jaxpr and its bodies."""

    def __init__(self, jaxpr: AnyJaxpr, inputs: Sequence[Reach] | None = None) -> None:
        self._found: dict[int, Reach] = {}
        self.outputs = self._walk(jaxpr, inputs or [Reach()] * len(opened(jaxpr)[0].invars))

    def __getitem__(self, atom: Atom) -> Reach:
        if isinstance(atom, Literal):
            return _lift(atom, atom.val)
        return self._found.get(id(atom), Reach())

    def _walk(self, jaxpr: AnyJaxpr, inputs: Sequence[Reach]) -> list[Reach]:
        def step(eqn: JaxprEqn, operands: list[Reach]) -> list[Reach]:
            results = self._inside(eqn, operands) or [_after(eqn, operands)] * len(eqn.outvars)
            self._found.update(zip(map(id, eqn.outvars), results, strict=True))
            return results

        self._found.update(zip(map(id, opened(jaxpr)[0].invars), inputs, strict=True))
        return walk(jaxpr, inputs, step, _lift)

    def _inside(self, eqn: JaxprEqn, operands: list[Reach]) -> list[Reach]:
        if eqn.primitive is lax.while_p:
            given, body = operands[eqn.params["cond_nconsts"] :], eqn.params["body_jaxpr"]
            return self._loop(body, given, eqn.params["body_nconsts"], len(given))
        if eqn.primitive is lax.scan_p:
            layout = scan_layout(eqn)
            return self._loop(eqn.params["jaxpr"], operands, *layout) if layout else []
        branches = [self._walk(*body) for body in bodies_of(eqn, operands)]
        return list(map(_joined, zip(*branches, strict=True)))

    def _loop(self, body: AnyJaxpr, given: list[Reach], carry: int, scanned: int) -> list[Reach]:
        xs = [x.moved(a - 1 for a in x.axes if a) for x in given[scanned:]]
        carries = [_joined([x]) for x in given[carry:scanned]]
        while True:
            results = self._walk(body, [*given[:carry], *carries, *xs])
            carries, before = list(map(_joined, zip(carries, results, strict=False))), carries
            if carries == before:
                return carries + [x.moved(a + 1 for a in x.axes) for x in results[len(carries) :]]


def zero_factors(eqn: JaxprEqn, operands: Sequence[Reach]) -> list[int]:
    """The operands that give an elementwise result its places.

    A one-hot that scales a gradient is a mask or a label, and no lookup.
    """
    found = [i for i, x in enumerate(operands) if x.partial]
    if eqn.primitive not in (lax.mul_p, lax.div_p):
        return found
    gradients = [i for i in found if not operands[i].is_hot]
    return gradients if gradients or has_label((eqn,), BACKWARD) else found


def _lift(atom: Atom, value: Any) -> Reach:
    (aval,) = avals_of([atom])
    if not (isinstance(atom, Literal) and isinstance(aval.dtype, np.dtype)) or aval.shape:
        return Reach()
    return Reach(constant=(np.asarray(value, aval.dtype),)) if np.any(value) else UNCONNECTED


def _joined(reaches: Sequence[Reach]) -> Reach:
    """Of their sum."""
    if not all(x.partial for x in reaches):
        return Reach()
    if not (written := [x for x in reaches if x.axes]):
        return ZERO
    is_fixed = all(x.fixed is not None for x in written)
    fixed = tuple(dict.fromkeys(r for x in written for r in x.fixed or ())) if is_fixed else None
    axes = frozenset.intersection(*(x.axes for x in written))
    return written[0]._replace(fixed=fixed).moved(axes)


def _after(eqn: JaxprEqn, operands: list[Reach]) -> Reach:
    op, params = eqn.primitive, eqn.params
    if op.name in ("empty", "empty2"):  # what a branch saves for the other's backward pass
        return ZERO
    if op is lax.iota_p:
        return Reach(counts=params["dimension"])
    if op is lax.eq_p:
        for x, other in zip(operands, avals_of(eqn.invars[::-1]), strict=True):
            if x.counts is not None and other.shape[x.counts : x.counts + 1] == (1,):
                return Reach(True, frozenset([x.counts]), None, is_hot=True)
    if op in ELEMENTWISE:
        return _after_arithmetic(eqn, operands)
    if op in (lax.broadcast_in_dim_p, pvary_p):
        places = params.get("broadcast_dimensions", range(in_aval(eqn).ndim))
        if (axis := operands[0].counts) is not None:
            return Reach(counts=places[axis])
        return operands[0].moved(places[a] for a in operands[0].axes)
    if op in _MAKE_ROWS or (op is kernels.touched_p and params["pattern"]):
        return LOOKUPS
    if op is kernels.keep_p:
        return _joined(operands[1:])
    if op is lax.dot_general_p:
        return _after_product(eqn, operands)
    if op is lax.pad_p and operands[1].is_zero:
        return _after_padding(eqn, operands[0])
    if op in _KEEP_AXES:
        return _joined(operands)
    x = _joined(operands[:1])
    return _after_moving(eqn, x) if operands and x.partial else Reach()


def _after_moving(eqn: JaxprEqn, x: Reach) -> Reach:
    op, params = eqn.primitive, eqn.params
    if op in WRITES:
        access = indexing_of(eqn)
        return _joined([x, LOOKUPS.moved(_narrowed(eqn, access.window)) if access else LOOKUPS])
    if op is lax.transpose_p:
        return x.moved(map(params["permutation"].index, x.axes))
    if op is lax.cumsum_p and params["axis"] not in x.axes:
        return x
    if op is lax.reduce_sum_p and _sums_gradients(eqn, x):
        return x.moved(a - sum(b < a for b in params["axes"]) for a in x.axes - {*params["axes"]})
    if op is lax.squeeze_p or (op is lax.reshape_p and params["dimensions"] is None):
        old, new = _spans(in_aval(eqn).shape), list(enumerate(_spans(out_aval(eqn).shape)))
        held = [old[a] for a in x.axes]
        return x.moved(b for low, high in held for b, (i, j) in new if max(i, low) < min(j, high))
    return Reach()


def _sums_gradients(eqn: JaxprEqn, x: Reach) -> bool:
    """Or it is the gradient of a bias, and to pick from what that was added to is no lookup."""
    axes = tuple(eqn.params["axes"])
    is_of_copies = axes == (0,) and 1 in x.axes and in_aval(eqn).ndim > 2  # which `vmap` made
    is_within_rows = max(x.axes, default=-1) < min(axes, default=0)
    return is_of_copies or is_within_rows or not has_label((eqn,), BACKWARD)


def _narrowed(eqn: JaxprEqn, window: Sequence[int]) -> list[int]:
    """The axes on which a write picks rows. A range of columns is none."""
    shape, access = out_aval(eqn).shape, indexing_of(eqn)
    axes = [a for a, size in enumerate(shape) if window[a] != size]
    if access and 0 in access.batched and shape[0] >= shape[1]:
        axes = [a for a in axes if a]  # each row picks from itself, as `take_along_axis` does
    is_table = 0 in axes and not (access and 0 in access.batched)  # and not a stack of them
    tall = [a for a in axes if not is_table and shape[a + 1 :] and shape[a] > shape[0]]
    return [a for a in axes if a in (0, *tall) or (access and window[a] == 1)]


def _after_padding(eqn: JaxprEqn, x: Reach) -> Reach:
    """The gradient of a slice."""
    if x.is_zero or not (axes := _narrowed(eqn, in_aval(eqn).shape)):
        return _joined([x])
    start, end, gap = eqn.params["padding_config"][axes[0]]
    rows = range(start, out_aval(eqn).shape[axes[0]] - end, gap + 1)
    return x.moved({*axes, *x.axes}) if x.partial else Reach(True, frozenset(axes), (rows,))


def _spans(shape: tuple[int, ...]) -> list[tuple[int, int]]:
    return [(math.prod(shape[:a]), math.prod(shape[: a + 1])) for a in range(len(shape))]


def _after_arithmetic(eqn: JaxprEqn, operands: list[Reach]) -> Reach:
    if not any(x.partial or x.constant for x in operands):
        return Reach()
    known = [
        Background(fills=(np.zeros((), aval.dtype),) if x.partial else x.constant)
        for x, aval in zip(operands, avals_of(eqn.invars), strict=True)
    ]
    if (result := after_elementwise(eqn, known)).is_zero:
        return _joined([operands[i] for i in zero_factors(eqn, operands)] or [Reach()])
    return Reach() if any(x.axes for x in operands) else Reach(constant=result.fills)


def _after_product(eqn: JaxprEqn, operands: list[Reach]) -> Reach:
    """Rows times a matrix, or a weighted sum of gradients. Any other product mixes the rows."""
    summed, batched = eqn.params["dimension_numbers"]
    free = [
        [a for a in range(in_aval(eqn, i).ndim) if a not in (*summed[i], *batched[i])]
        for i in (0, 1)
    ]
    for i, x in enumerate(operands):
        if x.axes and (x.is_hot or max(x.axes) < min(summed[i], default=0) or not free[1 - i]):
            places = [*batched[i], *[-1] * (i * len(free[0])), *free[i]]
            return x.moved(places.index(a) for a in x.axes if a in places)._replace(is_hot=False)
    return Reach()
