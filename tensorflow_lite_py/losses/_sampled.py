"""Sampled softmax and NCE, which read only the rows of the labels and of a sample."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .. import kernels
from .._arrays import as_ids, as_values, promoting, summing_dtype
from ..sparse._lookup import embedding_lookup
from ._logits import as_chances, check_real, log_q, sigmoid_entropy, softmax_entropy

Entropy = Callable[[jax.Array, jax.Array, jax.Array | None], jax.Array]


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
        labels: `[...]`; or `[..., num_true]`, which share an example's target equally.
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

    The logits are those of `sampled_softmax_loss`, and the gradients are sparse too.

    Args:
        weights: `[classes, width]`.
        biases: `[classes]`, or None.
        labels: `[...]`; or `[..., num_true]`, each with a target of `1 / num_true`.
        inputs: `[..., width]`.
        sampled_values: what a sampler of `tfl.sampling` returned for these labels.
        remove_accidental_hits: whether an example ignores samples that are among its labels.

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

    def classes(ids: Any, name: str, expected: Any, expected_name: str) -> _Classes:
        checked, expected = as_ids(ids, name), as_chances(expected, expected_name)
        kernels.check_in_range(ids, name, weights.shape[0])
        if expected.shape not in (checked.shape, (*checked.shape, 1)) and (
            (*expected.shape, 1) != checked.shape
        ):
            raise ValueError(
                f"{expected_name} must have the shape of {name}, {checked.shape}, got "
                f"{expected.shape}. Give the sampler and the loss the same labels."
            )
        own_biases = None if biases is None else embedding_lookup(biases, checked)
        return _Classes(checked, expected, embedding_lookup(weights, checked), own_biases)

    candidates, true_count, sampled_count = sampled_values
    true = classes(labels, "labels", true_count, "true_expected_count")
    sampled = classes(candidates, "sampled_candidates", sampled_count, "sampled_expected_count")
    batch, shape = inputs.shape[:-1], true.ids.shape
    if shape != batch and (shape[:-1] != batch or shape[-1] == 0):
        raise ValueError(
            f"labels must have an id for each input, shape {batch}, or one more axis with 1 or "
            f"more ids; got {shape}."
        )
    if sampled.ids.ndim != 1 or sampled.ids.size == 0:
        raise ValueError(
            f"sampled_candidates must be a vector of 1 or more ids, got shape {sampled.ids.shape}. "
            "The batch shares them; use vmap to give each example its own."
        )
    return inputs, true, sampled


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
    if true.ids.shape == batch:
        true_ids = true.ids[..., None]
        true_logits = ((wide * true.weights).sum(-1) + true.offsets(dtype))[..., None]
    else:
        true_ids = true.ids
        true_logits = (wide[..., None, :] * true.weights).sum(-1) + true.offsets(dtype)
    sampled_logits = jnp.inner(wide, sampled.weights.astype(dtype)) + sampled.offsets(dtype)
    hits = (true_ids[..., None] == sampled.ids).any(-2) if remove_hits else None
    return entropy(true_logits, sampled_logits, hits).astype(inputs.dtype)
