"""The host's side: where each key's rows are, and which must move for a batch."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ..sparse._raw_ids import PADDING
from ._index import KeyIndex
from ._records import Records, Rows
from ._tables import transfer_size

_LEAST_SAMPLE = 256


class Swap(NamedTuple):
    """What a batch needs. Nothing has moved yet."""

    keys: np.ndarray
    places: np.ndarray
    wanted: np.ndarray  # the distinct places that are not cached, with the new keys' last
    new: np.ndarray
    spare: np.ndarray  # a slot for each, and then the last slot if they leave it
    leaving: np.ndarray  # the spare slots that have a key
    rows: Rows  # of those that are not new, and room for one more


class CacheSlots:
    """Which key has each *slot*, or row of the cache, and which must make way."""

    def __init__(self, height: int) -> None:
        self.places = np.full(height, -1, np.intp)
        self._used_at = np.full(height, -1, np.int64)  # the last fetch that asked for each
        self._now = self._given_at = self._written_at = self._filled = self._hand = 0

    def spare(self, count: int, used: np.ndarray) -> np.ndarray:
        """Up to `count` slots that are not `used`, and then the last, which is a last resort.

        Empty ones go first. Then a hand goes round, and takes the stalest half of those it passes.
        """
        self._now += 1
        self._used_at[used], last = self._now, len(self.places) - 1
        empty = np.arange(self._filled, min(self._filled + count, last))
        count, size, window = count - len(empty), 0, empty[:0]
        while len(window) < count and size < self._filled:
            size = min(max(2 * count, 2 * size, _LEAST_SAMPLE), self._filled)
            window = np.arange(self._hand, self._hand + size)
            window[self._filled - self._hand :] -= self._filled
            window = window[self._used_at[window] < self._now]
        if len(window) > count:
            window = window[np.argpartition(self._used_at[window], count)[:count]]
        self._hand = (self._hand + size) % max(self._filled, 1)
        return np.concatenate([empty, window, [last]])

    def give(self, slots: np.ndarray, places: np.ndarray) -> None:
        self.places[-1], self._given_at = -1, self._now
        self.places[slots], self._used_at[slots] = places, self._now
        self._filled = min(self._filled + len(slots), len(self.places) - 1)

    def changed(self) -> np.ndarray:
        """Those that may differ from the host's rows."""
        return np.flatnonzero((self._used_at >= self._written_at) & (self.places >= 0))

    def note_written(self) -> None:
        self._written_at = self._given_at  # a step may yet change the last batch's rows


class Host:
    def __init__(self, records: Records, keys: np.ndarray, seed: int, cache_rows: int) -> None:
        self.seed = seed
        self.records, self.index, self.slots = records, KeyIndex(), CacheSlots(cache_rows)
        self.index.reserve(records.shape[0])
        self.index.add(keys)
        self._evicted: tuple[np.ndarray, Rows] | None = None
        self._ahead: Future[Swap] | None = None
        self._worker = ThreadPoolExecutor(1, "RowStore")

    def settle(self) -> Swap | None:
        """Ends the work that was left to overlap a step, and gives any swap that was planned."""
        # If planning failed, the fetch will plan again, and raise.
        swap = self._ahead.result() if self._ahead and not self._ahead.exception() else None
        self._ahead = None
        self._write_back()
        return swap

    def plan_ahead(self, keys: np.ndarray) -> None:
        self._ahead = self._worker.submit(self.plan, keys)

    def plan(self, keys: np.ndarray) -> Swap:
        self._write_back()
        (places, new), last = self.places_of(keys), len(self.slots.places) - 1
        ids = self.index.slots.take(places)
        ids[ids == last] = -1  # a key that had to take the mark's row gives it up again
        wanted = np.sort(places[ids < 0])
        wanted = wanted[wanted > np.concatenate([[-1], wanted[:-1]])]
        if len(spare := self.slots.spare(len(wanted), ids)) < len(wanted):
            raise ValueError(
                f"The batch has {len(np.unique(places[places >= 0]))} distinct keys, and the cache "
                f"holds {last + 1}. Nothing has changed. Raise cache_rows, or cut the batch."
            )
        known, leaving = wanted[: len(wanted) - len(new)], spare[self.slots.places[spare] >= 0]
        rows = self.records.read(known, transfer_size(len(known) + 1))
        return Swap(keys, places, wanted, new, spare, leaving, rows)

    def commit(self, swap: Swap, evicted: Rows) -> np.ndarray:
        """Takes the rows that leave the cache, and returns the batch's slots."""
        places, slots = self.slots.places[swap.leaving], swap.spare[: len(swap.wanted)]
        self._evicted = places, evicted
        self.index.add(swap.new)
        self.index.slots[places], self.index.slots[swap.wanted] = -1, slots
        self.slots.give(slots, swap.wanted)
        return self.index.slots.take(swap.places)

    def places_of(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each key's place, with -1 for padding; and the new keys, for which it makes room."""
        places, new = self.index.find(keys), keys[:0]
        if len(unseen := np.flatnonzero((places < 0) & (keys != PADDING))):
            new, numbers = np.unique(keys[unseen], return_inverse=True)
            places[unseen], count = self.index.count + numbers, self.index.count + len(new)
            # By eighths, because an incremental checkpoint needs the height to stay as it was.
            height = count + -count % max(1 << count.bit_length() >> 4, 64)
            self.index.reserve(height)
            self.records.reserve(height)
        return places, new

    def _write_back(self) -> None:
        if self._evicted:
            self.records.write(*self._evicted)
            self._evicted = None
