"""The row-sparse array type."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from tensorflow_lite_py._arrays import as_ids, is_array, summing_dtype
from tensorflow_lite_py.sparse import _rows
from tensorflow_lite_py.sparse._merge import merge
from tensorflow_lite_py.sparse._sealed import REMEDY, is_sealed, seal, unseal
from tensorflow_lite_py.sparse._sharding import unsplit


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

    __slots__ = ("_dense_shape", "_known_merged", "_sealed", "_values")
    __array_ufunc__ = None  # so that `numpy_array + slices` reaches __radd__

    def __init__(self, values: ArrayLike, indices: ArrayLike, dense_shape: Sequence[int]) -> None:
        shape = tuple(operator.index(size) for size in dense_shape)
        if not shape or min(shape) < 0 or not 0 < shape[0] <= _rows.MAX_HEIGHT:
            raise ValueError(
                f"dense_shape must start with a row count from 1 to {_rows.MAX_HEIGHT} "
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
        _rows.check_in_range(indices, "indices", shape[0], padding_id=shape[0])
        self._values, self._sealed, self._dense_shape = rows, seal(ids, shape[0]), shape
        self._known_merged = False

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
        return _to_dense(self)

    def coalesce(self) -> IndexedSlices:
        """The same array with each index once, in the slot where it first stood.

        Shapes stay static: spare slots hold the index `dense_shape[0]` and zeros.
        """
        return self if self._known_merged else mark_merged(_coalesce(self))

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
        return _add_to_dense(other, self, self._known_merged)

    __radd__ = __add__

    def __sub__(self, other: IndexedSlices | ArrayLike) -> Any:
        if isinstance(other, IndexedSlices):
            return self + -other
        return self + jnp.negative(other) if _is_operand(other) else NotImplemented

    def __rsub__(self, other: ArrayLike) -> Any:
        return -self + other

    def __neg__(self) -> IndexedSlices:
        return with_values(self, -self.values)

    def __mul__(self, scalar: ArrayLike) -> IndexedSlices:
        return with_values(self, self.values * _as_scalar(scalar))

    __rmul__ = __mul__

    def __truediv__(self, scalar: ArrayLike) -> IndexedSlices:
        return with_values(self, self.values / _as_scalar(scalar))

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
        slices._known_merged = False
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
    return result


def mark_merged(slices: IndexedSlices) -> IndexedSlices:
    """Records that ids are distinct and in range, so that later steps need not merge again."""
    slices._known_merged = True
    return slices


def is_merged(slices: IndexedSlices) -> bool:
    return slices._known_merged


def usable_ids(slices: IndexedSlices) -> jax.Array:
    """The indices, with any that are out of range turned into padding."""
    ids, height = slices.indices, slices.dense_shape[0]
    _rows.report_out_of_range(ids, height + 1)
    return _rows.pad_out_of_range(ids, height)


def merged_wide(slices: IndexedSlices) -> IndexedSlices:
    """`coalesce()`, with the sums left in at least float32."""
    if slices._known_merged:
        return with_values(slices, slices.values.astype(summing_dtype(slices.dtype)))
    return mark_merged(_merged_wide(slices))


def _over_batch(function: Callable[..., Any], slices: IndexedSlices) -> Callable[..., Any]:
    for _ in slices.shape[: -len(slices.dense_shape)]:
        function = jax.vmap(function)
    return function


@jax.jit
def _merged_wide(slices: IndexedSlices) -> IndexedSlices:
    merge_one = partial(merge, height=slices.dense_shape[0])
    ids, sums = _over_batch(merge_one, slices)(usable_ids(slices), slices.values)
    return from_rows(ids, sums, slices.dense_shape)


@jax.jit
def _coalesce(slices: IndexedSlices) -> IndexedSlices:
    merged = _merged_wide(slices)
    return with_values(merged, merged.values.astype(slices.dtype))


@jax.jit
def _to_dense(slices: IndexedSlices) -> jax.Array:
    return _add_to_dense(jnp.zeros(slices.shape, slices.dtype), slices, False)


@partial(jax.jit, static_argnames="merged")
def _add_to_dense(dense: jax.Array, slices: IndexedSlices, merged: bool) -> jax.Array:
    dense = dense.astype(jnp.result_type(dense, slices.values))
    if not merged and summing_dtype(dense.dtype) != dense.dtype:
        slices = _merged_wide(slices)
    return _over_batch(_rows.add_rows, slices)(dense, usable_ids(slices), slices.values)


@jax.jit
def _concatenate(a: IndexedSlices, b: IndexedSlices) -> IndexedSlices:
    ids = jnp.concatenate([a.indices, b.indices], axis=-1)
    return from_rows(ids, jnp.concatenate([a.values, b.values], ids.ndim - 1), a.dense_shape)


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
