"""Combines the rows of each bag. A bag is the last axis of the ids, or one of `segment_ids`."""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import kernels
from .._arrays import widen

Combiner = Literal["sum", "mean", "sqrtn", "max"]

_NO_PRIORITY = np.iinfo(np.int32).min


@partial(jax.jit, static_argnames="dtype")
def shares_of(is_read: jax.Array, weights: jax.Array | None, dtype: np.dtype) -> jax.Array:
    return (
        is_read.astype(dtype) if weights is None else jnp.where(is_read, weights.astype(dtype), 0)
    )


@partial(jax.jit, static_argnames=("id_axes", "num_segments"))
def sum_rows(
    rows: jax.Array,
    weights: jax.Array | None,
    id_axes: int,
    segment_ids: jax.Array | None,
    num_segments: int | None,
) -> jax.Array:
    rows = widen(rows) if weights is None else widen(rows) * kernels.per_row(weights, rows)
    if segment_ids is None or num_segments is None:
        return rows.sum(id_axes - 1)
    return kernels.sum_segments(rows, segment_ids, num_segments)


@partial(jax.jit, static_argnames=("combiner", "num_segments"))
def divide(
    sums: jax.Array,
    shares: jax.Array,
    combiner: Combiner,
    segment_ids: jax.Array | None,
    num_segments: int | None,
) -> jax.Array:
    terms = shares if combiner == "mean" else shares * shares
    totals = kernels.per_row(sum_rows(terms, None, shares.ndim, segment_ids, num_segments), sums)
    divisors = jnp.where(totals == 0, 1, totals)
    divisors = divisors if combiner == "mean" else jnp.sqrt(divisors)
    # The derivative of 1 / divisors would square them, and 0 times that overflow is NaN.
    scale = 1 / lax.stop_gradient(divisors)
    return sums * jnp.where(totals == 0, 0, scale / (divisors * scale))


@partial(jax.jit, static_argnames="num_segments")
def only_maxima(
    rows: jax.Array, shares: jax.Array, segment_ids: jax.Array | None, num_segments: int | None
) -> jax.Array:
    """`rows`, with zeros for all but each bag's first maximum in each column. NaN is largest."""
    axis = shares.ndim - 1
    if rows.size == 0 or num_segments == 0:
        return rows
    if segment_ids is not None:
        rows, shares = (kernels.split_like(x, segment_ids) for x in (rows, shares))

    def largest_in_bag(x: jax.Array) -> jax.Array:
        if segment_ids is None or num_segments is None:
            return x.max(axis, keepdims=True)
        return kernels.largest_in_segment(x, segment_ids, num_segments)

    fixed, counts = widen(lax.stop_gradient(rows)), kernels.per_row(shares > 0, rows)
    has_nan = largest_in_bag(jnp.isnan(fixed).astype(jnp.int32)) > 0
    best = largest_in_bag(jnp.where(counts, fixed, -jnp.inf))
    is_best = counts & jnp.where(has_nan, jnp.isnan(fixed), fixed == best)
    priority = jnp.where(is_best, ~lax.broadcasted_iota(jnp.int32, rows.shape, axis), _NO_PRIORITY)
    return jnp.where(is_best & (priority == largest_in_bag(priority)), rows, 0)


@partial(jax.jit, static_argnames="num_segments")
def spoiled(
    sums: jax.Array, is_wrong: jax.Array, segment_ids: jax.Array | None, num_segments: int | None
) -> jax.Array:
    """`sums`, with NaN for each bag that has a wrong slot."""
    counts = sum_rows(is_wrong.astype(jnp.int32), None, is_wrong.ndim, segment_ids, num_segments)
    return jnp.where(kernels.per_row(counts > 0, sums), jnp.nan, sums)
