"""A checksum of an array's bits that does not depend on how the array is split over devices.

It is `Σ word[i] · BASE^i mod 2⁶⁴`, over the array's words in row-major order. Each process adds up
the shards that it holds, so nothing is gathered. Rows of zeros at the end change nothing.
"""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

_BASE, _MODULUS = 0x9E3779B97F4A7C15, 2**64
_WORDS_AT_ONCE = 2**18


def checksums(arrays: Sequence[Any]) -> list[int]:
    """Every process must call it. An array that is local to each counts as process 0's."""
    totals = np.array(list(map(_of_own_shards, arrays)), np.uint64)
    if jax.process_count() > 1 and len(totals):
        halves = multihost_utils.process_allgather(totals.view(np.uint32))  # JAX may lack 64 bits
        totals = np.ascontiguousarray(halves).view(np.uint64).sum(0)
    return totals.tolist()


def _of_own_shards(array: Any) -> int:
    if not isinstance(array, jax.Array):
        return _of_block(array, (0,) * array.ndim, array.shape) if jax.process_index() == 0 else 0
    shards = (shard for shard in array.addressable_shards if shard.replica_id == 0)
    blocks = ((np.asarray(x.data), [part.start or 0 for part in x.index]) for x in shards)
    return sum(_of_block(*block, array.shape) for block in blocks) % _MODULUS


def _of_block(block: np.ndarray, corner: Sequence[int], shape: Sequence[int]) -> int:
    words = np.ascontiguousarray(block[..., None]).view(f"u{min(block.itemsize, 4)}")
    corner, shape = (*corner, 0), (*shape, words.shape[-1])
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    within_row = np.ones(1, np.uint64)
    for size, stride in zip(words.shape[1:], strides[1:], strict=True):
        within_row = np.outer(within_row, _powers(stride, size)).ravel()
    rows = words.reshape(len(words), -1)
    count = min(max(_WORDS_AT_ONCE // len(within_row), 1), len(rows))
    weights = np.outer(_powers(strides[0], count), within_row).ravel()
    first = sum(start * stride for start, stride in zip(corner, strides, strict=True))

    def of_run(row: int) -> int:
        run = rows[row : row + count].ravel().astype(np.uint64)
        total = int(np.einsum("i,i", run, weights[: len(run)]))
        return total * pow(_BASE, first + row * strides[0], _MODULUS)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        each = pool.map if count < len(rows) else map
        return sum(each(of_run, range(0, len(rows), count))) % _MODULUS


def _powers(stride: int, count: int) -> np.ndarray:
    """`BASE^(stride · i)` for each `i` below `count`."""
    factors = np.full(count, pow(_BASE, stride, _MODULUS), np.uint64)
    factors[0] = 1
    return factors.cumprod()
