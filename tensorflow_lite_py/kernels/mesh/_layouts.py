"""How a table is split, as far as that is known when a kernel is lowered.

With explicit axes, its type says. With automatic ones, only the program's arguments do, so a table
is taken to be split like those of its shape. That only picks a route: XLA moves any array that lies
elsewhere. Where there is no such argument, or they differ, it is not known.
"""

from functools import cached_property
from typing import Any

from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.sharding import AbstractMesh

from ..primitives._sharding import MeshAxes, axes_of, row_axes


class Layouts:
    def __init__(self, module: ir.Module) -> None:
        self._module = module

    def can_route(self, mesh: AbstractMesh) -> bool:
        """If no argument is split, every device does all the work, and nothing need travel."""
        return mesh.are_all_axes_explicit or (
            mesh.are_all_axes_auto and any(any(split) for _, split in self._arguments)
        )

    def homes(self, table: ShapedArray, mesh: AbstractMesh) -> MeshAxes | None:
        """The axes that split its rows. None if that is not known, or if its columns are split."""
        if mesh.are_all_axes_explicit:
            return row_axes(table) or (None if axes_of(table) else ())
        splits = {split for shape, split in self._arguments if shape == table.shape}
        if len(splits) != 1 or not table.ndim:
            return None
        rows, *columns = (tuple(x for x in own if mesh.shape.get(x) != 1) for own in splits.pop())
        return None if any(columns) or not {*rows} <= {*mesh.axis_names} else rows

    @cached_property
    def _arguments(self) -> set[tuple[tuple[int, ...], tuple[MeshAxes, ...]]]:
        main: Any = ir.SymbolTable(self._module.operation)["main"]
        pairs = zip(main.type.inputs, main.attributes.get("arg_attrs", ()), strict=False)
        return {
            (tuple(array.shape), _split_in(notes["sdy.sharding"]))
            for array, notes in pairs
            if "sdy.sharding" in notes
        }


def _split_in(sharding: ir.Attribute) -> tuple[MeshAxes, ...]:
    dimensions = sdy.TensorShardingAttr(sharding).dimension_shardings
    axes = (map(sdy.AxisRefAttr, sdy.DimensionShardingAttr(x).axes) for x in dimensions)
    return tuple(tuple(axis.name for axis in own) for own in axes)
