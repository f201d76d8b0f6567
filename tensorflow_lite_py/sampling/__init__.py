"""Candidate samplers, which draw the negatives for `tfl.losses`."""

from ._samplers import SampledValues, Unigram, log_uniform, uniform

__all__ = ["SampledValues", "Unigram", "log_uniform", "uniform"]
