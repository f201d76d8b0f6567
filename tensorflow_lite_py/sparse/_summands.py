"""A row-sparse array as the kernels take it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import jax

from .._arrays import widen
from ..kernels import Spread, Term, gather_spread, group_spread, joined_values, sum_spread


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Summands:
    """Ids in `[0, height]`, and their rows as terms, which need never be joined into one array.

    Unlike an `IndexedSlices`, whose structure must not change in a `scan` or a `cond`, it keeps
    `merged` in its type. So that fact crosses `jit` and `custom_jvp` with the arrays.
    """

    ids: jax.Array
    terms: tuple[Term, ...]
    shape: tuple[int, ...] = field(metadata={"static": True})
    merged: bool = field(default=False, metadata={"static": True})  # no row is named twice
    spread: Spread | None = None  # if they are split

    @property
    def values(self) -> jax.Array:
        return joined_values(self.terms, self.spread)

    @property
    def at_home(self) -> jax.Array | None:
        return self.spread.at_home if self.spread else None

    def with_values(self, values: jax.Array) -> Summands:
        return replace(self, terms=(Term(values),))

    def merge(self) -> Summands:
        """The same array with distinct ids, and their sums in at least float32."""
        if self.merged:
            return self.with_values(widen(self.values))
        (ids, owners), spread = group_spread(self.ids, self.shape[0], self.spread)
        sums = sum_spread(owners, self.terms, len(ids), self.spread)
        return Summands(ids, (Term(sums),), self.shape, True, spread)

    def gathered(self) -> Summands:
        """The same array, with every slot on every device."""
        if self.spread is None:
            return self
        ids, values = gather_spread(self.ids, self.values, self.shape[0], self.spread)
        return Summands(ids, (Term(values),), self.shape, self.merged)
