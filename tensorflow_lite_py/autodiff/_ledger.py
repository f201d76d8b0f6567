"""Finds the gradients that it did not pay to hold by rows, so that they can run as written."""

from collections.abc import Iterable

from .._jaxprs import Site
from ._forms import Slots

Key = tuple[int, ...]  # names a call site, and stays the same when the pass runs again


def key_of(site: Site) -> Key:
    return tuple(id(eqn.invars) for eqn in site)


class Ledger:
    def __init__(self, declined: Iterable[Key] = ()) -> None:
        self.declined = frozenset(declined)
        self.gained: set[Key] = set()
        self.lost: set[Key] = set()
        self.has_small = False  # some table was left dense for its size
        self.has_dense_work = False  # some op ran on every row of a table
        self._births: dict[Slots, set[Key]] = {}

    def note(self, site: Site, operands: Iterable[Slots], results: Iterable[Slots]) -> None:
        """The equation made the results' rows, from the operands' if it had any."""
        for slots in {*results} - (given := {*operands}):
            self._births[slots] = {key_of(site), *self._keys(given)}

    def gain(self, support: Iterable[Slots]) -> None:
        """These rows were written in place, or are wanted for their own sake."""
        self.gained |= {key[:depth] for key in self._keys(support) for depth in range(len(key) + 1)}

    def lose(self, support: Iterable[Slots]) -> None:
        """A whole table was made beside these rows."""
        self.lost |= self._keys(support)

    def _keys(self, support: Iterable[Slots]) -> set[Key]:
        return {key for slots in support for key in self._births.get(slots, ())}
