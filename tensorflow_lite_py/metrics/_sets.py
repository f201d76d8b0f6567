"""Counts over rows of ids, each row a set. Negative ids are padding."""

import jax
import jax.numpy as jnp
from jax import lax

_PAIRWISE_WIDTH = 32  # up to here, comparing every pair beats sorting


def count_distinct(ids: jax.Array) -> jax.Array:
    if ids.shape[1] <= _PAIRWISE_WIDTH:
        return _is_first(ids).sum(1)
    ids = lax.sort(ids, is_stable=False)
    return (ids[:, 0] >= 0) + ((ids[:, 1:] != ids[:, :-1]) & (ids[:, 1:] >= 0)).sum(1)


def count_shared(a: jax.Array, b: jax.Array) -> jax.Array:
    """The size of each row's intersection, in memory that follows the two widths' sum."""
    narrow, wide = sorted((a, b), key=lambda ids: ids.shape[1])
    if narrow.shape[1] <= _PAIRWISE_WIDTH:
        return (_is_first(narrow) & _is_among(narrow, wide)).sum(1)
    return jax.vmap(_count_shared_by_search)(lax.sort(narrow, is_stable=False), wide)


def top_ids(scores: jax.Array, k: int, exclude: jax.Array | None) -> jax.Array:
    """The `k` best ids of each row, and padding if too few are left. Ties go to the lower id."""
    width = scores.shape[1]
    floats = jnp.issubdtype(scores.dtype, jnp.floating)
    lowest = jnp.array(-jnp.inf if floats else jnp.iinfo(scores.dtype).min, scores.dtype)
    if floats:  # top_k would rank NaN first, and 0.0 above -0.0
        scores = jnp.where(jnp.isnan(scores), lowest, jnp.where(scores == 0, 0, scores))
    if exclude is None:
        return lax.top_k(scores, k)[1]

    rows = jnp.arange(len(scores))[:, None]
    exclude = jnp.where((exclude < 0) | (exclude >= width), width, exclude)
    allowed = jnp.ones((len(scores), width + 1), bool).at[rows, exclude].set(False)[:, :width]
    best, ids = lax.top_k(jnp.where(allowed, scores, lowest), k)
    # Excluded ids tie with any that really score lowest. Those are chosen again, among the allowed.
    head = min(width, k + exclude.shape[1])
    is_spare = allowed[:, :head] & (scores[:, :head] == lowest)
    found, spares = lax.top_k(is_spare.astype(jnp.float32), k)
    spares = jnp.where(found > 0, spares, -1)
    turn = jnp.maximum(jnp.cumsum(best == lowest, axis=1) - 1, 0)
    return jnp.where(best == lowest, jnp.take_along_axis(spares, turn, axis=1), ids)


def _is_first(ids: jax.Array) -> jax.Array:
    earlier = jnp.tri(ids.shape[1], k=-1, dtype=bool)
    return (ids >= 0) & ~((ids[:, :, None] == ids[:, None, :]) & earlier).any(2)


def _is_among(narrow: jax.Array, wide: jax.Array) -> jax.Array:
    return (narrow[:, :, None] == wide[:, None, :]).any(2)


def _count_shared_by_search(in_order: jax.Array, others: jax.Array) -> jax.Array:
    places = jnp.minimum(jnp.searchsorted(in_order, others), len(in_order) - 1)
    hits = (in_order[places] == others) & (others >= 0)
    return jnp.zeros_like(in_order).at[places].max(hits.astype(in_order.dtype)).sum()
