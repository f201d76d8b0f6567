"""Opens up the two kinds of equation through which an optimizer's rows could not be followed."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Atom
from jax.extend.core import JaxprEqn

from ... import kernels
from ..._drafts import Draft, edited
from ..._jaxprs import equations_in, in_aval
from ._flow import Flow, arrays_in, is_in_loss, lacks_rows, shape_of


def with_rows_shown(jaxpr: Any, lazy: bool) -> tuple[Any, Flow]:
    while True:
        flow = Flow(jaxpr)
        hiding = {id(x) for x in flow.jaxpr.eqns if _is_branch(flow, x, lazy)}
        hiding |= {id(x) for x in flow.jaxpr.eqns if lazy and _adds(flow, x)}
        if not hiding:
            return jaxpr, flow
        jaxpr = edited(jaxpr, partial(_open, hiding))


def _adds(flow: Flow, eqn: JaxprEqn) -> bool:
    """Whether it adds an `IndexedSlices` to an array."""
    if eqn.primitive is not kernels.add_rows_p or kernels.explicit_sharding(in_aval(eqn)):
        return False
    is_gradient = any(flow.generation(x) >= 0 for x in arrays_in(eqn.invars[2:]))
    return is_gradient and not flow.reaches[eqn.invars[0]].partial


def _is_branch(flow: Flow, eqn: JaxprEqn, lazy: bool) -> bool:
    """Whether it is a `cond` between a gradient and a table, as in `apply_if_finite`."""
    if eqn.primitive is not lax.cond_p or eqn.effects or eqn.params.get("branches_platforms"):
        return False
    inner = [*equations_in(eqn)]
    if any(x.primitive is lax.while_p or is_in_loss(x) for x in inner):  # a loop may never end
        return False
    shapes = {shape_of(x) for x in arrays_in(eqn.outvars) if flow.generation(x) >= 0}
    given = [x for x in arrays_in(eqn.invars) if shape_of(x) in shapes]
    # A `cond` that only takes a snapshot of the new table reads neither gradient nor old table.
    trains = any(flow.row_axes(x) or x in flow.looked_up for x in given)
    is_copy = not trains and any(flow.generation(x) < 0 for x in given)
    is_wanted = any(map(lacks_rows, inner)) or (lazy and not is_copy)
    return is_wanted and any(map(flow.row_axes, flow.cone(given)))


def _open(chosen: set[int], draft: Draft, eqn: JaxprEqn, operands: list[Atom]) -> Sequence[Atom]:
    if id(eqn) not in chosen:
        return draft.add(eqn, operands)
    if eqn.primitive is kernels.add_rows_p:
        return [draft.emit(eqn, _add_as_array, *operands)]
    # Every branch runs, as under `vmap`.
    branches = [draft.inline(x, operands[1:], eqn) for x in eqn.params["branches"]]
    return [
        draft.emit(eqn, _select, operands[0], *cases) if len({*map(id, cases)}) > 1 else cases[0]
        for cases in zip(*branches, strict=True)
    ]


def _add_as_array(x: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    return (x + kernels.add_rows(jnp.zeros_like(x, rows.dtype), ids, rows)).astype(x.dtype)


def _select(index: jax.Array, *cases: jax.Array) -> jax.Array:
    return lax.select_n(index != 0 if len(cases) == 2 else index, *cases)
