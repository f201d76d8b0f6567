"""Copies a state for a save in the background, into the memory that the last copy had.

In a virtual machine, fresh pages can take fifty times as long as the copy. Between saves, the
system may take the memory back whenever it needs it.
"""

import math
import mmap

import numpy as np

from ..._arrays import aligned_empty
from ._boxes import shape_of
from ._buffers import advise
from ._leaves import Held

_spare: dict[int, np.ndarray] = {}  # at most one, by its size


def copied(values: list[Held]) -> tuple[list[Held], np.ndarray]:
    """Values that no step can donate or change, and the memory that they lie in."""
    sizes = [math.prod(shape_of(box)) * x.dtype.itemsize for x in values for box in x.shards]
    *starts, size = np.cumsum([0, *(x + -x % 64 for x in sizes)]).tolist()
    memory, offsets = _spare.pop(size, None), iter(starts)
    _spare.clear()
    memory = aligned_empty((size,), np.dtype(np.uint8)) if memory is None else memory

    def copy(held: Held) -> Held:
        shards = {
            x: np.ndarray(shape_of(x), held.dtype, memory, next(offsets)) for x in held.shards
        }
        for box, out in shards.items():
            held.copy_shard(box, out)
        return held._replace(shards=shards)

    return list(map(copy, values)), memory


def release(memory: np.ndarray) -> None:
    if hasattr(mmap, "MADV_FREE"):
        advise(memory.ctypes.data, len(memory), mmap.MADV_FREE)
        _spare[len(memory)] = memory
