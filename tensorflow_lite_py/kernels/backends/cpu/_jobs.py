"""The kinds of job that the C++ library knows, and the kernels that it takes just as they are."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Primitive

from ...primitives._merge import group_ids_p
from ...primitives._queue import queue_p

Kind = enum.IntEnum("Kind", "LOOKUP BAGS PROGRAM GROUPING QUEUES", start=0)  # as in jobs.h


class Direct(NamedTuple):
    """Its plan is the kernel's operands, its results, and then these of its parameters."""

    kind: Kind
    params: tuple[str, ...]
    takes: Callable[..., bool]  # given the operands' types, none of which is empty


def _are_ids(ids: ShapedArray) -> bool:
    return ids.dtype == jnp.int32


DIRECT: dict[Primitive, Direct] = {
    group_ids_p: Direct(Kind.GROUPING, ("height",), _are_ids),
    queue_p: Direct(Kind.QUEUES, ("capacity",), _are_ids),
}
