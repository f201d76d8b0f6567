"""The row operations, as named primitives.

Each has a plain JAX form, which defines it. `_lowering.py` alone picks a faster one, so no code
that uses them needs to know the platform.
"""

from tensorflow_lite_py.kernels._fusion import fuse
from tensorflow_lite_py.kernels._ids import (
    MAX_HEIGHT,
    check_in_range,
    is_padding,
    lookup_ids,
    pad_out_of_range,
    per_row,
    saturate_ids,
    usable,
)
from tensorflow_lite_py.kernels._launch import launch_p, with_operands
from tensorflow_lite_py.kernels._lookups import (
    look_up,
    look_up_p,
    spread_bags_p,
    sum_bags,
    sum_bags_p,
)
from tensorflow_lite_py.kernels._lowering import describe, writes_whole_table
from tensorflow_lite_py.kernels._merge import (
    Term,
    group_ids,
    joined_values,
    merge,
    read_sums,
    sum_rows,
)
from tensorflow_lite_py.kernels._primitive import trace_form
from tensorflow_lite_py.kernels._rows import (
    add_rows,
    add_rows_p,
    set_rows,
    set_rows_p,
    take_rows,
    take_rows_p,
    zero_padding,
)
from tensorflow_lite_py.kernels._sharding import (
    explicit_sharding,
    gather_across,
    on_mesh,
    replicated,
    unsplit,
)
from tensorflow_lite_py.kernels._squares import add_up, sum_squares, sum_squares_p
from tensorflow_lite_py.kernels._touched import mark_untouched, on_touched_p
from tensorflow_lite_py.kernels._xla import ordered_after

__all__ = [
    "MAX_HEIGHT",
    "Term",
    "add_rows",
    "add_rows_p",
    "add_up",
    "check_in_range",
    "describe",
    "explicit_sharding",
    "fuse",
    "gather_across",
    "group_ids",
    "is_padding",
    "joined_values",
    "launch_p",
    "look_up",
    "look_up_p",
    "lookup_ids",
    "mark_untouched",
    "merge",
    "on_mesh",
    "on_touched_p",
    "ordered_after",
    "pad_out_of_range",
    "per_row",
    "read_sums",
    "replicated",
    "saturate_ids",
    "set_rows",
    "set_rows_p",
    "spread_bags_p",
    "sum_bags",
    "sum_bags_p",
    "sum_rows",
    "sum_squares",
    "sum_squares_p",
    "take_rows",
    "take_rows_p",
    "trace_form",
    "unsplit",
    "usable",
    "with_operands",
    "writes_whole_table",
    "zero_padding",
]
