"""The cheap forms in which the pass holds table-shaped values.

`Rows` is a gradient as a lookup leaves it. `Deferred` is an op that has not been run, because it
may be needed at a few rows only. A `Patch` is a deferred op that changes a few rows of an array.
`Running` is a sum that a loop carries. `Stacked` is `[fields, rows, ...]`, held as one tall table.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from .._arrays import vary_over
from .._jaxprs import out_aval
from ..kernels import Spread, Term, explicit_sharding, join_slots, joined_values
from ..sparse._summands import Summands

Fills = tuple[np.ndarray, ...]

_MAX_DEPTH = 100  # deferred ops are evaluated recursively


@dataclass(frozen=True, eq=False)
class Slots:
    """One vector of row ids in `[0, height]`. Compared by identity."""

    ids: jax.Array
    merged: bool = False
    spread: Spread | None = None  # if they are split over devices

    @property
    def count(self) -> int:
        """Without the padding that splitting them adds."""
        return self.spread.slots if self.spread else len(self.ids)


class Part(NamedTuple):
    """The rows of one lookup's gradient."""

    slots: Slots
    terms: tuple[Term, ...]

    @classmethod
    def of(cls, slots: Slots, values: jax.Array) -> Part:
        return cls(slots, (Term(values),))

    @property
    def values(self) -> jax.Array:
        return joined_values(self.terms, self.slots.spread)

    def map(self, function: Callable[[jax.Array], jax.Array]) -> Part:
        return Part.of(self.slots, function(self.values))

    def summands(self, shape: tuple[int, ...]) -> Summands:
        return Summands(self.slots.ids, self.terms, shape, self.slots.merged, self.slots.spread)


class Background(NamedTuple):
    """What is known, before run time, of a value outside the rows that `support` names."""

    support: tuple[Slots, ...] = ()
    fills: Fills | None = None  # every element there is one of these
    uniform: bool = False  # all rows there are equal
    base: jax.Array | None = None  # it equals this array there, widened if the dtypes differ

    @property
    def is_known(self) -> bool:
        """Whether something is known of it without an array to look at."""
        return bool(self.uniform or self.fills)

    @property
    def is_zero(self) -> bool:
        """A NaN is allowed beside the zeros: it is what `0 * x` gives if `x` is not finite."""
        fills = self.fills or ()
        return any(f == 0 for f in fills) and all(f == 0 or f != f for f in fills)


@dataclass(frozen=True, eq=False)
class Rows:
    """The sum of `parts`, and zero elsewhere."""

    aval: ShapedArray
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, aval: ShapedArray, ids: jax.Array, values: jax.Array) -> Rows:
        return cls(aval, (Part.of(Slots(ids), values),))

    @property
    def background(self) -> Background:
        support = tuple(dict.fromkeys(part.slots for part in self.parts))
        return Background(support, (np.zeros((), self.aval.dtype),), uniform=True)

    @property
    def slot_count(self) -> int:
        return sum(part.slots.count for part in self.parts)

    def summands(self) -> Summands:
        """The parts, end to end."""
        parts = self.parts or (Part.of(Slots(jnp.zeros(0, jnp.int32)), zeros(self.aval, 0)),)
        addends = [part.summands(self.aval.shape) for part in parts]
        if (spread := Spread.joined([x.spread for x in addends])) is None:
            addends = [x.gathered() for x in addends]
        ids = join_slots([x.ids for x in addends], spread)
        terms = tuple(term for x in addends for term in x.terms)
        return Summands(ids, terms, self.aval.shape, len(parts) == 1 and addends[0].merged, spread)


@dataclass(frozen=True, eq=False)
class Deferred:
    """An op whose row `i` depends only on row `i` of the operands marked in `by_row`."""

    eqn: JaxprEqn
    operands: tuple[Value, ...]
    by_row: tuple[bool, ...]
    on_rows: Callable[..., jax.Array]
    background: Background
    depth: int

    @property
    def aval(self) -> ShapedArray:
        return out_aval(self.eqn)


@dataclass(frozen=True, eq=False)
class Patch(Deferred):
    """It equals `table` but in a few rows, so it is built by writing those in place."""

    table: Value
    addend: Form | None = None  # the op adds or subtracts this; without one, rows are overwritten


@dataclass(eq=False)
class Carry:
    """A loop's guess that its body only adds rows to a carry. Any other use proves it wrong."""

    wrong: bool = False


@dataclass(frozen=True, eq=False)
class Running:
    """Whatever the loop has summed so far, plus `parts`."""

    aval: ShapedArray
    carry: Carry
    parts: tuple[Part, ...] = ()
    background = Background()


@dataclass(frozen=True, eq=False)
class Stacked:
    """`flat`, with its rows split over two axes."""

    aval: ShapedArray
    flat: Value
    background = Background()

    @property
    def operands(self) -> tuple[Value]:
        return (self.flat,)


Form = Rows | Deferred | Running | Stacked
Value = Form | jax.Array  # a jaxpr's literals stand for arrays too


def defer(
    eqn: JaxprEqn,
    operands: Sequence[Value],
    by_row: Sequence[bool],
    on_rows: Callable[..., jax.Array],
    background: Background,
    sum_of: tuple[Value, Form] | None = None,
) -> list[Value] | None:
    """A rule's result for an op that can wait until it is known which of its rows are needed.

    Args:
        eqn, operands: as the rule got them.
        by_row: for each operand, whether `on_rows` gets only those rows of it, or all of it.
        on_rows: runs the op. It is given the rows' ids, and then the operands.
        background: of the result. A wrong one gives wrong answers; `Background()` is always safe.
        sum_of: the array and the row-sparse value, if the op adds or subtracts two such.
    """
    depth = 1 + max((x.depth for x in operands if isinstance(x, Deferred)), default=0)
    if depth > _MAX_DEPTH:
        return None
    op, base = (eqn, tuple(operands), tuple(by_row), on_rows, background, depth), background.base
    if sum_of and not background.uniform:
        return [Patch(*op, *sum_of)]
    if base is not None and base.dtype == out_aval(eqn).dtype and not background.uniform:
        return [Patch(*op, base)]
    return [Deferred(*op)]


def background_of(value: Value, by_row: bool = True) -> Background:
    """As an op sees it: row by row, or else as one operand that all the op's rows share."""
    if isinstance(value, Form):
        return value.background if by_row or not value.aval.shape else Background(uniform=True)
    if by_row:
        return Background(base=value)
    is_literal = not isinstance(value, jax.Array) and np.ndim(value) == 0
    fills = (np.asarray(value, jax.typeof(value).dtype),) if is_literal else None
    return Background(fills=fills, uniform=True)


def is_row_sparse(value: Value) -> TypeGuard[Form]:
    return isinstance(value, Form) and value.background.is_zero


def support_of(values: Sequence[Value]) -> set[Slots]:
    flat = (x.flat if isinstance(x, Stacked) else x for x in values)
    return {slots for x in flat if isinstance(x, Form) for slots in x.background.support}


def flat_aval(stack: ShapedArray) -> ShapedArray:
    return out_aval(jax.make_jaxpr(lambda x: lax.collapse(x, 0, 2))(stack).eqns[0])


def zeros(aval: ShapedArray, slots: int | None = None) -> jax.Array:
    """Zeros of the table's type, or for that many of its rows."""
    if slots is None:
        array = jnp.zeros(aval.shape, aval.dtype, out_sharding=explicit_sharding(aval))
    else:
        array = jnp.zeros((slots, *aval.shape[1:]), aval.dtype)
    return vary_over(array, aval.manual_axis_type.varying)
