"""Rows of their own for an unbounded stream of keys."""

import operator
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .. import kernels
from .._arrays import PyTree, as_size, as_values, batch_max, promoting
from . import _buckets
from ._buckets import Buckets
from ._keys import PADDING_WORD, as_keys, is_padding
from ._rehashing import sources_in
from ._reset import grown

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

    A key hashes to two buckets of 32 rows. If both are full, it replaces a key that was seen long
    ago, but never one of its own batch. Donate the state, and a step costs only its keys.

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

    def occupied(self, state: VocabularyState) -> jax.Array:
        """bool `[rows]`: whether each row has a key. Pass it to `top_k` as `allowed`."""
        return _buckets.occupied(as_values(self._checked(state).table))

    def grow(
        self, state: VocabularyState, tree: PyTree, rows: int, init: Callable[[int], PyTree]
    ) -> tuple[Self, VocabularyState, PyTree]:
        """Moves every key to a taller vocabulary, with its weights, optimizer state, age and count.

        Call it between steps, outside `jit`. Keys get new rows. The arguments stay valid.

        Args:
            state: from `init` or `update`.
            tree: the table and its optimizer's state, as in `reset_rows`.
            rows: the new height.
            init: as in `reset_rows`. It gives the rows that have no key.

        Returns:
            `(vocabulary, state, tree)`.
        """
        taller, state = replace(self, rows=rows), as_values(self._checked(state))
        if rows <= self.rows:
            raise ValueError(f"rows must be more than this Vocabulary's {self.rows}, got {rows}.")
        if isinstance(state.table.keys, jax.core.Tracer):
            raise TypeError("grow changes shapes. Call it between steps, outside jit.")
        table, sources = _rehashed(state.table, rows)
        tree = grown(tree, self.rows, sources, init)
        if candidates := state.candidates:
            waiting, sources = _rehashed(candidates.table, rows)
            candidates = Candidates(waiting, _moved(candidates.counts, sources, 0))
        return taller, VocabularyState(jnp.copy(state.step), table, candidates), tree

    def _checked(self, state: VocabularyState) -> VocabularyState:
        if not isinstance(state, VocabularyState):
            raise TypeError(f"state must come from init or update, got {type(state).__name__}.")
        if state.table.keys.shape != (2, self.rows):
            raise ValueError(
                f"state's keys have shape {state.table.keys.shape}, but this Vocabulary has "
                f"{self.rows} rows. Use the Vocabulary that made it, or that grow returned."
            )
        return state


@jax.jit
@promoting()
def _lookup(table: Buckets, keys: jax.Array) -> jax.Array:
    return _placed_like(keys, _buckets.find(table, _flat(keys)))


@partial(jax.jit, static_argnums=2)
@promoting()
def _update(
    state: VocabularyState, keys: jax.Array, min_count: int
) -> tuple[jax.Array, jax.Array, VocabularyState]:
    # Rows of -1 are skipped as out of range, which `checkify` would report.
    rows, fresh, state = kernels.call_opaque(partial(_admit, min_count), state, _flat(keys))
    return _placed_like(keys, rows), fresh, state


@partial(jax.jit, static_argnums=0)
def _admit(
    min_count: int, state: VocabularyState, keys: jax.Array
) -> tuple[jax.Array, jax.Array, VocabularyState]:
    step, table, candidates = state.step + 1, state.table, state.candidates
    rows = _buckets.find(table, keys)
    result = rows, jnp.full_like(rows, -1), _buckets.seen(table, rows, step), candidates
    is_new = (rows < 0) & ~is_padding(*keys.T)

    def admit(_: jax.Array, result: Any) -> Any:
        rows, _, table, candidates = result
        wanted = (rows < 0) & ~is_padding(*keys.T)  # anew, or XLA hoists work out of the loop
        if candidates:
            waiting, entries, begun = _buckets.insert(candidates.table, keys, wanted, step)
            counts = _buckets.write(candidates.counts.at[begun].set, 0)
            counts = _buckets.write(counts.at[entries].add, 1)
            wanted = kernels.picked(counts, entries, 0) >= min_count
        table, added, fresh = _buckets.insert(table, keys, wanted, step)
        if candidates:
            waiting = _buckets.remove(waiting, jnp.where(fresh < 0, -1, entries))
            candidates = Candidates(waiting, counts)
        return jnp.maximum(rows, added), fresh, table, candidates

    if len(keys):  # a loop of one turn or none, because XLA may copy what goes through a `cond`
        result = jax.lax.fori_loop(0, batch_max(is_new.any().astype(jnp.int32)), admit, result)
    return *result[:2], VocabularyState(step, *result[2:])


def _rehashed(table: Buckets, rows: int) -> tuple[Buckets, np.ndarray]:
    sources = sources_in(table, rows)
    keys = _moved(table.keys, sources, PADDING_WORD)
    return Buckets(keys, _moved(table.last_seen, sources, 0)), sources


def _moved(array: jax.Array, sources: np.ndarray, fill: Any) -> jax.Array:
    at = jnp.asarray(array).at[..., sources]
    return at.get(mode="fill", fill_value=int(fill), wrap_negative_indices=False)


def _flat(keys: jax.Array) -> jax.Array:
    """On a mesh, every device holds the state, and so has to see every key."""
    return kernels.replicated(keys).reshape(-1, 2)


def _placed_like(keys: jax.Array, rows: jax.Array) -> jax.Array:
    rows, split = rows.reshape(keys.shape[:-1]), kernels.sharding_of(keys[..., 0])
    return jax.sharding.reshard(rows, split) if split else rows
