"""Candidate samplers, which draw the negatives for `tfl.losses`."""

from ._samplers import Unigram, log_uniform, uniform

__all__ = ["Unigram", "log_uniform", "uniform"]
