"""Rules for row lookups, and for the scatters that are their gradients."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from tensorflow_lite_py._jaxprs import Equation
from tensorflow_lite_py.autodiff import _ledger
from tensorflow_lite_py.autodiff._arithmetic import Results, add_parts
from tensorflow_lite_py.autodiff._forms import (
    Deferred,
    Part,
    Rows,
    Running,
    Slots,
    Value,
    is_patch,
    is_row_sparse,
)
from tensorflow_lite_py.autodiff._interpreter import Interpreter, Rule
from tensorflow_lite_py.autodiff._scope import Selection
from tensorflow_lite_py.kernels import (
    MAX_HEIGHT,
    add_rows_p,
    explicit_sharding,
    look_up,
    lookup_ids,
    per_row,
    saturate_ids,
    set_rows_p,
    take_rows_p,
    unsplit,
)

_MODES = lax.GatherScatterMode
_OPTIMIZERS_KERNELS = take_rows_p, add_rows_p, set_rows_p  # what they read is no user's lookup


class RowAccess(NamedTuple):
    """How a gather, scatter or dynamic slice addresses whole rows."""

    table: Any  # the aval
    block: Any  # the aval of the rows read or written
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

    def ids(self, indices: Any) -> jax.Array:
        """Flat row ids, with padding for those that the op drops."""
        height = self.table.shape[0]
        columns = saturate_ids(unsplit(jnp.asarray(indices)), height)
        columns = columns.reshape(self.slots, 1 if self.id_column is None else columns.shape[-1])
        ids = lax.index_in_dim(columns, self.id_column or 0, 1, keepdims=False)
        if self.clamps:
            return jnp.clip(ids, 0, height - 1)
        inside = (ids >= 0) & (ids < height)
        for column in set(range(columns.shape[1])) - {self.id_column}:
            inside &= columns[:, column] == 0  # a whole row fits only at offset 0
        return jnp.where(inside, ids, height)

    def to_rows(self, block: jax.Array) -> jax.Array:
        block = jnp.moveaxis(unsplit(block), self.window_axes, self._last_axes)
        return block.reshape(self.slots, *self.table.shape[1:])

    def to_block(self, rows: jax.Array) -> jax.Array:
        axes = sorted(range(self.block.ndim), key=lambda axis: axis in self.window_axes)
        block = rows.reshape([self.block.shape[axis] for axis in axes])
        return jnp.moveaxis(block, self._last_axes, self.window_axes)


def row_access(eqn: Equation) -> RowAccess | None:
    """None unless the equation reads or adds whole rows, one for each index."""
    name, params = eqn.primitive.name, eqn.params
    if name not in ("gather", "scatter-add", "dynamic_slice", "dynamic_update_slice"):
        return None
    table = eqn.invars[0].aval
    if not table.shape or not all(isinstance(size, int) for size in table.shape):
        return None
    if name.startswith("dynamic"):
        block = (eqn.outvars[0] if name == "dynamic_slice" else eqn.invars[1]).aval
        window, access = block.shape, RowAccess(table, block, tuple(range(block.ndim)), None, True)
    else:
        numbers, mode = params["dimension_numbers"], params["mode"]
        if name == "gather":
            block, window = eqn.outvars[0].aval, params["slice_sizes"]
            window_axes, indexed = numbers.offset_dims, numbers.start_index_map
            clamps = mode != _MODES.FILL_OR_DROP
        else:
            block, window_axes = eqn.invars[2].aval, numbers.update_window_dims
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
    return access if whole_rows and static and 0 < table.shape[0] <= MAX_HEIGHT else None


def partial_row_lookups(eqn: Equation) -> int:
    """How many ids a gather like `table[ids, :8]` has, or 0. `explain` reports those as dense."""
    if eqn.primitive.name != "gather" or row_access(eqn):
        return 0
    numbers = eqn.params["dimension_numbers"]
    by_row = 0 in numbers.start_index_map and eqn.params["slice_sizes"][0] == 1
    return math.prod(eqn.invars[1].aval.shape[:-1]) if by_row and numbers.offset_dims else 0


def read(interpreter: Interpreter, eqn: Equation, table: Value, *indices: Value) -> Results:
    """A lookup evaluates a deferred table, such as a cast one, at its ids alone."""
    access, scope = row_access(eqn), interpreter.scope
    if slots := partial_row_lookups(eqn):
        scope.note(_ledger.Lookup(table, slots))
        return interpreter.bind(eqn, [table, *indices])
    if access is None or not interpreter.is_table(access.table):
        return None
    by_user = all(call.primitive not in _OPTIMIZERS_KERNELS for call in interpreter.site.equations)
    if by_user:
        scope.note(_ledger.Lookup(table, access.slots))
    by_rows = isinstance(table, Deferred | Rows) and not is_patch(table)
    # XLA would repeat a one-row slice wherever it is used, maybe after the table is written.
    by_rows |= access.slots == 1
    if not interpreter.worth_keeping_sparse(access.slots, access.table):
        scope.note(_ledger.TooSmall(table, access.slots))
        by_rows = False
    if not by_rows or explicit_sharding(access.block):
        if (mode := _kernel_mode(eqn, access)) is None:
            return interpreter.bind(eqn, [table, *indices])
        whole, columns = scope.all_whole([table, indices[0]], interpreter.site)
        ids = lookup_ids(lax.squeeze(columns, [-1]), len(whole))
        return [look_up(whole, ids, mode).reshape(access.block.shape)]
    ids = access.ids(interpreter.whole(indices[0]))
    rows = scope.rows(table, Selection(Slots(ids), {}), interpreter.site)
    if not access.clamps:
        fill = jnp.array(eqn.params["fill_value"], rows.dtype)
        rows = jnp.where(per_row(ids < access.table.shape[0], rows), rows, fill)
    return [access.to_block(rows)]


def _kernel_mode(eqn: Equation, access: RowAccess) -> str | None:
    """The mode in which `look_up` does just what the equation does, if there is one."""
    if eqn.primitive is not lax.gather_p or eqn.invars[1].aval.shape[-1] != 1:
        return None
    floats = jnp.issubdtype(access.table.dtype, jnp.floating)
    if not (floats and access.rows_come_last) or explicit_sharding(access.block):
        return None
    if access.clamps:
        return eqn.params["mode"].name.lower()
    return "fill" if math.isnan(eqn.params["fill_value"]) else None


def write(interpreter: Interpreter, eqn: Equation, table: Value, *rest: Value) -> Results:
    """Scattering rows into zeros is where sparsity starts."""
    access = row_access(eqn)
    if access is None or not interpreter.is_table(access.table):
        return None
    if eqn.primitive.name == "scatter-add":
        indices, block = rest
        starts_sparse = is_row_sparse(table) or isinstance(table, Running)
    else:  # overwriting is adding only where there is nothing yet
        block, indices = rest[:2]
        starts_sparse = is_row_sparse(table) and not table.background.support
    if starts_sparse and jnp.issubdtype(access.table.dtype, jnp.inexact):
        ids = access.ids(interpreter.whole(indices))
        part = Part.of(Slots(ids), access.to_rows(interpreter.whole(block)))
        if (result := add_parts(interpreter, eqn.outvars[0].aval, table, (part,))) is not None:
            return [result]
    return write_in_place(interpreter, eqn, table, *rest)


def write_in_place(interpreter: Interpreter, eqn: Equation, table: Value, *rest: Value) -> Results:
    """A scatter into a dense table already costs only its rows."""
    (result,) = interpreter.bind(eqn, [table, *rest])
    interpreter.scope.note(_ledger.Written(interpreter.whole(table)))
    return [interpreter.related(result, table)]


LOOKUP_RULES: dict[str, Rule] = {"scatter-add": write, "dynamic_update_slice": write}
RULES: dict[str, Rule] = {
    **LOOKUP_RULES,
    "gather": read,
    "dynamic_slice": read,
    "scatter": write_in_place,
}
