"""Tells where each gradient of a backward pass can be other than zero, even if it is dense.

The tape gives None for an unconnected one. It and `grad` mark the untouched rows of one that only
lookups reach, for `lazy`: see `kernels/_touched.py`.
"""

import enum
from collections.abc import Sequence

import numpy as np
from jax import lax
from jax.core import Atom
from jax.extend.core import JaxprEqn, Literal, primitives

from .._jaxprs import AnyJaxpr, bodies_of, walk
from .._primitives import ADDS, CALLS, PSUMS, pvary_p, reshard_p
from ..kernels import spread_bags_p

_CALLS = primitives.jit_p, *CALLS, primitives.remat_p, lax.cond_p
_KEEP_ZEROS = {
    *(*ADDS, *PSUMS, lax.mul_p, lax.div_p, lax.neg_p, lax.reduce_sum_p, lax.select_n_p),
    *(lax.broadcast_in_dim_p, lax.pad_p, lax.reshape_p, lax.slice_p, lax.split_p, lax.squeeze_p),
    *(lax.transpose_p, lax.convert_element_type_p, lax.copy_p, lax.sharding_constraint_p),
    *(pvary_p, reshard_p),
}


class Reach(enum.IntEnum):
    UNCONNECTED = 0  # the zeros that JAX gives an input on which the output does not depend
    ZERO = 1  # computed from such zeros alone
    CONSTANT = 2  # it ignores the cotangent, as a custom backward rule may, and need not be zero
    LOOKUPS = 3  # it is zero but for what was looked up
    COTANGENT = 4  # it is zero wherever the cotangent is
    EVERYWHERE = 5


def reach_of_gradients(backward: AnyJaxpr, residuals: int, cotangents: int) -> list[Reach]:
    """`backward` takes that many residuals, and then that many cotangents."""
    return _walk(backward, [Reach.CONSTANT] * residuals + [Reach.COTANGENT] * cotangents)


def _walk(jaxpr: AnyJaxpr, inputs: Sequence[Reach]) -> list[Reach]:
    def lift(atom: Atom, value: np.ndarray) -> Reach:
        is_zero = isinstance(atom, Literal) and not np.any(value)
        return Reach.UNCONNECTED if is_zero else Reach.CONSTANT

    return walk(jaxpr, inputs, _after, lift)


def _after(eqn: JaxprEqn, operands: list[Reach]) -> list[Reach]:
    op, furthest = eqn.primitive, max(operands, default=Reach.CONSTANT)
    if op in _CALLS and (bodies := bodies_of(eqn, operands)):
        results = zip(*(_walk(*body) for body in bodies), strict=True)
        return [max(*reaches, Reach.ZERO) for reaches in results]
    if op in (lax.broadcast_in_dim_p, pvary_p):
        reach = operands[0]
    elif op is lax.mul_p and furthest <= Reach.CONSTANT:
        reach = max(min(operands), Reach.ZERO)
    elif op in _KEEP_ZEROS:
        reach = max(furthest, Reach.ZERO)
    elif furthest <= Reach.CONSTANT:
        reach = Reach.CONSTANT
    elif op is lax.scatter_add_p:
        reach = max(operands[0], Reach.LOOKUPS)
    else:
        reach = Reach.LOOKUPS if op is spread_bags_p else Reach.EVERYWHERE
    return [reach] * len(eqn.outvars)
