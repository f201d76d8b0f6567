"""Training on many devices: reductions over replicas, and tables split by rows."""

from .. import _optional
from ._reduction import Reduction, all_reduce
from ._tables import interleave_ids, padded_rows, shard_table

try:
    from ._getters import (
        MirroredVariableGetter,
        ReductionVariableGetter,
        ReplicaLocalVariableGetter,
    )
    from ._strategy import MirroredStrategy
except _optional.MISSING_HOOKS as _error:
    _optional.without_eager_mode(globals(), _error)

__all__ = [
    "MirroredStrategy",
    "MirroredVariableGetter",
    "Reduction",
    "ReductionVariableGetter",
    "ReplicaLocalVariableGetter",
    "all_reduce",
    "interleave_ids",
    "padded_rows",
    "shard_table",
]
