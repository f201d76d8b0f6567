"""Precision and recall over sets, of given ids or of the best-scored ones."""

from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._arrays import as_ids, as_int, check_not_negative, promoting
from ..kernels import best_ids
from ..ops._over_rows import in_mesh_of, over_rows
from . import _sets
from ._rows import IdMetric, check_has_rows, id_rows
from ._totals import MetricState


class _SetMetric(IdMetric):
    """The ids that are both predicted and targets, over the predicted ones or over the targets."""

    _IS_RECALL: ClassVar[bool] = False

    def __init__(
        self,
        *,
        name: str | None = None,
        default_weights: ArrayLike | None = None,
        label_id: int | None = None,
    ) -> None:
        super().__init__(name=name, default_weights=default_weights)
        if label_id is not None:
            label_id = as_int(label_id, "label_id")
            check_not_negative(label_id, "label_id")
            as_ids(label_id, "label_id")
        self.label_id = label_id

    def _terms(self, predictions: jax.Array, targets: jax.Array) -> list[jax.Array]:
        return _counts(predictions, targets, self._IS_RECALL, self.label_id)


class _OverScores(_SetMetric):
    def __init__(
        self,
        k: int,
        *,
        name: str | None = None,
        default_weights: ArrayLike | None = None,
        label_id: int | None = None,
    ) -> None:
        if (k := as_int(k, "k")) < 1:
            raise ValueError(f"k must be 1 or more, got {k}.")
        name = f"{self.name}_at_{k}" if name is None else name
        super().__init__(name=name, default_weights=default_weights, label_id=label_id)
        self.k = k

    def update(
        self,
        state: MetricState,
        predictions: ArrayLike,
        targets: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        exclude: ArrayLike | None = None,
    ) -> MetricState:
        """The state after one more batch, of which each row predicts its `k` best-scored ids.

        Args:
            state: from `init` or an earlier `update`.
            predictions: `[..., ids]` scores. Ties go to the lower id, and NaN ranks as -inf.
            targets: `[..., t]` ids, or `[...]` for one per row. Negative ids are padding.
            weights: a scalar, or one for each row. They multiply the default weights.
            exclude: ids that are never predicted, such as those seen in training; like `targets`.
        """
        scores = check_has_rows(jnp.asarray(predictions), "predictions")
        if not any(jnp.issubdtype(scores.dtype, kind) for kind in (jnp.floating, jnp.integer)):
            raise TypeError(f"predictions must be real scores, got {scores.dtype}.")
        if scores.shape[-1] < self.k:
            raise ValueError(
                f"k is {self.k}, but predictions scores only {scores.shape[-1]} ids. Lower k."
            )
        excluded = None if exclude is None else id_rows(exclude, "exclude", scores.shape[:-1])
        with in_mesh_of(scores):
            ids = _top_ids(scores, self.k, excluded)
        targets = id_rows(targets, "targets", scores.shape[:-1])
        return self._add(state, self._terms(ids, targets), weights)


class GroupedPrecision(_SetMetric):
    """`Σ weight · |predictions ∩ targets| / Σ weight · |predictions|`, summed over rows.

    Args:
        name: what a `StreamingMetric` calls it; by default the class's name, in snake case.
        default_weights: a scalar or one for each row, applied to every batch.
        label_id: if given, only this id counts.

    >>> metric = tfl.metrics.GroupedPrecision()
    >>> state = metric.update(metric.init(), [[1, 2], [3, 4]], [[2, -1], [3, 4]])
    >>> metric.compute(state).item()
    0.75
    """

    name = "grouped_precision"


class GroupedRecall(_SetMetric):
    """`Σ weight · |predictions ∩ targets| / Σ weight · |targets|`, summed over rows.

    Args:
        name, default_weights, label_id: as in `GroupedPrecision`.

    >>> tfl.metrics.GroupedRecall()([[1, 2]], [[2, 5, 6, 7]]).item()
    0.25
    """

    name, _IS_RECALL = "grouped_recall", True


class PrecisionAtK(_OverScores):
    """`GroupedPrecision` of the `k` best-scored ids of each row.

    Args:
        k: how many ids each row predicts.
        name, default_weights, label_id: as in `GroupedPrecision`.

    >>> tfl.metrics.PrecisionAtK(2)([[0.9, 0.1, 0.5, 0.7]], [[2]], exclude=[[0]]).item()
    0.5
    """

    name = "precision"


class RecallAtK(_OverScores):
    """`GroupedRecall` of the `k` best-scored ids of each row.

    Args:
        k: how many ids each row predicts.
        name, default_weights, label_id: as in `GroupedPrecision`.

    >>> tfl.metrics.RecallAtK(2)([[0.9, 0.1, 0.5, 0.7]], [[0, 1]]).item()
    0.5
    """

    name, _IS_RECALL = "recall", True


@partial(jax.jit, static_argnames="k")
@promoting()
def _top_ids(scores: jax.Array, k: int, exclude: jax.Array | None) -> jax.Array:
    return over_rows(lambda scores, exclude: best_ids(scores, k, exclude), (scores, exclude))


@partial(jax.jit, static_argnames=("is_recall", "label_id"))
@promoting()
def _counts(
    predictions: jax.Array, targets: jax.Array, is_recall: bool, label_id: int | None
) -> list[jax.Array]:
    """For each row, the hits and the ids that they are out of."""
    if label_id is not None:
        predicted, wanted = (predictions == label_id).any(-1), (targets == label_id).any(-1)
        return [predicted & wanted, wanted if is_recall else predicted]
    return over_rows(
        lambda a, b: [_sets.count_shared(a, b), _sets.count_distinct(b if is_recall else a)],
        (predictions, targets),
    )
