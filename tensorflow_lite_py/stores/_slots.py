"""Which key has each *slot*, or row of the cache, and which must make way."""

import numpy as np

_LEAST_SAMPLE = 256


class CacheSlots:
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
