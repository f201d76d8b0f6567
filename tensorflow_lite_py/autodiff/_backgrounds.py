"""What an elementwise op does to the rows that nothing touched, worked out before run time."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from tensorflow_lite_py.autodiff._forms import Background

Fills = tuple[np.ndarray, ...]

_SAME_IN_NUMPY = """
    abs add cbrt ceil conj cos cosh exp exp2 expm1 floor imag log log1p real sign sin sinh sqrt
    square tan tanh
"""
_ON_SCALARS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    "add_any": np.add,
    "and": np.bitwise_and,
    "asin": np.arcsin,
    "asinh": np.arcsinh,
    "atan": np.arctan,
    "atanh": np.arctanh,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "convert_element_type": lambda x: x,
    "div": np.divide,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "pow": np.power,
    "round": lambda x: x if x == 0 or x != x else None,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, *cases: cases[int(which)] if 0 <= which < len(cases) else None,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}
_NEVER_FOLDED = """
    acos acosh atan2 complex digamma erf erf_inv erfc lgamma logistic nextafter reduce_precision rem
"""
ELEMENTWISE = (*_ON_SCALARS, "integer_pow", *_NEVER_FOLDED.split())


def after_elementwise(
    name: str, params: dict[str, Any], operands: Sequence[Background], dtype: Any
) -> Background:
    uniform = all(operand.uniform for operand in operands)
    if all(operand.fills for operand in operands):
        fills = _fold(name, params, [operand.fills or () for operand in operands], dtype)
        return _known_from(operands, fills, uniform)
    if name in ("mul", "div") and jnp.issubdtype(dtype, jnp.floating):
        for factor in operands[: 2 if name == "mul" else 1]:
            if factor.is_zero:
                fills = tuple(np.array(fill, dtype) for fill in (0.0, -0.0, np.nan))
                return _known_from(operands if uniform else [factor], fills, uniform)
    if name == "select_n":
        return _after_select(operands[0], operands[1:], uniform)
    return _known_from(operands, None, uniform, _kept_base(name, operands, dtype))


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


def _kept_base(name: str, operands: Sequence[Background], dtype: Any) -> Any:
    """The array that the op leaves as it was, if there is one."""
    if name == "convert_element_type" and (base := operands[0].base) is not None:
        return base if _holds_exactly(dtype, base.dtype) else None
    if name in ("add", "add_any", "sub") and operands[1].is_zero:
        return operands[0].base
    if name in ("add", "add_any") and operands[0].is_zero:
        return operands[1].base
    return None


def _holds_exactly(wide: Any, narrow: Any) -> bool:
    floats = jnp.issubdtype(wide, jnp.floating) and jnp.issubdtype(narrow, jnp.floating)
    return wide == narrow or (floats and wide.itemsize > narrow.itemsize)


def _known_from(
    sources: Sequence[Background], fills: Fills | None, uniform: bool, base: Any = None
) -> Background:
    if fills is None and base is None and not uniform:
        return Background()
    support = dict.fromkeys(slots for source in sources for slots in source.support)
    return Background(tuple(support), fills, uniform, base)


def _fold(name: str, params: dict[str, Any], choices: list[Fills], dtype: Any) -> Fills | None:
    function = (lambda x: x ** params["y"]) if name == "integer_pow" else _ON_SCALARS.get(name)
    if function is None or any(fills[0].dtype.kind == "c" for fills in choices):
        return None
    with np.errstate(all="ignore"):
        results = [function(*fills) for fills in itertools.product(*choices)]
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
    return _distinct(rounded)


def _distinct(fills: Sequence[np.ndarray]) -> Fills | None:
    by_bits = {b"nan" if fill != fill else fill.tobytes(): fill for fill in fills}
    return tuple(by_bits.values()) if len(by_bits) <= 4 else None
