"""Writes the masks of `kernels/_touched.py` into a step's jaxpr, before the pass sees it."""

from ._masking import with_masks
