"""Refuses a step that would sum a gradient over the replicas twice.

`Optimizer` sums a gradient whose type says that it differs between replicas. But `jax.grad` of a
shared weight is the sum already, and it takes that type again on meeting a replica's own value, as
in `where(isfinite(loss), gradient, 0)`. Types cannot tell the two apart, so the jaxpr is read.
"""

import enum
from collections.abc import Sequence

from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn

from .._arrays import is_inexact
from .._jaxprs import BACKWARD, AnyJaxpr, Site, bodies_of, has_label, walk
from .._primitives import PSUMS, all_gather_invariant_p
from ..eager.variables._access import READ
from ..kernels import sum_squares_p
from ._reduction import ADDS_REPLICAS

_COLLECTIVES = *PSUMS, lax.all_gather_p, all_gather_invariant_p
_STATISTICS = lax.reduce_sum_p, lax.reduce_max_p, lax.reduce_min_p, lax.dot_general_p, sum_squares_p


class _Holds(enum.IntEnum):
    NO_GRADIENT = 0
    OWN_GRADIENT = 1  # this replica's part
    SUMMED_GRADIENT = 2


def check_summed_once(jaxpr: ClosedJaxpr) -> None:
    _walk(jaxpr, [_Holds.NO_GRADIENT] * len(jaxpr.in_avals), ())


def _walk(jaxpr: AnyJaxpr, inputs: Sequence[_Holds], enclosing: Site) -> list[_Holds]:
    def step(eqn: JaxprEqn, operands: list[_Holds]) -> list[_Holds]:
        results = zip(eqn.outvars, _after((*enclosing, eqn), operands), strict=True)
        return [holds if is_inexact(var.aval) else _Holds.NO_GRADIENT for var, holds in results]

    return walk(jaxpr, inputs, step, lambda *_: _Holds.NO_GRADIENT)


def _after(site: Site, operands: list[_Holds]) -> list[_Holds]:
    eqn, op = site[-1], site[-1].primitive
    if bodies := bodies_of(eqn, operands):
        return list(map(max, zip(*(_walk(*body, site) for body in bodies), strict=True)))
    holds = max(operands, default=_Holds.NO_GRADIENT)
    if has_label(site, BACKWARD):
        # A backward pass may sum a batch statistic's cotangent, and then go on with its own part.
        avals = [getattr(var.aval, "manual_axis_type", None) for var in eqn.outvars]
        if any(aval and aval.varying for aval in avals):
            holds = _Holds.OWN_GRADIENT
        elif op in _COLLECTIVES:
            holds = _Holds.SUMMED_GRADIENT
    elif has_label(site, READ) or op in _STATISTICS:
        holds = _Holds.NO_GRADIENT
    elif holds and op in _COLLECTIVES:
        if holds is _Holds.SUMMED_GRADIENT and has_label(site, ADDS_REPLICAS):
            raise ValueError(
                f"At {source_info_util.summarize(site[0].source_info)}, a gradient would be summed "
                "over the replicas a second time. jax.grad of a shared weight, and all_reduce, "
                "give the sum already, so keep it apart from values that differ between replicas: "
                "all_reduce those first, or take each replica's own gradient with a GradientTape."
            )
        holds = _Holds.SUMMED_GRADIENT
    return [holds] * len(eqn.outvars)
