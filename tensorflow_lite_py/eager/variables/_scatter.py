"""Writes some rows of a Variable in place, at a cost that follows their number.

Each distinct row is read once, combined with all the slots that name it, and written once. So the
result is the same on every device: XLA's own scatter lets any duplicate win.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ... import kernels
from ..._arrays import Arrays, as_ids, as_values, concrete, vary_alike, widen
from ...sparse._indexed_slices import IndexedSlices, is_sparse
from ._access import update_in_place, writing_one
from ._cell import Cell
from ._values import as_operand

# From the old rows, each slot's owner and each slot's values, to the new rows.
Combine = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def add(cell: Cell, slices: IndexedSlices, subtract: bool = False) -> None:
    _check_is_sparse(cell, slices)
    cell.check_type(slices, "sparse_delta")
    with writing_one(cell, -slices if subtract else slices) as agreed:
        update_in_place([cell], _add, agreed)


def combine(cell: Cell, slices: IndexedSlices, how: Combine) -> None:
    _check_is_sparse(cell, slices)
    cell.check_shape(slices, "sparse_delta")
    if cell.dtype != jnp.float16 or how is last:
        cell.check_dtype(slices, "sparse_delta")
    elif slices.dtype != jnp.float32:
        raise TypeError(
            f"For {cell.label}, which is float16, make the IndexedSlices from float32 rows. One "
            "of float16 rows holds inf where duplicates would add up to more than 65504."
        )
    if how is quotient and _holds_zero(slices):
        raise ValueError(f"sparse_delta holds a 0, by which {cell.label} cannot be divided.")
    _write(cell, slices.indices, slices.values, how, depth=1)


def update_nd(cell: Cell, indices: ArrayLike, updates: ArrayLike) -> None:
    indices = as_values(indices)
    places, values = as_ids(indices, "indices"), as_operand(cell, updates, "updates")
    if places.ndim < 2 or not 0 < (depth := places.shape[-1]) <= len(cell.shape):
        raise ValueError(
            f"indices must be [updates, depth], with a depth from 1 to the rank of {cell.label}, "
            f"{len(cell.shape)}; got shape {places.shape}. For row ids, pass ids[:, None]."
        )
    sizes, rest = cell.shape[:depth], cell.shape[depth:]
    if values.shape != (expected := (*places.shape[:-1], *rest)):
        raise ValueError(f"updates must have shape {expected}, got {values.shape}.")
    if math.prod(sizes) > kernels.MAX_HEIGHT:
        raise ValueError(
            f"At depth {depth}, {cell.label} has more than {kernels.MAX_HEIGHT} places. Write "
            "whole rows with scatter_update."
        )
    cell.check_dtype(values, "updates")
    if (host := concrete(indices)) is not None:
        for axis, size in enumerate(sizes):
            kernels.check_in_range(host[..., axis], f"indices[..., {axis}]", size)
    ids = _flat_ids(places, sizes)
    _write(cell, ids, values.reshape(len(ids), *rest), last, depth)


def last(rows: jax.Array, owners: jax.Array, values: jax.Array) -> jax.Array:
    slots = jnp.arange(len(owners), dtype=owners.dtype)
    return values[slots.at[owners].max(slots, mode="drop")]


def least(rows: jax.Array, owners: jax.Array, values: jax.Array) -> jax.Array:
    return rows.at[owners].min(values, mode="drop")


def greatest(rows: jax.Array, owners: jax.Array, values: jax.Array) -> jax.Array:
    return rows.at[owners].max(values, mode="drop")


def product(rows: jax.Array, owners: jax.Array, values: jax.Array) -> jax.Array:
    return rows.at[owners].multiply(values, mode="drop")


def quotient(rows: jax.Array, owners: jax.Array, values: jax.Array) -> jax.Array:
    """One divisor at a time, because their product could overflow."""

    def divide(rows: jax.Array, slot: Arrays) -> tuple[jax.Array, None]:
        owner, divisor = slot
        row = rows.at[owner].get(mode="clip")
        return rows.at[owner].set(lax.div(row, divisor), mode="drop"), None

    return lax.scan(divide, rows, (owners, values))[0]


def _write(cell: Cell, ids: jax.Array, values: jax.Array, how: Combine, depth: int) -> None:
    with writing_one(cell, (ids, values), reducible=False) as agreed:
        if len(ids) and math.prod(cell.shape):
            update_in_place([cell], _combine, *agreed, how, depth)


@partial(jax.jit, donate_argnums=0)
def _add(tables: Arrays, slices: IndexedSlices) -> Arrays:
    return [tables[0] + slices]


@partial(jax.jit, donate_argnums=0, static_argnums=(3, 4))
def _combine(tables: Arrays, ids: jax.Array, values: jax.Array, how: Combine, depth: int) -> Arrays:
    """The first `depth` axes count as one, whose rows `ids` name."""

    @kernels.fuse
    def write(table: jax.Array, ids: jax.Array, values: jax.Array) -> jax.Array:
        groups = kernels.group_ids(kernels.usable(ids, len(table)), len(table))
        rows = kernels.unsplit(kernels.take_rows(table, groups.ids))
        new = how(*vary_alike(widen(rows), groups.owners, widen(values)))
        return kernels.set_rows(table, groups.ids, new)

    (table,) = tables
    flat = lax.collapse(table, 0, depth)
    return [write(flat, kernels.unsplit(ids), kernels.unsplit(values)).reshape(table.shape)]


@partial(jax.jit, static_argnums=1)
def _flat_ids(places: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
    """A place that is out of range on any axis gets -1, and never a neighbour's id."""
    places = kernels.unsplit(places).reshape(-1, len(sizes))
    ids, inside = jnp.zeros(len(places), jnp.int32), jnp.ones(len(places), bool)
    for axis, size in enumerate(sizes):
        along = kernels.saturate_ids(places[:, axis], size)
        ids, inside = ids * size + along, inside & (along >= 0) & (along < size)
    return jnp.where(inside, ids, -1)


def _check_is_sparse(cell: Cell, slices: object) -> None:
    if not is_sparse(slices):
        raise TypeError(
            f"sparse_delta must be tfl.IndexedSlices(rows, ids, {cell.shape}), got "
            f"{type(slices).__name__}."
        )


def _holds_zero(slices: IndexedSlices) -> bool:
    ids, values = concrete(slices.indices), concrete(slices.values)
    return ids is not None and values is not None and not values[ids < slices.shape[0]].all()
