"""Losses over many classes that score only a sample of them."""

from ._in_batch import in_batch_softmax_loss
from ._sampled import nce_loss, sampled_softmax_loss

__all__ = ["in_batch_softmax_loss", "nce_loss", "sampled_softmax_loss"]
