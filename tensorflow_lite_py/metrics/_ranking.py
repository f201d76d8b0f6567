"""Metrics of a ranked list of ids against a set of targets."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from .._arrays import promoting
from ..ops._over_rows import over_rows
from . import _sets
from ._rows import IdMetric

# From each place's hit and rank, and each row's count of targets, to each row's value.
RowValue = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


class _RankingMetric(IdMetric):
    """The mean of `_row_value` over the rows that have a target."""

    _row_value: RowValue

    def _terms(self, predictions: jax.Array, targets: jax.Array) -> list[jax.Array]:
        return _terms(predictions, targets, self._row_value)


class NDCG(_RankingMetric):
    """Normalised discounted cumulative gain at `k`, the width of the predictions.

    A hit gains `1 / log2(1 + rank)`. A row's gains are divided by the most that `k` ids could gain.

    Args:
        name: what a `StreamingMetric` calls it; by default the class's name, in snake case.
        default_weights: a scalar or one for each row, applied to every batch.

    >>> round(tfl.metrics.NDCG()([[7, 8, 9]], [[9]]).item(), 3)
    0.5
    """

    name = "ndcg"

    @staticmethod
    def _row_value(hits: jax.Array, ranks: jax.Array, wanted: jax.Array) -> jax.Array:
        ideal_ranks = jnp.arange(1, max(hits.shape[1], 1) + 1, dtype=ranks.dtype)
        return _gain(hits, ranks) / _gain(ideal_ranks <= wanted[:, None], ideal_ranks)


class MRR(_RankingMetric):
    """Mean reciprocal rank: `1 / rank` of a row's first hit, or 0 if it has none.

    Args:
        name, default_weights: as in `NDCG`.

    >>> tfl.metrics.MRR()([[7, 8], [7, 8]], [8, 9]).item()
    0.25
    """

    name = "mrr"

    @staticmethod
    def _row_value(hits: jax.Array, ranks: jax.Array, wanted: jax.Array) -> jax.Array:
        return (hits / ranks).max(1, initial=0)


class MeanAveragePrecision(_RankingMetric):
    """The precision at each hit, summed and divided by the row's number of targets.

    It divides by all of the targets, as Rax does, and not by `min(k, targets)`.

    Args:
        name, default_weights: as in `NDCG`.

    >>> tfl.metrics.MeanAveragePrecision()([[7, 8, 9, 10]], [[7, 10]]).item()
    0.75
    """

    name = "mean_average_precision"

    @staticmethod
    def _row_value(hits: jax.Array, ranks: jax.Array, wanted: jax.Array) -> jax.Array:
        return (hits * hits.cumsum(1) / ranks).sum(1) / wanted


def _gain(hits: jax.Array, ranks: jax.Array) -> jax.Array:
    return (hits / jnp.log2(1 + ranks)).sum(1)


@partial(jax.jit, static_argnames="row_value")
@promoting()
def _terms(predictions: jax.Array, targets: jax.Array, row_value: RowValue) -> list[jax.Array]:
    """For each row, its value and whether it counts."""

    def of_rows(ranked: jax.Array, targets: jax.Array) -> list[jax.Array]:
        hits, wanted = _sets.first_hits(ranked, targets), _sets.count_distinct(targets)
        ranks = jnp.maximum((ranked >= 0).cumsum(1), 1).astype(jnp.result_type(float))
        return [row_value(hits, ranks, jnp.maximum(wanted, 1)), wanted > 0]

    return over_rows(of_rows, (predictions, targets))
