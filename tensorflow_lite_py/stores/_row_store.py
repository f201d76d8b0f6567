"""A table of any height, of which the device holds only the rows in use."""

import contextlib
import operator
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._arrays import Arrays, PyTree, as_size, is_array
from .._interrupts import Uninterrupted
from ..autodiff._caches import CACHES
from ..kernels import MAX_HEIGHT
from ..sparse._keys import as_words, check_keys
from ..sparse._raw_ids import PADDING
from ._guard import Guard, new_mark
from ._host import Host
from ._records import InMemory, OnDisk, Records, Rows, claim
from ._tables import CacheLayout, Init, parts, put, take, transfer_size, words_of

_BLOCK_BYTES = 2**23  # of rows that pass through the host at once, other than a batch's


class RowStore:
    """Gives every key a row for good, in host memory or on disk, and caches some on the device.

    The step sees the cache, which is an ordinary small table. It may change only the rows that
    were fetched for it. One that moves others, as dense Adam does, makes the next call raise.

    Args:
        init: `init(height, key)` makes the tables and their optimizer's state, as a pytree of
            arrays. A new key gets the rows of `init(1, key)`, where `key` is its own, by `seed`.
        cache_rows: the cache's height, which is also the most distinct keys in a batch.
        folder: where to keep the rows that are not cached, and by default in memory. It is working
            space, which one store has at a time. Only a checkpoint outlasts the store.
        seed: from 0 to 2⁶⁴ − 1.

    Attributes:
        hits: how many fetched keys were in the cache, or came earlier in their batch.
        misses: how many were not. `len(store)` is the number of keys that it holds.

    >>> store = tfl.RowStore(lambda height, key: jnp.zeros(height), cache_rows=2)
    >>> cache = store.init()
    >>> for word in ["tea", "rye", "oat", "tea"]:
    ...     ids, cache = store.fetch(cache, tfl.id_keys([word]))
    ...     cache = cache.at[ids].add(1)
    >>> store.read(cache, tfl.id_keys(["tea", "oat"])).tolist(), len(store)
    ([2.0, 1.0], 3)
    """

    _open: Host | None
    _unreturned: tuple[jax.Array, Arrays] | None  # a table that was donated, and what came of it

    def __init__(
        self, init: Init, cache_rows: int, *, folder: str | os.PathLike | None = None, seed: int = 0
    ) -> None:
        if not 0 <= (seed := operator.index(seed)) < 2**64:
            raise ValueError(f"seed must be from 0 to 2**64 - 1, got {seed}.")
        if jax.process_count() > 1:
            raise RuntimeError("A RowStore serves one process. For several, use shard_table.")
        self._layout = CacheLayout(init, as_size(cache_rows, "cache_rows", MAX_HEIGHT))
        self._folder = None if folder is None else Path(folder).expanduser().absolute()
        self._unlock = self._folder and weakref.finalize(self, claim(self._folder).close)
        self._start(self._new_records(), np.empty(0, np.uint64), seed)

    @jax.transfer_guard("allow")
    def init(self) -> PyTree:
        """An empty cache: the tree that `init` makes, `cache_rows` tall."""
        if len(self):
            raise RuntimeError("The store's cache has rows that are nowhere else. Go on with it.")
        self._layout.check_draws(cache := self._layout.make(words_of(self._host.seed)))
        return self._layout.with_tables(cache, self._marked(self._layout.tables_of(cache)))

    @jax.transfer_guard("allow")
    def fetch(self, cache: PyTree, keys: PyTree) -> tuple[PyTree, PyTree]:
        """Brings keys' rows into the cache, in place of some that have not been used lately.

        Args:
            cache: as the last step returned it. Its tables are donated. If this raises, even for
                Ctrl-C, the store still takes it.
            keys: from `id_keys`: an array, or any pytree of them.

        Returns:
            `(ids, cache)`. `ids` are the keys' rows, in NumPy int32, with -1 for padding. They hold
            until the next fetch.
        """
        host, tables, numbers = self._host, self._tables_of(cache), _numbers_of(keys)
        swap = host.settle()
        if host.slots.places[-1] >= 0:  # the last batch took even the mark's row
            self._write_back(tables, np.array([self._layout.height - 1]))
            swap = None
        if not (swap and np.array_equal(swap.keys, numbers)):
            swap = host.plan(numbers)
        evicted, count = self._take(tables, swap.leaving), len(swap.wanted)
        known, spare = count - len(swap.new), swap.spare
        drawn, mark = list(self._layout.new_rows(host.seed, swap.new)), new_mark(swap.rows, known)
        with self._updating(cache, tables):  # the device first: if it refuses, nothing has changed
            tables[:] = put(tables, np.concatenate([spare[:known], spare[count:]]), swap.rows)
            for part, made in drawn:
                tables[:] = put(tables, spare[known:][part], made)
            ids = host.commit(swap, evicted)
            self._guard.watch(tables, mark if count < len(spare) else (), ids, host.slots.places)
            self.hits += int(np.count_nonzero(ids >= 0)) - count
            self.misses += count
            return _shaped_like(keys, ids), self._layout.with_tables(cache, tables)

    def prefetch(self, keys: PyTree) -> None:
        """Starts to find and read the next `fetch`'s rows in a thread. It changes no result."""
        self._host.plan_ahead(_numbers_of(keys))

    @jax.transfer_guard("allow")
    def read(self, cache: PyTree, keys: ArrayLike) -> PyTree:
        """The tree with those keys' rows, which changes nothing. Padding reads zeros.

        A key that was never fetched reads the rows that it would start with.
        """
        check_keys(keys)
        host, tables, numbers = self._settled(), self._tables_of(cache), _numbers_of(keys)
        rows = [np.zeros((len(numbers), *x.shape), x.dtype) for x in self._layout.row]
        slots = host.index.slots[places := host.index.find(numbers)]
        cached, held = slots >= 0, (slots < 0) & (places >= 0)
        sources: list[Any] = [(cached, self._take(tables, slots[cached], rescuing=True))]
        sources.append((held, host.records.read(places[held], int(held.sum()))))
        unseen = np.flatnonzero((places < 0) & (numbers != PADDING))
        for part, made in self._layout.new_rows(host.seed, numbers[unseen]):
            sources.append((unseen[part], [np.asarray(x)[: len(unseen[part])] for x in made]))
        for at, found in sources:
            for own, values in zip(rows, found, strict=True):
                own[at] = values
        rows = [x.reshape(np.shape(keys)[:-1] + x.shape[1:]) for x in rows]
        return self._layout.with_tables(cache, jax.device_put(rows), jnp.copy)

    @jax.transfer_guard("allow")
    def write(self, cache: PyTree, keys: ArrayLike, rows: PyTree) -> PyTree:
        """Sets the rows of distinct keys, however many, and returns the cache, as `fetch` does.

        `rows` is a tree like `read`'s. Its tables are taken, and its other arrays are ignored. To
        load pretrained vectors, `read` their keys, and put the vectors in the table's place.
        """
        check_keys(keys)
        host, tables, numbers = self._settled(), self._tables_of(cache), _numbers_of(keys)
        given = [x[numbers != PADDING] for x in self._layout.rows_in(rows, np.shape(keys)[:-1])]
        places, new = host.places_of(numbers[numbers != PADDING])
        if not np.diff(np.sort(places)).all():
            raise ValueError("keys holds a key twice. Keep only the row that it is to have.")
        self._take(tables, places[:0])
        with self._updating(cache, tables):
            host.records.write(places, given)
            host.index.add(new)
            cached = places[host.index.slots[places] >= 0]
            loaded = host.records.read(cached, transfer_size(len(cached)))
            tables[:] = put(self._marked(tables), host.index.slots[cached], loaded)
            return self._layout.with_tables(cache, tables)

    def items(self, cache: PyTree, size: int = 2**16) -> Iterator[tuple[np.ndarray, PyTree]]:
        """Yields every key, `size` at a time, with the tree that `read` gives for them."""
        for part in parts(len(self), as_size(size, "size", MAX_HEIGHT)):
            yield (keys := as_words(self._host.index.keys[part])), self.read(cache, keys)

    def contents(self, cache: PyTree) -> "RowStoreContents":
        """Stands for the store and its cache in a checkpoint's state, at any `cache_rows`.

        `restore_checkpoint` replaces all that the store holds, and deletes its own cache's tables.
        Its result has a new cache in this object's place.
        """
        return RowStoreContents(self, cache)

    def close(self) -> None:
        """Frees the rows, and the folder. So does leaving a `with` block."""
        self._open = None
        CACHES.pop(self._guard, None)
        if self._unlock:
            self._unlock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self._host.index.count

    @property
    def _host(self) -> Host:
        if self._open is None:
            raise RuntimeError("The RowStore is closed. Restore a checkpoint into a new one.")
        return self._open

    def _settled(self) -> Host:
        self._host.settle()
        return self._host

    def _start(self, records: Records, keys: np.ndarray, seed: int) -> None:
        self._open = Host(records, keys, seed, self._layout.height)
        self._guard, self.hits, self.misses = Guard(self._layout.shapes), 0, 0
        self._unreturned = None

    def _new_records(self) -> Records:
        row = self._layout.row
        return OnDisk(row, self._folder) if self._folder else InMemory(row)

    def _tables_of(self, cache: PyTree) -> list[jax.Array]:
        tables = self._layout.tables_of(cache)
        if self._unreturned and tables[0] is self._unreturned[0]:
            return list(self._unreturned[1])
        if any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(cache)):
            raise ValueError("cache is stale. Pass what the last step or fetch returned.")
        return tables

    @contextlib.contextmanager
    def _updating(self, cache: PyTree, tables: Arrays) -> Iterator[None]:
        """Ctrl-C waits for the block. The caller then gets no result, so `cache` stands for it."""
        given = self._layout.tables_of(cache)[0]
        with Uninterrupted():
            yield
            self._unreturned = given, tables
        self._unreturned = None

    def _take(self, tables: Arrays, slots: np.ndarray, rescuing: bool = False) -> Rows:
        """Waits for the step, and checks what it has done."""
        rows = take(tables, np.append(slots, self._layout.height - 1))
        self._guard.check(tables, rows, rescuing)
        return [x[:-1] for x in rows]

    def _write_back(self, tables: Arrays, slots: np.ndarray) -> None:
        self._host.records.write(self._host.slots.places[slots], self._take(tables, slots))

    def _marked(self, tables: Arrays) -> Arrays:
        """With a new mark, which makes every other cache stale."""
        mark: Rows = ()
        if self._host.slots.places[-1] < 0:
            mark = new_mark(rows := [x[None].copy() for x in self._layout.row], 0)
            tables = put(tables, np.array([self._layout.height - 1]), rows)
        self._guard = Guard(self._layout.shapes, mark)
        return tables


def _numbers_of(keys: PyTree) -> np.ndarray:
    for leaf in (leaves := jax.tree.leaves(keys) or [keys]):
        check_keys(leaf if is_array(leaf) else keys)
    both = np.concatenate([np.ravel(x) for x in leaves]).view(np.uint64)
    return both << 32 | both >> 32  # the high word comes first


def _shaped_like(keys: PyTree, ids: np.ndarray) -> PyTree:
    sizes = [x.size // 2 for x in jax.tree.leaves(keys)]
    split = iter(np.split(ids, np.cumsum(sizes)))
    return jax.tree.map(lambda own: next(split).reshape(own.shape[:-1]), keys)


@dataclass(frozen=True, eq=False)
class RowStoreContents:
    """What `RowStore.contents` gives. It copies nothing until it is saved.

    Attributes:
        store: has the rows that are not cached.
        cache: has the others.
    """

    store: RowStore
    cache: PyTree

    @jax.transfer_guard("allow")
    def _to_save(self) -> dict[str, Any]:
        store, host = self.store, self.store._settled()
        tables, changed = store._tables_of(self.cache), host.slots.changed()
        for part in parts(len(changed) + 1, max(_BLOCK_BYTES // store._layout.row_bytes, 1)):
            store._write_back(tables, changed[part])
        host.slots.note_written()
        return self._entries(host.records, host.index.keys[: host.records.shape[0]])

    def _to_restore(self, height: int) -> dict[str, Any]:
        (records := self.store._new_records()).reserve(height)
        return self._entries(records, np.empty(height, np.uint64))

    @jax.transfer_guard("allow")
    def _restored(self, entries: dict[str, Any]) -> PyTree:
        store, keys = self.store, entries["keys"]
        tables = store._layout.renewed(self.cache, store._guard.is_cache_among)
        store._start(entries["records"], keys[keys != PADDING], entries["seed"])
        return store._layout.with_tables(entries["cache"], store._marked(tables))

    def _entries(self, records: Records, keys: np.ndarray) -> dict[str, Any]:
        """The tables have no rows, and only say what a record holds."""
        layout = self.store._layout
        cache = layout.with_tables(self.cache, [x[None][:0] for x in layout.row])
        return {"records": records, "keys": keys, "seed": self.store._host.seed, "cache": cache}
