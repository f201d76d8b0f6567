"""The row operations, as named primitives.

Each has a plain JAX form, which defines it. `_lowering.py` alone picks a faster one, so no code
that uses them needs to know the platform.
"""

from ._fusion import fuse, run_fused
from ._hazards import needed_after_writes
from ._ids import (
    MAX_HEIGHT,
    check_in_range,
    in_range,
    in_shard,
    is_padding,
    lookup_ids,
    pad_out_of_range,
    per_row,
    saturate_ids,
    usable,
)
from ._launch import launch_p, with_operands
from ._lookups import bags_of, look_up, look_up_p, spread_bags_p, sum_bags, sum_bags_p
from ._lowering import describe, writes_whole_table
from ._merge import Term, group_ids, joined_values, read_sums, sum_rows, sum_rows_p
from ._primitive import Kernel, trace_form
from ._rows import (
    WRITES,
    add_rows,
    add_rows_p,
    set_rows,
    set_rows_p,
    take_rows,
    take_rows_p,
    zero_padding,
)
from ._sharding import (
    axes_of,
    explicit_sharding,
    gather_across,
    lookup_sharding,
    on_mesh,
    replicated,
    row_axes,
    sharding_of,
    split_like,
    unsplit,
)
from ._spread import Spread, join_slots, part_slots
from ._spread_merge import gather_spread, group_spread, sum_spread, sum_spread_p
from ._squares import Axes, add_up, sum_squares, sum_squares_p
from ._touched import Shadow, cover_p, keep, keep_p, listed, listed_rows, touched_p, touched_rows
from ._xla import ordered_after
