"""Finds a gradient's rows at run time, however it is spelled, at the cost of the whole table.

Its *pattern* is the same program with 1 written in place of each looked-up number, and with no
arithmetic that could turn that back into 0.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.core import Atom, ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var

from .. import kernels
from .._arrays import is_inexact
from .._drafts import ENCLOSING, Draft, edited, with_bodies
from .._jaxprs import AnyJaxpr, avals_of, in_aval, opened, out_aval
from .._primitives import RELABELS
from ._reach import WRITES, Reaches, zero_factors
from .rules._backgrounds import ELEMENTWISE
from .rules._indexing import indexing_of, partial_access, row_access, values_written

_KEEP_PLACES = {*ELEMENTWISE, *RELABELS, lax.dot_general_p}


def flattened(jaxpr: Any) -> Any:
    """With every call and launch opened, in its bodies too."""

    def edit(draft: Draft, eqn: JaxprEqn, operands: list[Atom]) -> Sequence[Atom]:
        if eqn.primitive is not kernels.launch_p:
            return draft.add(with_bodies(eqn, flattened), operands)
        jobs = kernels.with_operands(eqn.params["jobs"], operands)
        return [x for job, own in jobs for x in draft.inline(job, own, eqn)]

    return edited(jaxpr, edit)


def pattern_of(
    jaxpr: AnyJaxpr, reaches: Reaches, gradient: Var
) -> tuple[kernels.SparsityPattern, Sequence[Atom]]:
    """The function, and the values that it takes. `jaxpr` must be `flattened`."""
    needed, equations = {gradient: None}, list[JaxprEqn]()
    for eqn in reversed(opened(jaxpr)[0].eqns):
        is_needed = any(x in needed and reaches[x].partial for x in eqn.outvars)
        if is_needed and eqn.primitive is not kernels.touched_p:
            equations.insert(0, eqn)
            needed = {x: None for x in needed if x not in eqn.outvars}
            needed |= dict.fromkeys(x for x in eqn.invars if not isinstance(x, Literal))

    (aval,) = avals_of([gradient])
    if (writes := _writes_of_rows(equations, reaches, aval)) is not None:
        return partial(_list_rows, writes, aval), [x.invars[1] for x in writes]

    def pattern(*arrays: jax.Array) -> jax.Array:
        part = opened(jaxpr)[0].replace(
            constvars=[], invars=[*needed], outvars=[gradient], eqns=equations
        )
        return jax.core.eval_jaxpr(edited(part, partial(_cast_pattern, reaches)), [], *arrays)[0]

    return pattern, [*needed]


def _writes_of_rows(
    equations: Sequence[JaxprEqn], reaches: Reaches, gradient: ShapedArray
) -> list[JaxprEqn] | None:
    """The usual gradient needs only their ids, since no row moves once they have made it."""
    writes, height = [], gradient.shape[0]
    for eqn in (x for x in equations if any(reaches[var].axes for var in x.outvars)):
        op, shape = eqn.primitive, out_aval(eqn).shape
        adds_rows = op is lax.scatter_add_p and (row_access(eqn) or partial_access(eqn))
        is_write = op is kernels.spread_bags_p or adds_rows
        on_columns = op in (lax.pad_p, lax.slice_p) and in_aval(eqn).shape[0] == height
        is_nested = is_write and reaches[eqn.invars[2 if adds_rows else 0]].axes
        if is_nested or not (is_write or on_columns or op in _KEEP_PLACES):
            return None
        is_alike = (shape[0], out_aval(eqn).sharding.mesh) == (height, gradient.sharding.mesh)
        if not is_alike or reaches[eqn.outvars[0]].row_axes(shape) != 1:
            return None
        writes += [eqn] if is_write else []
    return writes


def _list_rows(writes: Sequence[JaxprEqn], aval: ShapedArray, *indices: jax.Array) -> jax.Array:
    accesses = zip(map(indexing_of, writes), indices, strict=True)
    return kernels.listed(aval.shape, *(access.ids(x) if access else x for access, x in accesses))


def _cast_pattern(
    reaches: Reaches, draft: Draft, eqn: JaxprEqn, operands: list[Atom]
) -> Sequence[Atom]:
    def cover(like: Atom, *parts: Atom) -> Atom:
        own = eqn.replace(primitive=kernels.cover_p, params={}, outvars=[Var(like.aval)])
        return draft.add(own, [like, *parts])[0]

    op, given = eqn.primitive, [reaches[x] for x in eqn.invars]
    if op in ENCLOSING:
        in_body = partial(edited, edit=partial(_cast_pattern, reaches))
        return draft.add(with_bodies(eqn, in_body), operands)
    if eqn.effects and not eqn.outvars:
        return []  # or a print would run twice
    if eqn.effects and op.name in ("io_callback", "swap"):
        raise ValueError(
            f"lazy cannot find this gradient's rows without running its loop's {op} twice. Move "
            "that out of the loop, or look the table up as table[ids]."
        )
    is_one_hot = op is lax.eq_p and not any(x.partial for x in given)
    if is_one_hot or op is kernels.touched_p or not any(reaches[x].axes for x in eqn.outvars):
        return draft.add(eqn, operands)
    if op in ELEMENTWISE:
        parts = (operands[i] for i in zero_factors(eqn, given))
        return [cover(draft.add(eqn, operands)[0], *parts)]
    if op is kernels.keep_p:
        return draft.add(eqn, [cover(operands[0]), *operands[1:]])
    for i, aval in enumerate(avals_of(operands)):
        is_written = op in WRITES and i == values_written(eqn)
        is_source = not given[i].partial or op in (kernels.spread_bags_p, kernels.sum_rows_p)
        if is_written or (is_source and is_inexact(aval)):
            operands[i] = cover(operands[i])
    return draft.add(eqn, operands)
