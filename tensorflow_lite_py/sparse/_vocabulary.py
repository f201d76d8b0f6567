"""Rows of their own for an unbounded stream of keys."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import ArrayLike

from .. import kernels
from .._arrays import PyTree, as_int, as_size, as_values, promoting
from . import _buckets
from ._batches import Batch, by_rows, for_batch
from ._buckets import Buckets
from ._growing import grown, rehashed
from ._keys import PADDING_WORD, as_keys, is_padding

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
        if not 0 < as_int(self.min_count, "min_count") < 2**30:
            raise ValueError(f"min_count must be from 1 to 2**30 - 1, got {self.min_count}.")

    def init(self, mesh: Mesh | None = None) -> VocabularyState:
        """The state in which no key has been seen. A `mesh` splits it, as `shard_table` does."""
        if mesh is not None:
            _check_divides(self.rows, mesh.size)
            own = replace(self, rows=self.rows // mesh.size).init
            specs = by_rows(jax.eval_shape(own), mesh.axis_names)
            return jax.jit(jax.shard_map(own, mesh=mesh, in_specs=(), out_specs=specs))()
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
        return ~is_padding(*as_values(self._checked(state).table.keys))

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
        shard = jnp.asarray(state.table.last_seen).addressable_data(0)
        _check_divides(rows, self.rows // len(shard))
        table, sources = rehashed(state.table, state.table, empty := _buckets.empty(rows))
        tree = grown(tree, self.rows, sources, init)
        if candidates := state.candidates:
            unseen = Candidates(empty, jnp.zeros(rows, jnp.int32))
            candidates, _ = rehashed(candidates.table, candidates, unseen)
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


def _check_divides(rows: int, devices: int) -> None:
    if rows % devices:
        raise ValueError(
            f"A Vocabulary of {rows} rows does not divide over {devices} devices. Give it "
            f"tfl.distribute.padded_rows({rows}, mesh), or keep it whole, by init() with no mesh."
        )


@jax.jit
@promoting()
def _lookup(table: Buckets, keys: jax.Array) -> jax.Array:
    def find(table: Buckets, batch: Batch) -> Any:
        return (rows := _buckets.find(table, batch.keys, batch.shards)), rows, table

    return for_batch(find, table, table.last_seen, keys)[0]


@partial(jax.jit, static_argnums=2)
@promoting()
def _update(state: VocabularyState, keys: jax.Array, min_count: int) -> Any:
    return for_batch(partial(_admit, min_count), state, state.table.last_seen, keys)


@partial(jax.jit, static_argnums=0)
def _admit(min_count: int, state: VocabularyState, batch: Batch) -> Any:
    step, keys, shards = state.step + 1, batch.keys, batch.shards
    rows = _buckets.find(state.table, keys, shards)
    table = _buckets.seen(state.table, rows, step, shards)
    is_new = (rows < 0) & ~is_padding(*keys.T)

    def admit(_: jax.Array, result: Any) -> Any:
        rows, _, table, candidates = result
        wanted = (rows < 0) & ~is_padding(*keys.T)  # anew, or XLA hoists work out of the loop
        if candidates:
            (waiting, counts), entries, totals = _counted(candidates, batch, wanted, step)
            wanted = totals >= min_count
        table, added, fresh = _buckets.insert(table, batch, wanted, step)
        if candidates:
            remove = partial(_buckets.with_keys, keys=PADDING_WORD, step=step)
            waiting = shards.write(remove, waiting, jnp.where(fresh < 0, -1, entries))
            candidates = Candidates(waiting, counts)
        return jnp.maximum(rows, added), fresh, table, candidates

    result = rows, jnp.full_like(rows, -1), table, state.candidates
    if len(keys):  # a loop of one turn or none, because XLA may copy what goes through a `cond`
        result = jax.lax.fori_loop(0, _buckets.anywhere(is_new.any(), shards), admit, result)
    return *result[:2], VocabularyState(step, *result[2:])


def _counted(candidates: Candidates, batch: Batch, wanted: jax.Array, step: jax.Array) -> Any:
    """The candidates with the wanted keys counted, and each key's entry there and its count."""
    (table, counts), shards = candidates, batch.shards
    known = _buckets.find(table, jnp.where(wanted[:, None], batch.keys, PADDING_WORD), shards)
    table = _buckets.seen(table, known, step, shards)
    table, entries, begun = _buckets.insert(table, batch, wanted & (known < 0), step)
    entries = jnp.maximum(known, entries)
    counts = shards.write(lambda x, i: x.at[i].set(0), counts, begun)
    counts = shards.write(lambda x, i, times: x.at[i].add(times), counts, entries, batch.times)
    (totals,) = shards.ask(lambda rows: [kernels.picked(counts, rows, 0)], entries)
    return (table, counts), entries, totals
