"""Raw ids as keys of 64 bits, held in two words so that they cross `jit` whole."""

import reprlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._arrays import as_int, as_size, as_values, concrete, is_array
from .._hashing import scrambled
from ..kernels import MAX_HEIGHT
from ._raw_ids import PADDING, numbers_of, unnested

PADDING_WORD = np.uint32(2**32 - 1)  # both words of -1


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
    return as_words(numbers_of(ids))


def jagged_keys(lists: Any, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Turns a list of raw ids for each example into keys of a fixed length, on the host.

    Args:
        lists: nested lists, or a pandas or Arrow column of lists. A missing list is empty.
        capacity: the most ids that a batch may hold. More raise.

    Returns:
        `(keys, segment_ids)`: uint32 `[capacity, 2]`, as from `id_keys`, and each key's example.
        Spare slots hold padding and the segment `len(lists)`. Give `embedding_bag` that as its
        `num_segments`.

    >>> keys, segment_ids = tfl.jagged_keys([[5, 6], [], [7]], 4)
    >>> keys[:, 1].tolist(), segment_ids.tolist()
    ([5, 6, 7, 4294967295], [0, 0, 2, 3])
    """
    capacity, (lengths, ids) = as_size(capacity, "capacity", MAX_HEIGHT), unnested(lists)
    if (spare := capacity - len(ids)) < 0:
        raise ValueError(
            f"lists holds {len(ids)} ids, and capacity is {capacity}. Raise it, or cut the lists."
        )
    if (numbers := numbers_of(ids)).ndim != 1:
        raise ValueError("lists must hold a flat list of ids for each example. Flatten them first.")
    counts = np.concatenate([lengths, [spare]])
    segments = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return as_words(np.concatenate([numbers, PADDING.repeat(spare)])), segments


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
    if not 0 <= (seed := as_int(seed, "seed")) < 2**32:
        raise ValueError(f"seed must be from 0 to 2**32 - 1, got {seed}.")
    return _hashed(as_keys(keys), rows, seed)


def as_words(numbers: np.ndarray) -> np.ndarray:
    return numbers[..., None].astype(">u8").view(">u4").astype(np.uint32, order="C")


def are_keys(value: Any) -> bool:
    return is_array(value) and value.dtype == np.uint32 and value.shape[-1:] == (2,)


def as_keys(keys: Any) -> jax.Array:
    check_keys(keys := as_values(keys))
    return jnp.asarray(keys)


def check_keys(keys: Any) -> None:
    if not are_keys(keys):
        given = f"{keys.dtype}{list(keys.shape)}" if is_array(keys) else reprlib.repr(keys)
        raise TypeError(
            f"keys must be uint32[..., 2], got {given}. Make them from raw ids with tfl.id_keys, "
            "outside jit."
        )


def is_padding(high: jax.Array, low: jax.Array) -> jax.Array:
    return (high & low) == PADDING_WORD


@partial(jax.jit, static_argnums=(1, 2))
def _hashed(keys: jax.Array, rows: int, seed: int) -> jax.Array:
    high, low = jnp.unstack(keys, axis=-1)
    spare, first = scrambled(high, low, seed)
    # Hashes beyond the last whole multiple of `rows` would all favour the first rows.
    fair = jnp.where(first <= np.uint32(2**32 - 2**32 % rows - 1), first, spare)
    return jnp.where(is_padding(high, low), -1, (fair % np.uint32(rows)).astype(jnp.int32))
