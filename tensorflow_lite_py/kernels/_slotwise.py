"""Which equations a row program can run, and as what instructions.

They work slot by slot: row `i` of the result depends on row `i` of some operands, and on others
that all rows share.
"""

import enum
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive, primitives

from .._jaxprs import avals_of
from ._merge import sum_rows_p
from ._rows import WRITES, take_rows_p, zero_padding_p

FLOATS = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))
# A program skips padding slots, so only these can give its results: they need nothing from one.
STARTS_PROGRAM = (*WRITES, zero_padding_p, sum_rows_p)

# In the order of cpu/program.h.
Op = enum.IntEnum(
    "Op",
    """
    CONSTANT TILE LOAD_TABLE LOAD_SLOTS LOAD_SUMS STORE_TABLE STORE_SLOTS BROADCAST ROW_SUM
    ROUND_TO_BFLOAT16 ROUND_TO_FLOAT16 ADD SUB MUL DIV MAX MIN ABS SIGN SQRT LESS LESS_OR_EQUAL
    EQUAL SELECT
    """,
    start=0,
)


def _power(do: Callable[..., int], x: int, y: int) -> int:
    if y <= 1:
        return do(Op.DIV, 1.0, _power(do, x, -y)) if y < 0 else x if y else do(Op.ABS, 1.0)
    half = _power(do, do(Op.MUL, x, x), y // 2)
    return do(Op.MUL, x, half) if y % 2 else half


# `do(op, *operands)` adds an instruction, and takes floats as constants. Booleans are 0 and 1.
ELEMENTWISE: dict[Primitive, Callable[..., int]] = {
    lax.add_p: lambda do, x, y: do(Op.ADD, x, y),
    primitives.add_jaxvals_p: lambda do, x, y: do(Op.ADD, x, y),
    lax.sub_p: lambda do, x, y: do(Op.SUB, x, y),
    lax.mul_p: lambda do, x, y: do(Op.MUL, x, y),
    lax.div_p: lambda do, x, y: do(Op.DIV, x, y),
    lax.max_p: lambda do, x, y: do(Op.MAX, x, y),
    lax.min_p: lambda do, x, y: do(Op.MIN, x, y),
    lax.clamp_p: lambda do, low, x, high: do(Op.MIN, do(Op.MAX, x, low), high),
    lax.neg_p: lambda do, x: do(Op.MUL, x, -1.0),
    lax.abs_p: lambda do, x: do(Op.ABS, x),
    lax.sign_p: lambda do, x: do(Op.SIGN, x),
    lax.sqrt_p: lambda do, x: do(Op.SQRT, x),
    lax.rsqrt_p: lambda do, x: do(Op.DIV, 1.0, do(Op.SQRT, x)),
    lax.square_p: lambda do, x: do(Op.MUL, x, x),
    lax.integer_pow_p: _power,
    lax.lt_p: lambda do, x, y: do(Op.LESS, x, y),
    lax.gt_p: lambda do, x, y: do(Op.LESS, y, x),
    lax.le_p: lambda do, x, y: do(Op.LESS_OR_EQUAL, x, y),
    lax.ge_p: lambda do, x, y: do(Op.LESS_OR_EQUAL, y, x),
    lax.eq_p: lambda do, x, y: do(Op.EQUAL, x, y),
    lax.ne_p: lambda do, x, y: do(Op.SUB, 1.0, do(Op.EQUAL, x, y)),
    lax.is_finite_p: lambda do, x: do(Op.LESS, do(Op.ABS, x), math.inf),
    lax.and_p: lambda do, x, y: do(Op.MUL, x, y),
    lax.or_p: lambda do, x, y: do(Op.MAX, x, y),
    lax.not_p: lambda do, x: do(Op.SUB, 1.0, x),
    lax.select_n_p: lambda do, which, no, yes: do(Op.SELECT, which, no, yes),
}
# These give each element as it is, or repeated, or rounded to the result's dtype.
COPIES = lax.convert_element_type_p, lax.broadcast_in_dim_p, lax.reshape_p, lax.squeeze_p


def width_of(aval: ShapedArray) -> int:
    return math.prod(aval.shape[1:])


def has_elements(aval: ShapedArray) -> bool:
    return all(isinstance(size, int) and size > 0 for size in aval.shape)


def slot_operands(eqn: JaxprEqn) -> list[bool] | None:
    """Which operands the equation reads slot by slot, or None if a program cannot run it."""
    primitive, avals = eqn.primitive, avals_of((*eqn.invars, *eqn.outvars))
    if not all(isinstance(aval, ShapedArray) and has_elements(aval) for aval in avals):
        return None
    if primitive in (take_rows_p, *STARTS_PROGRAM):
        ids = avals.pop(0 if primitive in (zero_padding_p, sum_rows_p) else 1)
        if ids.ndim != 1 or ids.dtype != jnp.int32 or any(x.dtype not in FLOATS for x in avals):
            return None
        takes_rows = primitive not in (take_rows_p, sum_rows_p)
        return [False] * (len(eqn.invars) - 1) + [takes_rows]
    if not (primitive in (*ELEMENTWISE, *COPIES, lax.reduce_sum_p) and avals[-1].shape):
        return None
    if any(aval.dtype not in (*FLOATS, np.dtype(bool)) for aval in avals):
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
