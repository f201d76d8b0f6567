"""Finds a `custom_jvp` function that closes over a followed value, inside a jaxpr.

JAX drops the derivative with respect to such a value without a word.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, jaxprs_in_params, primitives

from ..._arrays import is_inexact
from ..._jaxprs import AnyJaxpr, nested_equations, opened, walk

CLOSES_OVER = (
    "A custom_jvp or custom_vjp function closes over a Variable or an array that the tape "
    "follows, and its rule gives that no gradient. Pass it as an argument."
)


def check_custom_rules(
    call: Callable[..., object],
    params: dict[str, Any],
    operands: Sequence[jax.Array],
    followed: Sequence[bool],
) -> None:
    equations = (eqn for jaxpr in jaxprs_in_params(params) for eqn in nested_equations(jaxpr))
    if any(map(_closed_over, equations)):
        jaxpr = jax.make_jaxpr(call)(*operands)
        check_jaxpr(jaxpr, [False] * len(jaxpr.consts) + list(followed))


def check_constants(values: Sequence[object]) -> None:
    """For when it is not known which of the values that a rule closes over are followed."""
    if any(isinstance(x, jax.Array) and is_inexact(x) for x in values):
        raise TypeError(CLOSES_OVER)


def check_jaxpr(jaxpr: AnyJaxpr, followed: Sequence[bool] | None = None) -> None:
    """`followed` has a flag for each constant, then for each input. By default all are."""
    jaxpr = opened(jaxpr)[0]
    count = len(jaxpr.constvars)
    flags = [True] * (count + len(jaxpr.invars)) if followed is None else followed
    walk(jaxpr, flags[count:], _check_equation, lambda *_: False, constants=flags[:count])


def _check_equation(eqn: JaxprEqn, followed: list[bool]) -> list[bool]:
    flags = [flag and is_inexact(var.aval) for flag, var in zip(followed, eqn.invars, strict=True)]
    if not any(flags) or eqn.primitive is lax.stop_gradient_p:
        return [False] * len(eqn.outvars)
    if any(flags[: _closed_over(eqn)]):
        raise TypeError(CLOSES_OVER)
    for inner in jaxprs_in_params(eqn.params):
        # In a loop, a dependence can move from one input to another.
        by_position = [False] * len(inner.constvars) + flags
        check_jaxpr(inner, by_position if eqn.primitive is primitives.jit_p else None)
    return [True] * len(eqn.outvars)


def _closed_over(eqn: JaxprEqn) -> int:
    return eqn.params["num_consts"] if eqn.primitive is primitives.custom_jvp_call_p else 0
