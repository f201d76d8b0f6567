"""Fractional pooling (Graham, "Fractional Max-Pooling", arXiv 1412.6071): the public functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._arrays import as_int, as_key, check_fits, concrete
from ._pooling_boundaries import drawn_boundaries, seeded_boundaries
from ._pooling_cells import Cuts, Grid
from ._pooling_reductions import average, maximum

PoolCells = Callable[[jax.Array, Grid], jax.Array]

_SPATIAL_AXES = {"NHWC": (1, 2), "NCHW": (2, 3)}


class FractionalPool(NamedTuple):
    """The named tuple that both fractional pools return.

    Attributes:
        output: the pooled images, in the input's dtype.
        row_pooling_sequence: int32 boundaries `b`, from 0 to the image's height. Cell `i` covers
            `b[i]` to `b[i + 1] - 1`, and `b[i + 1]` too when cells overlap.
        col_pooling_sequence: the same for the columns.
    """

    output: jax.Array
    row_pooling_sequence: jax.Array
    col_pooling_sequence: jax.Array


def fractional_avg_pool(
    x: ArrayLike,
    pooling_ratio: float | Sequence[float],
    *,
    key: jax.Array | None = None,
    pseudo_random: bool = False,
    overlapping: bool = False,
    deterministic: bool = False,
    seed: int = 0,
    seed2: int = 0,
    data_format: str = "NHWC",
) -> FractionalPool:
    """Shrinks images by a ratio that need not be whole, averaging over randomly sized cells.

    An axis of `n` elements is cut into `m = floor(n / ratio)` cells, each `n // m` wide or one
    more. The division is in float32, as in TensorFlow, so 18 at ratio 1.2 gives 14. All images and
    channels share the cuts. Only `x` and `key` may be traced.

    Float means are summed in at least float32. Integer means are exact, then rounded toward zero.
    An inf or NaN affects only the cells that hold it.

    Args:
        x: floats or integers of rank 4. The batch or the channels may be empty.
        pooling_ratio: one number, `(rows, cols)`, or four numbers in the order of `data_format`
            with 1 for the batch and the channels. Each lies between 1 and its axis's length.
        key: a JAX random key to draw the cuts from. Give this or `deterministic=True`.
        pseudo_random: space the wide cells evenly from a random offset, instead of shuffling them.
        overlapping: let each cell also hold the first row and column of the next.
        deterministic: use the cuts that TensorFlow's raw op makes from `seed` and `seed2`.
        seed, seed2: an integer, taken modulo 2⁶⁴. It needs `deterministic=True`.
        data_format: `"NHWC"`, or `"NCHW"`, which is slower on the CPU.

    Returns:
        The named tuple `(output, row_pooling_sequence, col_pooling_sequence)`.

    >>> x = jnp.ones((8, 28, 28, 3))
    >>> tfl.fractional_avg_pool(x, 1.44, key=jax.random.key(0)).output.shape
    (8, 19, 19, 3)
    """
    seeds = _seeds(key, deterministic, seed, seed2)
    return _pool(average, x, pooling_ratio, key, seeds, pseudo_random, overlapping, data_format)


def fractional_max_pool(
    x: ArrayLike,
    pooling_ratio: float | Sequence[float],
    *,
    key: jax.Array | None = None,
    pseudo_random: bool = False,
    overlapping: bool = False,
    deterministic: bool = False,
    seed: int = 0,
    seed2: int = 0,
    data_format: str = "NHWC",
) -> FractionalPool:
    """Shrinks images by a ratio that need not be whole, taking maxima of randomly sized cells.

    A cell's gradient goes to its first maximum in row-major order. NaN counts as the largest.

    Args:
        x, pooling_ratio, key, pseudo_random, overlapping, deterministic, seed, seed2, data_format:
            as in `fractional_avg_pool`, which has the same cells.

    Returns:
        The named tuple `(output, row_pooling_sequence, col_pooling_sequence)`.

    >>> x = jnp.arange(5).reshape(1, 1, 5, 1)
    >>> pooled = tfl.fractional_max_pool(x, (1, 1.5), deterministic=True, seed=1, seed2=2)
    >>> pooled.col_pooling_sequence.tolist(), pooled.output.ravel().tolist()
    ([0, 1, 3, 5], [0, 2, 4])
    """
    seeds = _seeds(key, deterministic, seed, seed2)
    return _pool(maximum, x, pooling_ratio, key, seeds, pseudo_random, overlapping, data_format)


def _pool(
    reduce: PoolCells,
    x: ArrayLike,
    pooling_ratio: float | Sequence[float],
    key: jax.Array | None,
    seeds: tuple[int, int] | None,
    pseudo_random: bool,
    overlapping: bool,
    data_format: str,
) -> FractionalPool:
    if not isinstance(data_format, str) or data_format not in _SPATIAL_AXES:
        raise ValueError(f'data_format must be "NHWC" or "NCHW", got {data_format!r}.')
    pseudo_random = _as_flag(pseudo_random, "pseudo_random")
    overlapping = _as_flag(overlapping, "overlapping")
    images = _as_images(x, data_format)
    axes = _SPATIAL_AXES[data_format]
    lengths = tuple(images.shape[axis] for axis in axes)
    counts = _cell_counts(pooling_ratio, lengths, data_format)
    layout = lengths, counts, pseudo_random
    source = as_key(key) if seeds is None else seeded_boundaries(*seeds, *layout)
    return _pool_at(reduce, axes, overlapping, None if seeds else layout, images, source)


@functools.partial(jax.jit, static_argnums=range(4))
def _pool_at(
    reduce: PoolCells, axes: tuple[int, int], overlap: bool, layout: Any, x: jax.Array, source: Any
) -> FractionalPool:
    """`source` is the boundaries or, if there is a `layout`, a key to draw them from."""
    boundaries = drawn_boundaries(source, *layout) if layout else source
    cuts = (Cuts(own, x.shape[axis], overlap) for own, axis in zip(boundaries, axes, strict=True))
    output = reduce(jnp.moveaxis(x, axes, (1, 2)), Grid(*cuts))
    return FractionalPool(jnp.moveaxis(output, (1, 2), axes), *boundaries)


def _as_images(x: ArrayLike, data_format: str) -> jax.Array:
    images = x if isinstance(x, jax.Array) else jnp.asarray(x)
    if not any(jnp.issubdtype(images.dtype, kind) for kind in (jnp.floating, jnp.integer)):
        raise TypeError(
            f"x must hold real floats or integers, got {images.dtype}. "
            "Cast it with .astype(jnp.float32)."
        )
    if images.ndim != 4:
        raise ValueError(
            f"x must have rank 4 ({data_format}), got shape {images.shape}. "
            "Give it a batch axis and a channel axis, of length 1 if need be."
        )
    check_fits(x, "x")
    return images


def _cell_counts(
    pooling_ratio: float | Sequence[float], lengths: tuple[int, ...], data_format: str
) -> tuple[int, ...]:
    given = concrete(pooling_ratio)
    if given is None:
        raise TypeError(
            "pooling_ratio sets the output's shape, so it cannot be traced. "
            "Close over it, or list it in jit's static_argnames."
        )
    if not (given.dtype.kind in "iu" or jnp.issubdtype(given.dtype, jnp.floating)):
        raise TypeError(f"pooling_ratio must hold real numbers, got {pooling_ratio!r}.")
    if given.shape not in [(), (1,), (2,), (4,)]:
        raise ValueError(
            f"pooling_ratio must be one number, (rows, cols) or four numbers, got {pooling_ratio}."
        )
    # TensorFlow divides in float32, and sizes depend on it: 18 / 1.2 gives 14 cells, not 15.
    ratios = given.astype(np.float32).ravel().tolist()
    if len(ratios) == 4:
        if ratios[0] != 1 or ratios[data_format.index("C")] != 1:
            raise ValueError(
                f"pooling_ratio must be 1 for the batch and the channels of {data_format}, "
                f"got {pooling_ratio}. Pass (rows, cols) alone."
            )
        ratios = [ratios[axis] for axis in _SPATIAL_AXES[data_format]]
    counts = []
    for name, length, ratio in ("height", lengths[0], ratios[0]), ("width", lengths[1], ratios[-1]):
        if length == 0:
            raise ValueError(f"x has a {name} of 0. Only its batch and channel axes may be empty.")
        if not 1 <= ratio <= np.float32(length):
            raise ValueError(
                f"pooling_ratio must be between 1 and x's {name}, {length}, got {pooling_ratio}."
            )
        counts.append(min(int(np.float32(length) / np.float32(ratio)), length))
    return tuple(counts)


def _seeds(
    key: jax.Array | None, deterministic: bool, seed: int, seed2: int
) -> tuple[int, int] | None:
    """The seeds to cut by, or None where `key` decides."""
    seeds = as_int(seed, "seed"), as_int(seed2, "seed2")
    deterministic = _as_flag(deterministic, "deterministic")
    if any(seeds) and not deterministic:
        raise ValueError(
            f"seed={seed} and seed2={seed2} need deterministic=True. "
            "Set it, or drop the seeds and pass a key."
        )
    if deterministic == (key is not None):
        raise ValueError(
            f"Got {'both key and' if deterministic else 'neither key nor'} deterministic=True. "
            "Pass key=jax.random.key(...) to draw regions from that key, or deterministic=True "
            "for the fixed regions that TensorFlow makes from seed and seed2."
        )
    return seeds if deterministic else None


def _as_flag(value: bool, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, and not traced, got {value!r}.")
    return bool(value)
