"""Metrics of sets, rankings and probabilities, as functional states."""

from ._auc import AUC
from ._grouped import GroupedPrecision, GroupedRecall, PrecisionAtK, RecallAtK
from ._histogram import AUCState
from ._mean import Mean
from ._ranking import MRR, NDCG, MeanAveragePrecision
from ._totals import MetricState

__all__ = [
    "AUC",
    "MRR",
    "NDCG",
    "AUCState",
    "GroupedPrecision",
    "GroupedRecall",
    "Mean",
    "MeanAveragePrecision",
    "MetricState",
    "PrecisionAtK",
    "RecallAtK",
]
