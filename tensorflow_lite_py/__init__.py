"""Row-sparse gradients and TensorFlow's other training pieces, for JAX."""

from tensorflow_lite_py import _optional, distribute, metrics, optimizers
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

try:
    from tensorflow_lite_py.eager._checkpoint import restore_checkpoint, save_checkpoint
    from tensorflow_lite_py.eager._checkpoint_folders import latest_checkpoint
    from tensorflow_lite_py.eager._function import function
    from tensorflow_lite_py.eager._get_variable import get_variable
    from tensorflow_lite_py.eager._optimizer import Optimizer
    from tensorflow_lite_py.eager._scopes import Reuse, VariableGetter, variable_scope
    from tensorflow_lite_py.eager._store import VariableStore
    from tensorflow_lite_py.eager._streaming_metric import StreamingMetric
    from tensorflow_lite_py.eager._tape import GradientTape
    from tensorflow_lite_py.eager._variable import Variable
except _optional.MISSING_HOOKS as _error:
    _optional.without_eager_mode(globals(), _error)

__all__ = [
    "GradientTape",
    "IndexedSlices",
    "Optimizer",
    "Reuse",
    "StreamingMetric",
    "Variable",
    "VariableGetter",
    "VariableStore",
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
    "function",
    "get_variable",
    "global_norm",
    "grad",
    "latest_checkpoint",
    "metrics",
    "optimizers",
    "restore_checkpoint",
    "row_sparse",
    "save_checkpoint",
    "sparse_apply_adagrad",
    "value_and_grad",
    "variable_scope",
]
