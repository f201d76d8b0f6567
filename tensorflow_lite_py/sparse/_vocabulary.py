"""Rows of their own for an unbounded stream of keys."""

import operator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .. import kernels
from .._arrays import as_size, as_values, promoting
from . import _buckets
from ._buckets import Buckets
from ._keys import as_keys

_MAX_ROWS = kernels.MAX_HEIGHT // 2  # a key has two words


class Candidates(NamedTuple):
    """The keys that have no row yet, and how often each has been seen."""

    table: Buckets
    counts: jax.Array


class VocabularyState(NamedTuple):
    """Which key has which row. It is a pytree: save it in the same checkpoint as the table.

    It takes 12 bytes a row, or 28 with a `min_count` above 1. `state.table.keys[:, row]` is the
    key that has that row, or padding. The other fields are private.
    """

    step: jax.Array
    table: Buckets
    candidates: Candidates | None  # None if every key is admitted at once


@dataclass(frozen=True)
class Vocabulary:
    """Gives each key a row of its own, inside a jitted step.

    The object holds only settings; you carry the state that `init` makes.

    A key hashes to a bucket of 32 rows. If that is full, it replaces the key there that was seen
    longest ago, but never one of its own batch. Donate the state, and a step costs only its keys.

    Args:
        rows: the table's height.
        min_count: a key gets its row when it has been seen this many times.

    >>> vocabulary = tfl.Vocabulary(4, min_count=2)
    >>> ids, fresh, state = vocabulary.update(vocabulary.init(), tfl.id_keys(["a", "b", "a"]))
    >>> ids.tolist(), fresh.tolist()
    ([3, -1, 3], [3, -1, -1])
    """

    rows: int
    _: KW_ONLY
    min_count: int = 1

    def __post_init__(self) -> None:
        as_size(self.rows, "rows", _MAX_ROWS)
        if not 0 < operator.index(self.min_count) < 2**30:
            raise ValueError(f"min_count must be from 1 to 2**30 - 1, got {self.min_count}.")

    def init(self) -> VocabularyState:
        """The state in which no key has been seen."""
        candidates = None
        if self.min_count > 1:
            candidates = Candidates(_buckets.empty(self.rows), jnp.zeros(self.rows, jnp.int32))
        return VocabularyState(jnp.zeros((), jnp.uint32), _buckets.empty(self.rows), candidates)

    def lookup(self, state: VocabularyState, keys: ArrayLike) -> jax.Array:
        """Each key's row, or -1 if it has none or is padding. `keys` come from `id_keys`."""
        return _lookup(self._checked(state).table, as_keys(keys))

    def update(
        self, state: VocabularyState, keys: ArrayLike
    ) -> tuple[jax.Array, jax.Array, VocabularyState]:
        """Counts a batch of keys, gives rows to new ones, and evicts old ones to make room.

        Args:
            state: from `init` or an earlier `update`.
            keys: from `id_keys`.

        Returns:
            `(ids, fresh, state)`. `ids` is what `lookup` now gives. `fresh` is a vector of the rows
            that got a new key, padded with -1; pass it to `reset_rows`.
        """
        if (self._checked(state).candidates is None) != (self.min_count == 1):
            raise ValueError(
                f"state was not made for min_count={self.min_count}. To change it to or from 1, "
                "use state._replace(candidates=vocabulary.init().candidates)."
            )
        return _update(as_values(state), as_keys(keys), self.min_count)

    def _checked(self, state: VocabularyState) -> VocabularyState:
        if not isinstance(state, VocabularyState):
            raise TypeError(f"state must come from init or update, got {type(state).__name__}.")
        if state.table.keys.shape != (2, self.rows):
            raise ValueError(
                f"state's keys have shape {state.table.keys.shape}, but this Vocabulary has "
                f"{self.rows} rows. A key's bucket follows from that number, so it cannot change."
            )
        return state


@jax.jit
@promoting()
def _lookup(table: Buckets, keys: jax.Array) -> jax.Array:
    return _placed_like(keys, _buckets.find(table, _flat(keys)).rows)


@partial(jax.jit, static_argnums=2)
@promoting()
def _update(
    state: VocabularyState, keys: jax.Array, min_count: int
) -> tuple[jax.Array, jax.Array, VocabularyState]:
    step, candidates = state.step + 1, state.candidates
    probe = _buckets.find(state.table, _flat(keys))
    if candidates is None:
        table, rows, fresh = _buckets.insert(state.table, probe, probe.rows < 0, step)
    else:
        candidates, entries, counts = _counted(candidates, probe.keys, probe.rows < 0, step)
        table, rows, fresh = _buckets.insert(state.table, probe, counts >= min_count, step)
        admitted = jnp.where(fresh < 0, -1, entries)
        candidates = candidates._replace(table=_buckets.remove(candidates.table, admitted))
    return _placed_like(keys, rows), fresh, VocabularyState(step, table, candidates)


def _counted(
    candidates: Candidates, keys: jax.Array, wanted: jax.Array, step: jax.Array
) -> tuple[Candidates, jax.Array, jax.Array]:
    """The new candidates, and each wanted key's entry and count. One pushed out restarts."""
    height, probe = len(candidates.counts), _buckets.find(candidates.table, keys)
    table, entries, _ = _buckets.insert(candidates.table, probe, wanted, step)
    firsts, owners = kernels.group_ids(entries, height)
    sightings = kernels.sum_rows(owners, [kernels.Term(jnp.ones_like(entries))], len(entries))
    before = jnp.where(probe.rows < 0, 0, kernels.take_rows(candidates.counts, probe.rows))
    totals = jnp.minimum(before + sightings, 2**30)
    counts = jnp.where(entries < 0, 0, kernels.take_rows(totals, owners))
    return Candidates(table, kernels.set_rows(candidates.counts, firsts, totals)), entries, counts


def _flat(keys: jax.Array) -> jax.Array:
    """On a mesh, every device holds the state, and so has to see every key."""
    return kernels.replicated(keys).reshape(-1, 2)


def _placed_like(keys: jax.Array, rows: jax.Array) -> jax.Array:
    rows, split = rows.reshape(keys.shape[:-1]), kernels.sharding_of(keys[..., 0])
    return jax.sharding.reshard(rows, split) if split else rows
