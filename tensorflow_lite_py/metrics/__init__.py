"""Metrics of sets, rankings and probabilities, as functional states."""

from ._auc import AUC
from ._grouped import GroupedPrecision, GroupedRecall, PrecisionAtK, RecallAtK
from ._mean import Mean
from ._ranking import MRR, NDCG, MeanAveragePrecision

__all__ = [
    "AUC",
    "MRR",
    "NDCG",
    "GroupedPrecision",
    "GroupedRecall",
    "Mean",
    "MeanAveragePrecision",
    "PrecisionAtK",
    "RecallAtK",
]
