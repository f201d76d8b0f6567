"""Row-sparse gradients and TensorFlow's other training pieces, for JAX."""

import sys

from . import _optional, _pickles, distribute, losses, metrics, optimizers, sampling
from .autodiff._grad import grad, value_and_grad
from .autodiff._row_sparse import row_sparse
from .autodiff.explain import ExplainReport, TableReport, explain
from .ops._clip_by_norm import clip_by_average_norm, clip_by_global_norm, clip_by_norm, global_norm
from .ops._clip_by_value import clip_by_value, clip_by_value_gradient
from .ops._pooling import FractionalPool, fractional_avg_pool, fractional_max_pool
from .ops._top_k import top_k
from .optimizers import sparse_apply_adagrad
from .sparse._indexed_slices import IndexedSlices
from .sparse._keys import hash_ids, id_keys, jagged_keys
from .sparse._lookup import embedding_bag, embedding_lookup
from .sparse._quantized import QuantizedTable, quantize_table
from .sparse._reset import reset_rows
from .sparse._vocabulary import Vocabulary, VocabularyState
from .stores._row_store import RowStore, RowStoreContents

try:
    from .eager._get_variable import get_variable
    from .eager._keras_variables import keras_variables
    from .eager._optimizer import Optimizer
    from .eager._scopes import Reuse, VariableGetter, variable_scope
    from .eager._store import VariableStore
    from .eager._streaming_metric import StreamingMetric
    from .eager.checkpoints._checkpoint import restore_checkpoint, save_checkpoint
    from .eager.checkpoints._folders import latest_checkpoint
    from .eager.tape._tape import GradientTape
    from .eager.variables._function import Function, function
    from .eager.variables._variable import Variable
except _optional.MISSING_HOOKS as _error:
    _optional.without_eager_mode(globals(), _error)

__version__ = "0.1.0"

__all__ = [
    "ExplainReport",
    "FractionalPool",
    "Function",
    "GradientTape",
    "IndexedSlices",
    "Optimizer",
    "QuantizedTable",
    "Reuse",
    "RowStore",
    "RowStoreContents",
    "StreamingMetric",
    "TableReport",
    "Variable",
    "VariableGetter",
    "VariableStore",
    "Vocabulary",
    "VocabularyState",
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
    "hash_ids",
    "id_keys",
    "jagged_keys",
    "keras_variables",
    "latest_checkpoint",
    "losses",
    "metrics",
    "optimizers",
    "quantize_table",
    "reset_rows",
    "restore_checkpoint",
    "row_sparse",
    "sampling",
    "save_checkpoint",
    "sparse_apply_adagrad",
    "top_k",
    "value_and_grad",
    "variable_scope",
]

_pickles.publish(sys.modules[__name__], distribute, losses, metrics, optimizers, sampling)
