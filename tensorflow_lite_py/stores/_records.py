"""The rows that the host holds. A key's *record* is its row of every table, end to end."""

import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from .._arrays import aligned_empty

Rows = Sequence[np.ndarray]  # some rows of each table

_HAS_HUGE_PAGES, _HUGE_PAGE = Path("/sys/kernel/mm/transparent_hugepage").exists(), 2**21
_PIECE = 2**14  # bytes. A longer write is cached as one unit, which slows each later write to it.


class Records:
    """To a checkpoint, it is an array of words that is read and written a block at a time."""

    dtype = np.dtype(np.uint32)
    _grow: Callable[[int], None]
    _load: Callable[[np.ndarray, Rows], None]  # fills the bytes of each table's rows at some places
    _store: Callable[[np.ndarray, Rows], None]

    def __init__(self, row: Rows) -> None:
        self._row, self._ends = row, np.cumsum([x.nbytes for x in row])
        self.shape = 0, -(-int(self._ends[-1]) // 4)

    def reserve(self, height: int) -> None:
        if height > self.shape[0]:
            self._grow(height)
            self.shape = height, self.shape[1]

    def read(self, places: np.ndarray, height: int) -> list[np.ndarray]:
        """Arrays of that height, which start with those rows."""
        rows = [aligned_empty((height, *x.shape), x.dtype) for x in self._row]
        self._load(places, [_as_bytes(x)[: len(places)] for x in rows])
        return rows

    def write(self, places: np.ndarray, rows: Rows) -> None:
        self._store(places, list(map(_as_bytes, rows)))

    def __getitem__(self, index: tuple[Any, ...]) -> np.ndarray:
        if isinstance(rows := index[0], slice):
            places, rows = np.arange(rows.start, rows.stop), slice(None)
        else:
            places, rows = np.unique(rows, return_inverse=True)
        self._load(places, self._fields(words := np.zeros((len(places), self.shape[1]), "u4")))
        return words[rows, *index[1:]]

    def __setitem__(self, rows: range, words: np.ndarray) -> None:
        self._store(np.arange(rows.start, rows.stop), self._fields(words))

    def _fields(self, words: np.ndarray) -> Rows:
        return np.split(words.view(np.uint8), self._ends, 1)[:-1]


class InMemory(Records):
    """A mapping grows with no copy and keeps its huge pages, which a NumPy array cannot."""

    def __init__(self, row: Rows) -> None:
        super().__init__(row)
        self._memory = [mmap.mmap(-1, _HUGE_PAGE, mmap.MAP_PRIVATE) for _ in row]

    def _grow(self, height: int) -> None:
        for i, (old, row) in enumerate(zip(self._memory, self._row, strict=True)):
            size = -(-height * row.nbytes // _HUGE_PAGE) * _HUGE_PAGE
            try:
                old.resize(size)
            except (SystemError, BufferError):  # as on macOS, or if a traceback holds a view
                (new := mmap.mmap(-1, size, mmap.MAP_PRIVATE)).write(old)
                self._memory[i] = new
            if _HAS_HUGE_PAGES:
                self._memory[i].madvise(mmap.MADV_HUGEPAGE)

    def _load(self, places: np.ndarray, out: Rows) -> None:
        for memory, own in zip(self._memory, map(_as_items, out), strict=True):
            np.frombuffer(memory, own.dtype, self.shape[0]).take(places, out=own, mode="clip")

    def _store(self, places: np.ndarray, rows: Rows) -> None:
        for memory, own in zip(self._memory, map(_as_items, rows), strict=True):
            np.frombuffer(memory, own.dtype, self.shape[0]).put(places, own)


class OnDisk(Records):
    """A file with no name, so that its space comes back however the process ends.

    It is not mapped: its pages would count as the process's own, and faults come one at a time.
    """

    def __init__(self, row: Rows, folder: Path) -> None:
        super().__init__(row)
        self._folder, file = folder, tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._file, self._size = file.fileno(), 4 * self.shape[1]
        weakref.finalize(self, file.close)

    def _grow(self, height: int) -> None:
        held, size = self.shape[0] * self._size, height * self._size
        try:
            if hasattr(os, "posix_fallocate"):  # so that no later write finds the disk full
                os.posix_fallocate(self._file, held, size - held)
            os.ftruncate(self._file, size)
        except OSError as error:
            os.ftruncate(self._file, held)
            raise OSError(
                error.errno,
                f"The RowStore cannot grow to {size:,} bytes in {self._folder}: {error.strerror}. "
                "Nothing has changed, so make room and call again, or save to another disk.",
            ) from None

    def _load(self, places: np.ndarray, out: Rows) -> None:
        self._move(os.preadv, places, words := np.empty((len(places), self.shape[1]), self.dtype))
        for own, field in zip(out, self._fields(words), strict=True):
            own[...] = field

    def _store(self, places: np.ndarray, rows: Rows) -> None:
        spare = np.zeros((len(places), self._size - self._ends[-1]), np.uint8)
        self._move(os.pwritev, places, np.concatenate([*rows, spare], 1))

    def _move(self, call: Callable[..., int], places: np.ndarray, records: np.ndarray) -> None:
        """One call for each run of neighbours."""
        firsts = np.flatnonzero(np.diff(places, prepend=-2) != 1)
        runs = np.stack([places[firsts], firsts, np.diff(firsts, append=len(places))])
        offsets, starts, sizes = (runs * self._size).tolist()
        if hasattr(os, "posix_fadvise"):  # the disk then reads all pages at once; writes read too
            for at, size in zip(offsets, sizes, strict=True):
                os.posix_fadvise(self._file, at, size, os.POSIX_FADV_WILLNEED)
        data = records.ravel().view(np.uint8).data
        for at, start, size in zip(offsets, starts, sizes, strict=True):
            while size:
                done = call(self._file, [data[start : start + min(size, _PIECE)]], at)
                at, start, size = at + done, start + done, size - done


def claim(folder: Path) -> IO[bytes]:
    """The folder is this store's until the result is closed, or its process ends."""
    import fcntl

    folder.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(lock := (folder / "row_store.lock").open("ab"), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise RuntimeError(
            f"Another RowStore has {folder} open. Close that one, or give each its own folder."
        ) from None
    return lock


def _as_bytes(rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(rows).reshape(-1, math.prod(rows.shape[1:])).view(np.uint8)


def _as_items(rows: np.ndarray) -> np.ndarray:
    """NumPy moves a row twice as fast when it is one item."""
    return rows.view(f"V{rows.shape[1]}")[:, 0]
