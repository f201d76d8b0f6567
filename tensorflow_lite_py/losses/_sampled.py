"""Sampled softmax and NCE, which read only the rows of the labels and of a sample."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .. import kernels
from .._arrays import as_ids, as_values, check_real, concrete, promoting, summing_dtype
from ..sparse._lookup import embedding_lookup
from ._logits import (
    as_chances,
    check_chances,
    is_finite,
    log_q,
    only,
    settled,
    sigmoid_entropy,
    softmax_entropy,
)

Entropy = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


class _Classes(NamedTuple):
    ids: jax.Array
    expected: jax.Array
    weights: jax.Array
    biases: jax.Array | None

    def offsets(self, dtype: Any) -> jax.Array:
        correction = log_q(self.expected, dtype)
        return -correction if self.biases is None else self.biases.astype(dtype) - correction


def sampled_softmax_loss(
    weights: ArrayLike,
    biases: ArrayLike | None,
    labels: ArrayLike,
    inputs: ArrayLike,
    sampled_values: Sequence[ArrayLike],
    *,
    remove_accidental_hits: bool = True,
) -> jax.Array:
    """Softmax cross-entropy over each example's labels and a sample of the classes.

    A class's logit is `inputs · weights[id] + biases[id] − log(expected count)`. It is for
    training: evaluate with the full softmax. The gradients of `weights` and `biases` are sparse.

    Args:
        weights: `[classes, width]`.
        biases: `[classes]`, or None.
        labels: `[...]`; or `[..., num_true]`, which share an example's target equally. -1 is
            padding. An example with no other label has a loss of 0, and no gradient.
        inputs: `[..., width]`.
        sampled_values: what a sampler of `tfl.sampling` returned for these labels.
        remove_accidental_hits: whether an example ignores samples that are among its labels.

    Returns:
        `[...]`, a loss for each example, in the dtype of `inputs`.

    >>> weights, inputs = jnp.zeros((100, 4)), jnp.ones((1, 4))
    >>> values = [7, 8, 9], [0.5], [0.5, 0.5, 0.5]  # 7 is the label, so three classes are left
    >>> loss = tfl.losses.sampled_softmax_loss(weights, None, [7], inputs, values)
    >>> round(jnp.exp(loss).item(), 4)
    3.0
    """
    operands = _operands(weights, biases, labels, inputs, sampled_values)
    return _loss(*operands, softmax_entropy, bool(remove_accidental_hits))


def nce_loss(
    weights: ArrayLike,
    biases: ArrayLike | None,
    labels: ArrayLike,
    inputs: ArrayLike,
    sampled_values: Sequence[ArrayLike],
    *,
    remove_accidental_hits: bool = False,
) -> jax.Array:
    """Noise-contrastive estimation: logistic losses that tell the labels from the sample.

    Args:
        weights, biases, labels, inputs, sampled_values, remove_accidental_hits: as in
            `sampled_softmax_loss`, which has the same logits and sparse gradients.

    Returns:
        `[...]`, each example's sum over its labels and the sample, in the dtype of `inputs`.

    >>> weights, inputs = jnp.zeros((100, 4)), jnp.ones((1, 4))
    >>> loss = tfl.losses.nce_loss(weights, None, [7], inputs, ([8, 9], [1.0], [1.0, 1.0]))
    >>> round(jnp.exp(loss).item(), 4)  # three tosses of a fair coin
    8.0
    """
    operands = _operands(weights, biases, labels, inputs, sampled_values)
    return _loss(*operands, sigmoid_entropy, bool(remove_accidental_hits))


def _operands(
    weights: Any, biases: Any, labels: Any, inputs: Any, sampled_values: Any
) -> tuple[jax.Array, _Classes, _Classes]:
    labels, inputs, sampled_values = as_values((labels, inputs, sampled_values))
    if not isinstance(sampled_values, tuple | list) or len(sampled_values) != 3:
        raise TypeError(
            "sampled_values must be (sampled_candidates, true_expected_count, "
            "sampled_expected_count). Get them from a sampler, such as tfl.sampling.log_uniform."
        )
    weights, biases = _checked_tables(weights, biases)
    check_real(inputs := jnp.asarray(inputs), "inputs")
    if inputs.shape[-1:] != weights.shape[1:]:
        raise ValueError(
            f"inputs must be [..., {weights.shape[1]}], as wide as weights, got {inputs.shape}. "
            "weights is [classes, width]: transpose a dense layer's kernel."
        )

    def checked(
        ids: Any, name: str, expected: Any, expected_name: str, padding_id: int | None
    ) -> tuple[jax.Array, jax.Array]:
        own, expected = as_ids(ids, name), as_chances(expected, expected_name)
        kernels.check_in_range(ids, name, weights.shape[0], padding_id)
        if expected.shape not in (own.shape, (*own.shape, 1)) and (
            (*expected.shape, 1) != own.shape
        ):
            raise ValueError(
                f"{expected_name} must have the shape of {name}, {own.shape}, got "
                f"{expected.shape}. Give the sampler and the loss the same labels."
            )
        if (host := concrete(ids)) is not None:
            check_chances(expected, expected_name, host.reshape(expected.shape) == padding_id)
        return own, expected

    def classes(ids: jax.Array, expected: jax.Array) -> _Classes:
        read = partial(embedding_lookup, ids=ids, padding_id=-1)
        return _Classes(ids, expected, read(weights), None if biases is None else read(biases))

    candidates, true_count, sampled_count = sampled_values
    labels, true_count = checked(labels, "labels", true_count, "true_expected_count", -1)
    candidates, sampled_count = checked(
        candidates, "sampled_candidates", sampled_count, "sampled_expected_count", None
    )
    batch, shape = inputs.shape[:-1], labels.shape
    if shape != batch and (shape[:-1] != batch or shape[-1] == 0):
        raise ValueError(
            f"labels must have an id for each input, shape {batch}, or one more axis with 1 or "
            f"more ids; got {shape}."
        )
    if candidates.ndim != 1 or candidates.size == 0:
        raise ValueError(
            f"sampled_candidates must be a vector of 1 or more ids, got shape {candidates.shape}. "
            "The batch shares them; use vmap to give each example its own."
        )
    candidates = _needed(candidates, labels, weights.shape[0])
    return inputs, classes(labels, true_count), classes(candidates, sampled_count)


@partial(jax.jit, static_argnames="height")
def _needed(candidates: jax.Array, labels: jax.Array, height: int) -> jax.Array:
    """A batch of nothing but padding reads no row, on which a lazy optimizer would step."""
    ids = kernels.pad_out_of_range(kernels.saturate_ids(candidates, height), height)  # still wrong
    return _padding_unless(~kernels.is_padding(labels, -1).all(), ids)


@jax.custom_batching.custom_vmap
def _padding_unless(is_needed: jax.Array, ids: jax.Array) -> jax.Array:
    return jnp.where(kernels.per_row(is_needed, ids), ids, -1)


@_padding_unless.def_vmap
def _padding_unless_any(
    size: int, batched: list[bool], is_needed: jax.Array, ids: jax.Array
) -> tuple[jax.Array, bool]:
    """A sample that the examples share stays shared, and is read once."""
    if not batched[1]:
        is_needed = is_needed.any(0)
    elif not batched[0]:
        is_needed = is_needed[None]
    return _padding_unless(is_needed, ids), batched[1]


def _checked_tables(weights: Any, biases: Any) -> tuple[Any, Any]:
    """A Variable stays one: reading it whole would make its gradient dense."""
    weights, biases = (
        jnp.asarray(x) if isinstance(x, list | tuple | float | int) else x
        for x in (weights, biases)
    )
    check_real(weights, "weights")
    if weights.ndim != 2:
        raise ValueError(
            f"weights must be one table, [classes, width], got shape {weights.shape}. In place of "
            "a list of shards, use tfl.distribute.shard_table."
        )
    if biases is not None:
        check_real(biases, "biases")
        if biases.shape != weights.shape[:1]:
            raise ValueError(
                f"biases must be None, or have a number for each row of weights, shape "
                f"{weights.shape[:1]}; got {biases.shape}."
            )
    return weights, biases


@partial(jax.jit, static_argnames=("entropy", "remove_hits"))
@promoting()
def _loss(
    inputs: jax.Array, true: _Classes, sampled: _Classes, entropy: Entropy, remove_hits: bool
) -> jax.Array:
    dtype = summing_dtype(inputs.dtype, true.weights.dtype)
    wide, batch = inputs.astype(dtype), inputs.shape[:-1]
    true, sampled = (x._replace(expected=x.expected.reshape(x.ids.shape)) for x in (true, sampled))
    sampled = jax.tree.map(kernels.unsplit, sampled)
    # XLA's CPU reduction is several times slower if its result ends in an axis of length 1.
    if true.ids.shape == (*batch, 1):
        true = jax.tree.map(lambda x: x.squeeze(len(batch)), true)
    sampled_rows, sampled_offsets = sampled.weights.astype(dtype), sampled.offsets(dtype)
    is_label, offsets = ~kernels.is_padding(true.ids, -1), true.offsets(dtype)

    def by_label(x: jax.Array) -> jax.Array:
        return x[..., None] if true.ids.shape == batch else x

    is_usable = is_label & is_finite(true.weights) & jnp.isfinite(offsets)
    is_sound = is_finite(sampled_rows) & jnp.isfinite(sampled_offsets)
    is_spoiled = by_label(is_label & ~is_usable).any(-1) | ~is_finite(wide) | ~is_sound.all()
    wide, counts = only(~is_spoiled, wide), by_label(is_label).sum(-1, dtype)

    own = wide if true.ids.shape == batch else wide[..., None, :]
    true_logits = by_label((own * only(is_usable, true.weights)).sum(-1) + only(is_usable, offsets))
    sampled_logits = jnp.inner(wide, only(is_sound, sampled_rows)) + only(is_sound, sampled_offsets)
    targets = by_label(is_label) / jnp.maximum(counts, 1)[..., None]
    hits = remove_hits and (by_label(true.ids)[..., None] == sampled.ids).any(-2)
    losses = entropy(true_logits, targets, sampled_logits, jnp.asarray(hits))
    return settled(losses, counts > 0, is_spoiled).astype(inputs.dtype)
