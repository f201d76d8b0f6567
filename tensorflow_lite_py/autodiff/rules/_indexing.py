"""What a gather, a scatter or a dynamic slice addresses."""

import functools
import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from ... import kernels
from ..._jaxprs import in_aval, out_aval

GATHERS = lax.gather_p, lax.dynamic_slice_p
READS = *GATHERS, *kernels.READS
SCATTERS = lax.scatter_add_p, lax.dynamic_update_slice_p

_MODES = lax.GatherScatterMode


class Indexing(NamedTuple):
    """Each index reads, or adds to, one window of the table: a slot for each of its rows."""

    table: ShapedArray
    window: tuple[int, ...]
    block: ShapedArray  # all that is read or written
    window_axes: tuple[int, ...]  # the block's axes that run along the table's; the rest are slots
    indexed: tuple[int, ...]  # the table's axis for each column of the indices
    batched: dict[int, int]  # a table's axis that `vmap` pairs with an axis of the indices
    clamps: bool  # a window that does not fit is moved until it does; otherwise it is dropped

    @property
    def slots(self) -> int:
        return self._windows * (self.window[0] if self.picks_rows else 1)

    @property
    def _windows(self) -> int:
        sizes = enumerate(self.block.shape)
        return math.prod(size for axis, size in sizes if axis not in self.window_axes)

    @property
    def picks_rows(self) -> bool:
        """Whether each slot names a row of the table, to have all or part of it."""
        shape = self.table.shape
        is_run = 1 < self.window[0] < shape[0] and self.window[1:] == shape[1:]
        return 0 in self.indexed and (self.window[0] == 1 or is_run) and not self.batched

    def picks(self, axes: int) -> bool:
        """Whether each slot names a place on that many leading axes."""
        named = (
            set(range(axes)) <= {*self.indexed, *self.batched}
            and max(self.batched, default=0) < axes
        )
        fits = 0 < math.prod(self.table.shape[:axes]) <= kernels.MAX_HEIGHT
        by_row = self.window[:axes] == (1,) * axes or (axes == 1 and self.picks_rows)
        return named and fits and by_row

    def picks_whole(self, axes: int) -> bool:
        """The same, and has all that is there."""
        return self.picks(axes) and self.window[axes:] == self.table.shape[axes:]

    @property
    def rows_come_last(self) -> bool:
        return self.window_axes == tuple(self.block.ndim + axis for axis in self._last_axes)

    @property
    def _last_axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.window_axes), 0))

    def ids(self, indices: jax.Array, axes: int = 1) -> jax.Array:
        """Each slot's row, counted through that many leading axes. A dropped slot is padding."""
        sizes = self.table.shape[:axes]
        indices = kernels.saturate_ids(kernels.unsplit(jnp.asarray(indices)), max(sizes))
        columns = indices.reshape(self._windows, len(self.indexed))
        starts = {
            axis: lax.index_in_dim(columns, i, 1, keepdims=False)
            for i, axis in enumerate(self.indexed)
        }
        for axis, along in self.batched.items():
            starts[axis] = lax.broadcasted_iota(jnp.int32, indices.shape[:-1], along).ravel()
        ids = jnp.clip(starts[0], 0, sizes[0] - self.window[0]) if self.clamps else starts[0]
        for axis in range(1, axes):
            ids = ids * sizes[axis] + jnp.clip(starts[axis], 0, sizes[axis] - 1)
        if self.window[0] > 1:
            starts = {axis: jnp.repeat(start, self.window[0]) for axis, start in starts.items()}
            ids = (ids[:, None] + lax.iota(jnp.int32, self.window[0])).ravel()
        if self.clamps:
            return ids
        fits = (
            (start >= 0) & (start < self.table.shape[axis] - self.window[axis] + 1)
            for axis, start in starts.items()
            if axis < axes or self.window[axis] == self.table.shape[axis]
        )
        return jnp.where(functools.reduce(operator.and_, fits), ids, math.prod(sizes))

    def to_rows(self, block: jax.Array, axes: int = 1) -> jax.Array:
        block = jnp.moveaxis(kernels.unsplit(block), self.window_axes, self._last_axes)
        return block.reshape(self.slots, *self.table.shape[axes:])

    def to_block(self, rows: jax.Array) -> jax.Array:
        axes = sorted(range(self.block.ndim), key=lambda axis: axis in self.window_axes)
        block = rows.reshape([self.block.shape[axis] for axis in axes])
        return jnp.moveaxis(block, self._last_axes, self.window_axes)


def values_written(eqn: JaxprEqn) -> int:
    """The position of a write's values among its operands."""
    return 1 if eqn.primitive is lax.dynamic_update_slice_p else 2


def indexing_of(eqn: JaxprEqn) -> Indexing | None:
    """None for any other equation, and where shapes are symbolic."""
    op, params = eqn.primitive, eqn.params
    if op not in (*GATHERS, *SCATTERS, lax.scatter_p):
        return None
    table = in_aval(eqn)
    block = out_aval(eqn) if op in GATHERS else in_aval(eqn, values_written(eqn))
    if not table.shape or not all(isinstance(size, int) for size in (*table.shape, *block.shape)):
        return None
    if op in (lax.dynamic_slice_p, lax.dynamic_update_slice_p):  # of their indices, only the first
        return Indexing(table, block.shape, block, tuple(range(block.ndim)), (0,), {}, True)
    numbers, mode = params["dimension_numbers"], params["mode"]
    if mode not in (_MODES.CLIP, _MODES.FILL_OR_DROP, _MODES.PROMISE_IN_BOUNDS):
        return None
    if op is lax.gather_p:
        window, window_axes = params["slice_sizes"], numbers.offset_dims
        indexed, paired = numbers.start_index_map, numbers.start_indices_batching_dims
        clamps = mode != _MODES.FILL_OR_DROP
    else:
        sizes = (block.shape[axis] for axis in numbers.update_window_dims)
        implied = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        window = [1 if axis in implied else next(sizes) for axis in range(table.ndim)]
        window_axes, indexed = numbers.update_window_dims, numbers.scatter_dims_to_operand_dims
        paired = numbers.scatter_indices_batching_dims
        clamps = mode == _MODES.CLIP  # XLA drops what PROMISE_IN_BOUNDS gets wrong
    batched = dict(zip(numbers.operand_batching_dims, paired, strict=True))
    return Indexing(
        table, tuple(window), block, tuple(window_axes), tuple(indexed), batched, clamps
    )


def row_access(eqn: JaxprEqn) -> Indexing | None:
    """None unless the equation reads or adds whole rows, one for each index."""
    access = indexing_of(eqn)
    return access if access and access.picks_rows and access.picks_whole(1) else None


def partial_access(eqn: JaxprEqn) -> Indexing | None:
    """None unless it reads or adds a part of a row for each index, as `table[ids, :8]` does."""
    access = indexing_of(eqn) if eqn.primitive in (lax.gather_p, lax.scatter_add_p) else None
    if not (access and access.picks_rows and 0 < access.table.shape[0] <= kernels.MAX_HEIGHT):
        return None
    return None if access.picks_whole(1) else access
