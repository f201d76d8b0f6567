"""Exact retrieval by dot product: its arguments, and the gradient of its scores."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from .._arrays import (
    Arrays,
    as_floats,
    as_ids,
    as_int,
    as_values,
    broadcasts_to,
    check_real,
    check_unmasked,
    promoting,
    summing_dtype,
)
from ..kernels import MAX_HEIGHT, saturate_ids
from ..sparse._lookup import embedding_lookup
from ..sparse._quantized import QuantizedTable, Table, borrowed
from ._over_rows import in_mesh_of
from ._search import search


def top_k(
    queries: ArrayLike,
    table: ArrayLike | QuantizedTable,
    k: int,
    *,
    exclude: ArrayLike | None = None,
    allowed: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The `k` rows of a table that have the largest dot products with each query.

    It is exact, and never holds all the scores. Ties go to the lower id, on any number of devices.
    A NaN score ranks as -inf and is returned as NaN. A row that scores -inf is still a candidate.

    Products have at least float32's precision. 16-bit input is summed and ranked in float32, and
    only the returned scores are rounded. The scores' gradient is that of a lookup of the rows
    found, so the table's stays sparse.

    Args:
        queries: `[..., width]` floats.
        table: `[rows, width]` floats. It may be a Variable, quantized, or split over devices.
        k: how many rows to find for each query; a static integer from 1 to `rows`.
        exclude: ids that are never returned: `[..., e]`, or `[...]` for one for each query. Give
            the leading axes a size of 1 to share them. Negative ids, and ids past the table, are
            padding.
        allowed: which rows may be returned: bool `[rows]`, or `[..., rows]` for each query.

    Returns:
        Scores and int32 ids, each `[..., k]`, best first. If fewer than `k` rows are left, the
        rest have a score of -inf and an id of -1.

    >>> table = jnp.array([[1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])
    >>> scores, ids = tfl.top_k([[2.0, 1.0]], table, 2, exclude=[[0]])
    >>> scores.tolist(), ids.tolist()
    ([[3.0, 1.0]], [[2, 1]])
    """
    queries, exclude, allowed = as_values((queries, exclude, allowed))
    k = as_int(k, "k")
    with borrowed(table) as table:
        queries = _real(queries, "queries")
        table = table if isinstance(table, QuantizedTable) else _real(table, "table")
        if len(table.shape) != 2 or not 0 < len(table) <= MAX_HEIGHT:
            raise ValueError(
                f"table must be [rows, width], with 1 to {MAX_HEIGHT} rows; got {table.shape}."
            )
        if queries.shape[-1:] != table.shape[1:]:
            raise ValueError(
                f"queries must be [..., {table.shape[1]}], as wide as the table's rows; got shape "
                f"{queries.shape}."
            )
        if not 1 <= k <= len(table):
            raise ValueError(f"k must be from 1 to the table's {len(table)} rows, got {k}.")
        excluded = None if exclude is None else _excluded(exclude, queries.shape[:-1])
        masks = None if allowed is None else _masks(allowed, queries.shape[:-1], len(table))
        with in_mesh_of(*jax.tree.leaves(table), queries):
            return _top_k(queries, table, k, excluded, masks)


def _real(value: ArrayLike, name: str) -> jax.Array:
    return check_real(as_floats(value, name), name)


def _excluded(exclude: ArrayLike, rows: tuple[int, ...]) -> jax.Array:
    ids = as_ids(exclude, "exclude")
    if ids.shape == rows:
        return ids[..., None]
    if ids.ndim != len(rows) + 1 or not broadcasts_to(ids.shape[:-1], rows):
        raise ValueError(
            f"exclude must have a row of ids for each of the queries, {rows}; got shape "
            f"{ids.shape}. Use exclude[None] to give all queries the same ids."
        )
    return ids


def _masks(allowed: ArrayLike, rows: tuple[int, ...], height: int) -> jax.Array:
    check_unmasked(allowed, "allowed")
    if (masks := jnp.asarray(allowed)).dtype != bool:
        raise TypeError(
            f"allowed must hold a bool for each row, got {masks.dtype}. For a list of ids, pass "
            "jnp.zeros(len(table), bool).at[ids].set(True)."
        )
    if masks.shape[-1:] != (height,) or not broadcasts_to(masks.shape[:-1], rows):
        raise ValueError(
            f"allowed must have a bool for each of the table's rows: shape {(height,)}, or "
            f"{(*rows, height)} for each query; got {masks.shape}."
        )
    return masks


@partial(jax.jit, static_argnames="k")
@promoting()
def _top_k(
    queries: jax.Array,
    table: Table,
    k: int,
    exclude: jax.Array | None,
    allowed: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    if exclude is None or exclude.shape[-1] == 0:
        exclude = jnp.full(1, -1, jnp.int32)
    if exclude.shape[:-1] != queries.shape[:-1]:
        exclude = jnp.broadcast_to(exclude, (*queries.shape[:-1], exclude.shape[-1]))
    rows, bits = (table.packed, table.bits) if isinstance(table, QuantizedTable) else (table, 0)
    fixed = lax.stop_gradient((rows, queries.astype(summing_dtype(queries.dtype, table.dtype))))
    scores, ids = search(*fixed, saturate_ids(exclude, len(table)), allowed, k, bits)
    dtype = jnp.result_type(queries, table.dtype if bits else table)
    return _differentiable(scores, ids, queries, table).astype(dtype), ids


@jax.custom_jvp
def _differentiable(
    scores: jax.Array, ids: jax.Array, queries: jax.Array, table: Table
) -> jax.Array:
    """The scores, with the gradient of a lookup: it costs the rows found, not the search."""
    return scores


@partial(_differentiable.defjvp, symbolic_zeros=True)
@promoting()
def _tangent(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    (scores, ids, queries, table), (_, _, d_queries, d_table) = primals, tangents
    tangent = jnp.zeros_like(scores)
    for left, right in (d_queries, table), (queries, d_table):
        if not any(isinstance(x, SymbolicZero) for x in jax.tree.leaves((left, right))):
            rows = embedding_lookup(right, ids, padding_id=-1).astype(scores.dtype)
            tangent += (left[..., None, :] * rows).sum(-1)
    return _differentiable(*primals), tangent
