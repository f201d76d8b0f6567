"""The CPU's forms of the row operations, for `tuned`. docs/performance.md has the reasons."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

MERGE_CHUNK = 256
STEP_CHUNK = 1024
_BUCKETS_PER_SLOT = 4
_DROP: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}
_CLIP: dict[str, Any] = {"mode": "clip", "wrap_negative_indices": False}

Pair = tuple[jax.Array, jax.Array]


def add_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    return table.at[ids].add(rows, **_DROP)


def set_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    return table.at[ids].set(rows, **_DROP)


def vectorised(rows: jax.Array, ids: jax.Array) -> jax.Array:
    """`rows`, just gathered at `ids`, with their gather compiled to vector instructions.

    LLVM unrolls the copy of up to 64 floats into one move each, and then has too few rows in flight
    to hide the table's cache misses. A division by an opaque 1 makes the loop too long to unroll,
    and XLA keeps it beside the gather. Narrow rows are unrolled even so, and would only lose.
    """
    width = math.prod(rows.shape[ids.ndim :])
    on_one_cpu = jax.default_backend() == "cpu" and jax.typeof(rows).sharding.mesh.size <= 1
    if not (on_one_cpu and rows.dtype == jnp.float32 and width in range(33, 65)):
        return rows
    anything = lax.broadcasted_iota(rows.dtype, rows.shape, rows.ndim - 1)
    # It varies along both axes, or XLA would turn the division into a product.
    anything += lax.expand_dims(ids.astype(rows.dtype), range(ids.ndim, rows.ndim))
    rows = rows / (anything * 0 + 1)
    # Bags get summed, and XLA's library reduction would take the division, but for an idle `where`.
    return jnp.where(rows == rows, rows, jnp.nan) if ids.ndim > 1 else rows


def owners_by_probing(ids: jax.Array) -> jax.Array:
    """A hash table filled one id at a time: XLA compiles a loop over scalars into one kernel."""
    slots, bits = len(ids), min((_BUCKETS_PER_SLOT * len(ids) - 1).bit_length(), 31)
    mixed = ids.astype(jnp.uint32) * jnp.uint32(0x9E3779B1)
    mixed = (mixed ^ (mixed >> 15)) * jnp.uint32(0x2C1B3C6D)  # or strided ids would cluster
    homes = (mixed >> (32 - bits)).astype(jnp.int32)

    def insert(slot: jax.Array, state: Pair) -> Pair:
        firsts, owners = state  # `owners` holds a slot's home bucket until its turn comes

        def owner_in(bucket: jax.Array) -> jax.Array:
            return jnp.minimum(_get(firsts, bucket), slot)

        bucket = lax.while_loop(
            lambda bucket: _get(ids, owner_in(bucket)) != _get(ids, slot),
            lambda bucket: (bucket + 1) & (2**bits - 1),
            _get(owners, slot),
        )
        firsts = _set(firsts, bucket, owner_in(bucket))
        return firsts, _set(owners, slot, _get(firsts, bucket))

    empty = jnp.full(2**bits, slots, jnp.int32)
    return _repeat(slots, insert, (empty, homes))[1]


def sum_duplicates(values: jax.Array, owners: jax.Array) -> jax.Array:
    """Moves each row that has another owner there, in place. The owner `len(values)` is a bin."""
    slots = len(values)

    def append(slot: jax.Array, state: Pair) -> Pair:
        count, strays = state
        is_stray = _get(owners, slot) != slot
        strays = _set(strays, count, jnp.where(is_stray, slot, slots))
        return jnp.where(is_stray, count + 1, count), strays

    padding = jnp.full(slots + MERGE_CHUNK, slots, jnp.int32)
    count, strays = _repeat(slots, append, (jnp.int32(0), padding))

    def move(chunk: jax.Array, values: jax.Array) -> jax.Array:
        sources = _slice(strays, chunk * MERGE_CHUNK, MERGE_CHUNK)
        targets = jnp.where(sources < slots, owners.at[sources].get(**_CLIP), slots)
        rows = vectorised(values.at[sources].get(**_CLIP), sources)
        return set_rows(add_rows(values, targets, rows), sources, jnp.zeros_like(rows))

    return _repeat(-(-count // MERGE_CHUNK), move, values)


def by_chunks(step: Callable[..., Pair], table: jax.Array, ids: jax.Array, rows: jax.Array) -> Pair:
    """`step(table, ids, rows) -> (table, rows)`, a cacheful at a time, with both in place."""

    def take(start: Any, size: int, table: jax.Array, rows: jax.Array) -> Pair:
        table, new_rows = step(table, _slice(ids, start, size), _slice(rows, start, size))
        return table, _set(rows, start, new_rows)

    chunks, rest = divmod(len(ids), STEP_CHUNK)
    state = _repeat(
        chunks, lambda i, state: take(i * STEP_CHUNK, STEP_CHUNK, *state), (table, rows)
    )
    return take(len(ids) - rest, rest, *state) if rest else state


def _repeat(count: Any, body: Callable[..., Any], state: Any) -> Any:
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), body, state)


def _get(vector: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(vector, index, keepdims=False, allow_negative_indices=False)


def _slice(array: jax.Array, start: Any, size: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(array, start, size, allow_negative_indices=False)


def _set(array: jax.Array, start: Any, values: jax.Array) -> jax.Array:
    return lax.dynamic_update_index_in_dim(array, values, start, 0, allow_negative_indices=False)
