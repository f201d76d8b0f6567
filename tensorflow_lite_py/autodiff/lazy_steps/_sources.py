"""What each table-shaped value of a step is computed from, row by row."""

from __future__ import annotations

import enum
from collections import ChainMap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from ..._jaxprs import avals_of
from ..._primitives import ADDS
from .._evaluator import Evaluator
from .._forms import Deferred, Slots, Stacked, Value, background_of, is_row_sparse

GRADIENT = -1  # stands among the arguments' positions for any row-sparse gradient


class Sources(NamedTuple):
    gradients: frozenset[object] = frozenset()  # one token for each row-sparse gradient
    support: tuple[Slots, ...] = ()  # their rows
    reads: frozenset[int] = frozenset()  # the step's arguments, by position
    always: frozenset[int] = frozenset()  # those that no flag can switch off
    keeps: frozenset[int] = frozenset()  # those that it is near: not negated, nor scaled far
    addends: frozenset[int] = frozenset()  # those that are added to a gradient
    dense: bool = False  # it needs a dense gradient, or a table that was computed whole

    @classmethod
    def of_argument(cls, position: int) -> Sources:
        itself = frozenset([position])
        return cls(reads=itself, always=itself, keeps=itself)

    @classmethod
    def of_gradient(cls, tokens: frozenset[object], support: tuple[Slots, ...]) -> Sources:
        return cls(tokens, support, always=frozenset([GRADIENT]))

    @classmethod
    def joined(cls, parts: Sequence[Sources]) -> Sources:
        return cls(
            frozenset().union(*(x.gradients for x in parts)),
            tuple(dict.fromkeys(slots for x in parts for slots in x.support)),
            frozenset().union(*(x.reads for x in parts)),
            frozenset().union(*(x.always for x in parts)),
            frozenset().union(*(x.keeps for x in parts)),
            frozenset().union(*(x.addends for x in parts)),
            any(x.dense for x in parts),
        )


class _Factor(enum.Flag):
    """What multiplying by a scalar may do. A flag does either."""

    UNKNOWN = 0
    ERASES = enum.auto()
    KEEPS = enum.auto()
    FLAG = ERASES | KEEPS


class Tracker:
    """Holds each value beside what is known of it, so that no other can take its id."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._sources: ChainMap[int, tuple[Value, Sources]] = ChainMap()
        self._factors: ChainMap[int, tuple[Value, _Factor]] = ChainMap()

    def child(self, evaluator: Evaluator) -> Tracker:
        child = Tracker(evaluator)
        child._sources, child._factors = self._sources.new_child(), self._factors.new_child()
        return child

    def knows(self, value: Value) -> bool:
        return id(value) in self._sources

    def note(self, value: Value, sources: Sources) -> None:
        self._sources[id(value)] = value, sources

    def sources(self, value: Value) -> Sources:
        if isinstance(value, Stacked):
            return self.sources(value.flat)
        if not self.knows(value):
            self.note(value, self._derive(value))
        return self._sources[id(value)][1]

    def made_whole(self) -> frozenset[object]:
        """The gradients on which some op has had to run at every row."""
        forms = (x for x in self._evaluator.wholes if isinstance(x, Deferred))
        dense = (x for x in forms if not x.background.is_known and x.background.base is None)
        return frozenset().union(*(self.sources(x).gradients for x in dense))

    def note_scalar(self, eqn: JaxprEqn, operands: Sequence[Value], result: Value) -> None:
        if eqn.primitive not in (lax.convert_element_type_p, lax.mul_p, lax.sub_p):
            return
        first, *others = self._factors_of(eqn, operands)
        if eqn.primitive is lax.mul_p:
            first = first & others[0] | (first | others[0]) & _Factor.ERASES
        elif eqn.primitive is lax.sub_p:  # as in `1 - rate * decay`, or `1 - flag`
            is_from_one = background_of(operands[0], by_row=False).fills == (1,)
            first = _Factor.KEEPS | others[0] if is_from_one else _Factor.UNKNOWN
        self._factors[id(result)] = result, first

    def _factors_of(self, eqn: JaxprEqn, scalars: Sequence[Value]) -> list[_Factor]:
        factors = []
        for x, aval in zip(scalars, avals_of(eqn.invars), strict=True):
            if aval.dtype == bool:
                factors.append(_Factor.FLAG)
            elif not aval.shape and (known := background_of(x, by_row=False).fills):
                is_near_one = 0.5 <= np.real(known[0]) <= 2
                factors.append(_Factor.KEEPS if is_near_one else _Factor.UNKNOWN)
            else:
                factors.append(self._factors.get(id(x), (x, _Factor.UNKNOWN))[1])
        return factors

    def _derive(self, value: Value) -> Sources:
        if isinstance(value, Deferred):
            sources = self._after(value)
            return sources._replace(keeps=frozenset()) if is_row_sparse(value) else sources
        if is_row_sparse(value):
            return Sources()
        forms = (form for form, array in self._evaluator.wholes.items() if array is value)
        return next(map(self.sources, forms), Sources(dense=True))

    def _after(self, value: Deferred) -> Sources:
        op, pairs = value.eqn.primitive, zip(value.operands, value.by_row, strict=True)
        operands = [self.sources(x) if by_row else Sources() for x, by_row in pairs]
        sources = Sources.joined(operands)
        if op in (*ADDS, lax.sub_p) and any(map(is_row_sparse, value.operands)):
            alone = (x.reads for x in operands if len(x.reads) == 1 and not x.gradients)
            sources = sources._replace(addends=sources.addends.union(*alone))
        if op is lax.neg_p:
            return sources._replace(keeps=frozenset())
        if op in (lax.sub_p, lax.div_p):
            sources = sources._replace(keeps=operands[0].keeps)
        if op is lax.select_n_p and background_of(value.operands[0], value.by_row[0]).uniform:
            return sources._replace(
                always=frozenset.intersection(*(x.always for x in operands[1:]))
            )
        if op in (lax.mul_p, lax.div_p) and not all(value.by_row):
            scalar = value.by_row.index(False)
            factor = self._factors_of(value.eqn, value.operands)[scalar]
            is_known = background_of(value.operands[scalar], by_row=False).fills
            if op is lax.mul_p and sources.keeps and sources.gradients and not is_known:
                factor |= _Factor.ERASES  # a running sum may be cleared by a number, too
            return sources._replace(
                always=frozenset() if _Factor.ERASES in factor else sources.always,
                keeps=sources.keeps if _Factor.KEEPS in factor else frozenset(),
            )
        return sources
