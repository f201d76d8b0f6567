"""Merges duplicate ids with static shapes.

The first slot that holds an id *owns* it: the owner receives the sum, and the others become
padding. Every method finds the same owners, so the choice never shows in a result.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..._arrays import summing_dtype, widen
from ._ids import in_range, pad_out_of_range, per_row
from ._kernel import Kernel
from ._rows import IN_BOUNDS, gather, masked, take_rows, zero_padding
from ._sharding import replicated, sharding_of

_PAIRWISE_SLOTS = 64
_BUCKETS_PER_SLOT = 8

TermLayout = tuple[tuple[int, bool], ...]  # for each term: its repeats, and whether it has weights


class Groups(NamedTuple):
    ids: jax.Array  # each distinct id in its owner's slot, and padding elsewhere
    owners: jax.Array  # for each slot, the slot that owns its id; for padding, the slot count

    @classmethod
    def of(cls, ids: jax.Array, firsts: jax.Array, height: int) -> Groups:
        """`firsts` gives, for each slot, the first with the same id."""
        owners = jnp.where(in_range(ids, height), firsts, len(ids))
        return cls(jnp.where(owners == _slots(ids), ids, height), owners)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Term:
    """A run of slots, of which every `repeats` share one row, as a bag's share its gradient."""

    rows: jax.Array
    weights: jax.Array | None = None  # one for each slot
    repeats: int = field(default=1, metadata={"static": True})

    def values(self) -> jax.Array:
        """One row for each slot."""
        rows, repeats = self.rows, self.repeats
        rows = rows if repeats == 1 else rows.repeat(repeats, 0, out_sharding=sharding_of(rows))
        return rows if self.weights is None else rows * per_row(self.weights, rows)


class Summing(Kernel):
    """Sums terms by their owners. A row program can hold one, so the sums need not be stored."""


def group_ids(ids: jax.Array, height: int) -> Groups:
    """Groups a vector of ids, in time and memory that do not follow `height`."""
    return Groups(*group_ids_p(replicated(ids), height=height)) if len(ids) else Groups(ids, ids)


def sum_rows(owners: jax.Array, terms: Sequence[Term], count: int) -> jax.Array:
    """`count` rows, each the sum of the slots that it owns, in at least float32."""
    return sum_rows_p(owners, *jax.tree.leaves(terms), layout=layout_of(terms), count=count)[0]


def read_sums(ids: jax.Array, terms: Sequence[Term], wanted: jax.Array, height: int) -> jax.Array:
    """The rows `wanted` of the dense array that `ids` and `terms` stand for."""
    owners = group_ids(jnp.concatenate([ids, wanted]), height).owners
    sums = sum_rows(owners[: len(ids)], jax.tree.map(replicated, terms), len(owners))
    return zero_padding(wanted, take_rows(sums, owners[len(ids) :]), height)


def layout_of(terms: Sequence[Term]) -> TermLayout:
    return tuple((term.repeats, term.weights is not None) for term in terms)


def terms_of(operands: Sequence[Any], layout: TermLayout) -> list[Term]:
    supply = iter(operands)
    return [Term(next(supply), next(supply) if weighted else None, n) for n, weighted in layout]


def slot_values(operands: Sequence[jax.Array], layout: TermLayout) -> jax.Array:
    return widen(lax.concatenate([term.values() for term in terms_of(operands, layout)], 0))


def _owners_by_hashing(ids: jax.Array) -> jax.Array:
    """Slots race for hash buckets, which on a CPU is much quicker than XLA's sort.

    The winner of a bucket owns every slot with its id. Ids that lost to another id race again
    under a new hash; about three rounds settle them all.
    """
    bits = min((_BUCKETS_PER_SLOT * len(ids) - 1).bit_length(), 30)
    unsettled = len(ids)

    def race(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        multiplier, owners = state
        buckets = (ids.astype(jnp.uint32) * multiplier >> (32 - bits)).astype(jnp.int32)
        racing = owners == unsettled
        winners = _first_in_bucket(buckets, jnp.where(racing, _slots(ids), unsettled), 2**bits)
        owners = jnp.where(racing & (gather(ids, winners) == ids), winners, owners)
        return multiplier * jnp.uint32(0x2C1B3C6D), owners

    start = jnp.uint32(0x9E3779B1), jnp.full_like(ids, unsettled)
    return lax.while_loop(lambda state: (state[1] == unsettled).any(), race, start)[1]


def _slots(ids: jax.Array) -> jax.Array:
    return lax.iota(jnp.int32, len(ids))


def _first_in_bucket(buckets: jax.Array, slots: jax.Array, count: int) -> jax.Array:
    empty = jnp.full(count, len(slots), jnp.int32)
    return gather(empty.at[buckets].min(slots, **IN_BOUNDS), buckets)


def _group(ids: jax.Array, height: int) -> list[jax.Array]:
    ids = pad_out_of_range(ids, height)
    if len(ids) <= _PAIRWISE_SLOTS:
        owners = jnp.where(ids[:, None] == ids[None], _slots(ids)[None], len(ids)).min(axis=1)
    elif height < _BUCKETS_PER_SLOT * len(ids):
        owners = _first_in_bucket(ids, _slots(ids), height + 1)
    else:
        owners = _owners_by_hashing(ids)
    return list(Groups.of(ids, owners, height))


def _no_sums(
    owners: jax.Array, rows: jax.Array, *_: object, count: int, **__: object
) -> list[jax.Array]:
    return [jnp.zeros_like(rows, summing_dtype(rows.dtype), shape=(count, *rows.shape[1:]))]


def _sum(
    owners: jax.Array, *operands: jax.Array, layout: TermLayout, count: int
) -> list[jax.Array]:
    (sums,), values = _no_sums(owners, *operands, count=count), slot_values(operands, layout)
    at = sums.at[jnp.clip(owners, 0, count - 1)]
    return [at.add(masked(owners, values, count), **IN_BOUNDS)]


group_ids_p = Kernel("group_ids", _group, types=lambda ids, height: [ids, ids], is_job=True)
sum_rows_p = Summing("sum_rows", _sum, types=_no_sums, is_job=True)
