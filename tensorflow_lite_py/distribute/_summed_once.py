"""Refuses a step that would sum a gradient over the replicas twice.

`Optimizer` sums a gradient whose type says that it differs between replicas. But `jax.grad` of a
shared weight is the sum already, and it takes that type again on meeting a replica's own value, as
in `where(isfinite(loss), gradient, 0)`. Types cannot tell the two apart, so the jaxpr is read.
"""

import enum
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core, source_info_util

from tensorflow_lite_py._jaxprs import BACKWARD, Equation, has_label, is_literal, opened
from tensorflow_lite_py.distribute._reduction import ADDS_REPLICAS
from tensorflow_lite_py.eager._variable import READ
from tensorflow_lite_py.kernels import sum_squares_p

_COLLECTIVES = "psum", "psum_invariant", "all_gather", "all_gather_invariant"
_STATISTICS = "reduce_sum", "reduce_max", "reduce_min", "dot_general", sum_squares_p.name


class _Holds(enum.IntEnum):
    NO_GRADIENT = 0
    OWN_GRADIENT = 1  # this replica's part
    SUMMED_GRADIENT = 2


def check_summed_once(jaxpr: Any) -> None:
    _walk(jaxpr, [_Holds.NO_GRADIENT] * len(jaxpr.invars), ())


def _walk(jaxpr: Any, inputs: Sequence[_Holds], calls: tuple[Equation, ...]) -> list[_Holds]:
    jaxpr = opened(jaxpr)[0]
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> _Holds:
        return _Holds.NO_GRADIENT if is_literal(atom) else known.get(atom, _Holds.NO_GRADIENT)

    for eqn in jaxpr.eqns:
        results = _after((*calls, eqn), list(map(read, eqn.invars)))
        for var, holds in zip(eqn.outvars, results, strict=True):
            if hasattr(var.aval, "dtype") and jnp.issubdtype(var.aval.dtype, jnp.inexact):
                known[var] = holds
    return list(map(read, jaxpr.outvars))


def _after(site: tuple[Equation, ...], operands: list[_Holds]) -> list[_Holds]:
    """`site` is an equation, after the calls that enclose it."""
    eqn, name = site[-1], site[-1].primitive.name
    given = operands[1:] if name == "cond" else operands
    bodies = list(core.jaxprs_in_params(eqn.params))
    shape = len(given), len(eqn.outvars)
    if bodies and all((len(body.invars), len(body.outvars)) == shape for body in bodies):
        return list(map(max, zip(*(_walk(body, given, site) for body in bodies), strict=True)))

    def within(label: str) -> bool:
        return any(has_label(call, label) for call in site)

    holds = max(operands, default=_Holds.NO_GRADIENT)
    if within(BACKWARD):
        # A backward pass may sum a batch statistic's cotangent, and then go on with its own part.
        avals = [getattr(var.aval, "manual_axis_type", None) for var in eqn.outvars]
        if any(aval and aval.varying for aval in avals):
            holds = _Holds.OWN_GRADIENT
        elif name in _COLLECTIVES:
            holds = _Holds.SUMMED_GRADIENT
    elif within(READ) or name in _STATISTICS:
        holds = _Holds.NO_GRADIENT
    elif holds and name in _COLLECTIVES:
        if holds is _Holds.SUMMED_GRADIENT and within(ADDS_REPLICAS):
            raise ValueError(
                f"At {source_info_util.summarize(site[0].source_info)}, a gradient would be summed "
                "over the replicas a second time. jax.grad of a shared weight, and all_reduce, "
                "give the sum already, so keep it apart from values that differ between replicas: "
                "all_reduce those first, or take each replica's own gradient with a GradientTape."
            )
        holds = _Holds.SUMMED_GRADIENT
    return [holds] * len(eqn.outvars)
