"""The row-sparse array type."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_tuple

from .. import kernels
from .._arrays import PyTree, as_ids, is_array, is_inexact, promoting, vary_alike
from ._sealed import REMEDY, is_sealed, seal, unseal
from ._summands import Summands


class _NamesTheRemedy(type):
    """JAX prints the class when a tree of sparse gradients is mapped together with a dense one."""

    def __repr__(cls) -> str:
        return f"<class 'IndexedSlices' ({REMEDY})>"


@jax.tree_util.register_pytree_with_keys_class
class IndexedSlices(metaclass=_NamesTheRemedy):
    """An array that is zero except in a few rows: `zeros(dense_shape).at[indices].add(values)`.

    It is a pytree. Axes that `vmap` or `scan` add in front of `values` and `indices` are batch
    axes.

    `s + s`, `s - s`, `-s`, `scalar * s` and `s / scalar` give an `IndexedSlices`. `dense + s` and
    `dense - s` give an array, which under `jit` is written in place if `dense` is donated.

    Args:
        values: one row for each index.
        indices: a vector of row ids. Duplicates add up, and `dense_shape[0]` marks a padding slot.
        dense_shape: `[rows, ...]`, with fewer than 2³¹ − 1 rows.

    >>> s = tfl.IndexedSlices(jnp.array([3.0, 4.0]), jnp.array([1, 1]), (3,))
    >>> s.to_dense().tolist()
    [0.0, 7.0, 0.0]
    """

    __slots__ = ("_dense_shape", "_sealed", "_summands", "_values")
    __array_ufunc__ = None  # so that `numpy_array + slices` reaches __radd__

    def __init__(self, values: ArrayLike, indices: ArrayLike, dense_shape: Sequence[int]) -> None:
        shape = tuple(operator.index(size) for size in dense_shape)
        if not shape or min(shape) < 0 or not 0 < shape[0] <= kernels.MAX_HEIGHT:
            raise ValueError(
                f"dense_shape must start with a row count from 1 to {kernels.MAX_HEIGHT} "
                f"and hold no negative size, got {shape}."
            )
        ids, rows = map(kernels.unsplit, (as_ids(indices, "indices"), jnp.asarray(values)))
        if ids.ndim != 1:
            raise ValueError(
                f"indices must be a vector, got shape {ids.shape}. "
                "Flatten the indices, and the values to one row for each."
            )
        if rows.shape != (expected := (len(ids), *shape[1:])):
            raise ValueError(
                f"values must have one row for each index: shape {expected}, got {rows.shape}."
            )
        kernels.check_in_range(indices, "indices", shape[0], padding_id=shape[0])
        self._values, self._sealed, self._dense_shape = rows, seal(ids, shape[0]), shape
        # How it was made, if that is known. It only saves work, so flattening may drop it.
        self._summands: Summands | None = None
        self._values = showing_overflow(self).values

    @property
    def values(self) -> jax.Array:
        """The rows, `[n, ...]`."""
        self._check_whole()
        return kernels.unsplit(self._values)

    @property
    def indices(self) -> jax.Array:
        """The id of each row, int32 `[n]`."""
        self._check_whole()
        return kernels.unsplit(unseal(self._sealed, self._dense_shape[0]))

    @property
    def dense_shape(self) -> tuple[int, ...]:
        """The shape of the table."""
        return self._dense_shape

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `to_dense()`: any batch axes, then `dense_shape`."""
        self._check_whole()
        return (*self._sealed.shape[:-1], *self._dense_shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the values."""
        self._check_whole()
        return self._values.dtype

    def to_dense(self) -> jax.Array:
        """The array that this stands for."""
        return _to_dense(summands(self), self.shape)

    def coalesce(self) -> IndexedSlices:
        """The same array with each index once, in the slot where it first stood.

        Shapes stay static: spare slots hold the index `dense_shape[0]` and zeros.
        """
        if _is_merged(self):
            return self
        merged = merged_wide(self)
        return with_values(merged, merged.values.astype(self.dtype))

    def astype(self, dtype: DTypeLike) -> IndexedSlices:
        """Sums duplicates, then casts the values."""
        if self.dtype == dtype:
            return self
        merged = self.coalesce()  # rounding does not distribute over a sum
        return with_values(merged, merged.values.astype(dtype))

    def sum(self, axis: int | Sequence[int]) -> IndexedSlices:
        """Adds up over batch axes, such as a stack of micro-batches' gradients from `scan`.

        >>> gradient = tfl.grad(lambda table, ids: table[ids].sum())
        >>> stack = jax.lax.map(lambda ids: gradient(jnp.ones(3), ids), jnp.array([[0], [2], [2]]))
        >>> stack.sum(0).to_dense().tolist()
        [1.0, 0.0, 2.0]
        """
        return showing_overflow(_summed(self, self._batch_axes(axis)))

    def mean(self, axis: int | Sequence[int]) -> IndexedSlices:
        """`sum`, divided by the size of those axes."""
        axes = self._batch_axes(axis)
        if not (count := math.prod(self.shape[axis] for axis in axes)):
            raise ValueError(f"An IndexedSlices of shape {self.shape} has no mean over {axis}.")
        total = _summed(self, axes)
        if not (is_inexact(self) and self.dtype.itemsize < 4):
            return total / count
        wide = merged_wide(total)  # in 16 bits, the sum could overflow and a share could vanish
        return with_values(wide, (wide.values / count).astype(self.dtype))

    def __add__(self, other: IndexedSlices | ArrayLike) -> Any:
        if isinstance(other, IndexedSlices):
            if other.shape != self.shape:
                raise ValueError(f"Cannot add IndexedSlices of shapes {self.shape}, {other.shape}.")
            return concatenate([self, other])
        if not _is_operand(other):
            return NotImplemented
        if isinstance(other, int) and other == 0:  # the start of Python's sum()
            return self
        if np.shape(other) != self.shape:
            return other + self.to_dense()
        return _add_to_dense(other, summands(self))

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

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            f"An IndexedSlices does not become dense by itself: {REMEDY}. In place of a Keras "
            "optimizer, use tfl.Optimizer."
        )

    def __repr__(self) -> str:
        readable = isinstance(self._sealed, jax.Array) and is_array(self._values)
        indices = self.indices if readable else self._sealed
        return (
            f"IndexedSlices(values={self._values!r}, indices={indices!r}, "
            f"dense_shape={self._dense_shape})"
        )

    def __reduce__(self) -> tuple[object, ...]:
        return self._unpickle, (self.values, self.indices, self._dense_shape)

    @classmethod
    def _unpickle(cls, values: jax.Array, ids: jax.Array, shape: tuple[int, ...]) -> IndexedSlices:
        return from_rows(ids, values, shape)

    def tree_flatten_with_keys(self) -> tuple[PyTree, tuple[int, ...]]:
        key = jax.tree_util.GetAttrKey
        return ((key("values"), self._values), (key("indices"), self._sealed)), self._dense_shape

    def tree_flatten(self) -> tuple[PyTree, tuple[int, ...]]:
        return (self._values, self._sealed), self._dense_shape

    @classmethod
    def tree_unflatten(cls, dense_shape: tuple[int, ...], leaves: PyTree) -> IndexedSlices:
        slices = object.__new__(cls)
        slices._values, slices._sealed = leaves
        slices._dense_shape, slices._summands = dense_shape, None
        if isinstance(slices._sealed, jax.Array) and not is_sealed(slices._sealed):
            raise TypeError(f"A function was mapped over an IndexedSlices' indices: {REMEDY}.")
        return slices

    def _batch_axes(self, axis: int | Sequence[int]) -> tuple[int, ...]:
        rank = len(self.shape) - len(self.dense_shape)
        axes = None if axis is None else normalize_axis_tuple(axis, len(self.shape), "axis")
        if axes is None or max(axes, default=-1) >= rank:
            raise ValueError(
                f"axis must name batch axes, which scan and vmap put in front, but is {axis}, and "
                f"this IndexedSlices of shape {self.shape} has {rank}. Call .to_dense() first."
            )
        return axes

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


Gradient = jax.Array | IndexedSlices


def is_sparse(leaf: object) -> TypeGuard[IndexedSlices]:
    return isinstance(leaf, IndexedSlices)


def is_batched(slices: IndexedSlices) -> bool:
    return slices.shape != slices.dense_shape


def is_spread(leaf: object) -> bool:
    """Whether it is an `IndexedSlices` whose slots are still split over devices."""
    return is_sparse(leaf) and leaf._summands is not None and leaf._summands.spread is not None


def from_rows(ids: jax.Array, values: jax.Array, dense_shape: tuple[int, ...]) -> IndexedSlices:
    """The constructor, for parts that need no checks."""
    return IndexedSlices.tree_unflatten(dense_shape, (values, seal(ids, dense_shape[0])))


def with_values(slices: IndexedSlices, values: jax.Array) -> IndexedSlices:
    whole = kernels.unsplit(values)
    leaves = kernels.split_like(values, slices._sealed), slices._sealed
    result = IndexedSlices.tree_unflatten(slices.dense_shape, leaves)
    result._summands = slices._summands and slices._summands.gathered().with_values(whole)
    return result


def showing_overflow(slices: IndexedSlices) -> IndexedSlices:
    """The same array. Where float16 duplicates add up to an infinity, the first of them holds it.

    So a check of the leaves, as in `optax.apply_if_finite`, sees what a dense gradient shows.
    """
    if slices._values.dtype != jnp.float16 or _is_merged(slices):
        return slices
    sums = jax.lax.stop_gradient(slices.coalesce().values)
    return with_values(slices, jnp.where(jnp.isinf(sums), sums, slices.values))


def from_summands(parts: Summands) -> IndexedSlices:
    """While tracing, it remembers the terms, so the joined values are built only if one is read.

    Likewise, slots that are split over devices are gathered only then.
    """
    ids, values = parts.ids, parts.values
    if parts.spread:
        ids, values = kernels.shown_slots(ids, values, parts.shape[0], parts.spread)
    slices = from_rows(ids, values, parts.shape)
    slices = slices if parts.merged else showing_overflow(slices)
    if parts.merged or isinstance(values, jax.core.Tracer):
        slices._summands = parts
    return slices


def summands(slices: IndexedSlices) -> Summands:
    """Any indices that are out of range have become padding."""
    shape = slices.dense_shape
    return _known(slices) or Summands(
        kernels.usable(slices.indices, shape[0]), (kernels.Term(slices.values),), shape
    )


def _known(slices: IndexedSlices) -> Summands | None:
    return slices._summands or (None if is_batched(slices) else _still_split(slices))


def _still_split(slices: IndexedSlices) -> Summands | None:
    """The slots of all its batch axes, if they may have left a `jit` or a `scan` split."""
    aval, shape = jax.typeof(slices._sealed), slices.dense_shape
    table = jax.core.ShapedArray(shape, slices.dtype)
    if not (spread := kernels.Spread.of(table, aval, homes=kernels.axes_of(aval))):
        return None
    ids = spread.split(kernels.usable(unseal(slices._sealed, shape[0]), shape[0]), aval, shape[0])
    return Summands(ids, (kernels.Term(spread.split(slices._values, aval)),), shape, False, spread)


def _summed(slices: IndexedSlices, axes: tuple[int, ...]) -> IndexedSlices:
    split = axes == tuple(range(slices._sealed.ndim - 1)) and _still_split(slices)
    return from_summands(split) if split else _into_slots(slices, axes)


def after_reads(slices: IndexedSlices, reads: Sequence[jax.Array]) -> IndexedSlices:
    """The same array. A table that it is added to is not written before `reads` are computed."""
    if not reads:
        return slices
    parts = summands(slices)
    return from_summands(dataclasses.replace(parts, ids=kernels.ordered_after(parts.ids, reads)))


def merged_wide(slices: IndexedSlices) -> IndexedSlices:
    """`coalesce()`, with the sums left in at least float32."""
    if _is_merged(slices):
        return with_values(slices, summands(slices).gathered().merge().values)
    return from_summands(merged_summands(slices))


def merged_summands(slices: IndexedSlices) -> Summands:
    """The same sums, each left on whichever device is quickest."""
    parts = summands(slices)
    return parts.merge() if parts.merged else _merge(parts)


def concatenate(addends: Sequence[IndexedSlices]) -> IndexedSlices:
    """Their sum: all their slots, end to end."""
    # A `jit` would forget how they are split.
    return (_joined if any(map(is_spread, addends)) else _compiled_join)(addends)


def _joined(addends: Sequence[IndexedSlices]) -> IndexedSlices:
    parts = [x for x in map(_known, addends) if x and x.terms[0].rows.dtype == addends[0].dtype]
    if len(parts) == len(addends) and (spread := kernels.Spread.joined([x.spread for x in parts])):
        ids = kernels.join_slots([x.ids for x in parts], spread)
        terms = tuple(term for x in parts for term in x.terms)
        return from_summands(Summands(ids, terms, parts[0].shape, False, spread))
    ids = jnp.concatenate(vary_alike(*(x.indices for x in addends)), axis=-1)
    values = jnp.concatenate([x.values for x in addends], ids.ndim - 1)
    return showing_overflow(from_rows(ids, values, addends[0].dense_shape))


_compiled_join = jax.jit(_joined)


def restricted(dense: jax.Array, pattern: IndexedSlices) -> IndexedSlices:
    """`dense`, in the slots of `pattern`."""
    ids = (merged := pattern.coalesce()).indices
    return with_values(merged, kernels.zero_padding(ids, kernels.take_rows(dense, ids), len(dense)))


def _is_merged(slices: IndexedSlices) -> bool:
    return slices._summands is not None and slices._summands.merged


def _scaled(slices: IndexedSlices, scale: Callable[[jax.Array], jax.Array]) -> IndexedSlices:
    slices._check_whole()
    result = showing_overflow(with_values(slices, scale(slices._values)))
    parts = slices._summands
    if parts and (parts.spread or not parts.merged) and result.dtype == slices.dtype:
        terms = tuple(dataclasses.replace(term, rows=scale(term.rows)) for term in parts.terms)
        result._summands = dataclasses.replace(parts, terms=terms)
    return result


def _over_batch(function: Callable[..., PyTree], ids: jax.Array) -> Callable[..., PyTree]:
    for _ in ids.shape[:-1]:
        function = jax.vmap(function)
    return function


@partial(jax.jit, static_argnames="axes")
def _into_slots(slices: IndexedSlices, axes: tuple[int, ...]) -> IndexedSlices:
    """Those batch axes become further slots."""
    rank = slices.indices.ndim - 1
    first = rank - len(axes)
    ids, values = (
        jax.lax.collapse(jnp.moveaxis(x, axes, range(first, rank)), first, rank + 1)
        for x in (slices.indices, slices.values)
    )
    return from_rows(ids, values, slices.dense_shape)


@jax.jit
def _merge(parts: Summands) -> Summands:
    return _over_batch(Summands.merge, parts.ids)(parts)


@partial(jax.jit, static_argnames="shape")
def _to_dense(parts: Summands, shape: tuple[int, ...]) -> jax.Array:
    return _add_to_dense(jnp.zeros(shape, parts.terms[0].rows.dtype), parts)


@jax.jit
@promoting()
def _add_to_dense(dense: jax.Array, parts: Summands) -> jax.Array:
    def add(dense: jax.Array, parts: Summands) -> jax.Array:
        merged = parts.merge()
        return kernels.add_rows(dense, merged.ids, merged.values, merged.at_home)

    dense = dense.astype(jnp.result_type(dense, parts.terms[0].rows))
    return kernels.fuse(_over_batch(add, parts.ids))(dense, parts)


def _is_operand(value: object) -> bool:
    return is_array(value) or isinstance(value, int | float | complex)


def _as_scalar(value: ArrayLike) -> ArrayLike:
    if is_sparse(value) or np.ndim(value) != 0:
        raise TypeError(
            f"An IndexedSlices scales only by a scalar, got shape {np.shape(value)}: {REMEDY}."
        )
    return value
