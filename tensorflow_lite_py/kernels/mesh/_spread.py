"""Slots that are split over the explicit axes of a mesh, so that each device holds only its own.

Such a vector lists the first device's slots, then the second's, and so on. That is seldom the order
in which they were looked up, which is the one that users see: `gather_spread` restores it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ..._arrays import is_compiling
from ..primitives._sharding import MeshAxes, axes_of, device_count, reshaped, row_axes, unsplit

_ROWS_PER_SLOT = 4  # up to this, summing a whole table over devices beats gathering its slots


class Run(NamedTuple):
    """One lookup's slots."""

    slots: int
    own: int  # on each device, with any padding
    outer: int  # the size of the ids' axes that come before the one that is split


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Spread:
    mesh: AbstractMesh = field(metadata={"static": True})
    axes: MeshAxes = field(metadata={"static": True})
    # Whether the table's rows are split over the same axes, and not whole on each device.
    has_homes: bool = field(metadata={"static": True})
    runs: tuple[Run, ...] = field(metadata={"static": True})
    merged_from: jax.Array | None = None  # once they are merged, the ids as they were before
    at_home: jax.Array | None = None  # and whether each is then on the device that holds its row

    @property
    def slots(self) -> int:
        """How many there are once gathered."""
        return sum(run.slots for run in self.runs)

    @classmethod
    def of(cls, table: ShapedArray, ids: ShapedArray, repeats: int = 1) -> Spread | None:
        """For the gradient of a lookup, with `repeats` slots for each of `ids`.

        None if it is better whole on every device, as for a tall table that is itself whole there.
        """
        homes, slots = row_axes(table), ids.size * repeats
        is_short = table.shape[0] <= _ROWS_PER_SLOT * slots
        axes = homes or (axes_of(ids) if not axes_of(table) and is_short else ())
        if not (axes and slots and is_compiling()):
            return None
        mesh = (table if homes else ids).sharding.mesh
        devices = device_count(mesh, axes)
        outer = math.prod(ids.shape[: _split_axis(ids, devices) or 0])
        run = Run(slots, -(-ids.size // devices) * repeats, outer)
        return cls(mesh, axes, bool(homes), (run,))

    @staticmethod
    def joined(spreads: Sequence[Spread | None]) -> Spread | None:
        """That of these vectors end to end, or None if they have to be gathered first."""
        first, *others = spreads
        if first is None or not others:
            return first
        alike = [x for x in spreads if x and x.merged_from is None and x._place == first._place]
        if len(alike) < len(spreads):
            return None
        return replace(first, runs=tuple(run for x in alike for run in x.runs))

    @property
    def _place(self) -> tuple[object, ...]:
        return self.mesh, self.axes, self.has_homes

    def split(self, x: jax.Array, ids: ShapedArray, fill: int = 0) -> jax.Array:
        """`[*ids.shape, ...]` as a split vector of slots."""
        return split_slots(x, ids, self.mesh, self.axes, fill)

    def in_order(self, x: jax.Array) -> jax.Array:
        """Slots that are not merged, whole on every device, as they were looked up."""
        devices, row = device_count(self.mesh, self.axes), x.shape[1:]
        by_device = unsplit(x).reshape(devices, len(x) // devices, *row)
        by_run = lax.split(by_device, [run.own for run in self.runs], 1)

        def restored(x: jax.Array, run: Run) -> jax.Array:
            x = x.reshape(devices, run.outer, run.own // run.outer, *row).swapaxes(0, 1)
            return lax.collapse(x, 0, 3)[: run.slots]

        return jnp.concatenate(list(map(restored, by_run, self.runs)))


def split_slots(
    x: jax.Array, ids: ShapedArray, mesh: AbstractMesh, axes: MeshAxes, fill: int = 0
) -> jax.Array:
    """`[*ids.shape, ...]` as `[slots, ...]`. It stays where it is if its split allows."""
    devices, row = device_count(mesh, axes), x.shape[ids.ndim :]
    if (axis := _split_axis(ids, devices)) is None:
        spare = [(0, -ids.size % devices)] + [(0, 0)] * len(row)
        x = jnp.pad(unsplit(x).reshape(ids.size, *row), spare, constant_values=fill)
        return jax.sharding.reshard(x, NamedSharding(mesh, P(axes)))
    x = jax.sharding.reshard(x, NamedSharding(mesh, P(*[None] * axis, axes)))
    outer = math.prod(ids.shape[:axis])
    if outer > 1:
        by_device = outer, devices, ids.size // outer // devices, *row
        x = reshaped(x, by_device, mesh, None, axes).swapaxes(0, 1)
    return reshaped(x, (ids.size, *row), mesh, axes)


def unsplit_slots(x: jax.Array, ids: ShapedArray) -> jax.Array:
    """Undoes `split_slots`, but for the sharding."""
    aval, row = jax.typeof(x), x.shape[1:]
    mesh, axes = aval.sharding.mesh, row_axes(aval)
    if (axis := _split_axis(ids, devices := device_count(mesh, axes))) is None:
        return unsplit(x)[: ids.size].reshape(*ids.shape, *row)
    if (outer := math.prod(ids.shape[:axis])) > 1:
        by_device = devices, outer, ids.size // outer // devices, *row
        x = reshaped(x, by_device, mesh, axes).swapaxes(0, 1)
    return reshaped(x, (*ids.shape, *row), mesh, *[None] * axis, axes)


def _split_axis(ids: ShapedArray, devices: int) -> int | None:
    axis = next((i for i, names in enumerate(ids.sharding.spec) if names), 0)
    return axis if ids.ndim and ids.shape[axis] % devices == 0 else None
