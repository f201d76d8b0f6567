"""Embedding lookups and bags."""

import operator
from contextlib import AbstractContextManager, nullcontext
from functools import partial, singledispatch
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .. import kernels
from .._arrays import (
    as_floats,
    as_ids,
    as_values,
    check_not_negative,
    concrete,
    is_array,
    summing_dtype,
    widen,
)
from .._norms import shrink_to_norm

Combiner = Literal["sum", "mean", "sqrtn"]


@singledispatch
def borrowed(table: Any) -> AbstractContextManager[ArrayLike]:
    """The table's array, for the length of a block. A Variable gives its own, without a copy.

    It is locked meanwhile. Two locks could deadlock, so read any other Variable beforehand.
    """
    return nullcontext(table)


def embedding_lookup(
    table: ArrayLike,
    ids: ArrayLike,
    *,
    padding_id: int | None = None,
    max_norm: ArrayLike | None = None,
) -> jax.Array:
    """`table[ids]`, where a wrong id is loud: it raises if concrete, and reads NaN if traced.

    Args:
        table: `[rows, ...]`.
        ids: integers of any shape.
        padding_id: an id that reads zeros and gets no gradient. It may be out of range, like -1.
        max_norm: rows with a larger L2 norm are scaled down to it. The table is not changed.

    Returns:
        `[*ids.shape, ...]`.

    >>> tfl.embedding_lookup(jnp.array([[1.0], [2.0]]), [1, -1], padding_id=-1).tolist()
    [[2.0], [0.0]]
    """
    ids, padding_id, max_norm = as_values((ids, padding_id, max_norm))
    with borrowed(table) as table:
        table, ids, padding_id = _checked(table, ids, padding_id)
        if max_norm is not None:
            as_floats(table, "table")
            check_not_negative(max_norm, "max_norm")
            if np.ndim(max_norm) != 0:
                raise ValueError(f"max_norm must be a scalar, got shape {np.shape(max_norm)}.")
        rows = _lookup(table, ids, padding_id)
        return rows if max_norm is None else _shrink(rows, max_norm, ids.ndim)


def embedding_bag(
    table: ArrayLike,
    ids: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    combiner: Combiner = "sum",
    padding_id: int | None = None,
    segment_ids: ArrayLike | None = None,
    num_segments: int | None = None,
) -> jax.Array:
    """Looks up bags of ids and combines each bag into one row. An empty bag gives zeros.

    With weights `w`, `"sum"` is `Σ w·row`, `"mean"` divides that by `Σ w`, and `"sqrtn"` divides
    it by `√(Σ w²)`.

    Args:
        table: `[rows, ...]` floats.
        ids: `[..., width]`, a bag along the last axis; or `[n]` with `segment_ids`.
        weights: one for each id; 1 by default. They get gradients too.
        combiner: `"sum"`, `"mean"` or `"sqrtn"`.
        padding_id: an id that is left out of its bag.
        segment_ids: `[n]`, the bag of each id, in any order.
        num_segments: the number of bags. Needed when `segment_ids` is traced.

    Returns:
        One row for each bag, in the table's dtype.

    >>> table = jnp.array([[1.0], [2.0], [6.0]])
    >>> tfl.embedding_bag(table, [[1, 2], [0, -1]], combiner="mean", padding_id=-1).tolist()
    [[4.0], [1.0]]
    """
    ids, weights, padding_id, segment_ids, num_segments = as_values(
        (ids, weights, padding_id, segment_ids, num_segments)
    )
    with borrowed(table) as table:
        table, ids, padding_id = _checked(table, ids, padding_id)
        as_floats(table, "table")
        if combiner not in ("sum", "mean", "sqrtn"):
            raise ValueError(f"combiner must be 'sum', 'mean' or 'sqrtn', got {combiner!r}.")
        if weights is not None and (weights := jnp.asarray(weights)).shape != ids.shape:
            raise ValueError(
                f"weights must have the shape of ids, {ids.shape}, got {np.shape(weights)}."
            )
        if segment_ids is not None:
            segment_ids, num_segments = _checked_segments(segment_ids, num_segments, ids)
        elif num_segments is not None:
            raise ValueError("num_segments goes with segment_ids. Pass both, or neither.")
        elif ids.ndim == 0:
            raise ValueError("ids must be [bags, width], or flat with segment_ids; got a scalar.")
        shares = None
        if weights is not None or combiner != "sum":
            shares = _shares(ids, weights, padding_id, summing_dtype(table.dtype))
        weights = None if weights is None else shares
        if segment_ids is None and ids.size != 0:
            sums = kernels.sum_bags(table, kernels.lookup_ids(ids, len(table), padding_id), weights)
        else:
            rows = _lookup(table, ids, padding_id)
            sums = _sum_rows(rows, weights, ids.ndim, segment_ids, num_segments)
        if combiner != "sum":
            sums = _divide(sums, shares, combiner, segment_ids, num_segments)
        return sums.astype(table.dtype)


def _checked(
    table: ArrayLike, ids: ArrayLike, padding_id: int | None
) -> tuple[jax.Array, jax.Array, int | None]:
    if isinstance(table, list | tuple) and any(map(_may_be_shard, table)):
        raise TypeError(
            "table is a list of tables, which TensorFlow would take for the shards of one. Pass "
            "one array or Variable; tfl.distribute.shard_table splits it over devices."
        )
    table = jnp.asarray(table)
    if table.ndim == 0 or not 0 < len(table) <= kernels.MAX_HEIGHT:
        raise ValueError(
            f"table must have from 1 to {kernels.MAX_HEIGHT} rows, got shape {table.shape}."
        )
    if padding_id is not None:
        try:
            padding_id = operator.index(padding_id)
        except TypeError:
            raise TypeError(f"padding_id must be a static integer, got {padding_id!r}.") from None
    checked_ids = as_ids(ids, "ids")
    kernels.check_in_range(ids, "ids", len(table), padding_id)
    return table, checked_ids, padding_id


def _may_be_shard(item: object) -> bool:
    """A plain vector is taken for a row."""
    return getattr(item, "ndim", 0) > (1 if is_array(item) else 0)


def _checked_segments(
    segment_ids: ArrayLike, num_segments: int | None, ids: jax.Array
) -> tuple[jax.Array, int]:
    segments = as_ids(segment_ids, "segment_ids")
    if ids.ndim != 1 or segments.shape != ids.shape:
        raise ValueError(
            "ids and segment_ids must be vectors of one length, "
            f"got shapes {ids.shape} and {segments.shape}."
        )
    if num_segments is None:
        if (host := concrete(segment_ids)) is None:
            raise ValueError("segment_ids is traced, so pass num_segments: shapes must be static.")
        num_segments = int(host.max()) + 1 if host.size else 0
    if jax.export.is_symbolic_dim(num_segments):
        return segments, cast(int, num_segments)
    check_not_negative(num_segments, "num_segments")
    kernels.check_in_range(segment_ids, "segment_ids", num_segments)
    return segments, operator.index(num_segments)


def _lookup(table: jax.Array, ids: jax.Array, padding_id: int | None) -> jax.Array:
    """No table enters an inner `jit`, where a kernel could not see that it is in memory."""
    if ids.size == 0:  # JAX would trace no lookup at all, so the gradient would be dense
        rows = kernels.look_up(table, jnp.full(1, len(table), jnp.int32))
        return rows[:0].reshape(*ids.shape, *table.shape[1:])
    return kernels.look_up(table, kernels.lookup_ids(ids, len(table), padding_id))


@partial(jax.jit, static_argnames="id_axes")
def _shrink(rows: jax.Array, max_norm: ArrayLike, id_axes: int) -> jax.Array:
    return shrink_to_norm(rows, max_norm, tuple(range(id_axes, rows.ndim)))


@partial(jax.jit, static_argnames=("padding_id", "dtype"))
def _shares(
    ids: jax.Array, weights: jax.Array | None, padding_id: int | None, dtype: np.dtype
) -> jax.Array:
    shares = jnp.ones_like(ids, dtype) if weights is None else weights.astype(dtype)
    return (
        shares if padding_id is None else jnp.where(kernels.is_padding(ids, padding_id), 0, shares)
    )


@partial(jax.jit, static_argnames=("id_axes", "num_segments"))
def _sum_rows(
    rows: jax.Array,
    weights: jax.Array | None,
    id_axes: int,
    segment_ids: jax.Array | None,
    num_segments: int | None,
) -> jax.Array:
    rows = widen(rows) if weights is None else widen(rows) * kernels.per_row(weights, rows)
    if segment_ids is None:
        return rows.sum(id_axes - 1)
    return jax.ops.segment_sum(kernels.unsplit(rows), kernels.unsplit(segment_ids), num_segments)


@partial(jax.jit, static_argnames=("combiner", "num_segments"))
def _divide(
    sums: jax.Array,
    shares: jax.Array,
    combiner: Combiner,
    segment_ids: jax.Array | None,
    num_segments: int | None,
) -> jax.Array:
    terms = shares if combiner == "mean" else shares * shares
    totals = kernels.per_row(_sum_rows(terms, None, shares.ndim, segment_ids, num_segments), sums)
    divisors = jnp.where(totals == 0, 1, totals)
    divisors = divisors if combiner == "mean" else jnp.sqrt(divisors)
    return sums * jnp.where(totals == 0, 0, 1 / divisors)
