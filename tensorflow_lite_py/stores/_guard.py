"""Sees to it that no result depends on which rows happen to be cached.

Each fetch writes a new *mark* in the cache's last row, and the next call looks for it. An older
mark shows a stale cache, and a changed one a step that moves every row. A step that strays to only
a few rows shows in an *audit*, which compares the whole cache before and after, and so is rare.
"""

import itertools
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import Arrays, promoting
from .._hashing import mixed
from ..autodiff._caches import CACHES
from ._records import Rows
from ._tables import take

_FIRST_AUDITS = 8  # and after those, at each power of two
_KEYS_PER_AUDITED_ROW = 32  # an audit is also due once that many were fetched

_numbers = itertools.cycle(range(1, 2**16))  # for all stores, so that each knows another's marks
_marks: set[int] = set()


def new_mark(rows: Rows, at: int) -> Rows:
    """Writes it in those rows. Small and positive, so that only decay, and no constraint, moves it.

    It differs from table to table, so that an average of one into another moves it too.
    """
    number = next(_numbers) * 0.6180339887498949 % 1
    for i, own in enumerate(rows, 1):
        draws = (np.arange(i, i + own[at].size) * number % 1).reshape(own.shape[1:])
        own[at] = draws * 127 // 1 if own.dtype.kind in "biu" else (1 + draws) / 1024
    _marks.add(_hash(mark := [own[at, ...].copy() for own in rows]))
    return mark


class Guard:
    def __init__(self, shapes: list[tuple[int, ...]], mark: Rows = ()) -> None:
        CACHES[self] = shapes
        self._mark = mark  # a row for each table, or none if a key has the last row
        self._audit: tuple[jax.Array, np.ndarray] | None = None
        self._passed: WeakValueDictionary[int, jax.Array] = WeakValueDictionary()  # by their ids
        self._fetches = self._keys = 0
        self._has_failed = False

    def watch(self, tables: Arrays, mark: Rows, ids: np.ndarray, filled: np.ndarray) -> None:
        """Notes a fetch, after which a step may change only the rows `ids`."""
        self._fetches, self._keys = self._fetches + 1, self._keys + len(ids)
        is_early = self._fetches <= _FIRST_AUDITS or self._fetches.bit_count() == 1
        self._mark, self._audit, self._has_failed = mark, None, False
        if is_early or self._keys >= _KEYS_PER_AUDITED_ROW * len(filled):
            # A constraint on the whole table may change the empty rows, but only once.
            is_fixed = (filled >= 0) | (self._fetches > 1)
            is_fixed[ids[ids >= 0]] = False
            self._audit, self._keys = (_fingerprints(tables), is_fixed), 0

    def check(self, tables: Arrays, rows: Rows, rescuing: bool) -> None:
        """The last of `rows` is the cache's last. What has raised once may still be read."""
        has_moved = bool(self._mark) and _hash(self._mark) != (mark := _hash([x[-1] for x in rows]))
        if has_moved and mark in _marks:
            raise ValueError(
                "cache is stale, or another store's, so its rows are not the keys' that the store "
                "takes them for. Nothing has changed. Pass what the last step or fetch returned."
            )
        if rescuing and self._has_failed:
            return
        if self._audit and not has_moved and list(map(id, tables)) != list(self._passed):
            before, after = jax.device_get((self._audit[0], _fingerprints(tables)))
            has_moved = ((before != after) & self._audit[1]).any()
        if has_moved:
            self._has_failed = True
            raise ValueError(
                "Rows of the cache have changed that the last fetch did not give, so the result "
                "would depend on which rows are cached. Make the optimizer lazy, with "
                "row_sparse(lazy=True) or optimizers.lazy; fetch all of a step's keys in one call, "
                "just before it; and look up with padding_id=-1. read and items still give the "
                "rows as they are now."
            )
        if self._audit:  # which need not be repeated for each block of an export or a save
            self._passed = WeakValueDictionary({id(x): x for x in tables})

    def is_cache_among(self, arrays: Arrays) -> bool:
        def is_marked(row: np.ndarray, shape: tuple[int, ...]) -> bool:
            kind = shape, row.dtype
            alike = (x for x in arrays if (x.shape, x.dtype) == kind and not x.is_deleted())
            return any(np.array_equal(take([x], np.array([len(x) - 1]))[0][0], row) for x in alike)

        return bool(self._mark) and all(map(is_marked, self._mark, CACHES[self]))


def _hash(row: Rows) -> int:
    return hash(b"".join(x.tobytes() for x in row))


@jax.jit
@promoting()
def _fingerprints(tables: Arrays) -> jax.Array:
    def of(table: jax.Array) -> jax.Array:
        words = table.reshape(len(table), -1).view(f"u{min(table.dtype.itemsize, 4)}")
        salts = mixed(jax.lax.iota(jnp.uint32, words.shape[1]))
        return mixed(words.astype(jnp.uint32) ^ salts).sum(1, jnp.uint32)

    return jnp.stack(list(map(of, tables))).sum(0, jnp.uint32)
