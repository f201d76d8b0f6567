"""Rules for row lookups, and for the scatters that are their gradients."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from ... import kernels
from ..._arrays import is_inexact, vary_alike
from ..._jaxprs import avals_of, bind, in_aval, out_aval
from .._evaluator import Selection
from .._forms import Deferred, Part, Patch, Rows, Running, Slots, Value, is_row_sparse, zeros
from .._interpreter import Interpreter, Results
from ._arithmetic import add_parts
from ._indexing import GATHERS, SCATTERS, Indexing, partial_access, row_access
from ._registry import rule_for


@rule_for(*GATHERS)
def read(interpreter: Interpreter, eqn: JaxprEqn, table: Value, *indices: Value) -> Results:
    """A lookup evaluates a deferred table, such as a cast one, at its ids alone."""
    by_rows = isinstance(table, Deferred | Rows) and not isinstance(table, Patch)
    if by_rows and (access := _parts_of_rows(interpreter, eqn)):
        ids, by_slot = _with_a_row_for_each_slot(access, interpreter.whole(indices[0]))
        rows = interpreter.evaluator.rows(table, Selection(Slots(ids), {}))
        return bind(eqn, vary_alike(rows, by_slot))
    access = row_access(eqn)
    if access is None or not interpreter.is_table(access.table):
        return None
    # XLA would repeat a slice wherever it is used, maybe after the table is written.
    by_rows |= access.slots == access.window[0]
    by_rows &= not interpreter.prefers_dense(access.slots, access.table)
    is_split = kernels.explicit_sharding(access.block) is not None
    if is_split or not by_rows:
        if (mode := _kernel_mode(eqn, access)) is None:
            return None
        whole, columns = interpreter.all_whole([table, indices[0]])
        ids = kernels.lookup_ids(lax.squeeze(columns, [-1]), len(whole))
        rows = kernels.look_up(whole, ids, mode)
        return [(rows if is_split else kernels.unsplit(rows)).reshape(access.block.shape)]
    ids = access.ids(interpreter.whole(indices[0]))
    rows = interpreter.evaluator.rows(table, Selection(Slots(ids), {}))
    if not access.clamps:
        fill = jnp.array(eqn.params["fill_value"], rows.dtype)
        rows = jnp.where(kernels.per_row(ids < access.table.shape[0], rows), rows, fill)
    return [access.to_block(rows)]


def _kernel_mode(eqn: JaxprEqn, access: Indexing) -> str | None:
    """The mode in which `look_up` does just what the equation does, if there is one."""
    if eqn.primitive is not lax.gather_p or in_aval(eqn, 1).shape[-1] != 1 or access.window[0] > 1:
        return None
    floats = jnp.issubdtype(access.table.dtype, jnp.floating)
    like_ids = (*in_aval(eqn, 1).sharding.spec[:-1], *access.table.sharding.spec[1:])
    is_placed = (
        not kernels.explicit_sharding(access.block) or (*access.block.sharding.spec,) == like_ids
    )
    if not (floats and access.rows_come_last and is_placed):
        return None
    if access.clamps:
        return eqn.params["mode"].name.lower()
    return "fill" if math.isnan(eqn.params["fill_value"]) else None


@rule_for(*SCATTERS)
def write(interpreter: Interpreter, eqn: JaxprEqn, table: Value, *rest: Value) -> Results:
    """Scattering rows into zeros is where sparsity starts. Into an array, it is cheap as it is."""
    access = row_access(eqn) or _parts_of_rows(interpreter, eqn)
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
    indices, block = interpreter.all_whole([indices, block])
    if part := _split_part(eqn, access, indices, block):
        return add_parts(interpreter, out_aval(eqn), table, (part,))
    if access.picks_whole(1):
        ids, rows = access.ids(indices), access.to_rows(block)
    else:
        ids, by_slot = _with_a_row_for_each_slot(access, indices)
        (rows,) = bind(eqn, vary_alike(zeros(access.table, access.slots), by_slot, block))
    return add_parts(interpreter, out_aval(eqn), table, (Part.of(Slots(ids), rows),))


def _split_part(
    eqn: JaxprEqn, access: Indexing, indices: jax.Array, block: jax.Array
) -> Part | None:
    """The rows of a plain lookup, left on the devices that looked them up."""
    is_plain = (
        eqn.primitive is lax.scatter_add_p
        and access.picks_whole(1)
        and access.window[0] == 1
        and access.rows_come_last
    )
    if not (
        is_plain and indices.shape[-1] == 1 and block.ndim == indices.ndim + access.table.ndim - 2
    ):
        return None
    height, ids = access.table.shape[0], lax.squeeze(indices, [-1])
    if (spread := kernels.Spread.of(access.table, aval := jax.typeof(ids))) is None:
        return None
    ids = kernels.saturate_ids(ids, height)
    ids = jnp.clip(ids, 0, height - 1) if access.clamps else kernels.pad_out_of_range(ids, height)
    return Part.of(Slots(spread.split(ids, aval, height), spread=spread), spread.split(block, aval))


def _parts_of_rows(interpreter: Interpreter, eqn: JaxprEqn) -> Indexing | None:
    access = partial_access(eqn)
    if not (access and access.slots and interpreter.is_table(access.table)):
        return None
    is_split = any(map(kernels.explicit_sharding, avals_of([*eqn.invars, *eqn.outvars])))
    return None if is_split or interpreter.prefers_dense(access.slots, access.table) else access


def _with_a_row_for_each_slot(access: Indexing, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rows' ids, and indices for the same op on those rows. A dropped slot stays dropped."""
    ids = access.ids(indices)
    slots = jnp.where(ids < access.table.shape[0], lax.iota(jnp.int32, len(ids)), len(ids))
    columns = kernels.saturate_ids(jnp.asarray(indices), max(access.table.shape))
    by_slot = jnp.where(
        np.equal([access.indexed], 0), slots[:, None], columns.reshape(len(ids), -1)
    )
    return ids, by_slot.reshape(columns.shape)
