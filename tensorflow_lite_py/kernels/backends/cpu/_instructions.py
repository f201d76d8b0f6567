"""The instructions of native/program.h, and those that each elementwise primitive becomes."""

import enum
import math
from collections.abc import Callable

from jax import lax
from jax.extend.core import Primitive, primitives

from ...primitives._rounding import round_at_random_p

# In the order of native/program.h.
Op = enum.IntEnum(
    "Op",
    """
    CONSTANT TILE LOAD_TABLE LOAD_SLOTS LOAD_SUMS STORE_TABLE STORE_SLOTS BROADCAST ROW_SUM
    ROUND_TO_BFLOAT16 ROUND_TO_FLOAT16 ADD SUB MUL DIV MAX MIN ABS SIGN SQRT LESS LESS_OR_EQUAL
    EQUAL SELECT BFLOAT16_AT_RANDOM FLOAT16_AT_RANDOM
    """,
    start=0,
)


def _power(do: Callable[..., int], x: int, y: int) -> int:
    if y <= 1:
        return do(Op.DIV, 1.0, _power(do, x, -y)) if y < 0 else x if y else do(Op.ABS, 1.0)
    half = _power(do, do(Op.MUL, x, x), y // 2)
    return do(Op.MUL, x, half) if y % 2 else half


# `do(op, *operands)` adds an instruction, and takes floats as constants. Booleans are 0 and 1.
TRANSLATIONS: dict[Primitive, Callable[..., int]] = {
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
    round_at_random_p: lambda do, *x, dtype: do(Op[f"{dtype.name.upper()}_AT_RANDOM"], *x),
}
