"""The row-sparse array type."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from tensorflow_lite_py._arrays import as_ids, is_array, promoting, widen
from tensorflow_lite_py.kernels import (
    MAX_HEIGHT,
    Term,
    add_rows,
    check_in_range,
    fuse,
    joined_values,
    merge,
    ordered_after,
    take_rows,
    unsplit,
    usable,
    zero_padding,
)
from tensorflow_lite_py.sparse._sealed import REMEDY, is_sealed, seal, unseal


class Summands(NamedTuple):
    """An `IndexedSlices` as the kernels take it: usable ids, and values that need not be joined."""

    ids: jax.Array
    terms: tuple[Term, ...]


class _NamesTheRemedy(type):
    """JAX prints the class when a tree of sparse gradients is mapped together with a dense one."""

    def __repr__(cls) -> str:
        return f"<class 'IndexedSlices' ({REMEDY})>"


@jax.tree_util.register_pytree_with_keys_class
class IndexedSlices(metaclass=_NamesTheRemedy):
    """An array that is zero except in a few rows: `zeros(dense_shape).at[indices].add(values)`.

    Duplicate indices add up, and the index `dense_shape[0]` marks a padding slot. Axes that `vmap`
    or `scan` add in front of `values` and `indices` are batch axes.

    >>> s = tfl.IndexedSlices(jnp.array([3.0, 4.0]), jnp.array([1, 1]), (3,))
    >>> s.to_dense().tolist()
    [0.0, 7.0, 0.0]
    """

    __slots__ = ("_dense_shape", "_known_merged", "_sealed", "_summands", "_values")
    __array_ufunc__ = None  # so that `numpy_array + slices` reaches __radd__

    def __init__(self, values: ArrayLike, indices: ArrayLike, dense_shape: Sequence[int]) -> None:
        shape = tuple(operator.index(size) for size in dense_shape)
        if not shape or min(shape) < 0 or not 0 < shape[0] <= MAX_HEIGHT:
            raise ValueError(
                f"dense_shape must start with a row count from 1 to {MAX_HEIGHT} "
                f"and hold no negative size, got {shape}."
            )
        ids, rows = unsplit(as_ids(indices, "indices")), unsplit(jnp.asarray(values))
        if ids.ndim != 1:
            raise ValueError(
                f"indices must be a vector, got shape {ids.shape}. "
                "Flatten the indices, and the values to one row for each."
            )
        if rows.shape != (expected := (len(ids), *shape[1:])):
            raise ValueError(
                f"values must have one row for each index: shape {expected}, got {rows.shape}."
            )
        check_in_range(indices, "indices", shape[0], padding_id=shape[0])
        self._values, self._sealed, self._dense_shape = rows, seal(ids, shape[0]), shape
        self._known_merged = False
        self._summands: Summands | None = None
        self._values = showing_overflow(self).values

    @property
    def values(self) -> jax.Array:
        self._check_whole()
        return self._values

    @property
    def indices(self) -> jax.Array:
        self._check_whole()
        return unseal(self._sealed, self._dense_shape[0])

    @property
    def dense_shape(self) -> tuple[int, ...]:
        return self._dense_shape

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `to_dense()`: any batch axes, then `dense_shape`."""
        self._check_whole()
        return (*self._sealed.shape[:-1], *self._dense_shape)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def to_dense(self) -> jax.Array:
        return _to_dense(summands(self), self.shape, self._known_merged)

    def coalesce(self) -> IndexedSlices:
        """The same array with each index once, in the slot where it first stood.

        Shapes stay static: spare slots hold the index `dense_shape[0]` and zeros.
        """
        if self._known_merged:
            return self
        merged = merged_wide(self)
        return with_values(merged, merged.values.astype(self.dtype))

    def astype(self, dtype: DTypeLike) -> IndexedSlices:
        if self.dtype == dtype:
            return self
        merged = self.coalesce()  # rounding does not distribute over a sum
        return with_values(merged, merged.values.astype(dtype))

    def __add__(self, other: IndexedSlices | ArrayLike) -> Any:
        if isinstance(other, IndexedSlices):
            if other.shape != self.shape:
                raise ValueError(f"Cannot add IndexedSlices of shapes {self.shape}, {other.shape}.")
            return _concatenate(self, other)
        if not _is_operand(other):
            return NotImplemented
        if isinstance(other, int) and other == 0:  # the start of Python's sum()
            return self
        if np.shape(other) != self.shape:
            return other + self.to_dense()
        return _add_to_dense(other, summands(self), self._known_merged)

    __radd__ = __add__

    def __sub__(self, other: IndexedSlices | ArrayLike) -> Any:
        if isinstance(other, IndexedSlices):
            return self + -other
        return self + jnp.negative(other) if _is_operand(other) else NotImplemented

    def __rsub__(self, other: ArrayLike) -> Any:
        return -self + other

    def __neg__(self) -> IndexedSlices:
        return _scaled(self, jnp.negative)

    def __mul__(self, scalar: ArrayLike) -> IndexedSlices:
        return _scaled(self, lambda rows: rows * _as_scalar(scalar))

    __rmul__ = __mul__

    def __truediv__(self, scalar: ArrayLike) -> IndexedSlices:
        return _scaled(self, lambda rows: rows / _as_scalar(scalar))

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(f"An IndexedSlices does not become dense by itself: {REMEDY}.")

    def __repr__(self) -> str:
        readable = isinstance(self._sealed, jax.Array) and is_array(self._values)
        indices = self.indices if readable else self._sealed
        return (
            f"IndexedSlices(values={self._values!r}, indices={indices!r}, "
            f"dense_shape={self._dense_shape})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.values, self.indices, self._dense_shape)

    def tree_flatten_with_keys(self) -> tuple[Any, tuple[int, ...]]:
        key = jax.tree_util.GetAttrKey
        return ((key("values"), self._values), (key("indices"), self._sealed)), self._dense_shape

    def tree_flatten(self) -> tuple[Any, tuple[int, ...]]:
        return (self._values, self._sealed), self._dense_shape

    @classmethod
    def tree_unflatten(cls, dense_shape: tuple[int, ...], leaves: Any) -> IndexedSlices:
        slices = object.__new__(cls)
        slices._values, slices._sealed = leaves
        slices._dense_shape = dense_shape
        # Not part of the tree's structure, which `cond` and `scan` need to be stable.
        slices._known_merged, slices._summands = False, None
        if isinstance(slices._sealed, jax.Array) and not is_sealed(slices._sealed):
            raise TypeError(f"A function was mapped over an IndexedSlices' indices: {REMEDY}.")
        return slices

    def _check_whole(self) -> None:
        if not (is_sealed(self._sealed) and is_array(self._values)):
            raise TypeError(
                "A tree map or filter split this IndexedSlices' values from its indices. Give it "
                f"is_leaf=lambda x: isinstance(x, tfl.IndexedSlices), {REMEDY}."
            )
        slots = self._sealed.shape
        if not slots or self._values.shape != (*slots, *self._dense_shape[1:]):
            raise TypeError(
                f"A tree map reshaped this IndexedSlices to values {self._values.shape} and "
                f"indices {slots}, which do not make a {self._dense_shape} array: {REMEDY}."
            )


def is_sparse(leaf: Any) -> bool:
    return isinstance(leaf, IndexedSlices)


def is_batched(slices: IndexedSlices) -> bool:
    return slices.shape != slices.dense_shape


def from_rows(ids: jax.Array, values: jax.Array, dense_shape: tuple[int, ...]) -> IndexedSlices:
    """The constructor, for parts that need no checks."""
    return IndexedSlices.tree_unflatten(dense_shape, (values, seal(ids, dense_shape[0])))


def with_values(slices: IndexedSlices, values: jax.Array) -> IndexedSlices:
    result = IndexedSlices.tree_unflatten(slices.dense_shape, (values, slices._sealed))
    result._known_merged = slices._known_merged
    if slices._summands is not None:
        result._summands = Summands(slices._summands.ids, (Term(values),))
    return result


def showing_overflow(slices: IndexedSlices) -> IndexedSlices:
    """The same array. Where float16 duplicates add up to an infinity, the first of them holds it.

    So a check of the leaves, as in `optax.apply_if_finite`, sees what a dense gradient shows.
    """
    if slices._values.dtype != jnp.float16 or slices._known_merged:
        return slices
    sums = jax.lax.stop_gradient(slices.coalesce().values)
    return with_values(slices, jnp.where(jnp.isinf(sums), sums, slices.values))


def mark_merged(slices: IndexedSlices) -> IndexedSlices:
    """Records that ids are distinct and in range, so that later steps need not merge again."""
    slices._known_merged = True
    return slices


def is_merged(slices: IndexedSlices) -> bool:
    return slices._known_merged


def from_summands(parts: Summands, dense_shape: tuple[int, ...]) -> IndexedSlices:
    """While tracing, it remembers its parts, so the joined values are built only if one is read."""
    values = joined_values(parts.terms)
    slices = showing_overflow(from_rows(parts.ids, values, dense_shape))
    if isinstance(values, jax.core.Tracer):
        slices._summands = parts
    return slices


def summands(slices: IndexedSlices) -> Summands:
    """Any indices that are out of range have become padding."""
    if slices._summands is not None:
        return slices._summands
    return Summands(usable(slices.indices, slices.dense_shape[0]), (Term(slices.values),))


def after_reads(slices: IndexedSlices, reads: Sequence[jax.Array]) -> IndexedSlices:
    """The same array. A table that it is added to is not written before `reads` are computed."""
    if not reads:
        return slices
    ids, terms = summands(slices)
    result = from_summands(Summands(ordered_after(ids, reads), terms), slices.dense_shape)
    result._known_merged = slices._known_merged
    return result


def merged_rows(parts: Summands, height: int, merged: bool) -> tuple[jax.Array, jax.Array]:
    """Distinct ids, and their sums in at least float32."""
    if merged:
        return parts.ids, widen(joined_values(parts.terms))
    return merge(*parts, height)


def from_merged(ids: jax.Array, values: jax.Array, dense_shape: tuple[int, ...]) -> IndexedSlices:
    slices = mark_merged(from_rows(ids, values, dense_shape))
    if isinstance(ids, jax.core.Tracer):
        slices._summands = Summands(ids, (Term(values),))
    return slices


def merged_wide(slices: IndexedSlices) -> IndexedSlices:
    """`coalesce()`, with the sums left in at least float32."""
    if slices._known_merged:
        return with_values(slices, widen(slices.values))
    ids, sums = _merge(summands(slices), slices.dense_shape[0])
    return from_merged(ids, sums, slices.dense_shape)


def restricted(dense: jax.Array, pattern: Any) -> Any:
    """`dense` in the slots of `pattern`, if that is an `IndexedSlices`."""
    if not is_sparse(pattern):
        return dense
    ids = (merged := pattern.coalesce()).indices
    return with_values(merged, zero_padding(ids, take_rows(dense, ids), len(dense)))


def _scaled(slices: IndexedSlices, scale: Callable[[jax.Array], jax.Array]) -> IndexedSlices:
    result = showing_overflow(with_values(slices, scale(slices.values)))
    if (parts := slices._summands) is not None and result.dtype == slices.dtype:
        terms = tuple(dataclasses.replace(term, rows=scale(term.rows)) for term in parts.terms)
        result._summands = parts._replace(terms=terms)
    return result


def _over_batch(function: Callable[..., Any], ids: jax.Array) -> Callable[..., Any]:
    for _ in ids.shape[:-1]:
        function = jax.vmap(function)
    return function


@partial(jax.jit, static_argnames="height")
def _merge(parts: Summands, height: int) -> tuple[jax.Array, jax.Array]:
    return _over_batch(partial(merge, height=height), parts.ids)(*parts)


@partial(jax.jit, static_argnames=("shape", "merged"))
def _to_dense(parts: Summands, shape: tuple[int, ...], merged: bool) -> jax.Array:
    return _add_to_dense(jnp.zeros(shape, parts.terms[0].rows.dtype), parts, merged)


@partial(jax.jit, static_argnames="merged")
@promoting()
def _add_to_dense(dense: jax.Array, parts: Summands, merged: bool) -> jax.Array:
    def add(dense: jax.Array, parts: Summands) -> jax.Array:
        return add_rows(dense, *merged_rows(parts, len(dense), merged))

    dense = dense.astype(jnp.result_type(dense, parts.terms[0].rows))
    return fuse(_over_batch(add, parts.ids))(dense, parts)


@jax.jit
def _concatenate(a: IndexedSlices, b: IndexedSlices) -> IndexedSlices:
    ids = jnp.concatenate([a.indices, b.indices], axis=-1)
    values = jnp.concatenate([a.values, b.values], ids.ndim - 1)
    return showing_overflow(from_rows(ids, values, a.dense_shape))


def _unpickle(values: jax.Array, ids: jax.Array, dense_shape: tuple[int, ...]) -> IndexedSlices:
    return from_rows(ids, values, dense_shape)


def _is_operand(value: Any) -> bool:
    return is_array(value) or isinstance(value, int | float | complex)


def _as_scalar(value: Any) -> ArrayLike:
    if is_sparse(value) or np.ndim(value) != 0:
        raise TypeError(
            f"An IndexedSlices scales only by a scalar, got shape {np.shape(value)}: {REMEDY}."
        )
    return value
