"""Embedding lookups and bags."""

import operator
from functools import partial
from typing import cast, get_args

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
)
from .._norms import shrink_to_norm
from . import _combiners
from ._combiners import Combiner
from ._quantized import QuantizedTable, Table, borrowed, sum_bags


def embedding_lookup(
    table: ArrayLike | QuantizedTable,
    ids: ArrayLike,
    *,
    padding_id: int | None = None,
    max_norm: ArrayLike | None = None,
) -> jax.Array:
    """`table[ids]`, with padding and a check of the ids.

    An id out of range raises. If it is traced, as under `jit`, its row reads as NaN.

    Args:
        table: `[rows, ...]`. It may be quantized.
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
        table, slots = _checked(table, ids, padding_id)
        if max_norm is None:
            return _lookup(table, slots)
        slots, is_wrong = _without_wrong(slots, None, len(table))
        rows = _shrunk(_lookup(table, slots), max_norm, slots.ndim)
        return jnp.where(kernels.per_row(is_wrong, rows), jnp.nan, rows)


def embedding_bag(
    table: ArrayLike | QuantizedTable,
    ids: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    combiner: Combiner = "sum",
    padding_id: int | None = None,
    segment_ids: ArrayLike | None = None,
    num_segments: int | None = None,
    max_norm: ArrayLike | None = None,
) -> jax.Array:
    """Looks up bags of ids and combines each bag into one row. An empty bag gives zeros.

    With weights `w`, `"sum"` is `Σ w·row`, `"mean"` divides that by `Σ w`, and `"sqrtn"` divides
    it by `√(Σ w²)`; a divisor of 0 gives zeros. `"max"` takes no weights. It counts NaN as the
    largest value, and gives each column's gradient to its first maximum.

    `max_norm`, `"max"` and `segment_ids` hold a row in memory for every id. Padded bags otherwise
    do not.

    Args:
        table: `[rows, ...]` floats. It may be quantized.
        ids: `[..., width]`, a bag along the last axis; or `[n]` with `segment_ids`.
        weights: one for each id; 1 by default. They get gradients too. One that is not finite
            makes its bag NaN, unless its id is padding.
        combiner: `"sum"`, `"mean"`, `"sqrtn"` or `"max"`.
        padding_id: an id that is left out of its bag.
        segment_ids: `[n]`, the bag of each id, in any order.
        num_segments: the number of bags. Needed when `segment_ids` is traced; ids whose
            traced segment is out of range are then left out.
        max_norm: rows with a larger L2 norm are scaled down to it before they are combined.

    Returns:
        One row for each bag, in the table's dtype.

    >>> table = jnp.array([[1.0], [2.0], [6.0]])
    >>> tfl.embedding_bag(table, [[1, 2], [0, -1]], combiner="mean", padding_id=-1).tolist()
    [[4.0], [1.0]]
    """
    ids, weights, padding_id, segment_ids, num_segments, max_norm = as_values(
        (ids, weights, padding_id, segment_ids, num_segments, max_norm)
    )
    with borrowed(table) as table:
        table, slots = _checked(table, ids, padding_id)
        if isinstance(table, jax.Array):
            as_floats(table, "table")
        if combiner not in get_args(Combiner):
            raise ValueError(f"combiner must be 'sum', 'mean', 'sqrtn' or 'max', got {combiner!r}.")
        if combiner == "max" and (weights is not None or table.dtype.kind == "c"):
            raise ValueError("The combiner 'max' needs a real table, and takes no weights.")
        if weights is not None and (weights := jnp.asarray(weights)).shape != slots.shape:
            raise ValueError(
                f"weights must have the shape of ids, {slots.shape}, got {np.shape(weights)}."
            )
        if segment_ids is not None:
            segment_ids, num_segments = _checked_segments(
                segment_ids, num_segments, slots, len(table)
            )
            in_a_bag = kernels.in_range(segment_ids, num_segments)  # lazy must not step on others
            slots = jnp.where(in_a_bag, slots, len(table))
        elif num_segments is not None:
            raise ValueError("num_segments goes with segment_ids. Pass both, or neither.")
        elif slots.ndim == 0:
            raise ValueError("ids must be [bags, width], or flat with segment_ids; got a scalar.")
        shares = is_wrong = None
        if weights is not None or max_norm is not None:
            slots, is_wrong = _without_wrong(slots, weights, len(table))
        if weights is not None or combiner != "sum":
            shares = _combiners.shares_of(slots != len(table), weights, summing_dtype(table.dtype))
        weights = None if weights is None else shares
        if segment_ids is None and slots.size != 0 and max_norm is None and combiner != "max":
            sums = sum_bags(table, slots, weights)
        else:
            rows = _shrunk(_lookup(table, slots), max_norm, slots.ndim)
            if combiner == "max":
                rows = _combiners.only_maxima(rows, shares, segment_ids, num_segments)
            sums = _combiners.sum_rows(rows, weights, slots.ndim, segment_ids, num_segments)
        if combiner in ("mean", "sqrtn"):
            sums = _combiners.divide(sums, shares, combiner, segment_ids, num_segments)
        if is_wrong is not None:
            sums = _combiners.spoiled(sums, is_wrong, segment_ids, num_segments)
        return sums.astype(table.dtype)


def _checked(
    table: ArrayLike | QuantizedTable, ids: ArrayLike, padding_id: int | None
) -> tuple[Table, jax.Array]:
    """The ids come back as the kernels read them, with the table's height for padding."""
    if isinstance(table, list | tuple) and any(map(_may_be_shard, table)):
        raise TypeError(
            "table is a list of tables, which TensorFlow would take for the shards of one. Pass "
            "one array or Variable; tfl.distribute.shard_table splits it over devices."
        )
    table = table if isinstance(table, QuantizedTable) else jnp.asarray(table)
    if not table.shape or not 0 < len(table) <= kernels.MAX_HEIGHT:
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
    return table, kernels.lookup_ids(checked_ids, len(table), padding_id)


def _may_be_shard(item: object) -> bool:
    """A plain vector is taken for a row."""
    return getattr(item, "ndim", 0) > (1 if is_array(item) else 0)


def _checked_segments(
    segment_ids: ArrayLike, num_segments: int | None, ids: jax.Array, height: int
) -> tuple[jax.Array, int]:
    """Padding may be in the segment `num_segments`, as `jagged_keys` leaves it."""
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
    if (host := concrete(segment_ids)) is not None:
        is_spare = host == num_segments
        if is_spare.any() and (read := concrete(ids)) is not None:
            is_spare &= read == height
        kernels.check_in_range(host[~is_spare], "segment_ids", num_segments)
    return segments, operator.index(num_segments)


@partial(jax.jit, static_argnames="height")
def _without_wrong(
    ids: jax.Array, weights: jax.Array | None, height: int
) -> tuple[jax.Array, jax.Array]:
    """`ids`, with padding for each slot that would read NaN, and which slots those are.

    The caller puts the NaN in last. Met any earlier, it would reach the other operands' gradients
    even from a result that is masked out.
    """
    is_usable = kernels.in_range(ids, height) & (weights is None or jnp.isfinite(weights))
    return jnp.where(is_usable, ids, height), ~is_usable & (ids != height)


def _lookup(table: Table, ids: jax.Array) -> jax.Array:
    if isinstance(table, QuantizedTable):
        return sum_bags(table, ids[..., None], None)
    if ids.size == 0:  # JAX would trace no lookup at all, so the gradient would be dense
        rows = kernels.look_up(table, jnp.full(1, len(table), jnp.int32))
        return rows[:0].reshape(*ids.shape, *table.shape[1:])
    return kernels.look_up(table, ids)


def _shrunk(rows: jax.Array, max_norm: ArrayLike | None, id_axes: int) -> jax.Array:
    if max_norm is None:
        return rows
    as_floats(rows, "table")
    check_not_negative(max_norm, "max_norm")
    if np.ndim(max_norm) != 0:
        raise ValueError(f"max_norm must be a scalar, got shape {np.shape(max_norm)}.")
    return _shrink(rows, max_norm, id_axes)


@partial(jax.jit, static_argnames="id_axes")
def _shrink(rows: jax.Array, max_norm: ArrayLike, id_axes: int) -> jax.Array:
    return shrink_to_norm(rows, max_norm, tuple(range(id_axes, rows.ndim)))
