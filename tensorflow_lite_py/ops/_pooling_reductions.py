"""Means and maxima over a grid of cells, with their derivatives."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from .._arrays import promoting, widen
from ..kernels import computed_once, take_pixels
from ._pooling_cells import Grid

Operands = tuple[jax.Array, Grid]


def average(x: jax.Array, grid: Grid) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.integer):
        return _truncated_mean(x, grid)
    return functools.reduce(_mean, grid.stages(), widen(x)).astype(x.dtype)


def maximum(x: jax.Array, grid: Grid) -> jax.Array:
    return functools.reduce(_max, grid.stages(), widen(x)).astype(x.dtype)


@jax.custom_jvp
@promoting()
def _mean(x: jax.Array, grid: Grid) -> jax.Array:
    # Scaling by a power of two is exact, and keeps the sum from overflowing. XLA would move the
    # scale outside the sum if it could see it.
    scale = lax.optimization_barrier(jnp.asarray(0.5 ** grid.largest_area.bit_length(), x.dtype))
    total = grid.fold(jnp.add, 0, x, lambda pixels, _: pixels * scale)
    return computed_once(total / (grid.areas.astype(x.dtype) * scale))


@_mean.defjvp
@promoting()
def _mean_jvp(primals: Operands, tangents: Operands) -> tuple[jax.Array, jax.Array]:
    x, grid = primals
    y = _mean(x, grid)
    row_weights, col_weights = (1 / cuts.widths.astype(x.dtype) for cuts in (grid.rows, grid.cols))

    def share(dy: jax.Array, row: jax.Array, col: jax.Array) -> jax.Array:
        return take_pixels(dy, row, col) * (row_weights[row, None, None] * col_weights[col, None])

    return y, _tangent(lambda dy: grid.spread(functools.partial(share, dy)), y, tangents[0], grid)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
@promoting()
def _max(x: jax.Array, grid: Grid, looped: bool = False) -> jax.Array:
    lowest = -jnp.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    return computed_once(grid.fold(jnp.maximum, lowest, x, looped=looped))


@_max.defjvp
@promoting()
def _max_jvp(looped: bool, primals: Operands, tangents: Operands) -> tuple[jax.Array, jax.Array]:
    x, grid = primals
    # Both folds loop, so both read one stored `x`. A copy that XLA recomputed could round
    # differently, and then no pixel would equal the maximum. The winners are stored too, instead
    # of being searched for again at each pixel.
    y = _max(x, grid, True)

    def candidate(pixels: jax.Array, position: jax.Array) -> jax.Array:
        return jnp.where((pixels == y) | jnp.isnan(pixels), position, grid.largest_area)

    winners = grid.fold(jnp.minimum, grid.largest_area, x, candidate, looped=True)

    def share(dy: jax.Array, row: jax.Array, col: jax.Array) -> jax.Array:
        row_offset = lax.iota(row.dtype, len(row)) - grid.rows.starts[row]
        col_offset = lax.iota(col.dtype, len(col)) - grid.cols.starts[col]
        position = grid.position(row_offset[:, None, None], col_offset[:, None])
        # Two gathers that share their indices make XLA store those, one pair for every pixel.
        won = take_pixels(winners, *lax.optimization_barrier((row, col))) == position
        return jnp.where(won, take_pixels(dy, row, col), 0)

    return y, _tangent(lambda dy: grid.spread(functools.partial(share, dy)), y, tangents[0], grid)


def _tangent(
    vjp: Callable[[jax.Array], jax.Array], y: jax.Array, dx: jax.Array, grid: Grid
) -> jax.Array:
    """The JVP that goes with a hand-written `vjp`.

    Reverse mode transposes it back into `vjp`'s own gathers, as `jax.custom_vjp` would run them,
    and forward mode still works. Differentiating the forward gathers would scatter instead.
    """
    # This 1 varies over the same shard_map axes as the boundaries. Without it, the gradient of an
    # input that those devices share would miss its sum over them.
    one = (grid.rows.boundaries[0] + grid.cols.boundaries[0] + 1).astype(dx.dtype)
    return jax.linear_transpose(vjp, y)(dx * one)[0]


@promoting()
def _truncated_mean(x: jax.Array, grid: Grid) -> jax.Array:
    """The exact mean of integers, rounded toward zero.

    There may be no wider type to sum in, so this is long division, by digits short enough that
    their sums fit.
    """
    wide = x.astype(jnp.int32) if x.dtype.itemsize < 4 else x
    digit_bits = jnp.iinfo(wide.dtype).bits - 2 - grid.largest_area.bit_length()
    if digit_bits < 1:
        raise ValueError(
            f"pooling_ratio makes cells of {grid.largest_area} pixels, too many to average in "
            f"{x.dtype}. Cast x to floats, or to int64 with jax_enable_x64."
        )

    def cell_sums(digits: jax.Array) -> jax.Array:
        for stage in grid.stages():
            digits = stage.fold(jnp.add, 0, digits)
        return digits

    areas = grid.areas.astype(wide.dtype)
    top, *shifts = reversed(range(0, jnp.iinfo(x.dtype).bits, digit_bits))
    floor, remainder = divmod(cell_sums(wide >> top), areas)
    for shift in shifts:
        sums = cell_sums((wide >> shift) & (2**digit_bits - 1))
        digit, remainder = divmod((remainder << digit_bits) + sums, areas)
        floor = (floor << digit_bits) + digit
    return jnp.where((floor < 0) & (remainder != 0), floor + 1, floor).astype(x.dtype)
