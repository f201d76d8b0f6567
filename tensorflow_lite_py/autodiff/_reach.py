"""Tells how far into each gradient a backward pass can reach, even where the gradient is dense."""

import enum
from collections.abc import Sequence
from typing import Any

from jax.extend import core

from tensorflow_lite_py._jaxprs import Equation, is_literal, opened
from tensorflow_lite_py.kernels import spread_bags_p

_KEEP_ZEROS = """
    add add_any broadcast_in_dim convert_element_type copy div mul neg pad psum psum_invariant pvary
    reduce_sum reshape reshard select_n sharding_constraint slice split squeeze transpose
""".split()  # noqa: SIM905


class Reach(enum.IntEnum):
    NOWHERE = 0  # it does not depend on the cotangent: zero, unless a custom rule made it up
    LOOKUPS = 1  # it is zero but for what was looked up
    COTANGENT = 2  # it is zero wherever the cotangent is
    EVERYWHERE = 3


def reach_of_outputs(jaxpr: Any, inputs: Sequence[Reach]) -> list[Reach]:
    jaxpr = opened(jaxpr)[0]
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Reach:
        return Reach.NOWHERE if is_literal(atom) else known.get(atom, Reach.NOWHERE)

    for eqn in jaxpr.eqns:
        if any(operands := list(map(read, eqn.invars))):
            known.update(zip(eqn.outvars, _after(eqn, operands), strict=True))
    return list(map(read, jaxpr.outvars))


def _after(eqn: Equation, operands: list[Reach]) -> list[Reach]:
    name = eqn.primitive.name
    if name in ("jit", "closed_call", "remat2", "checkpoint", "cond"):
        given = operands[1:] if name == "cond" else operands
        bodies = (reach_of_outputs(body, given) for body in core.jaxprs_in_params(eqn.params))
        return list(map(max, zip(*bodies, strict=True)))
    if name == "scatter-add":
        return [max(operands[0], Reach.LOOKUPS)]
    if eqn.primitive is spread_bags_p:
        return [Reach.LOOKUPS]
    return [max(operands) if name in _KEEP_ZEROS else Reach.EVERYWHERE] * len(eqn.outvars)
