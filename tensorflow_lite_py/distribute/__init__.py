"""Training on many devices: reductions over replicas, and tables split by rows."""

from tensorflow_lite_py.distribute._reduction import Reduction, all_reduce
from tensorflow_lite_py.distribute._tables import padded_rows, shard_table

__all__ = ["Reduction", "all_reduce", "padded_rows", "shard_table"]
