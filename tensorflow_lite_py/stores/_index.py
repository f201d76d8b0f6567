"""Numbers keys in the order of their arrival. That number is the key's *place* in a store."""

import numpy as np

from ..kernels import MAX_HEIGHT
from ..sparse._raw_ids import PADDING

_BLOCK = 2**16  # keys that a rebuild inserts at once


class KeyIndex:
    """A hash table with open addressing, at most a third full, that probes for a batch at once."""

    def __init__(self) -> None:
        self.count = 0
        self.keys = np.full(1, PADDING)  # by place
        self.slots = np.full(2, -1, np.int32)  # in the cache, or negative. The last is place -1's.
        self._table = np.full(2, -1, np.int32)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's place, or -1."""
        table, turn = self._table, 0
        places = table.take(homes := _homes(keys, table)).astype(np.intp)
        searching = np.flatnonzero((self.keys.take(places) != keys) & (places >= 0))
        while len(searching):
            turn += 1
            places[searching] = found = table.take(_probe(homes[searching], turn, table))
            searching = searching[(self.keys.take(found) != keys[searching]) & (found >= 0)]
        return places

    def reserve(self, height: int) -> None:
        """Makes room for that many keys in all."""
        if height > MAX_HEIGHT:
            raise ValueError(f"A RowStore holds up to {MAX_HEIGHT} keys. Split them among several.")
        if (more := height - len(self.keys)) > 0:
            self.keys, self.slots = (
                np.pad(self.keys, (0, more), constant_values=PADDING),
                np.pad(self.slots, (0, more), constant_values=-1),
            )
        if 3 * height > len(self._table):
            table = np.full(1 << (3 * height).bit_length(), -1, np.int32)
            self._table = self._with(table, 0, self.count)

    def add(self, keys: np.ndarray) -> None:
        """Takes distinct new keys, for which there is room."""
        start, self.count = self.count, self.count + len(keys)
        self.keys[start : self.count] = keys
        self._with(self._table, start, self.count)

    def _with(self, table: np.ndarray, start: int, stop: int) -> np.ndarray:
        for first in range(start, stop, _BLOCK):
            places, turn = np.arange(first, min(first + _BLOCK, stop)), 0
            homes = _homes(self.keys[places], table)
            while len(places):
                at = _probe(homes, turn, table)
                is_free = table[at] < 0
                table[at[is_free]] = places[is_free]
                has_lost = table[at] != places
                places, homes, turn = places[has_lost], homes[has_lost], turn + 1
        return table


def _homes(keys: np.ndarray, table: np.ndarray) -> np.ndarray:
    mixed = keys * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> 32
    mixed *= np.uint64(0xD6E8FEB86659FD93)
    return (mixed >> (65 - len(table).bit_length())).view(np.int64)


def _probe(homes: np.ndarray, turn: int, table: np.ndarray) -> np.ndarray:
    """Triangular steps reach every entry of a table whose size is a power of two."""
    return (homes + turn * (turn + 1) // 2) & (len(table) - 1)
