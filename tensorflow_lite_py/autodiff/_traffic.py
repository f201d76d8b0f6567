"""Estimates what a program costs, so that a rewrite that does not pay can be dropped."""

import math

from jax import lax
from jax.core import Atom
from jax.extend.core import ClosedJaxpr, jaxprs_in_params

from .._drafts import ENCLOSING
from .._jaxprs import AnyJaxpr, live_equations, opened
from .._primitives import RELABELS
from ..kernels import keep_p, needed_after_writes
from ._reach import WRITES
from ._sparsity_patterns import flattened
from .rules._backgrounds import ELEMENTWISE
from .rules._indexing import READS

_FUSED = {
    *ELEMENTWISE,
    *RELABELS,
    keep_p,
    lax.broadcast_in_dim_p,
    lax.iota_p,
    lax.reshape_p,
    lax.squeeze_p,
}


def pays(rewritten: ClosedJaxpr, plain: ClosedJaxpr) -> bool:
    """A write by rows splits what XLA would have fused, so much dense work around it can lose."""
    copies = sum(2 * table.size for _, table in needed_after_writes(rewritten))
    return _traffic(flattened(rewritten)) + copies < _traffic(flattened(plain))


def _traffic(jaxpr: AnyJaxpr) -> int:
    """About how many numbers a `flattened` program moves, if XLA fuses all that it can."""
    inner, total = opened(jaxpr)[0], 0
    behind: dict[int, dict[int, int]] = {}  # what a fused value reads, with sizes

    def size(atom: Atom) -> int:
        return math.prod(n for n in getattr(atom.aval, "shape", ()) if isinstance(n, int))

    def build(atom: Atom) -> int:
        return size(atom) + sum(behind.pop(id(atom)).values()) if id(atom) in behind else 0

    for eqn in live_equations(inner, [True] * len(inner.outvars)):
        op = eqn.primitive
        if op in _FUSED:
            reads = (behind.get(id(x), {id(x): size(x)}) for x in eqn.invars)
            behind[id(eqn.outvars[0])] = {key: n for own in reads for key, n in own.items()}
            continue
        by_rows = op in (*READS, *WRITES)
        operands = eqn.invars[op in READS :]
        total += sum(map(build, operands))
        if op in ENCLOSING:
            bodies = [*map(_traffic, jaxprs_in_params(eqn.params))]
            turns = eqn.params.get("length")
            total += max(bodies) * (turns if isinstance(turns, int) else 1)
        elif not by_rows:
            total += sum(map(size, (*eqn.invars, *eqn.outvars)))
    return total + sum(map(build, inner.outvars))
