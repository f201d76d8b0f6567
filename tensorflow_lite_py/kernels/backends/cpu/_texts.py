"""Hashes texts on the host. It starts no JAX back end, so a loader's process may call it."""

import ctypes
import functools
import hashlib
from itertools import pairwise

import numpy as np

from ._library import open_library


def hash_texts(data: bytes | memoryview, offsets: np.ndarray) -> np.ndarray:
    """The 8-byte BLAKE2b digest, read big-endian, of `data` between each two offsets."""
    if isinstance(opened := open_library(), str):
        spans = pairwise(offsets.tolist())
        digests = map(functools.cache(_digest), (bytes(data[i:j]) for i, j in spans))
        return np.frombuffer(b"".join(digests), ">u8").astype(np.uint64)
    offsets, hashes = np.ascontiguousarray(offsets, np.int64), np.empty(len(offsets) - 1, np.uint64)
    arrays = np.frombuffer(data, np.uint8, offsets[-1]), offsets, hashes
    pointers = (ctypes.c_void_p(x.ctypes.data) for x in arrays)
    opened.tfl_hash_texts(*pointers, ctypes.c_int64(len(hashes)))  # ctypes releases the GIL
    return hashes


def _digest(text: bytes) -> bytes:
    return hashlib.blake2b(text, digest_size=8).digest()
