"""What the pass owes the caches of open `RowStore`s: no result may depend on the rows cached."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from .. import kernels
from .._arrays import is_inexact
from .._jaxprs import AnyJaxpr, bodies_of, in_aval, opened, walk
from ..sparse._indexed_slices import is_sparse

# The shapes of each cache's tables, by its guard.
CACHES: WeakKeyDictionary[Any, list[tuple[int, ...]]] = WeakKeyDictionary()

_BY_ROWS = {lax.gather_p, lax.dynamic_slice_p, *kernels.READS}
_APART, _TABLE, _WHOLE = range(3)  # of no cache; row by row from one; from all its rows at once


def is_cache(height: int) -> bool:
    """Such a table is never left dense for its size, because the two routes round differently."""
    return any(shapes[0][0] == height for shapes in CACHES.values())


def check_row_by_row(flat: ClosedJaxpr, inputs: Sequence[Any]) -> None:
    """Refuses to update a cache by a sum over its rows."""
    # A vector could also be a batch's labels, so it counts only in a cache that has no matrix.
    shapes = {x for own in CACHES.values() for x in own if x[1:] or max(map(len, own)) == 1}
    totals: set[int] = set()

    def is_tall(atom: Any) -> bool:
        return any(shape[0] in getattr(atom.aval, "shape", ()) for shape in shapes)

    def through(jaxpr: AnyJaxpr, kinds: list[int]) -> list[int]:
        pairs = zip(kinds, opened(jaxpr)[0].invars, strict=True)  # a scan may take a table's rows
        kinds = [_APART if kind == _TABLE and not is_tall(x) else kind for kind, x in pairs]
        return walk(jaxpr, kinds, step, lambda *_: _APART)

    def step(eqn: JaxprEqn, operands: list[int]) -> list[int]:
        if eqn.primitive is lax.while_p:
            return through(eqn.params["body_jaxpr"], operands[eqn.params["cond_nconsts"] :])
        if eqn.primitive in (lax.scan_p, lax.cond_p):
            results = (through(*body) for body in bodies_of(eqn, operands))
            return list(map(max, zip(*results, strict=True)))
        # A gradient's sum is the same in any cache, but its mean is not.
        if eqn.primitive is lax.reduce_sum_p and in_aval(eqn).shape in shapes:
            totals.add(id(eqn.outvars[0]))
        is_mean = eqn.primitive is lax.div_p and id(eqn.invars[0]) in totals
        is_mean = is_mean and isinstance(eqn.invars[1], Literal)
        kind = max(operands, default=_APART)
        if kind == _TABLE and eqn.primitive in _BY_ROWS:
            kind = _APART
        is_sum = kind == _TABLE and ("axes" in eqn.params or eqn.primitive is lax.dot_general_p)
        return [_WHOLE if (is_sum or is_mean) and not is_tall(x) else kind for x in eqn.outvars]

    are_tables = (is_inexact(x) and not is_sparse(x) and x.shape in shapes for x in inputs)
    kinds = [_TABLE if is_table else _APART for is_table in are_tables]
    for kind, aval in zip(through(flat, kinds), flat.out_avals, strict=True):
        if kind == _WHOLE and getattr(aval, "shape", None) in shapes:
            raise ValueError(
                f"This step updates a RowStore's cache, {aval.str_short()}, by a norm or a sum "
                "over all its rows, as LAMB does. The result would depend on which rows are "
                "cached, so use an optimizer that works row by row. If that array is no cache, "
                "give the store another cache_rows."
            )
