"""Raw ids as keys of 64 bits, held in two words so that they cross `jit` whole."""

import hashlib
import itertools
import math
import operator
import reprlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._arrays import as_size, as_values, concrete, is_array
from .._hashing import scrambled
from ..kernels import MAX_HEIGHT

PADDING_WORD = np.uint32(2**32 - 1)  # both words of -1
_PADDING = 2**64 - 1
_PLAIN = str, bytes, int, float, type(None), list, tuple
_MAX_AXES = 32  # a list that holds itself would have no end of them


def id_keys(ids: Any) -> np.ndarray:
    """Turns raw ids into keys, on the host. They are the same on every platform, in every release.

    An integer's key is its own 64 bits, so a negative int64 shares one with the uint64 of the same
    bits. A string's is the 8-byte BLAKE2b hash of its UTF-8, so `"007"`, `"7"` and `7` are three
    keys. Bytes have the key of the text that they encode, in a `bytearray` or `memoryview` too.

    Args:
        ids: strings or integers, in NumPy, pandas or Arrow arrays and tables, or nested lists of
            any of these. `None`, NaN, `pd.NA`, a masked or null entry and the integer -1 are
            padding. Other floats raise.

    Returns:
        uint32 `[*ids.shape, 2]`: the high word, then the low one.

    >>> tfl.id_keys([2**40 + 5, "007", None]).tolist()
    [[256, 5], [1227522081, 4243358141], [4294967295, 4294967295]]
    """
    if isinstance(ids, jax.Array) and (ids := concrete(ids)) is None:
        raise TypeError("id_keys runs on the host. Call it outside jit, and pass the keys in.")
    if _kind(ids) in "iu" and not np.ma.isMaskedArray(ids):
        _check_range(np.asarray(ids).max(initial=0))
        bits = np.asarray(ids).astype(np.uint64)
    else:
        items, shape = _flattened(ids)
        bits = np.fromiter(map(_bits_of, items), np.uint64, len(items)).reshape(shape)
    return np.stack([bits >> np.uint64(32), bits], -1).astype(np.uint32)


def hash_ids(keys: ArrayLike, rows: int, *, seed: int = 0) -> jax.Array:
    """A row for each key, by a fixed hash. Keys may share a row; in a `Vocabulary` none do.

    Args:
        keys: from `id_keys`.
        rows: the table's height. Keep it if the table grows, or every key gets another row.
        seed: from 0 to 2³² − 1. Keys that share a row under one seed seldom do under another.

    Returns:
        int32 in `[0, rows)`, and -1 for padding.

    >>> tfl.hash_ids(tfl.id_keys([2**40 + 5, 5, None]), 1000).tolist()
    [114, 207, -1]
    """
    rows = as_size(rows, "rows", MAX_HEIGHT)
    if not 0 <= (seed := operator.index(seed)) < 2**32:
        raise ValueError(f"seed must be from 0 to 2**32 - 1, got {seed}.")
    return _hashed(as_keys(keys), rows, seed)


def are_keys(value: Any) -> bool:
    return is_array(value) and value.dtype == np.uint32 and value.shape[-1:] == (2,)


def as_keys(keys: Any) -> jax.Array:
    keys = as_values(keys)
    if not are_keys(keys):
        given = f"{keys.dtype}{list(keys.shape)}" if is_array(keys) else reprlib.repr(keys)
        raise TypeError(
            f"keys must be uint32[..., 2], got {given}. Make them from raw ids with tfl.id_keys, "
            "outside jit."
        )
    return jnp.asarray(keys)


def is_padding(high: jax.Array, low: jax.Array) -> jax.Array:
    return (high & low) == PADDING_WORD


@partial(jax.jit, static_argnums=(1, 2))
def _hashed(keys: jax.Array, rows: int, seed: int) -> jax.Array:
    high, low = jnp.unstack(keys, axis=-1)
    spare, first = scrambled(high, low, seed)
    # Hashes beyond the last whole multiple of `rows` would all favour the first rows.
    fair = jnp.where(first <= np.uint32(2**32 - 2**32 % rows - 1), first, spare)
    return jnp.where(is_padding(high, low), -1, (fair % np.uint32(rows)).astype(jnp.int32))


def _kind(ids: Any) -> str:
    """That of its NumPy dtype, or of objects."""
    if not isinstance(dtype := getattr(ids, "dtype", None), np.dtype):
        return "O"
    if dtype.kind not in "iufOSUT":
        raise TypeError(f"ids must hold strings or integers, got {dtype}.")
    return dtype.kind


def _flattened(ids: Any) -> tuple[list[Any], list[int]]:
    """Every id as a Python value, and their shape. NumPy would lose masks and wide integers."""
    if 0 in getattr(ids, "shape", ()) and not isinstance(ids, memoryview):
        return [], list(ids.shape)
    items, shape = [ids], []
    for _ in range(_MAX_AXES):
        if not set(map(type, items)).issubset(_PLAIN):
            items = list(map(_plain, items))
        nested = {issubclass(kind, list | tuple) for kind in set(map(type, items))}
        if not any(nested):
            break
        if not all(nested) or len(set(map(len, items))) > 1:
            raise ValueError("ids is ragged. Pad its rows to one length with None.")
        shape.append(len(items[0]))
        items = list(itertools.chain.from_iterable(items))
    return items, shape


def _plain(item: Any) -> Any:
    """A list in place of any container, and Python's own value in place of any scalar."""
    if isinstance(item, (*_PLAIN, np.floating)):
        return item
    is_view_of_bytes = isinstance(item, memoryview) and item.format in "Bbc" and item.ndim == 1
    if is_view_of_bytes or isinstance(item, bytearray) or hasattr(type(item), "to_pybytes"):
        return bytes(item)
    # Tables are read by columns, which may have no dtype in common but float.
    if hasattr(type(item), "itercolumns"):
        return list(zip(*map(_plain, item.itercolumns()), strict=True))
    if hasattr(type(item), "itertuples"):
        return list(zip(*(_plain(column) for _, column in item.items()), strict=True))
    _kind(item)
    for method in "to_pylist", "as_py", "tolist":
        if hasattr(type(item), method):
            return _plain(getattr(item, method)())
    if hasattr(item, "__array__"):
        return _plain(np.asarray(item))
    return list(item) if isinstance(item, Sequence) else item


def _bits_of(item: object) -> int:
    if isinstance(item, str | bytes):
        text = item.encode() if isinstance(item, str) else item
        return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())
    if isinstance(item, int) and not isinstance(item, bool):
        _check_range(item)
        return int(item) % 2**64
    is_float = isinstance(item, float | np.floating)
    if item is None or type(item).__name__ == "NAType" or (is_float and math.isnan(item)):  # type: ignore[arg-type]
        return _PADDING
    remedy = "Floats lose digits: read the column as text, or as pandas' Int64."
    raise TypeError(
        f"ids must hold strings or integers, got {reprlib.repr(item)}. "
        + (remedy if is_float else "Convert it with str.")
    )


def _check_range(number: int | np.integer) -> None:
    if not -(2**63) <= int(number) < _PADDING:
        raise ValueError(
            f"ids holds {number}, outside [-2**63, 2**64 - 1). Convert all the ids with str."
        )
