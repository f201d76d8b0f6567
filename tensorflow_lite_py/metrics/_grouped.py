"""The metrics: one calling convention, two denominators, and ids or scores as input."""

import math
import operator
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from tensorflow_lite_py._arrays import as_ids, broadcasts_to, check_not_negative, promoting
from tensorflow_lite_py.metrics import _sets, _totals
from tensorflow_lite_py.metrics._totals import Totals


class _SetMetric:
    """Hits over a count, both pooled over rows. A metric object holds only its settings."""

    _counts_targets: ClassVar[bool]

    def __init__(self, name: str, default_weights: ArrayLike | None, label_id: int | None) -> None:
        if default_weights is not None:
            check_not_negative(default_weights, "default_weights")
        if label_id is not None:
            label_id = operator.index(label_id)
            check_not_negative(label_id, "label_id")
            as_ids(label_id, "label_id")
        self.name, self.weights, self.label_id = name, default_weights, label_id

    def init(self) -> Totals:
        """The state in which nothing has been counted."""
        return _totals.empty()

    def compute(self, state: Totals) -> jax.Array:
        """The metric's value, or 0 if nothing has been counted."""
        return _totals.ratio(state)

    def reset(self, state: Totals) -> Totals:
        return jax.tree.map(jnp.zeros_like, state)

    def merge(self, a: Totals, b: Totals) -> Totals:
        """The state that has seen the batches of both."""
        return _totals.add(a, b)

    def _add_batch(
        self, state: Totals, predictions: jax.Array, targets: Any, weights: Any
    ) -> Totals:
        rows = predictions.shape[:-1]
        factors = [
            _row_weights(given, name, rows)
            for name, given in (("default_weights", self.weights), ("weights", weights))
            if given is not None
        ]
        targets = _id_rows(targets, "targets", rows)
        return _add_batch(state, predictions, targets, factors, self.label_id, self._counts_targets)


class _OverIds(_SetMetric):
    def update(
        self,
        state: Totals,
        predictions: ArrayLike,
        targets: ArrayLike,
        weights: ArrayLike | None = None,
    ) -> Totals:
        """Counts one more batch.

        Args:
            state: from `init` or an earlier `update`.
            predictions: `[..., p]` ids. Each row is a set, and negative ids are padding.
            targets: `[..., t]` ids likewise, or `[...]` for one target per row.
            weights: a scalar, or one for each row. They multiply the default weights.
        """
        predictions = _check_has_rows(as_ids(predictions, "predictions"), "predictions")
        return self._add_batch(state, predictions, targets, weights)

    def __call__(
        self, predictions: ArrayLike, targets: ArrayLike, weights: ArrayLike | None = None
    ) -> jax.Array:
        """The value for one batch."""
        return self.compute(self.update(self.init(), predictions, targets, weights))


class _OverScores(_SetMetric):
    def __init__(
        self,
        k: int,
        *,
        name: str | None = None,
        default_weights: ArrayLike | None = None,
        label_id: int | None = None,
    ) -> None:
        if (k := operator.index(k)) < 1:
            raise ValueError(f"k must be 1 or more, got {k}.")
        kind = "recall" if self._counts_targets else "precision"
        super().__init__(f"{kind}_at_{k}" if name is None else name, default_weights, label_id)
        self.k = k

    def update(
        self,
        state: Totals,
        predictions: ArrayLike,
        targets: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        exclude: ArrayLike | None = None,
    ) -> Totals:
        """Counts one more batch, predicting the `k` best-scored ids of each row.

        Args:
            state: from `init` or an earlier `update`.
            predictions: `[..., ids]` scores. Ties go to the lower id, and NaN ranks as -inf.
            targets: `[..., t]` ids, or `[...]` for one per row. Negative ids are padding.
            weights: a scalar, or one for each row. They multiply the default weights.
            exclude: ids that are never predicted, such as those seen in training; like `targets`.
        """
        scores = _check_has_rows(jnp.asarray(predictions), "predictions")
        if not any(jnp.issubdtype(scores.dtype, kind) for kind in (jnp.floating, jnp.integer)):
            raise TypeError(f"predictions must be real scores, got {scores.dtype}.")
        if scores.shape[-1] < self.k:
            raise ValueError(
                f"k is {self.k}, but predictions scores only {scores.shape[-1]} ids. Lower k."
            )
        excluded = None if exclude is None else _id_rows(exclude, "exclude", scores.shape[:-1])
        return self._add_batch(state, _top_ids(scores, self.k, excluded), targets, weights)

    def __call__(
        self,
        predictions: ArrayLike,
        targets: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        exclude: ArrayLike | None = None,
    ) -> jax.Array:
        """The value for one batch."""
        return self.compute(
            self.update(self.init(), predictions, targets, weights, exclude=exclude)
        )


class GroupedPrecision(_OverIds):
    """`Σ weight · |predictions ∩ targets| / Σ weight · |predictions|`, summed over rows.

    With `label_id`, only that id counts.

    >>> metric = tfl.metrics.GroupedPrecision()
    >>> state = metric.update(metric.init(), [[1, 2], [3, 4]], [[2, -1], [3, 4]])
    >>> metric.compute(state).item()
    0.75
    """

    _counts_targets = False

    def __init__(
        self,
        *,
        name: str = "grouped_precision",
        default_weights: ArrayLike | None = None,
        label_id: int | None = None,
    ) -> None:
        super().__init__(name, default_weights, label_id)


class GroupedRecall(_OverIds):
    """`Σ weight · |predictions ∩ targets| / Σ weight · |targets|`, summed over rows.

    >>> tfl.metrics.GroupedRecall()([[1, 2]], [[2, 5, 6, 7]]).item()
    0.25
    """

    _counts_targets = True

    def __init__(
        self,
        *,
        name: str = "grouped_recall",
        default_weights: ArrayLike | None = None,
        label_id: int | None = None,
    ) -> None:
        super().__init__(name, default_weights, label_id)


class PrecisionAtK(_OverScores):
    """`GroupedPrecision` of the `k` best-scored ids of each row.

    >>> tfl.metrics.PrecisionAtK(2)([[0.9, 0.1, 0.5, 0.7]], [[2]], exclude=[[0]]).item()
    0.5
    """

    _counts_targets = False


class RecallAtK(_OverScores):
    """`GroupedRecall` of the `k` best-scored ids of each row.

    >>> tfl.metrics.RecallAtK(2)([[0.9, 0.1, 0.5, 0.7]], [[0, 1]]).item()
    0.5
    """

    _counts_targets = True


def _check_has_rows(array: jax.Array, name: str) -> jax.Array:
    if array.ndim < 2:
        raise ValueError(
            f"{name} must be [rows, width], got shape {array.shape}. Use x[None] for one row, or "
            "x[:, None] for one id in each row."
        )
    return array


def _id_rows(value: Any, name: str, rows: tuple[int, ...]) -> jax.Array:
    ids = as_ids(value, name)
    if ids.shape == rows:
        return ids[..., None]
    if ids.shape[:-1] != rows:
        raise ValueError(
            f"{name} must have a row for each of predictions' rows, {rows}; got shape {ids.shape}."
        )
    return ids


def _row_weights(value: Any, name: str, rows: tuple[int, ...]) -> jax.Array:
    check_not_negative(value, name)
    weights = jnp.asarray(value)
    if weights.ndim == len(rows) + 1 and weights.shape[-1] == 1:
        weights = weights[..., 0]
    # Lower ranks would broadcast along the last row axis, which is rarely what was meant.
    if weights.ndim not in (0, len(rows)) or not broadcasts_to(weights.shape, rows):
        raise ValueError(
            f"{name} must be a scalar or one for each row, shape {rows}; got {np.shape(value)}."
        )
    return weights


def _flat(x: jax.Array) -> jax.Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@partial(jax.jit, static_argnames="k")
@promoting()
def _top_ids(scores: jax.Array, k: int, exclude: jax.Array | None) -> jax.Array:
    ids = _sets.top_ids(_flat(scores), k, None if exclude is None else _flat(exclude))
    return ids.reshape(*scores.shape[:-1], k)


@partial(jax.jit, static_argnames=("label_id", "counts_targets"))
@promoting()
def _add_batch(
    state: Totals,
    predictions: jax.Array,
    targets: jax.Array,
    weight_factors: list[jax.Array],
    label_id: int | None,
    counts_targets: bool,
) -> Totals:
    rows = predictions.shape[:-1]
    predictions, targets = _flat(predictions), _flat(targets)
    if label_id is None:
        hits = _sets.count_shared(predictions, targets)
        counted = _sets.count_distinct(targets if counts_targets else predictions)
    else:
        predicted, wanted = (predictions == label_id).any(1), (targets == label_id).any(1)
        hits, counted = predicted & wanted, wanted if counts_targets else predicted
    counts = jnp.stack([hits, counted]).astype(jnp.int32)
    if not weight_factors:
        return _totals.add(state, _totals.of_counts(counts.sum(1)))
    dtype = jnp.result_type(float)
    # A traced weight cannot raise, so a negative one spoils the value for all to see.
    weights = math.prod(jnp.where(w < 0, jnp.nan, w.astype(dtype)) for w in weight_factors)
    sums = (counts * jnp.broadcast_to(weights, rows).ravel()).sum(1)
    return _totals.add(state, _totals.of_weighted(sums))
