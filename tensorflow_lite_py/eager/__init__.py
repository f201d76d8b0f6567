"""Eager mode: mutable Variables, the gradient tape, and compilation of code that uses them."""

from tensorflow_lite_py.eager import _apply_adagrad  # noqa: F401  (registers Variables with the op)
