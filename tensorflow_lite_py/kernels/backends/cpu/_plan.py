"""Writes down a launch for the C++ library: its buffers, and a list of integers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray

from ..base import Context


class Buffer(NamedTuple):
    position: int
    is_result: bool


class Plan:
    """native/plan.h reads what `write` is given, in the same order."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._shapes: list[tuple[int, ...]] = []
        self._operands: list[jax.Array] = []
        self._results: list[jax.ShapeDtypeStruct] = []
        self._aliases: dict[int, int] = {}
        self._items: list[object] = []

    def operand(self, array: jax.Array) -> Buffer:
        self._operands.append(array)
        return Buffer(len(self._operands) - 1, is_result=False)

    def result(self, like: jax.Array | ShapedArray) -> Buffer:
        self._results.append(jax.ShapeDtypeStruct(like.shape, like.dtype))
        self._shapes.append(like.shape)
        return Buffer(len(self._results) - 1, is_result=True)

    def in_place(self, table: jax.Array) -> Buffer:
        """A result that starts out as `table`."""
        result = self.result(table)
        stored = table.reshape(self._context.stored_shape(table))
        self._results[-1] = jax.ShapeDtypeStruct(stored.shape, stored.dtype)
        self._aliases[self.operand(stored).position] = result.position
        return result

    def write(self, *items: object) -> None:
        """Takes numbers, buffers, None for no buffer, tuples, and lists, which are counted."""
        self._items += items

    def run(self, library: str) -> Sequence[jax.Array]:
        call = jax.ffi.ffi_call(library, self._results, input_output_aliases=self._aliases)
        results = call(*self._operands, plan=np.array(self._numbers(tuple(self._items)), np.int64))
        return [x.reshape(shape) for x, shape in zip(results, self._shapes, strict=True)]

    def _numbers(self, item: Any) -> list[int]:
        if isinstance(item, Buffer):
            return [item.position + item.is_result * len(self._operands)]
        if isinstance(item, list):
            return [len(item), *self._numbers(tuple(item))]
        if isinstance(item, tuple):
            return [number for part in item for number in self._numbers(part)]
        return [-1 if item is None else int(item)]
