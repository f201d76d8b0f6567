"""A fingerprint of each row's bits, and from those a checksum. Both are stored, so never change.

A sum of words times weights misses patterns of sign flips, which reach only its top bit. A sum of
mixed words misses some pairs of flips, which the mixer passes on alike. So a word is mixed with its
column's salt, and then weighted. As both are sums, the checksums of an array's boxes add up to its
own, however it is split. docs/eager-checkpoints.md gives the formulas.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from ..._hashing import mixed
from ._boxes import BLOCK, Box, Shape, chunk_of, cut, row_axes, shape_of, within
from ._manifests import Saved

_WORTH_COMPILING = 2**17  # words


def words_of(values: np.ndarray, most_bytes: int = 4) -> np.ndarray:
    """The bits as unsigned integers, with a last axis for those of one element."""
    return np.ascontiguousarray(values[..., None]).view(f"u{min(values.itemsize, most_bytes)}")


def digest(values: np.ndarray, box: Box, shape: Shape) -> tuple[np.ndarray, int]:
    """The fingerprints of the rows in a box of an array, and its share of the checksum."""
    words, axes = words_of(values), row_axes(shape)
    box, shape = (*box, range(words.shape[-1])), (*shape, words.shape[-1])
    rows, columns = _numbers(box[:axes], shape[:axes]), _numbers(box[axes:], shape[axes:])
    draws = _draw(columns, np.array([[1], [2], [3]]))  # XLA would draw them again for each row
    words = words.reshape(len(rows), -1)
    if words.size < _WORTH_COMPILING:
        prints, (low, high) = _in_numpy(words, rows, draws)
    else:
        with jax.set_mesh(None), jax.transfer_guard("allow"):
            prints, (low, high) = jax.device_get(_in_xla(words, rows, draws))
    return prints.view(np.uint64).reshape(shape_of(box[:axes])), int(high) << 32 | int(low)


def share_of(values: np.ndarray, box: Box, shape: Shape, saved: Saved) -> int:
    """A box's share of the checksum, as the format of `saved` defines it."""
    if saved.version != 2:
        return digest(values, box, shape)[1]
    if saved.dtype.startswith(("<", ">")):  # NumPy's name for the byte order of other machines
        values = values.astype(saved.dtype)
    blocks = cut(box, chunk_of(shape_of(box), len(box), BLOCK))  # its files can be huge
    return total((_share_in_format_2(values[within(box, x)], x, shape) for x in blocks), 2)


def total(shares: Iterable[int], version: int = 3) -> int:
    """From format 3 on, the two halves are added apart."""
    low, high = np.array(list(shares), np.uint64).view(np.uint32).reshape(-1, 2).sum(0).tolist()
    return ((high << 32) + (low if version == 2 else low % 2**32)) % 2**64


def _numbers(box: Box, shape: Shape) -> np.ndarray:
    """The place of each element of `box`, in row-major order, modulo 2³²."""
    numbers = np.zeros(1, np.uint32)
    for part, size in zip(box, shape, strict=True):
        steps = np.arange(len(part), dtype=np.uint32) + np.uint32(part.start % 2**32)
        numbers = np.add.outer(numbers * np.uint32(size % 2**32), steps).ravel()
    return numbers


def _draw(numbers: Any, turn: Any) -> Any:
    return mixed(mixed(numbers) + np.uint32(turn * 0x9E3779B1 % 2**32)) | 1


def _sums(add: Callable[..., Any], words: Any, rows: Any, draws: Any) -> tuple[Any, Any]:
    terms = mixed(words.astype(np.uint32) ^ draws[:1])
    low, high = add((terms * draws[1:2], terms * draws[2:]), 1)
    prints = low.__array_namespace__().stack([low, high], axis=1)
    return prints, add((low * _draw(rows, 4), high * _draw(rows, 5)), 0)


def _add_together(pair: Any, axis: int) -> Any:
    """XLA gives two separate sums a temporary each, and takes ten times as long."""
    zeros = np.uint32(0), np.uint32(0)
    return jax.lax.reduce(pair, zeros, lambda a, b: (a[0] + b[0], a[1] + b[1]), [axis])


_WIDE = {"xla_cpu_prefer_vector_width": 512}
_in_xla = jax.jit(functools.partial(_sums, _add_together), compiler_options=_WIDE)
_in_numpy = functools.partial(_sums, lambda pair, axis: [x.sum(axis, np.uint32) for x in pair])


def _share_in_format_2(values: np.ndarray, box: Box, shape: Shape) -> int:
    sums = words_of(values).astype(np.uint64)
    box, shape = (*box, range(sums.shape[-1])), (*shape, sums.shape[-1])
    for axis, part in reversed(list(enumerate(box))):
        ratio = pow(0x9E3779B97F4A7C15, math.prod(shape[axis + 1 :]), 2**64)
        factors = np.full(len(part), ratio, np.uint64)
        factors[0] = pow(ratio, part.start, 2**64)
        sums = np.einsum("...i,i", sums, factors.cumprod())
    return int(sums)
