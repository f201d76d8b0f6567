"""The softmax of two-tower retrieval, in which a batch's own candidates are its negatives."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .. import kernels
from .._arrays import as_ids, as_values, promoting, summing_dtype
from ._logits import as_chances, check_real, log_q, softmax_entropy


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
        candidate_ids: `[count]`. A query then ignores the other copies of its own candidate.
        candidate_probabilities: `[count]`, each candidate's chance of being in a batch. Its log is
            taken off the logit, or popular items would be held down for being common negatives.
            Only ratios matter, so counts do as well.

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
    ids = None if ids is None else as_ids(ids, "candidate_ids")
    chances = None if chances is None else as_chances(chances, "candidate_probabilities")
    for name, given in ("candidate_ids", ids), ("candidate_probabilities", chances):
        if given is not None and given.shape != (count,):
            raise ValueError(
                f"{name} must have a number for each candidate, shape ({count},), got "
                f"{given.shape}."
            )
    return _loss(queries, candidates, ids, chances)


@jax.jit
@promoting()
def _loss(
    queries: jax.Array, candidates: jax.Array, ids: jax.Array | None, chances: jax.Array | None
) -> jax.Array:
    dtype, batch = summing_dtype(queries.dtype, candidates.dtype), queries.shape[0]
    # Every query meets every candidate, so on a mesh each device needs them all.
    candidates, ids, chances = jax.tree.map(kernels.unsplit, (candidates, ids, chances))
    wide, candidates = queries.astype(dtype), candidates.astype(dtype)
    own, others = (wide * candidates[:batch]).sum(-1), jnp.inner(wide, candidates)
    if chances is not None:
        correction = log_q(chances, dtype)
        own, others = own - correction[:batch], others - correction
    ids = jnp.arange(candidates.shape[0]) if ids is None else ids
    return softmax_entropy(own[:, None], others, ids[:batch, None] == ids).astype(queries.dtype)
