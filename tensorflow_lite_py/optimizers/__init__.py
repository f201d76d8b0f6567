"""optax transforms that take row-sparse gradients."""

from ._adagrad import SparseAdagradState, sparse_adagrad
from ._apply_adagrad import sparse_apply_adagrad
from ._clipping import clip_by_average_norm, clip_by_global_norm, clip_by_norm, clip_by_value
from ._ftrl import FtrlState, ftrl
from ._lazy import lazy
from ._rounding import KeyedRoundingState, StochasticRoundingState, stochastic_rounding
from ._sparse import sparse

__all__ = [
    "FtrlState",
    "KeyedRoundingState",
    "SparseAdagradState",
    "StochasticRoundingState",
    "clip_by_average_norm",
    "clip_by_global_norm",
    "clip_by_norm",
    "clip_by_value",
    "ftrl",
    "lazy",
    "sparse",
    "sparse_adagrad",
    "sparse_apply_adagrad",
    "stochastic_rounding",
]
