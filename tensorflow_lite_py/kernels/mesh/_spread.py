"""Slots that are split over the axes of a mesh, so that each device holds only its own.

Such a vector lists the first device's slots, then the second's, and so on. That is seldom the order
in which they were looked up, which is the one that users see: `gather_spread` restores it.

Automatic axes hide every layout while JAX traces. Slots are then ordered as if all the axes split
them, which is right for any table, and `_routes.py` places them once the layouts are known.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ..._arrays import is_compiling
from ..primitives._merge import Term
from ..primitives._sharding import MeshAxes, axes_of, device_count, replicated, row_axes, unsplit

_ROWS_PER_SLOT = 4  # up to this, summing a whole table over devices beats gathering its slots


class Run(NamedTuple):
    """One lookup's slots, or those of all the turns of a loop."""

    slots: int
    own: int  # on each device, with any padding
    outer: int  # the size of the ids' axes that come before the one that is split
    each_turn: tuple[Run, ...] = ()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Spread:
    mesh: AbstractMesh = field(metadata={"static": True})
    axes: MeshAxes = field(metadata={"static": True})
    # Whether each row is summed on one device, as for a table that is split, and not on all.
    has_homes: bool = field(metadata={"static": True})
    # With automatic axes, the type by which its layout is found.
    table: ShapedArray | None = field(default=None, metadata={"static": True})
    runs: tuple[Run, ...] = field(default=(), metadata={"static": True})
    merged_from: jax.Array | None = None  # once they are merged, the ids as they were before
    at_home: jax.Array | None = None  # and whether each is then on the device that holds its row

    @property
    def slots(self) -> int:
        """How many there are once gathered."""
        return sum(run.slots for run in self.runs)

    @property
    def devices(self) -> int:
        return device_count(self.mesh, self.axes)

    @property
    def is_pair(self) -> bool:
        """Whether two devices are the homes, so that each is shown all the slots."""
        return self.has_homes and self.devices == 2

    @property
    def is_even(self) -> bool:
        """Whether each device has an equal share of each run for every other."""
        n, runs = self.devices, self.runs
        return not any(x.each_turn or x.own * n > x.slots or x.own % (x.outer * n) for x in runs)

    @property
    def place(self) -> Spread:
        """Without what it knows of particular slots."""
        return Spread(self.mesh, self.axes, self.has_homes, self.table)

    @classmethod
    def of(
        cls, table: ShapedArray, ids: ShapedArray, repeats: int = 1, homes: MeshAxes = ()
    ) -> Spread | None:
        """For the gradient of a lookup, with `repeats` slots for each of `ids`.

        None if it is better whole on every device, as for a tall table that is itself whole there.
        `homes` stands in for a table whose type is not at hand.
        """
        height, slots = table.shape[0], ids.size * repeats
        if not (isinstance(height + slots, int) and slots):
            return None
        if mesh := automatic_mesh(table, ids):
            is_tall = height * mesh.size > _ROWS_PER_SLOT * ids.size
            place = cls(mesh, mesh.axis_names, is_tall, ShapedArray(table.shape, jnp.bool_))
        elif axes := homes or row_axes(table):
            place = cls((ids if homes else table).sharding.mesh, axes, True)
        elif axes_of(ids) and not axes_of(table) and height <= _ROWS_PER_SLOT * slots:
            place = cls(ids.sharding.mesh, axes_of(ids), False)
        else:
            return None
        outer = math.prod(ids.shape[: place.split_axis(ids) or 0])
        run = Run(slots, -(-ids.size // place.devices) * repeats, outer)
        return replace(place, runs=(run,)) if is_compiling() else None

    @staticmethod
    def joined(spreads: Sequence[Spread | None]) -> Spread | None:
        """That of these vectors end to end, or None if they have to be gathered first."""
        first, *others = spreads
        if first is None or not others:
            return first
        alike = [x for x in spreads if x and (x.mesh, x.axes) == (first.mesh, first.axes)]
        if len(alike) < len(spreads) or any(x.merged_from is not None for x in alike):
            return None
        runs = tuple(run for x in alike for run in x.runs)
        return replace(first, has_homes=all(x.has_homes for x in alike), runs=runs)

    def split(self, x: jax.Array, ids: ShapedArray, fill: int = 0) -> jax.Array:
        """`[*ids.shape, ...]` as `[slots, ...]`. It stays where it is if its split allows."""
        if (axis := self.split_axis(ids)) is not None:
            return self._by_device(self.placed(x, axis), axis, ids.ndim)
        row = x.shape[ids.ndim :]
        spare = [(0, -ids.size % self.devices)] + [(0, 0)] * len(row)
        x = jnp.pad(unsplit(x).reshape(ids.size, *row), spare, constant_values=fill)
        return self.placed(x)

    def stacked(self, ids: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array, Spread]:
        """The slots of all the turns of a loop, from `[turns, slots, ...]`."""
        turns, slots = ids.shape
        each = self.runs or (Run(slots, slots // self.devices, 1),)
        run = Run(turns * sum(x.slots for x in each), ids.size // self.devices, turns, each)
        return self._by_device(ids, 1, 2), self._by_device(rows, 1, 2), replace(self, runs=(run,))

    def in_order(self, x: jax.Array) -> jax.Array:
        """Slots that are not merged, whole on every device, as they were looked up."""
        by_device = replicated(x).reshape(self.devices, len(x) // self.devices, *x.shape[1:])
        return _restored(by_device, self.runs)

    def split_in_order(self, x: jax.Array) -> jax.Array:
        """The same, but still split, if `is_even`. Runs that are dealt out can join in place."""
        devices, sizes = self.devices, [run.slots for run in self.runs]
        if len(sizes) == self.runs[0].outer == 1:
            return x
        move = jax.sharding.reshard if self.mesh.explicit_axes else lax.with_sharding_constraint
        dealt = []
        for own, run in zip(part_slots(x, sizes, self), self.runs, strict=True):
            shape = devices, run.outer, run.own // run.outer // devices, devices, *x.shape[1:]
            own = move(self.reshaped(own, shape), self._sharding(3))
            dealt.append(lax.collapse(own.swapaxes(0, 1), 0, 3))
        return self.reshaped(move(jnp.concatenate(dealt), self._sharding(0)), x.shape)

    def placed(self, x: jax.Array, axis: int = 0) -> jax.Array:
        return jax.sharding.reshard(x, self._sharding(axis)) if self.mesh.explicit_axes else x

    def reshaped(self, x: jax.Array, shape: tuple[int, ...], axis: int = 0) -> jax.Array:
        split = self._sharding(axis) if self.mesh.explicit_axes else None
        return lax.reshape(x, shape, out_sharding=split)

    def _sharding(self, axis: int) -> NamedSharding:
        return NamedSharding(self.mesh, P(*[None] * axis, self.axes))

    def split_axis(self, ids: ShapedArray) -> int | None:
        fitting = [i for i, size in enumerate(ids.shape) if size % self.devices == 0]
        axis = next((i for i, names in enumerate(ids.sharding.spec) if names), None)
        return next((i for i in fitting if axis in (i, None)), None)

    def _by_device(self, x: jax.Array, axis: int, rank: int) -> jax.Array:
        """Flattens the first `rank` axes, of which `axis` is split."""
        slots, row = math.prod(x.shape[:rank]), x.shape[rank:]
        if (outer := math.prod(x.shape[:axis])) > 1:
            shape = outer, self.devices, slots // outer // self.devices, *row
            x = self.reshaped(x, shape, 1).swapaxes(0, 1)
        return self.reshaped(x, (slots, *row))


def automatic_mesh(*avals: ShapedArray) -> AbstractMesh | None:
    meshes = (x.sharding.mesh for x in avals)
    return next((x for x in meshes if x.size > 1 and x.are_all_axes_auto), None)


def join_slots(vectors: Sequence[jax.Array], spread: Spread | None) -> jax.Array:
    """End to end. If they are split, each device joins its own."""
    if len(vectors) == 1 or spread is None:
        return lax.concatenate(vectors, 0)
    return _flat(lax.concatenate([_in_shares(x, spread) for x in vectors], 1), spread)


def part_slots(vector: jax.Array, sizes: Sequence[int], spread: Spread | None) -> list[jax.Array]:
    """Undoes `join_slots`."""
    if len(sizes) == 1:
        return [vector]
    if spread is None:
        return list(lax.split(vector, sizes))
    parts = lax.split(_in_shares(vector, spread), [size // spread.devices for size in sizes], 1)
    return [_flat(x, spread) for x in parts]


def joined_values(terms: Sequence[Term], spread: Spread | None) -> jax.Array:
    return join_slots([term.values() for term in terms], spread)


def _in_shares(x: jax.Array, spread: Spread) -> jax.Array:
    return spread.reshaped(x, (spread.devices, len(x) // spread.devices, *x.shape[1:]))


def _flat(x: jax.Array, spread: Spread) -> jax.Array:
    return spread.reshaped(x, (x.shape[0] * x.shape[1], *x.shape[2:]))


def _restored(by_device: jax.Array, runs: Sequence[Run]) -> jax.Array:
    def restored(x: jax.Array, run: Run) -> jax.Array:
        x = x.reshape(len(x), run.outer, run.own // run.outer, *x.shape[2:]).swapaxes(0, 1)
        if run.each_turn:
            return lax.collapse(jax.vmap(partial(_restored, runs=run.each_turn))(x), 0, 2)
        return lax.collapse(x, 0, 3)[: run.slots]

    by_run = lax.split(by_device, [run.own for run in runs], 1)
    return jnp.concatenate(list(map(restored, by_run, runs)))
