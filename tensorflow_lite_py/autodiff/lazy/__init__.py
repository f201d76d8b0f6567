"""Writes the masks of `keep` and `touched` into a step's jaxpr, before the pass sees it."""

from ._masking import with_masks
