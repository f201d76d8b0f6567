"""L2 norms, and scaling to a norm, with no intermediate that overflows or underflows.

A norm can leave the float range while the clipped values stay well inside it, and so can the
factor `limit / norm`. Both are therefore held as a mantissa and a power of two.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ._arrays import Arrays, PyTree, batch_max, promoting, squared_magnitude, summing_dtype
from .kernels import Axes, add_up, sum_squares


class Split(NamedTuple):
    """`mantissa · 2**exponent`. The mantissa is in [0.5, 1), or is 0, inf or NaN."""

    mantissa: jax.Array
    exponent: jax.Array


class Shrinkage(NamedTuple):
    """The factor `ratio · step²`, to be applied where `active`. Each part is at most 1."""

    active: jax.Array
    ratio: jax.Array
    step: jax.Array

    @promoting()
    def apply(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.result_type(summing_dtype(x.dtype), self.ratio.dtype))
        return jnp.where(
            self.active, (wide * self.ratio * self.step * self.step).astype(x.dtype), x
        )


def real_dtype(arrays: Sequence[jax.Array]) -> np.dtype:
    return jnp.finfo(summing_dtype(jnp.float32, *(x.dtype for x in arrays))).dtype


def split(x: jax.Array) -> Split:
    exponent = jnp.frexp(lax.stop_gradient(x))[1]
    return Split(_times_power_of_two(x, -exponent), exponent)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
@promoting()
def l2_norm(arrays: Arrays, axes: Axes) -> tuple[jax.Array, Split]:
    """The norm, plain and split. Its derivative is `x / norm`, and 0 at zero."""
    dtype = real_dtype(arrays)

    def scaled_sum(scale: jax.Array | None) -> jax.Array:
        wide = (x.astype(jnp.result_type(summing_dtype(x.dtype), dtype)) for x in arrays)
        squares = (squared_magnitude(x if scale is None else x * scale) for x in wide)
        return sum_squares(list(squares), axes) if arrays else jnp.zeros((), dtype)

    # One pass serves ordinary input. If the sum left the safe range, one fixed power of two
    # brings any normal input back into it, and a second pass is taken.
    total = scaled_sum(None)
    reach = jnp.finfo(dtype).maxexp
    too_small = total < 2.0 ** (-reach * 15 // 32)
    shift = (too_small.astype(jnp.int32) - jnp.isinf(total).astype(jnp.int32)) * (reach * 5 // 8)
    scale = _power_of_two(shift, dtype)
    total = lax.cond(batch_max((shift != 0).any()), lambda: scaled_sum(scale), lambda: total)
    root = jnp.sqrt(total)
    mantissa, exponent = split(root)
    return root / scale, Split(mantissa, exponent - shift)


@l2_norm.defjvp
@promoting()
def _l2_norm_jvp(axes: Axes, primals: tuple[Arrays], tangents: tuple[Arrays]) -> PyTree:
    norm, (mantissa, exponent) = result = l2_norm(primals[0], axes)
    divisor = jnp.where(mantissa == 0, jnp.inf, mantissa)
    products = []
    for x, tangent in zip(primals[0], tangents[0], strict=True):
        x = x.astype(jnp.result_type(summing_dtype(x.dtype), norm.dtype))
        direction = _times_power_of_two(x, -exponent) / divisor
        products.append((direction.conj() * tangent.astype(x.dtype)).real)
    slope = add_up(products, axes) if products else jnp.zeros_like(norm)
    no_slope = jnp.zeros_like(exponent, jax.dtypes.float0)
    return result, (slope, Split(_times_power_of_two(slope, -exponent), no_slope))


def shrinkage(norm: Split, limit: jax.Array, times: int = 1) -> Shrinkage:
    """How to bring `norm` down to `limit · times`. Bad norms and limits make it NaN."""
    limit += jnp.zeros_like(norm.mantissa)  # or `vmap` over an explicit axis fails to broadcast it
    broken = ~(jnp.isfinite(norm.mantissa) & (norm.mantissa >= 0) & (limit >= 0))
    unlimited = jnp.isinf(limit) | ((norm.mantissa == 0) & (limit > 0))
    top = split(jnp.where(unlimited, 1, limit))
    bottom = jnp.where(norm.mantissa == 0, 1, norm.mantissa)
    ratio, carry = split(top.mantissa * float(times) / bottom)
    exponent = top.exponent - norm.exponent + carry
    # On the limit the factor is 1, but the derivative is the clipped side's, as in TensorFlow.
    within = (exponent > 1) | ((exponent == 1) & (ratio > 0.5))
    active = broken | (limit == 0) | ~(unlimited | within)
    exponent = jnp.minimum(exponent, 1)
    third = lax.div(exponent, jnp.int32(3))
    ratio = ratio * _power_of_two(exponent - 2 * third, ratio.dtype)
    return Shrinkage(active, jnp.where(broken, jnp.nan, ratio), _power_of_two(third, ratio.dtype))


def shrink_to_norm(x: jax.Array, limit: ArrayLike, axes: Axes, times: int = 1) -> jax.Array:
    norm, parts = l2_norm([x], axes)
    return shrinkage(parts, jnp.asarray(limit, norm.dtype), times).apply(x)


def _power_of_two(exponent: jax.Array, dtype: np.dtype) -> jax.Array:
    """Exact, unlike `exp2`. Below the normal range it is 0."""
    info = jnp.finfo(dtype)
    biased = jnp.maximum(exponent + info.maxexp - 1, 0).astype(f"int{info.bits}")
    return lax.bitcast_convert_type(biased << info.nmant, dtype)


def _times_power_of_two(x: jax.Array, exponent: jax.Array) -> jax.Array:
    dtype, half = jnp.finfo(x.dtype).dtype, exponent >> 1
    return x * _power_of_two(half, dtype) * _power_of_two(exponent - half, dtype)
