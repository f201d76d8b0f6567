"""Rules for row lookups, and for the scatters that are their gradients."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from ... import kernels
from ..._arrays import is_inexact
from ..._jaxprs import in_aval, out_aval
from .._evaluator import Selection
from .._forms import Deferred, Part, Patch, Rows, Running, Slots, Value, is_row_sparse
from .._interpreter import Interpreter, Results
from ._arithmetic import add_parts
from ._registry import rule_for

GATHERS = lax.gather_p, lax.dynamic_slice_p
SCATTERS = lax.scatter_add_p, lax.dynamic_update_slice_p

_MODES = lax.GatherScatterMode


class RowAccess(NamedTuple):
    """How a gather, scatter or dynamic slice addresses whole rows."""

    table: ShapedArray
    block: ShapedArray  # the rows read or written
    window_axes: tuple[int, ...]  # the block's axes that run along the table's; the rest are ids
    id_column: int | None  # which index is the row, or None if the indices are separate scalars
    clamps: bool  # out-of-range ids go to the nearest row; otherwise they are dropped

    @property
    def slots(self) -> int:
        sizes = enumerate(self.block.shape)
        return math.prod(size for axis, size in sizes if axis not in self.window_axes)

    @property
    def _last_axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.window_axes), 0))

    @property
    def rows_come_last(self) -> bool:
        return self.window_axes == tuple(self.block.ndim + axis for axis in self._last_axes)

    def ids(self, indices: jax.Array) -> jax.Array:
        """Flat row ids, with padding for those that the op drops."""
        height = self.table.shape[0]
        columns = kernels.saturate_ids(kernels.unsplit(jnp.asarray(indices)), height)
        columns = columns.reshape(self.slots, 1 if self.id_column is None else columns.shape[-1])
        ids = lax.index_in_dim(columns, self.id_column or 0, 1, keepdims=False)
        if self.clamps:
            return jnp.clip(ids, 0, height - 1)
        inside = (ids >= 0) & (ids < height)
        for column in set(range(columns.shape[1])) - {self.id_column}:
            inside &= columns[:, column] == 0  # a whole row fits only at offset 0
        return jnp.where(inside, ids, height)

    def to_rows(self, block: jax.Array) -> jax.Array:
        block = jnp.moveaxis(kernels.unsplit(block), self.window_axes, self._last_axes)
        return block.reshape(self.slots, *self.table.shape[1:])

    def to_block(self, rows: jax.Array) -> jax.Array:
        axes = sorted(range(self.block.ndim), key=lambda axis: axis in self.window_axes)
        block = rows.reshape([self.block.shape[axis] for axis in axes])
        return jnp.moveaxis(block, self._last_axes, self.window_axes)


def row_access(eqn: JaxprEqn) -> RowAccess | None:
    """None unless the equation reads or adds whole rows, one for each index."""
    op, params = eqn.primitive, eqn.params
    if op not in (*GATHERS, *SCATTERS):
        return None
    table = in_aval(eqn)
    if not table.shape or not all(isinstance(size, int) for size in table.shape):
        return None
    if op in (lax.dynamic_slice_p, lax.dynamic_update_slice_p):
        block = out_aval(eqn) if op in GATHERS else in_aval(eqn, 1)
        window, access = block.shape, RowAccess(table, block, tuple(range(block.ndim)), None, True)
    else:
        numbers, mode = params["dimension_numbers"], params["mode"]
        if op in GATHERS:
            block, window = out_aval(eqn), params["slice_sizes"]
            window_axes, indexed = numbers.offset_dims, numbers.start_index_map
            clamps = mode != _MODES.FILL_OR_DROP
        else:
            block, window_axes = in_aval(eqn, 2), numbers.update_window_dims
            sizes, indexed = iter(window_axes), numbers.scatter_dims_to_operand_dims
            implied = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
            window = [1 if a in implied else block.shape[next(sizes)] for a in range(table.ndim)]
            clamps = mode == _MODES.CLIP  # XLA drops what PROMISE_IN_BOUNDS gets wrong
        known_mode = mode in (_MODES.CLIP, _MODES.FILL_OR_DROP, _MODES.PROMISE_IN_BOUNDS)
        if numbers.operand_batching_dims or 0 not in indexed or not known_mode:
            return None
        access = RowAccess(table, block, tuple(window_axes), indexed.index(0), clamps)
    whole_rows = tuple(window) == (1, *table.shape[1:])
    static = all(isinstance(size, int) for size in block.shape)
    return access if whole_rows and static and 0 < table.shape[0] <= kernels.MAX_HEIGHT else None


@rule_for(*GATHERS)
def read(interpreter: Interpreter, eqn: JaxprEqn, table: Value, *indices: Value) -> Results:
    """A lookup evaluates a deferred table, such as a cast one, at its ids alone."""
    access = row_access(eqn)
    if access is None or not interpreter.is_table(access.table):
        return None
    by_rows = isinstance(table, Deferred | Rows) and not isinstance(table, Patch)
    # XLA would repeat a one-row slice wherever it is used, maybe after the table is written.
    by_rows |= access.slots == 1
    by_rows &= not interpreter.prefers_dense(access.slots, access.table)
    if not by_rows or kernels.explicit_sharding(access.block):
        if (mode := _kernel_mode(eqn, access)) is None:
            return None
        whole, columns = interpreter.all_whole([table, indices[0]])
        ids = kernels.lookup_ids(lax.squeeze(columns, [-1]), len(whole))
        return [kernels.look_up(whole, ids, mode).reshape(access.block.shape)]
    ids = access.ids(interpreter.whole(indices[0]))
    rows = interpreter.evaluator.rows(table, Selection(Slots(ids), {}))
    if not access.clamps:
        fill = jnp.array(eqn.params["fill_value"], rows.dtype)
        rows = jnp.where(kernels.per_row(ids < access.table.shape[0], rows), rows, fill)
    return [access.to_block(rows)]


def _kernel_mode(eqn: JaxprEqn, access: RowAccess) -> str | None:
    """The mode in which `look_up` does just what the equation does, if there is one."""
    if eqn.primitive is not lax.gather_p or in_aval(eqn, 1).shape[-1] != 1:
        return None
    floats = jnp.issubdtype(access.table.dtype, jnp.floating)
    if not (floats and access.rows_come_last) or kernels.explicit_sharding(access.block):
        return None
    if access.clamps:
        return eqn.params["mode"].name.lower()
    return "fill" if math.isnan(eqn.params["fill_value"]) else None


@rule_for(*SCATTERS)
def write(interpreter: Interpreter, eqn: JaxprEqn, table: Value, *rest: Value) -> Results:
    """Scattering rows into zeros is where sparsity starts. Into an array, it is cheap as it is."""
    access = row_access(eqn)
    if access is None or not (interpreter.is_table(access.table) and is_inexact(access.table)):
        return None
    if eqn.primitive is lax.scatter_add_p:
        indices, block = rest
        stays_sparse = is_row_sparse(table) or isinstance(table, Running)
    else:  # overwriting is adding only where there is nothing yet
        block, indices = rest[:2]
        stays_sparse = is_row_sparse(table) and not table.background.support
    if not stays_sparse:
        return None
    ids = access.ids(interpreter.whole(indices))
    part = Part.of(Slots(ids), access.to_rows(interpreter.whole(block)))
    return add_parts(interpreter, out_aval(eqn), table, (part,))
