"""The softmax of two-tower retrieval, in which a batch's own candidates are its negatives."""

import operator
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .. import kernels
from .._arrays import as_ids, as_values, check_real, promoting, summing_dtype
from ..sparse._keys import are_keys, is_padding
from ._logits import as_chances, check_chances, is_finite, log_q, only, settled, softmax_entropy


def in_batch_softmax_loss(
    queries: ArrayLike,
    candidates: ArrayLike,
    *,
    candidate_ids: ArrayLike | None = None,
    candidate_probabilities: ArrayLike | None = None,
) -> jax.Array:
    """Softmax cross-entropy of dot products, where query `i` is to pick candidate `i`.

    For a temperature, divide the queries by it.

    Args:
        queries: `[batch, width]`.
        candidates: `[count, width]`. Any beyond the batch's are further negatives.
        candidate_ids: `[count]`, or `[count, 2]` keys from `id_keys`. A query then ignores the
            other copies of its own candidate. An id of -1, or the padding key, is no copy of any.
        candidate_probabilities: `[count]`, each candidate's chance of being in a batch. Its log is
            taken off the logit, or popular items would be held down for being common negatives.
            Only ratios matter, so counts do as well. With an id of -1, a chance of 0 marks padding:
            that candidate is left out, and its query has a loss of 0.

    Returns:
        `[batch]`, a loss for each query, in the dtype of `queries`.

    >>> queries = candidates = jnp.ones((3, 2))
    >>> loss = tfl.losses.in_batch_softmax_loss(queries, candidates, candidate_ids=[5, 5, 6])
    >>> jnp.exp(loss).round().tolist()  # the number of candidates that each query chooses from
    [2.0, 2.0, 3.0]
    """
    queries, candidates, ids, chances = as_values(
        (queries, candidates, candidate_ids, candidate_probabilities)
    )
    check_real(queries := jnp.asarray(queries), "queries")
    check_real(candidates := jnp.asarray(candidates), "candidates")
    if queries.ndim != 2 or queries.shape[1:] != candidates.shape[1:]:
        raise ValueError(
            "queries and candidates must be matrices of one width, got shapes "
            f"{queries.shape} and {candidates.shape}. Use vmap for further axes."
        )
    batch, count = queries.shape[0], candidates.shape[0]
    if count < batch or count == 0:
        raise ValueError(
            f"candidates must have a row for each of the {batch} queries, and at least one; "
            f"got {count}."
        )
    has_keys = are_keys(ids) and ids.ndim == 2
    ids = None if ids is None else as_ids(ids, "candidate_ids")
    chances = None if chances is None else as_chances(chances, "candidate_probabilities")
    for name, given, shape in (
        ("candidate_ids", ids, (count, 2) if has_keys else (count,)),
        ("candidate_probabilities", chances, (count,)),
    ):
        if given is not None and given.shape != shape:
            raise ValueError(
                f"{name} must have a number for each candidate, shape {shape}, got {given.shape}."
            )
    if chances is not None:
        check_chances(chances, "candidate_probabilities", _is_nameless(ids))
    return _loss(queries, candidates, ids, chances)


def _is_nameless(ids: jax.Array | None) -> jax.Array | np.bool:
    if ids is None:
        return np.False_
    return kernels.is_padding(ids, -1) if ids.ndim == 1 else is_padding(*jnp.unstack(ids, axis=1))


@jax.jit
@promoting()
def _loss(
    queries: jax.Array, candidates: jax.Array, ids: jax.Array | None, chances: jax.Array | None
) -> jax.Array:
    dtype, batch = summing_dtype(queries.dtype, candidates.dtype), queries.shape[0]
    # Every query meets every candidate, so on a mesh each device needs them all.
    candidates, ids, chances = jax.tree.map(kernels.unsplit, (candidates, ids, chances))
    places, is_nameless = jnp.arange(candidates.shape[0]), _is_nameless(ids)
    correction = jnp.zeros(places.shape, dtype) if chances is None else log_q(chances, dtype)
    counts = ~(is_nameless & jnp.isnan(correction))
    is_usable = is_finite(candidates) & jnp.isfinite(correction)
    # A further negative has no query of its own to show that it is wrong.
    is_spoiled = ~is_finite(queries) | ~is_usable[:batch] | (counts & ~is_usable)[batch:].any()

    wide = only(~is_spoiled, queries.astype(dtype))
    candidates, correction = only(is_usable, candidates.astype(dtype)), only(is_usable, correction)
    own = ((wide * candidates[:batch]).sum(-1) - correction[:batch])[:, None]
    others = jnp.inner(wide, candidates) - correction
    hidden = (places[:batch, None] == places) | ~is_usable
    if ids is not None:
        words = [ids] if ids.ndim == 1 else jnp.unstack(ids, axis=1)
        hidden |= reduce(operator.and_, (x[:batch, None] == x for x in words), ~is_nameless)
    losses = softmax_entropy(own, jnp.ones_like(own), others, hidden)
    return settled(losses, counts[:batch], is_spoiled).astype(queries.dtype)
