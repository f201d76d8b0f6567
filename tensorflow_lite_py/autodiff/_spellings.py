"""Rewrites lookups that go by other names, and their gradients, as gathers and scatters."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Atom
from jax.extend.core import JaxprEqn

from .._drafts import Draft, edited, with_bodies
from .._jaxprs import FORWARD, bind, has_label, in_aval, nested_equations, out_aval, shapes_given
from ..kernels import explicit_sharding, per_row
from ._interpreter import is_cheaper_dense
from ._products import bcoo_product, one_hot, one_hot_product
from ._reach import Reaches
from ._sparsity_patterns import flattened
from .rules._indexing import row_access

_FEW_ROWS = 64  # each is compared with every touched row's id
_Call = tuple[Callable[..., jax.Array], Sequence[Atom]]


def plainly_spelled(jaxpr: Any) -> Any:
    """The jaxpr itself, if it has no such lookup."""
    equations, given = list(nested_equations(jaxpr)), shapes_given(jaxpr)
    writes = [x for x in equations if x.primitive in (lax.pad_p, lax.scatter_p)]
    writes = [x for x in writes if out_aval(x).shape in given - {()}]
    names = {eqn.primitive.name for eqn in equations}
    if not (writes or "bcoo_dot_general" in names or names >= {"dot_general", "eq"}):
        return jaxpr
    reaches, sliced = Reaches(flat := flattened(jaxpr)), Counter[tuple[int, ...]]()
    for eqn in nested_equations(flat):
        if _reads_all_its_slice(eqn, reaches) and out_aval(eqn).shape in given - {()}:
            sliced[out_aval(eqn).shape] += in_aval(eqn).shape[0]
    speller = _Speller(reaches, {x for x, rows in sliced.items() if _are_few(rows, x[0])})
    spelled = edited(flat, speller.edit)  # and again below, for transposes that then cancel
    return edited(spelled, _Speller(reaches, set()).edit) if speller.has_edited else jaxpr


class _Speller:
    def __init__(self, reaches: Reaches, sliced: set[tuple[int, ...]]) -> None:
        self._reaches, self._sliced, self.has_edited = reaches, sliced, False

    def edit(self, draft: Draft, eqn: JaxprEqn, operands: list[Atom]) -> Sequence[Atom]:
        if (call := self._spelling(draft, eqn, operands)) is None:
            return draft.add(with_bodies(eqn, partial(edited, edit=self.edit)), operands)
        self.has_edited |= eqn.primitive is not lax.transpose_p
        return [draft.emit(eqn, call[0], *call[1])]

    def _spelling(self, draft: Draft, eqn: JaxprEqn, operands: list[Atom]) -> _Call | None:
        op, given = eqn.primitive, [self._reaches[x] for x in eqn.invars]
        if op is lax.transpose_p and (first := draft.maker(operands[0])) and first.primitive is op:
            order = [first.params["permutation"][axis] for axis in eqn.params["permutation"]]
            return partial(lax.transpose, permutation=order), first.invars
        if op is lax.scatter_p and given[2].is_zero:
            is_in_loss = given[0].partial or has_label((eqn,), FORWARD)
            return (partial(_erase, eqn), operands) if is_in_loss else None
        if op.name == "bcoo_dot_general" and in_aval(eqn).ndim < in_aval(eqn, 1).ndim:
            return partial(bcoo_product, eqn), operands
        for side in (0, 1) if op is lax.dot_general_p else ():
            if hot := one_hot(draft, operands[side]):
                product = partial(one_hot_product, eqn, side, hot[1])
                return _on_any_mesh(eqn, product), (hot[0], operands[1 - side])
        if op is lax.slice_p and self._is_sliced(in_aval(eqn).shape, out_aval(eqn).shape):
            return _on_any_mesh(eqn, partial(_read_fixed_rows, eqn)), operands
        is_new = _reads_all_its_slice(eqn, self._reaches)
        if is_new and self._is_sliced(out_aval(eqn).shape, in_aval(eqn).shape):
            return _on_any_mesh(eqn, partial(_add_fixed_rows, eqn)), operands
        return None

    def _is_sliced(self, table: tuple[int, ...], part: tuple[int, ...]) -> bool:
        return table in self._sliced and _are_few(part[0], table[0])


def _reads_all_its_slice(eqn: JaxprEqn, reaches: Reaches) -> bool:
    """Whether it is the gradient of a slice, from which nothing went on to pick rows."""
    if not (eqn.primitive is lax.pad_p and reaches[eqn.invars[1]].is_zero):
        return False
    x = reaches[eqn.invars[0]]
    picks_in_a_stack = x.fixed is None and reaches[eqn.outvars[0]].row_axes(out_aval(eqn).shape) > 1
    return not (x.is_zero or 0 in x.axes or picks_in_a_stack)


def _are_few(rows: int, height: int) -> bool:
    return isinstance(rows + height, int) and rows > 0 and not is_cheaper_dense(rows, height)


def _on_any_mesh(eqn: JaxprEqn, function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """On explicit axes, XLA is left to lay out what stands in for the equation."""
    if not any(explicit_sharding(x) for x in (in_aval(eqn), in_aval(eqn, -1), out_aval(eqn))):
        return function
    return jax.sharding.auto_axes(function, out_sharding=out_aval(eqn).sharding)


def _read_fixed_rows(eqn: JaxprEqn, table: jax.Array) -> jax.Array:
    start, stop, strides = (eqn.params[x] for x in ("start_indices", "limit_indices", "strides"))
    strides = strides or (1,) * table.ndim
    ids = start[0] + strides[0] * lax.iota(jnp.int32, out_aval(eqn).shape[0])
    rows = table.at[ids].get(mode="clip", wrap_negative_indices=False)
    return rows[:, *map(slice, start[1:], stop[1:], strides[1:])]


def _add_fixed_rows(eqn: JaxprEqn, rows: jax.Array, zero: jax.Array) -> jax.Array:
    (start, _, gap), *columns = eqn.params["padding_config"]
    rows = lax.pad(rows, zero, [(0, 0, 0), *columns])
    table = jnp.zeros_like(rows, shape=out_aval(eqn).shape)
    ids = start + (gap + 1) * lax.iota(jnp.int32, len(rows))
    return table.at[ids].add(rows, mode="drop", wrap_negative_indices=False)


def _erase(eqn: JaxprEqn, x: jax.Array, indices: jax.Array, zeros: jax.Array) -> jax.Array:
    """As a mask, it leaves a gradient reading the rows that it read, and does not copy a table."""
    access = row_access(eqn)
    if access and access.slots <= _FEW_ROWS and not explicit_sharding(access.table):
        chosen = per_row((lax.iota(jnp.int32, len(x))[:, None] == access.ids(indices)).any(1), x)
    else:
        chosen = bind(eqn, [jnp.ones_like(x), indices, zeros])[0] == 0
    return jnp.where(chosen, jnp.zeros_like(x), x)
