"""The cheap forms in which the pass holds table-shaped values.

`Rows` is a gradient as a lookup leaves it. `Deferred` is an op that has not been run, because it
may be needed at a few rows only. `Running` is a sum that a loop carries.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from tensorflow_lite_py.kernels import Term, joined_values


@dataclass(frozen=True, eq=False)
class Slots:
    """One vector of row ids in `[0, height]`. Compared by identity."""

    ids: jax.Array
    merged: bool = False


class Part(NamedTuple):
    slots: Slots
    terms: tuple[Term, ...]

    @classmethod
    def of(cls, slots: Slots, values: jax.Array) -> Part:
        return cls(slots, (Term(values),))

    @property
    def values(self) -> jax.Array:
        return joined_values(self.terms)

    def map(self, function: Callable[[jax.Array], jax.Array]) -> Part:
        return Part.of(self.slots, function(self.values))


class Background(NamedTuple):
    """What is known of a value outside the rows that `support` names."""

    support: tuple[Slots, ...] = ()
    fills: tuple[np.ndarray, ...] | None = None  # every element there is one of these
    uniform: bool = False  # all rows there are equal
    base: Any = None  # it equals this array there, widened if the dtypes differ

    @property
    def is_zero(self) -> bool:
        """Zero, unless it was multiplied by an inf or divided by a zero."""
        fills = self.fills or ()
        return any(f == 0 for f in fills) and all(f == 0 or f != f for f in fills)


class Site(NamedTuple):
    """An equation, after the calls that enclose it, and its place in the program's order."""

    equations: tuple[Any, ...]
    order: int


@dataclass(frozen=True, eq=False)
class Rows:
    """The sum of `parts`, and zero elsewhere."""

    aval: Any
    parts: tuple[Part, ...]

    @property
    def background(self) -> Background:
        support = tuple(dict.fromkeys(part.slots for part in self.parts))
        return Background(support, (np.zeros((), self.aval.dtype),), uniform=True)


class RowFunction(Protocol):
    def __call__(self, count: int, *operands: Any) -> jax.Array: ...


@dataclass(frozen=True, eq=False)
class Deferred:
    """An op whose row `i` depends only on row `i` of the operands marked in `by_row`."""

    aval: Any
    operands: tuple[Value, ...]
    by_row: tuple[bool, ...]
    on_whole: Callable[..., jax.Array]
    on_rows: RowFunction
    background: Background
    site: Site
    depth: int
    addend: int | None = None  # the op adds (or subtracts) this operand, which is row-sparse


@dataclass(eq=False)
class Carry:
    """A loop's guess that its body only adds rows to a carry. Any other use spoils it."""

    spoiled: bool = False


@dataclass(frozen=True, eq=False)
class Running:
    """Whatever the loop has summed so far, plus `parts`."""

    aval: Any
    carry: Carry
    parts: tuple[Part, ...] = ()
    background = Background()


Form = Rows | Deferred | Running
Value = Any  # a Form, or an ordinary array


def aval_of(value: Value) -> Any:
    return value.aval if isinstance(value, Form) else jax.typeof(value)


def background_of(value: Value, by_row: bool = True) -> Background:
    if isinstance(value, Form) and (by_row or not value.aval.shape):
        return value.background
    if by_row:
        return Background(base=value)
    is_literal = not isinstance(value, jax.Array | Form) and np.ndim(value) == 0
    fills = (np.asarray(value, jax.typeof(value).dtype),) if is_literal else None
    return Background(fills=fills, uniform=True)


def is_row_sparse(value: Value) -> bool:
    return isinstance(value, Form) and value.background.is_zero


def is_patch(value: Value) -> bool:
    """Whether the value is best built by writing a few rows into a dense operand."""
    if not isinstance(value, Deferred) or value.background.uniform:
        return False
    base = value.background.base
    return value.addend is not None or (base is not None and base.dtype == value.aval.dtype)


def slot_count(parts: tuple[Part, ...]) -> int:
    return sum(len(part.slots.ids) for part in parts)
