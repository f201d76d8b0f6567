"""The area under the ROC curve, from a histogram of scores."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._arrays import concrete, promoting
from ..kernels import unsplit
from . import _histogram, _scales
from ._histogram import AUCState
from ._metric import AnyMetric, product_of, weight_factors
from ._rows import as_reals

_BAD_PROBABILITY = (
    "probabilities must be from 0 to 1, got {}. For logits or other scores, use "
    "AUC(from_logits=True). Give padding a weight of 0."
)
_BAD_LOGIT = "logits must be numbers, got {}. Give padding a weight of 0."
_BAD_LABEL = (
    "labels must be 0 or 1, got {}. Pass a comparison such as labels > 0, and give padding a "
    "weight of 0."
)


class AUC(AnyMetric[AUCState]):
    """The chance that a positive example has a higher score than a negative one.

    That is the area under the ROC curve, in which a tie counts as half, to within 0.002. It is 0
    until both labels have been counted.

    Args:
        name: what a `StreamingMetric` calls it.
        default_weights: a scalar or one for each example, applied to every batch.
        from_logits: take logits, or any real scores, in place of probabilities. Prefer it to a
            sigmoid, which in float32 rounds every logit above 17 to 1.

    >>> metric = tfl.metrics.AUC()
    >>> state = metric.update(metric.init(), [1e-9, 4e-9, 3e-9, 8e-9], [0, 0, 1, 1])
    >>> metric.compute(state).item()
    0.75
    >>> tfl.metrics.AUC(from_logits=True)([21.0, 24.0, 23.0, 28.0], [0, 0, 1, 1]).item()
    0.75
    """

    from_logits = False  # what a pickle reads back that holds no such setting

    def __init__(
        self,
        *,
        name: str = "auc",
        default_weights: ArrayLike | None = None,
        from_logits: bool = False,
    ) -> None:
        super().__init__(name=name, default_weights=default_weights)
        self.from_logits = bool(from_logits)

    def init(self) -> AUCState:
        """The state in which nothing has been counted."""
        return _histogram.empty(_scale(self.from_logits))

    def update(
        self,
        state: AUCState,
        probabilities: ArrayLike,
        labels: ArrayLike,
        weights: ArrayLike | None = None,
    ) -> AUCState:
        """The state after one more batch. A wrong score or label raises, or if traced gives NaN.

        Args:
            state: from `init` or an earlier `update`.
            probabilities: from 0 to 1, or with `from_logits` any numbers; of any shape.
            labels: 0 or 1, one for each probability. A last axis of size 1 is dropped from either.
            weights: a scalar, or one for each probability. They multiply the default weights.
                An example of weight 0 is padding, and may hold anything.
        """
        given, marks = _examples(probabilities, "probabilities"), _examples(labels, "labels")
        if given.shape != marks.shape:
            raise ValueError(
                f"labels must have the shape of probabilities, {np.shape(probabilities)}; got "
                f"{np.shape(labels)}. Of a two-class softmax, pass only the second column."
            )
        factors = weight_factors(self.weights, weights, given.shape)
        _check(given, marks, factors, self.from_logits)
        is_flipped: Any = False
        if not self.from_logits and isinstance(given, np.ndarray) and given.dtype == np.float64:
            # Before JAX narrows them to float32, which would round those near 1 together.
            is_flipped = given > 0.5
            given = np.where(is_flipped, 1 - given, given)
        return _add(self._checked(state), given, is_flipped, marks, factors, self.from_logits)

    def merge(self, a: AUCState, b: AUCState) -> AUCState:
        """Combines two states into one that counts the batches of both."""
        return _histogram.add(self._checked(a), self._checked(b))

    def _compute(self, state: AUCState) -> jax.Array:
        return _histogram.area(self._checked(state))

    def _checked(self, state: AUCState) -> AUCState:
        if state.leading.shape[-1] != _scale(self.from_logits).buckets:
            raise ValueError(
                f"state was not made by an AUC with from_logits={self.from_logits}. Logits and "
                "probabilities cannot share a state: start again from init()."
            )
        return state


def _scale(from_logits: bool) -> _scales.Scale:
    return _scales.LOGITS if from_logits else _scales.PROBABILITIES


def _examples(value: ArrayLike, name: str) -> Any:
    """What is on the host stays there. A model's `[batch, 1]` is taken for `[batch]`."""
    checked = as_reals(value, name)
    host = None if isinstance(value, jax.Array) else concrete(value)
    array = checked if host is None else host
    return array[..., 0] if array.ndim > 1 and array.shape[-1] == 1 else array


def _is_score(x: Any, from_logits: bool) -> Any:
    return x == x if from_logits else (x >= 0) & (x <= 1)


def _is_label(x: Any) -> Any:
    return (x == 0) | (x == 1)


def _check(scores: Any, labels: Any, factors: list[jax.Array], from_logits: bool) -> None:
    weights = [concrete(x) for x in factors]
    if any(x is None for x in weights):
        return  # any example may be padding
    bad_score = _BAD_LOGIT if from_logits else _BAD_PROBABILITY
    for values, is_valid, message in (
        (scores, partial(_is_score, from_logits=from_logits), bad_score),
        (labels, _is_label, _BAD_LABEL),
    ):
        if (host := concrete(values)) is not None:
            with np.errstate(invalid="ignore"):  # bfloat16 warns of a NaN
                wrong = ~is_valid(host)
            for factor in weights:
                wrong = wrong & (factor != 0)
            if wrong.any():
                raise ValueError(message.format(host[wrong].flat[0]))


@partial(jax.jit, static_argnames="from_logits")
@promoting()
def _add(
    state: AUCState,
    scores: jax.Array,
    is_flipped: jax.Array,
    labels: jax.Array,
    factors: list[jax.Array],
    from_logits: bool,
) -> AUCState:
    scores = scores.astype(jnp.result_type(float))
    weights = product_of(factors, labels.shape)
    is_valid = _is_score(scores, from_logits) & _is_label(labels)
    weights = jnp.where(is_valid | (weights == 0), weights, jnp.nan)
    if from_logits:
        buckets, places = _scales.locate_logits(scores)
    else:
        buckets, places = _scales.locate_probabilities(scores, is_flipped)
    examples = (unsplit(x).ravel() for x in (buckets, places, labels == 1, weights))
    return _histogram.add(state, _histogram.of_batch(_scale(from_logits), *examples))
