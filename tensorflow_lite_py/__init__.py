"""Row-sparse gradients and TensorFlow's other training pieces, for JAX."""

from tensorflow_lite_py import distribute, metrics, optimizers
from tensorflow_lite_py.autodiff._explain import explain
from tensorflow_lite_py.autodiff._grad import grad, value_and_grad
from tensorflow_lite_py.autodiff._row_sparse import row_sparse
from tensorflow_lite_py.ops._clip_by_norm import (
    clip_by_average_norm,
    clip_by_global_norm,
    clip_by_norm,
    global_norm,
)
from tensorflow_lite_py.ops._clip_by_value import clip_by_value, clip_by_value_gradient
from tensorflow_lite_py.ops._pooling import fractional_avg_pool, fractional_max_pool
from tensorflow_lite_py.optimizers import sparse_apply_adagrad
from tensorflow_lite_py.sparse._indexed_slices import IndexedSlices
from tensorflow_lite_py.sparse._lookup import embedding_bag, embedding_lookup

__all__ = [
    "IndexedSlices",
    "clip_by_average_norm",
    "clip_by_global_norm",
    "clip_by_norm",
    "clip_by_value",
    "clip_by_value_gradient",
    "distribute",
    "embedding_bag",
    "embedding_lookup",
    "explain",
    "fractional_avg_pool",
    "fractional_max_pool",
    "global_norm",
    "grad",
    "metrics",
    "optimizers",
    "row_sparse",
    "sparse_apply_adagrad",
    "value_and_grad",
]
