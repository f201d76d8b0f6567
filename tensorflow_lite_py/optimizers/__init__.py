"""optax transforms that take row-sparse gradients."""

from tensorflow_lite_py.optimizers._adagrad import SparseAdagradState, sparse_adagrad
from tensorflow_lite_py.optimizers._apply_adagrad import sparse_apply_adagrad
from tensorflow_lite_py.optimizers._clipping import (
    clip_by_average_norm,
    clip_by_global_norm,
    clip_by_norm,
    clip_by_value,
)
from tensorflow_lite_py.optimizers._lazy import lazy
from tensorflow_lite_py.optimizers._sparse import sparse

__all__ = [
    "SparseAdagradState",
    "clip_by_average_norm",
    "clip_by_global_norm",
    "clip_by_norm",
    "clip_by_value",
    "lazy",
    "sparse",
    "sparse_adagrad",
    "sparse_apply_adagrad",
]
