"""The row operations, as named primitives.

Each has a plain JAX form, which defines it. A back end may compile it as something faster, so no
code that uses them needs to know the platform.
"""

from ._lowering import register_kernels
from .backends import backend_for
from .backends.cpu._texts import hash_texts
from .fusion._hazards import needed_after_writes
from .fusion._launch import launch_p, ordered_after, with_operands
from .fusion._partition import fuse, run_fused
from .mesh._merge import (
    gather_spread,
    group_spread,
    shown_slots,
    sum_pair_p,
    sum_spread,
    sum_spread_p,
)
from .mesh._segments import largest_in_segment, sum_segments
from .mesh._shards import Shards
from .mesh._spread import Spread, automatic_mesh, join_slots, joined_values, part_slots
from .primitives._ids import (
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
from .primitives._kernel import Kernel, trace_form
from .primitives._lookups import (
    READS,
    bags_of,
    look_up,
    look_up_p,
    spread_bags_p,
    sum_bags,
    sum_bags_p,
)
from .primitives._merge import Term, group_ids, read_sums, sum_rows, sum_rows_p
from .primitives._opaque import call_opaque
from .primitives._pixels import computed_once, take_pixels
from .primitives._quantized import (
    decode_rows,
    encode_rows,
    refuse_row,
    refuse_row_p,
    sum_quantized_bags_p,
)
from .primitives._queue import packed
from .primitives._rounding import round_at_random_p
from .primitives._rows import (
    WRITES,
    add_rows,
    add_rows_p,
    picked,
    set_rows,
    take_rows,
    zero_padding,
)
from .primitives._selection import best_ids
from .primitives._sharding import (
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
from .primitives._squares import Axes, add_up, sum_squares, sum_squares_p
from .primitives._top_k import top_k_p
from .primitives._touched import (
    SparsityPattern,
    cover_p,
    keep,
    keep_p,
    listed,
    listed_rows,
    touched_p,
    touched_rows,
)

register_kernels()
