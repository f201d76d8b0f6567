"""The distributions that ids are drawn from. Each is a pytree, and a draw costs no range."""

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from ._draws import AliasTable, below, random_words, read

_RUNS_PER_E_FOLD = 256
_TAILS_KEPT = 128


class Distribution(Protocol):
    @property
    def size(self) -> int:
        """Ids are in `[0, size)`."""

    def draw(self, key: jax.Array, count: int) -> jax.Array:
        """Independent int32 ids."""

    def probability(self, ids: jax.Array) -> jax.Array:
        """In float32, for ids in range."""

    def tail(self, taken: np.ndarray) -> np.ndarray:
        """The least probability that can be left once so many ids are taken."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class Uniform:
    size: int

    def draw(self, key: jax.Array, count: int) -> jax.Array:
        return below(self.size, *random_words(key, 2, count))

    def probability(self, ids: jax.Array) -> jax.Array:
        return jnp.full_like(ids, 1 / self.size, jnp.float32)

    def tail(self, taken: np.ndarray) -> np.ndarray:
        return 1 - taken / self.size


@jax.tree_util.register_static
@dataclass(frozen=True)
class LogUniform:
    size: int

    def draw(self, key: jax.Array, count: int) -> jax.Array:
        """Picks a narrow run of ids, then a pair that mirror each other in it, then one of those.

        Probability falls almost linearly along a run, so its pairs are equally likely to 1e-5.
        """
        (edges, runs), words = _runs(self.size), random_words(key, 6, count)
        run = runs.draw(*words[:3])
        start, stop = read(edges, run), read(edges, run + 1)
        offset = below(stop - start, *words[3:5])
        one, other = start + offset, stop - 1 - offset
        odds = self.probability(one) / self.probability(other)
        keeps = words[5].astype(jnp.float32) * 2.0**-32 < odds / (1 + odds)
        return jnp.where(keeps, one, other)

    def probability(self, ids: jax.Array) -> jax.Array:
        return jnp.log1p(1 / (ids.astype(jnp.float32) + 1)) / math.log1p(self.size)

    def tail(self, taken: np.ndarray) -> np.ndarray:
        return np.log1p((self.size - taken) / (taken + 1)) / math.log1p(self.size)


@lru_cache(16)
def _runs(size: int) -> tuple[np.ndarray, AliasTable]:
    """The edges of runs that are about equally likely, and a table that picks one."""
    count = math.ceil(_RUNS_PER_E_FOLD * math.log1p(size))
    edges = np.unique(np.geomspace(1, size + 1, count).round())
    return (edges - 1).astype(np.int32), AliasTable.of(np.diff(np.log(edges)) / math.log1p(size))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Tabulated:
    probabilities: jax.Array
    table: AliasTable
    support: int = field(metadata={"static": True})  # how many ids can be drawn
    tails: tuple[float, ...] = field(metadata={"static": True})  # at `_ranks(support)`

    @classmethod
    def of(cls, probabilities: np.ndarray) -> Self:
        rising = np.sort(probabilities[probabilities > 0])
        tails = np.cumsum(rising)[::-1][_ranks(len(rising))]
        on_host = probabilities.astype(np.float32), AliasTable.of(probabilities)
        with jax.ensure_compile_time_eval():
            shares, table = jax.tree.map(jnp.asarray, on_host)
        return cls(shares, table, len(rising), tuple(tails.tolist()))

    @property
    def size(self) -> int:
        return len(self.probabilities)

    def draw(self, key: jax.Array, count: int) -> jax.Array:
        return self.table.draw(*random_words(key, 3, count))

    def probability(self, ids: jax.Array) -> jax.Array:
        return read(self.probabilities, ids)

    def tail(self, taken: np.ndarray) -> np.ndarray:
        return np.array(self.tails)[np.searchsorted(_ranks(self.support), taken)]


def _ranks(support: int) -> np.ndarray:
    return np.geomspace(1, support, _TAILS_KEPT).round().astype(np.int64) - 1
