"""The memory for a restored array, which XLA must own, and for the copy of a state being saved.

On a CPU, JAX can borrow NumPy's memory, but never donate it. So the first step after a restore
would copy the whole state.
"""

import ctypes
import functools
import math
import mmap
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from ..._arrays import aligned_empty
from ._boxes import Box, Shape, all_of, box_at, shape_of

Fill = Callable[[Box, np.ndarray], object]  # writes one shard's values

_WORTH_COMPILING = 2**22  # bytes. A smaller shard is filled in NumPy, and then copied.
_spare: dict[int, np.ndarray] = {}  # at most one, by its size


def in_numpy(box: Box, dtype: np.dtype, fill: Fill, skew: int = 0) -> np.ndarray:
    fill(box, out := aligned_empty(shape_of(box), dtype, skew))
    return out


def in_jax(shape: Shape, dtype: np.dtype, sharding: Any, fill: Fill) -> jax.Array:
    """On one device, the result is not committed to it. Replicas are filled once."""

    def shard(box: Box, device: Any) -> jax.Array:
        size = math.prod(shape_of(box)) * dtype.itemsize
        device = device or jax.config.jax_default_device  # type: ignore[attr-defined]
        with jax.set_mesh(None), jax.default_device(device), jax.enable_x64(True):
            if size < _WORTH_COMPILING or jax.dtypes.itemsize_bits(dtype) < 8 or not _borrows():
                return jax.device_put(in_numpy(box, dtype, fill, skew=8)).block_until_ready()
            with jax.debug_nans(False), jax.debug_infs(False):
                array = _unwritten(shape_of(box), dtype).block_until_ready()
        address = array.unsafe_buffer_pointer()
        if hasattr(mmap, "MADV_HUGEPAGE"):  # as NumPy does, since small pages are slow to take
            _advise(address, size, mmap.MADV_HUGEPAGE)
        memory = (ctypes.c_char * size).from_address(address)  # nothing else has seen it yet
        fill(box, np.frombuffer(memoryview(memory), dtype).reshape(shape_of(box)))
        return array

    if not sharding or len(sharding.device_set) == 1:
        return shard(all_of(shape), sharding and next(iter(sharding.device_set)))
    indices = sharding.addressable_devices_indices_map(shape)
    devices = {box_at(index, shape): device for device, index in indices.items()}
    shards = {box: shard(box, device) for box, device in devices.items()}
    return jax.make_array_from_callback(shape, sharding, lambda x: shards[box_at(x, shape)])


def _borrows() -> bool:
    """Whether the default device's arrays lie in the host's memory, and so can use NumPy's."""
    probe = aligned_empty((64,), np.dtype(np.uint8))
    return np.shares_memory(probe, jax.device_get(jax.device_put(probe)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _unwritten(shape: Shape, dtype: np.dtype) -> jax.Array:
    """`jnp.empty` would write zeros, and so take the pages before they could be made huge."""
    return buffer_callback(lambda *_: None, jax.ShapeDtypeStruct(shape, dtype))()


def reused(size: int) -> np.ndarray:
    """The last copy's memory, if it fits. In a virtual machine, fresh pages are 50 times slower."""
    memory = _spare.pop(size, None)
    _spare.clear()
    return aligned_empty((size,), np.dtype(np.uint8)) if memory is None else memory


def release(memory: np.ndarray) -> None:
    """Until it is reused, the system may take it back."""
    if hasattr(mmap, "MADV_FREE"):
        _advise(memory.ctypes.data, len(memory), mmap.MADV_FREE)
        _spare[len(memory)] = memory


def _advise(address: int, size: int, advice: int) -> None:
    """About the pages that lie wholly within that memory."""
    start, stop = address + -address % mmap.PAGESIZE, address + size
    if (size := stop - stop % mmap.PAGESIZE - start) > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)
