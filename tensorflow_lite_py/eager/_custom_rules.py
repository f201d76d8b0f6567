"""Finds a `custom_jvp` function that closes over a followed value, inside a jaxpr.

JAX drops the derivative with respect to such a value without a word.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from tensorflow_lite_py._jaxprs import Equation, nested_equations, opened

CLOSES_OVER = (
    "A custom_jvp or custom_vjp function closes over a Variable or an array that the tape "
    "follows, and its rule gives that no gradient. Pass it as an argument."
)


def check_custom_rules(
    call: Callable[..., Any], params: Any, operands: Sequence[Any], followed: Sequence[bool]
) -> None:
    equations = (eqn for jaxpr in core.jaxprs_in_params(params) for eqn in nested_equations(jaxpr))
    if any(map(_closed_over, equations)):
        jaxpr = opened(jax.make_jaxpr(call)(*operands))[0]
        check_jaxpr(jaxpr, [False] * len(jaxpr.constvars) + list(followed))


def check_constants(values: Sequence[Any]) -> None:
    """For when it is not known which of the values that a rule closes over are followed."""
    if any(isinstance(x, jax.Array) and _is_float(x) for x in values):
        raise TypeError(CLOSES_OVER)


def _is_float(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.inexact)


def _closed_over(eqn: Equation) -> Sequence[Any]:
    return eqn.invars[: eqn.params["num_consts"]] if eqn.primitive.name == "custom_jvp_call" else ()


def check_jaxpr(jaxpr: Any, followed: Sequence[bool] | None = None) -> None:
    """`followed` has a flag for each constant, then for each input. By default all are."""
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    dependent = set(map(id, inputs if followed is None else itertools.compress(inputs, followed)))
    for eqn in jaxpr.eqns:
        flags = [id(var) in dependent and _is_float(var.aval) for var in eqn.invars]
        if not any(flags) or eqn.primitive.name == "stop_gradient":
            continue
        if any(flags[: len(_closed_over(eqn))]):
            raise TypeError(CLOSES_OVER)
        for inner in core.jaxprs_in_params(eqn.params):
            # In a loop, a dependence can move from one input to another.
            by_position = [False] * len(inner.constvars) + flags
            check_jaxpr(inner, by_position if eqn.primitive.name == "jit" else None)
        dependent.update(map(id, eqn.outvars))
