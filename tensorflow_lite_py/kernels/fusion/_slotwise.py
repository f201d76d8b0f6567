"""Which equations a row program can hold.

They work slot by slot: row `i` of the result depends on row `i` of some operands, and on others
that all rows share.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, primitives

from ..._jaxprs import avals_of
from ..primitives._merge import Summing
from ..primitives._rounding import round_at_random_p
from ..primitives._rows import WRITES, take_rows_p, zero_padding_p

FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))
ELEMENTWISE = {
    *(lax.add_p, primitives.add_jaxvals_p, lax.sub_p, lax.mul_p, lax.div_p, lax.integer_pow_p),
    *(lax.max_p, lax.min_p, lax.clamp_p, lax.neg_p, lax.abs_p, lax.sign_p, lax.select_n_p),
    *(lax.sqrt_p, lax.rsqrt_p, lax.square_p, lax.is_finite_p, lax.and_p, lax.or_p, lax.not_p),
    *(lax.lt_p, lax.gt_p, lax.le_p, lax.ge_p, lax.eq_p, lax.ne_p, round_at_random_p),
}
# These give each element as it is, or repeated, or rounded to the result's dtype.
COPIES = lax.convert_element_type_p, lax.broadcast_in_dim_p, lax.reshape_p, lax.squeeze_p


def width_of(aval: ShapedArray) -> int:
    return math.prod(aval.shape[1:])


def has_elements(*avals: ShapedArray) -> bool:
    return all(isinstance(size, int) and size > 0 for aval in avals for size in aval.shape)


def slot_operands(eqn: JaxprEqn) -> list[bool] | None:
    """Which operands the equation reads slot by slot, or None if a program cannot run it."""
    primitive, avals = eqn.primitive, avals_of((*eqn.invars, *eqn.outvars))
    if not all(isinstance(aval, ShapedArray) and has_elements(aval) for aval in avals):
        return None
    sums = isinstance(primitive, Summing)
    if sums or primitive in (take_rows_p, *WRITES, zero_padding_p):
        ids = avals.pop(0 if sums or primitive is zero_padding_p else 1)
        floats = all(x.dtype in FLOATS for x in avals if x.ndim)
        rows = 1 if primitive is zero_padding_p else 2 if primitive in WRITES else None
        fits = floats and (sums or ids.ndim == 1) and ids.dtype == jnp.int32
        return [i == rows for i in range(len(eqn.invars))] if fits else None
    if not (primitive in (*ELEMENTWISE, *COPIES, lax.reduce_sum_p) and avals[-1].shape):
        return None
    other = np.dtype(np.uint32 if primitive is round_at_random_p else bool)
    if any(aval.dtype not in (*FLOATS, other) for aval in avals):
        return None
    *operands, result = avals
    if primitive in (lax.reshape_p, lax.squeeze_p):
        permutes = primitive is lax.reshape_p and eqn.params["dimensions"] is not None
        return [True] if operands[0].shape[:1] == result.shape[:1] and not permutes else None
    if primitive is lax.reduce_sum_p:
        return [True] if 0 not in eqn.params["axes"] and width_of(result) == 1 else None
    shapes = [aval.shape for aval in operands]
    if primitive is lax.broadcast_in_dim_p:
        axes = tuple(eqn.params["broadcast_dimensions"])
        if axes != tuple(sorted(axes)):
            return None
        shapes = [
            tuple(dict(zip(axes, shapes[0], strict=True)).get(a, 1) for a in range(result.ndim))
        ]
    elif (primitive is lax.convert_element_type_p and result.dtype == bool) or (
        primitive is lax.select_n_p and len(operands) != 3
    ):
        return None
    if any(math.prod(shape[1:]) not in (1, width_of(result)) for shape in shapes):
        return None
    pairs = zip(shapes, operands, strict=True)
    return [shape[:1] == aval.shape[:1] == result.shape[:1] for shape, aval in pairs]
