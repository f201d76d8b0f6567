"""The area under the ROC curve, from a histogram of probabilities."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._arrays import check_not_negative, concrete, promoting
from ..kernels import unsplit
from . import _histogram
from ._histogram import Histogram as AUCState
from ._metric import product_of, refusing_batches, weight_factors
from ._rows import as_reals

_BAD_PROBABILITY = (
    "probabilities must be from 0 to 1, got {}. Pass logits through jax.nn.sigmoid, and give "
    "padding a weight of 0."
)
_BAD_LABEL = (
    "labels must be 0 or 1, got {}. Pass a comparison such as labels > 0, and give padding a "
    "weight of 0."
)


class AUC:
    """The chance that a positive example has a higher probability than a negative one.

    That is the area under the ROC curve. The state is a histogram whose buckets narrow towards 0
    and towards 1, so there are no thresholds to choose. A pair in one bucket is a tie, and counts
    as half.

    | Distance to the nearer of 0 and 1 | A bucket's width, as a share of that distance |
    |---|---|
    | Above 0.002 | At most 0.1% |
    | Down to 3e-8 | 0.4% |
    | Down to 1e-38 | 3% |

    A model whose outputs all fall in a few buckets, such as 0.5 ± 0.0001, reads nearer to 0.5 than
    it should. Float64 probabilities near 1 stay apart even without x64, unless your own `jit`
    rounds them first.

    Args:
        name: what a `StreamingMetric` calls it.
        default_weights: a scalar or one for each example, applied to every batch.

    >>> metric = tfl.metrics.AUC()
    >>> state = metric.update(metric.init(), [1e-9, 4e-9, 3e-9, 8e-9], [0, 0, 1, 1])
    >>> metric.compute(state).item()
    0.75
    """

    def __init__(self, *, name: str = "auc", default_weights: ArrayLike | None = None) -> None:
        if default_weights is not None:
            check_not_negative(default_weights, "default_weights")
        self.name, self.weights = name, default_weights

    def __call__(
        self, probabilities: ArrayLike, labels: ArrayLike, weights: ArrayLike | None = None
    ) -> jax.Array:
        """The value for one batch."""
        return self.compute(self.update(self.init(), probabilities, labels, weights))

    def init(self) -> AUCState:
        """The state in which nothing has been counted."""
        return _histogram.empty()

    def update(
        self,
        state: AUCState,
        probabilities: ArrayLike,
        labels: ArrayLike,
        weights: ArrayLike | None = None,
    ) -> AUCState:
        """Counts one more batch. A wrong probability or label raises, or if traced gives NaN.

        Args:
            state: from `init` or an earlier `update`.
            probabilities: from 0 to 1, of any shape.
            labels: 0 or 1, one for each probability. A last axis of size 1 is dropped from either.
            weights: a scalar, or one for each probability. They multiply the default weights.
                An example of weight 0 is padding, and may hold anything.

        Returns:
            The new state.
        """
        given, marks = _examples(probabilities, "probabilities"), _examples(labels, "labels")
        if given.shape != marks.shape:
            raise ValueError(
                f"labels must have the shape of probabilities, {np.shape(probabilities)}; got "
                f"{np.shape(labels)}. Of a two-class softmax, pass only the second column."
            )
        factors = weight_factors(self.weights, weights, given.shape)
        _check(given, marks, factors)
        if isinstance(given, np.ndarray) and given.dtype == np.float64:
            # Before JAX narrows them to float32, which would round those near 1 together.
            is_high = given > 0.5
            return _add(state, np.where(is_high, 1 - given, given), is_high, marks, factors)
        return _add(state, given, False, marks, factors)

    @refusing_batches
    def compute(self, state: AUCState) -> jax.Array:
        """The metric's value, or 0 until both labels have been counted."""
        return _area(state)

    def reset(self, state: AUCState) -> AUCState:
        """The empty state, on the same devices as `state`."""
        return jax.tree.map(jnp.zeros_like, state)

    def merge(self, a: AUCState, b: AUCState) -> AUCState:
        """Combines two states into one that counts the batches of both."""
        return _histogram.add(a, b)


def _examples(value: ArrayLike, name: str) -> Any:
    """What is on the host stays there. A model's `[batch, 1]` is taken for `[batch]`."""
    checked = as_reals(value, name)
    host = None if isinstance(value, jax.Array) else concrete(value)
    array = checked if host is None else host
    return array[..., 0] if array.ndim > 1 and array.shape[-1] == 1 else array


def _is_probability(x: Any) -> Any:
    return (x >= 0) & (x <= 1)


def _is_label(x: Any) -> Any:
    return (x == 0) | (x == 1)


def _check(probabilities: Any, labels: Any, factors: list[jax.Array]) -> None:
    weights = [concrete(x) for x in factors]
    if any(x is None for x in weights):
        return  # any example may be padding
    for values, is_valid, message in (
        (probabilities, _is_probability, _BAD_PROBABILITY),
        (labels, _is_label, _BAD_LABEL),
    ):
        if (host := concrete(values)) is not None:
            with np.errstate(invalid="ignore"):  # bfloat16 warns of a NaN
                wrong = ~is_valid(host)
            for factor in weights:
                wrong = wrong & (factor != 0)
            if wrong.any():
                raise ValueError(message.format(host[wrong].flat[0]))


@jax.jit
@promoting()
def _add(
    state: AUCState,
    probabilities: jax.Array,
    is_flipped: jax.Array,
    labels: jax.Array,
    factors: list[jax.Array],
) -> AUCState:
    """Where `is_flipped`, `probabilities` holds the complement."""
    probabilities = probabilities.astype(jnp.result_type(float))
    weights = product_of(factors, labels.shape)
    is_valid = _is_probability(probabilities) & _is_label(labels)
    weights = jnp.where(is_valid | (weights == 0), weights, jnp.nan)
    is_high = probabilities > 0.5
    distances = jnp.where(is_high, 1 - probabilities, probabilities)
    buckets = _histogram.bucket_of(distances, is_high | is_flipped)
    examples = (unsplit(x).ravel() for x in (buckets, labels == 1, weights))
    return _histogram.add(state, _histogram.of_batch(*examples))


@jax.jit
@promoting()
def _area(state: AUCState) -> jax.Array:
    weights = _histogram.values(state)
    totals = weights.sum(1, keepdims=True)
    negatives, positives = weights / jnp.where(totals == 0, 1, totals)  # no product can overflow
    return jnp.minimum((positives * (negatives.cumsum() - negatives / 2)).sum(), 1)
