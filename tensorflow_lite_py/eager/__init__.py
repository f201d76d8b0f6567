"""Eager mode: mutable Variables, the gradient tape, and compilation of code that uses them."""

from . import _in_place_adagrad  # noqa: F401  (registers itself)
