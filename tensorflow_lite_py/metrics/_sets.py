"""Counts over rows of ids, each row a set. Negative ids are padding."""

import jax
import jax.numpy as jnp
from jax import lax

_MASK_BITS = 32  # up to this width, one bit for each id beats sorting


def count_distinct(ids: jax.Array) -> jax.Array:
    if ids.shape[1] <= _MASK_BITS:
        return _count_shared_by_mask(ids, ids)
    ids = lax.sort(ids, is_stable=False)
    return (ids[:, 0] >= 0) + ((ids[:, 1:] != ids[:, :-1]) & (ids[:, 1:] >= 0)).sum(1)


def count_shared(a: jax.Array, b: jax.Array) -> jax.Array:
    """The size of each row's intersection, in memory that follows the two widths' sum."""
    narrow, wide = sorted(_of_one_dtype(a, b), key=lambda ids: ids.shape[1])
    if narrow.shape[1] <= _MASK_BITS:
        return _count_shared_by_mask(narrow, wide)
    return jax.vmap(_count_shared_by_search)(lax.sort(narrow, is_stable=False), wide)


def first_hits(ranked: jax.Array, targets: jax.Array) -> jax.Array:
    """Where each row of `ranked` names one of its targets for the first time."""
    ranked, targets = _of_one_dtype(ranked, targets)
    if ranked.shape[1] <= _MASK_BITS:
        bits = jnp.uint32(1) << jnp.arange(ranked.shape[1], dtype=jnp.uint32)
        return _shared_mask(ranked, targets)[:, None] & bits != 0
    if targets.shape[1] == 0:
        return jnp.zeros_like(ranked, bool)
    return jax.vmap(_first_hits_by_search)(ranked, lax.sort(targets, is_stable=False))


def _of_one_dtype(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """An unsigned id that wraps to padding here had no match anyway."""
    dtype = a.dtype if a.dtype == b.dtype else f"int{8 * max(a.itemsize, b.itemsize)}"
    return a.astype(dtype), b.astype(dtype)


def _shared_mask(narrow: jax.Array, wide: jax.Array) -> jax.Array:
    """Each wide id sets the bit of the first narrow id that it equals, so repeats count once."""
    bits = jnp.zeros_like(wide, jnp.uint32)
    for column in reversed(range(narrow.shape[1])):
        bits = jnp.where(wide == narrow[:, column, None], jnp.uint32(1 << column), bits)
    return lax.reduce_or(jnp.where(wide >= 0, bits, 0), (1,))


def _count_shared_by_mask(narrow: jax.Array, wide: jax.Array) -> jax.Array:
    return lax.population_count(_shared_mask(narrow, wide)).astype(jnp.int32)


def _count_shared_by_search(in_order: jax.Array, others: jax.Array) -> jax.Array:
    places = jnp.minimum(jnp.searchsorted(in_order, others), len(in_order) - 1)
    hits = (in_order[places] == others) & (others >= 0)
    return jnp.zeros_like(in_order).at[places].max(hits.astype(in_order.dtype)).sum()


def _first_hits_by_search(ranked: jax.Array, in_order: jax.Array) -> jax.Array:
    places = jnp.minimum(jnp.searchsorted(in_order, ranked), len(in_order) - 1)
    hits = (in_order[places] == ranked) & (ranked >= 0)
    turns = jnp.arange(len(ranked), dtype=jnp.int32)
    never = jnp.full_like(in_order, len(ranked), jnp.int32)
    return never.at[places].min(jnp.where(hits, turns, len(ranked)))[places] == turns
