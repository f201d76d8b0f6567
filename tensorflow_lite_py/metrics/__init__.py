"""Precision and recall over sets of ids, as functional metric states."""

from ._grouped import GroupedPrecision, GroupedRecall, PrecisionAtK, RecallAtK

__all__ = ["GroupedPrecision", "GroupedRecall", "PrecisionAtK", "RecallAtK"]
