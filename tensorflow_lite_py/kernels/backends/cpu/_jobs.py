"""The kinds of job that the C++ library knows, and the kernels that it takes just as they are."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive

from ...fusion._slotwise import FLOATS
from ...primitives._merge import group_ids_p
from ...primitives._quantized import sum_quantized_bags_p
from ...primitives._queue import queue_p
from ...primitives._top_k import top_k_p

# As in jobs.h.
Kind = enum.IntEnum("Kind", "LOOKUP BAGS PROGRAM GROUPING QUEUES QUANTIZED_BAGS TOP_K", start=0)


class Direct(NamedTuple):
    """Its plan is the kernel's operands, its results, and then these of its parameters."""

    kind: Kind
    params: tuple[str, ...]
    takes: Callable[..., bool]  # given the operands' types, none of which is empty


def _are_ids(ids: ShapedArray) -> bool:
    return ids.dtype == jnp.int32


def _can_search(table: ShapedArray, queries: ShapedArray, *_: ShapedArray) -> bool:
    return queries.dtype == jnp.float32 and table.dtype in (*FLOATS, jnp.uint8)


DIRECT: dict[Primitive, Direct] = {
    group_ids_p: Direct(Kind.GROUPING, ("height",), _are_ids),
    queue_p: Direct(Kind.QUEUES, ("capacity",), _are_ids),
    sum_quantized_bags_p: Direct(Kind.QUANTIZED_BAGS, ("bits", "width"), lambda *_: True),
    top_k_p: Direct(Kind.TOP_K, ("k", "bits"), _can_search),
}
