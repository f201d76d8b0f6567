"""Clipping to an interval, and its gradient rule."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._arrays import as_floats, broadcasts_to, concrete, promoting, vary_alike, widen
from ..kernels import read_sums, zero_padding
from ..sparse._indexed_slices import is_batched, is_sparse, summands
from ._operand import Operand

Triple = tuple[jax.Array, jax.Array, jax.Array]


def clip_by_value(x: Any, clip_value_min: ArrayLike, clip_value_max: ArrayLike) -> Any:
    """`max(min(x, clip_value_max), clip_value_min)`, with `clip_by_value_gradient` as its VJP.

    Second derivatives work in reverse mode. `jax.jvp` and `jax.jacfwd` do not work on it directly.

    Args:
        x: an array, or an `IndexedSlices`. For that, the bounds must include 0, the value of its
            untouched rows. Other bounds raise; if traced, they make touched rows of floats NaN.
        clip_value_min: it broadcasts to `x`, but may not enlarge it. For no bound, pass an
            infinity. For integer `x`, it must be whole, and saturates to that dtype.
        clip_value_max: likewise. If it is under the minimum, the call raises; if either bound is
            traced, the result is the minimum.

    Returns:
        The same kind as `x`.

    >>> tfl.clip_by_value(jnp.array([-2.0, 0.5, 3.0]), -1, 1).tolist()
    [-1.0, 0.5, 1.0]
    """
    operand = Operand.of(x)
    low, high = _bounds(clip_value_min, clip_value_max, operand.shape, operand.dtype)
    if operand.slices is None:
        return _clip(operand.values, low, high)
    floor, ceiling = concrete(clip_value_min), concrete(clip_value_max)
    if (floor is not None and (floor > 0).any()) or (ceiling is not None and (ceiling < 0).any()):
        raise ValueError(
            "An IndexedSlices needs clip_value_min <= 0 <= clip_value_max, got "
            f"{clip_value_min} and {clip_value_max}: its untouched rows would change. "
            "Call .to_dense() first."
        )
    has_zero = ~((low > 0).any() | (high < 0).any())
    clipped = _clip_rows(operand.values, operand.align(low), operand.align(high), has_zero)
    return operand.rebuild(clipped)


def clip_by_value_gradient(
    x: Any, clip_value_min: ArrayLike, clip_value_max: ArrayLike, output_gradient: Any
) -> tuple[Any, jax.Array, jax.Array]:
    """Gives each element's gradient to the input that `clip_by_value` took; on a bound, to `x`.

    Args:
        x, clip_value_min, clip_value_max: as given to `clip_by_value`.
        output_gradient: an array or an `IndexedSlices`, of the shape of `x`.

    Returns:
        The gradients for `x` and the two bounds. The first is sparse if `output_gradient` is.

    >>> gradients = tfl.clip_by_value_gradient(jnp.array([-2.0, 1.0, 3.0]), -1, 1, jnp.ones(3))
    >>> [gradient.tolist() for gradient in gradients]
    [[0.0, 1.0, 0.0], 1.0, 1.0]
    """
    gradient = Operand.of_floats(output_gradient, "output_gradient").gathered()
    x = x if is_sparse(x) else jnp.asarray(x)
    as_floats(x.values if is_sparse(x) else x, "x")
    if x.shape != gradient.shape:
        raise ValueError(
            f"output_gradient must have the shape of x, {x.shape}, got {gradient.shape}."
        )
    low, high = _bounds(clip_value_min, clip_value_max, x.shape, x.dtype)
    if is_sparse(x) and (gradient.slices is None or is_batched(x)):
        x = x.to_dense()
    if gradient.slices is None:
        return _route(x, low, high, gradient.values)

    ids, height = gradient.slices.ids, x.shape[0]
    if is_sparse(x):
        parts = summands(x).gathered()
        rows = read_sums(parts.ids, parts.terms, ids, height).astype(x.dtype)
    else:
        rows = gradient.align(x)
    rows = jnp.broadcast_to(rows, gradient.values.shape)
    bounds, to_whole = jax.vjp(lambda *bounds: tuple(map(gradient.align, bounds)), low, high)
    to_rows, *to_bounds = _route(rows, *bounds, zero_padding(ids, gradient.values, height))
    return gradient.rebuild(to_rows), *to_whole(tuple(to_bounds))


def check_order(low: ArrayLike, high: ArrayLike) -> None:
    known_low, known_high = concrete(low), concrete(high)
    if known_low is not None and known_high is not None and np.any(known_low > known_high):
        raise ValueError(f"clip_value_min is above clip_value_max: {low} > {high}. Swap them.")


@promoting()
def _bounds(
    low: ArrayLike, high: ArrayLike, shape: tuple[int, ...], dtype: np.dtype
) -> tuple[jax.Array, jax.Array]:
    if not (jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)):
        raise TypeError(f"x must hold real floats or integers, got {dtype}, which has no order.")
    floor = _bound(low, "clip_value_min", shape, dtype)
    ceiling = _bound(high, "clip_value_max", shape, dtype)
    check_order(low, high)
    return floor, ceiling


def _bound(value: ArrayLike, name: str, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    if value is None:
        raise TypeError(f"{name} is None. For no bound, pass -jnp.inf or jnp.inf.")
    bound: Any = concrete(value)
    bound = jnp.asarray(value) if bound is None else bound
    if bound.dtype.kind == "c":
        raise TypeError(f"{name} must be real, got {bound.dtype}.")
    if not broadcasts_to(bound.shape, shape):
        raise ValueError(
            f"{name} has shape {bound.shape}, which does not broadcast to x's {shape}."
        )
    if jnp.issubdtype(dtype, jnp.integer):
        return _saturated(bound, name, dtype)
    if hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating):
        return jnp.asarray(value)  # its gradient keeps this dtype, which may be wider than x's
    with np.errstate(over="ignore"):  # a bound past the dtype's range is no bound
        return jnp.asarray(bound.astype(dtype))


def _saturated(bound: jax.Array | np.ndarray, name: str, dtype: np.dtype) -> jax.Array:
    limits = jnp.iinfo(dtype)
    if jnp.issubdtype(bound.dtype, jnp.integer):
        own = jnp.iinfo(bound.dtype)
        ends = np.array([max(limits.min, own.min), min(limits.max, own.max)], bound.dtype)
        return jnp.asarray(bound.clip(*ends).astype(dtype))
    if isinstance(bound, np.ndarray) and np.all(bound == np.floor(bound)):
        exact = bound.astype(object)  # Python compares floats with big integers exactly
        return jnp.asarray(np.array(np.clip(exact, limits.min, limits.max), dtype))
    raise TypeError(f"x holds {dtype}, so {name} must be whole, got {bound}. Cast x to a float.")


@jax.jit
def _clip(x: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    return _between(*vary_alike(x, low, high))


@jax.custom_vjp
@promoting()
def _between(x: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
    return jnp.maximum(jnp.minimum(x, high.astype(x.dtype)), low.astype(x.dtype))


@jax.jit
def _clip_rows(rows: jax.Array, low: jax.Array, high: jax.Array, has_zero: jax.Array) -> jax.Array:
    clipped = _clip(rows, low, high)
    if jnp.issubdtype(rows.dtype, jnp.floating):
        return jnp.where(has_zero, clipped, jnp.nan)  # no sparse result would be right
    return clipped


@jax.jit
@promoting()
def _route(x: jax.Array, low: jax.Array, high: jax.Array, gradient: jax.Array) -> Triple:
    floor, ceiling = low.astype(x.dtype), high.astype(x.dtype)
    from_low = (x < floor) | (ceiling < floor) | jnp.isnan(floor)
    from_high = ~from_low & ((x > ceiling) | jnp.isnan(ceiling))

    def share(bound: jax.Array, taken: jax.Array) -> jax.Array:
        shape = (1,) * (x.ndim - bound.ndim) + bound.shape
        axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
        total = jnp.where(taken, widen(gradient), 0).sum(axes)
        return total.reshape(bound.shape).astype(bound.dtype)

    to_x = jnp.where(from_low | from_high, 0, gradient).astype(x.dtype)
    return to_x, share(low, from_low), share(high, from_high)


_between.defvjp(
    lambda *inputs: (_between(*inputs), inputs),
    lambda inputs, gradient: _route(*inputs, gradient),
)
