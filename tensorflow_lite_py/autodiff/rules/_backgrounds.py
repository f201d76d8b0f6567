"""What an elementwise op does to the rows that nothing touched, worked out before run time."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive

from ..._jaxprs import out_aval
from ..._primitives import ADDS
from ...kernels import round_at_random_p
from .._forms import Background, Fills, Slots

_NAMED_ALIKE = """
    abs asin asinh atan atanh cbrt ceil conj cos cosh exp exp2 expm1 floor log log1p sin sinh sqrt
    square tan tanh
"""
# What each op makes of NumPy scalars, or None where XLA might not agree. A wrong entry gives wrong
# answers, so tests/autodiff/test_backgrounds.py checks every one against JAX.
ELEMENTWISE: dict[Primitive, Callable[..., Any] | None] = {
    **{getattr(lax, f"{name}_p"): getattr(np, name) for name in _NAMED_ALIKE.split()},
    **dict.fromkeys(ADDS, np.add),
    lax.and_p: np.bitwise_and,
    lax.clamp_p: lambda low, x, high: np.minimum(np.maximum(x, low), high),
    lax.convert_element_type_p: lambda x: x,
    lax.div_p: np.divide,
    lax.eq_p: np.equal,
    lax.ge_p: np.greater_equal,
    lax.gt_p: np.greater,
    lax.integer_pow_p: pow,
    lax.is_finite_p: np.isfinite,
    lax.le_p: np.less_equal,
    lax.lt_p: np.less,
    lax.max_p: np.maximum,
    lax.min_p: np.minimum,
    lax.mul_p: np.multiply,
    lax.ne_p: np.not_equal,
    lax.neg_p: np.negative,
    lax.not_p: np.invert,
    lax.or_p: np.bitwise_or,
    lax.pow_p: lambda x, y: None if x == -np.inf else np.power(x, y),
    lax.round_p: lambda x: x if x == 0 or x != x else None,
    lax.rsqrt_p: lambda x: 1 / np.sqrt(x),
    lax.select_n_p: lambda which, *cases: cases[int(which)] if 0 <= which < len(cases) else None,
    lax.sign_p: lambda x: x if x == 0 else np.sign(x),
    lax.sub_p: np.subtract,
    lax.xor_p: np.bitwise_xor,
    **dict.fromkeys((lax.acos_p, lax.acosh_p, lax.atan2_p, lax.complex_p, lax.digamma_p)),
    **dict.fromkeys((lax.erf_p, lax.erf_inv_p, lax.erfc_p, lax.lgamma_p, lax.logistic_p)),
    **dict.fromkeys((lax.nextafter_p, lax.reduce_precision_p, lax.rem_p, lax.real_p, lax.imag_p)),
    **dict.fromkeys((lax.shift_right_logical_p, round_at_random_p)),
}
# Given -0.0, these may make a zero of either sign: it depends on the platform and the optimiser.
_LOSE_SIGN_OF_ZERO = lax.clamp_p, lax.max_p, lax.min_p, lax.pow_p
# Complex fills are not worked out, because XLA rounds them its own way. Only a zero is followed.
_KEEP_COMPLEX_ZERO = (
    *(lax.neg_p, lax.conj_p, lax.convert_element_type_p),
    *(lax.real_p, lax.imag_p, lax.complex_p),
)


def after_elementwise(eqn: JaxprEqn, operands: Sequence[Background]) -> Background:
    op, dtype = eqn.primitive, out_aval(eqn).dtype
    uniform = all(operand.uniform for operand in operands)
    makes_zero: Sequence[Background] = []
    is_complex = op is lax.complex_p or any(
        np.iscomplexobj(fill) for x in operands for fill in x.fills or ()
    )
    if op in (lax.mul_p, lax.div_p):
        makes_zero = [x for x in operands[: 2 if op is lax.mul_p else 1] if x.is_zero]
    elif is_complex and op in _KEEP_COMPLEX_ZERO:
        makes_zero = operands if all(x.is_zero for x in operands) else []
    elif op is lax.sub_p and operands[0].base is not None and operands[0].base is operands[1].base:
        makes_zero = operands
    # A product is nonzero only where its sparse factors are. Lazy relies on that to find rows.
    gains_rows = bool(makes_zero) and _support(makes_zero) != _support(operands)
    if all(operand.fills for operand in operands) and not (gains_rows or is_complex):
        fills = _fold(eqn, [operand.fills or () for operand in operands])
        return _known_from(operands, fills, uniform)
    if makes_zero and jnp.issubdtype(dtype, jnp.inexact):
        fills = tuple(np.array(fill, dtype) for fill in (0.0, -0.0, np.nan))
        return _known_from(makes_zero, fills, uniform and not gains_rows)
    if op is lax.select_n_p:
        return _after_select(operands[0], operands[1:], uniform)
    return _known_from(operands, None, uniform, _kept_base(op, operands, dtype))


def _after_select(which: Background, cases: Sequence[Background], uniform: bool) -> Background:
    sources = [which, *cases] if uniform else list(cases)
    if which.fills and all(0 <= fill < len(cases) for fill in which.fills):
        cases = [cases[index] for index in sorted({int(fill) for fill in which.fills})]
        sources = sources if uniform else [which, *cases]
    fills = None
    if all(case.fills for case in cases):
        fills = _distinct([fill for case in cases for fill in case.fills or ()])
    base = cases[0].base if all(case.base is cases[0].base for case in cases) else None
    return _known_from(sources, fills, uniform, base)


def _kept_base(op: Primitive, operands: Sequence[Background], dtype: np.dtype) -> jax.Array | None:
    """The array that the op leaves as it was, if there is one."""
    if op is lax.convert_element_type_p and (base := operands[0].base) is not None:
        return base if _holds_exactly(dtype, base.dtype) else None
    if op in (*ADDS, lax.sub_p) and operands[1].is_zero:
        return operands[0].base
    if op in ADDS and operands[0].is_zero:
        return operands[1].base
    return None


def _holds_exactly(wide: np.dtype, narrow: np.dtype) -> bool:
    floats = jnp.issubdtype(wide, jnp.floating) and jnp.issubdtype(narrow, jnp.floating)
    return wide == narrow or (floats and wide.itemsize > narrow.itemsize)


def _known_from(
    sources: Sequence[Background], fills: Fills | None, uniform: bool, base: jax.Array | None = None
) -> Background:
    if fills is None and base is None and not uniform:
        return Background()
    return Background(tuple(_support(sources)), fills, uniform, base)


def _support(sources: Sequence[Background]) -> dict[Slots, None]:
    return dict.fromkeys(slots for source in sources for slots in source.support)


def _fold(eqn: JaxprEqn, choices: list[Fills]) -> Fills | None:
    function, dtype = ELEMENTWISE.get(eqn.primitive), out_aval(eqn).dtype
    exponent = [eqn.params["y"]] if eqn.primitive is lax.integer_pow_p else []
    if function is None:
        return None
    with np.errstate(all="ignore"):
        results = [function(*fills, *exponent) for fills in itertools.product(*choices)]
        if any(result is None for result in results):
            return None
        # NumPy and XLA part ways where a float meets an integer type, and on subnormals.
        exact = [np.asarray(result) for result in results]
        rounded = [result.astype(dtype) for result in exact]
        if jnp.issubdtype(dtype, jnp.integer) and exact != rounded:
            return None
        if jnp.issubdtype(dtype, jnp.floating) and any(
            0 < abs(fill) < jnp.finfo(dtype).tiny for fill in rounded
        ):
            return None
    if eqn.primitive in _LOSE_SIGN_OF_ZERO and any(map(_is_minus_zero, itertools.chain(*choices))):
        rounded += [np.asarray(-fill) for fill in rounded if fill == 0]
    return _distinct(rounded)


def _is_minus_zero(fill: np.ndarray) -> bool:
    return bool(fill == 0 and np.signbit(float(fill)))


def _distinct(fills: Sequence[np.ndarray]) -> Fills | None:
    by_bits = {b"nan" if fill != fill else fill.tobytes(): fill for fill in fills}
    return tuple(by_bits.values()) if len(by_bits) <= 4 else None


def after_moving(background: Background) -> Background:
    """For an op that only moves or repeats elements within their rows, so keeps the fills."""
    return background._replace(base=None) if background.is_known else Background()
