"""Builds an array in memory that XLA owns.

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

from ._boxes import Box, Shape, all_of, box_at, shape_of
from ._processes import in_threads

Fill = Callable[[Box, np.ndarray], object]  # writes one shard's values

_WORTH_COMPILING = 2**22  # bytes. A smaller shard is filled in NumPy, and then copied.


def empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Aligned, so that XLA reads it on a CPU without a copy."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + 64, np.uint8)
    return room[-room.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def in_numpy(box: Box, dtype: np.dtype, fill: Fill) -> np.ndarray:
    fill(box, out := empty(shape_of(box), dtype))
    return out


def in_jax(shape: Shape, dtype: np.dtype, sharding: Any, fill: Fill) -> jax.Array:
    """On one device, the result is not committed to it. Replicas are filled once."""

    def shard(box: Box, device: Any) -> jax.Array:
        size = math.prod(shape_of(box)) * dtype.itemsize
        is_borrowed = _borrows(device) and jax.dtypes.itemsize_bits(dtype) >= 8
        with jax.default_device(device), jax.enable_x64(True):
            if not is_borrowed or size < _WORTH_COMPILING:
                array = jax.device_put(in_numpy(box, dtype, fill))
                return jax.device_put(array, may_alias=not is_borrowed).block_until_ready()
            with jax.debug_nans(False), jax.debug_infs(False):
                array = _unwritten(shape_of(box), dtype).block_until_ready()
        address = array.unsafe_buffer_pointer()
        if hasattr(mmap, "MADV_HUGEPAGE"):  # as NumPy does, since small pages are slow to take
            pages = ctypes.c_void_p(address - address % mmap.PAGESIZE), ctypes.c_size_t(size)
            ctypes.CDLL(None).madvise(*pages, mmap.MADV_HUGEPAGE)
        memory = (ctypes.c_char * size).from_address(address)  # nothing else has seen it yet
        fill(box, np.frombuffer(memoryview(memory), dtype).reshape(shape_of(box)))
        return array

    sharding = sharding or jax.device_put(0).sharding
    indices = sharding.addressable_devices_indices_map(shape)
    devices = {box_at(index, shape): device for device, index in indices.items()}
    # One at a time, in a thread that is outside the caller's mesh.
    (shards,) = in_threads(lambda x: {box: shard(box, x[box]) for box in x}, [devices])
    if len(sharding.device_set) == 1:
        return shards[all_of(shape)]
    return jax.make_array_from_callback(shape, sharding, lambda x: shards[box_at(x, shape)])


@functools.cache
def _borrows(device: Any) -> bool:
    """Whether its arrays lie in the host's memory, and so can use NumPy's."""
    probe = empty((64,), np.dtype(np.uint8))
    return np.shares_memory(probe, jax.device_get(jax.device_put(probe, device)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _unwritten(shape: Shape, dtype: np.dtype) -> jax.Array:
    """`jnp.empty` would write zeros, and so take the pages before they could be made huge."""
    return buffer_callback(lambda *_: None, jax.ShapeDtypeStruct(shape, dtype))()
