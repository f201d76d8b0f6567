"""Pooling's reads of NHWC images."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching
from jax.sharding import PartitionSpec

from ._kernel import Kernel


def take_pixels(x: jax.Array, rows: jax.Array, cols: jax.Array) -> jax.Array:
    """`x[:, rows[:, None], cols]`, as a batched gather.

    XLA moves a gather's indexed axes to the front, which costs a transposed copy unless the batch
    axis is one of them.
    """
    pixels = jnp.stack(jnp.meshgrid(rows, cols, indexing="ij"), axis=-1)
    layout = jax.typeof(x).sharding
    split = layout.update(spec=PartitionSpec(layout.spec[0])) if layout.spec[0] else None
    pixels = jnp.broadcast_to(pixels, (x.shape[0], *pixels.shape), out_sharding=split)
    dimensions = lax.GatherDimensionNumbers(
        offset_dims=(3,),
        collapsed_slice_dims=(1, 2),
        start_index_map=(1, 2),
        operand_batching_dims=(0,),
        start_indices_batching_dims=(0,),
    )
    window = jax.core.min_dim(x.shape[0], 1), 1, 1, x.shape[3]
    return lax.gather(x, pixels, dimensions, window, mode="promise_in_bounds")


def computed_once(images: jax.Array) -> jax.Array:
    """The same images. They are made by many gathers, which no reader of them should repeat."""
    return computed_once_p(images)[0]


computed_once_p = Kernel("computed_once", lambda images: [images])
ad.deflinear2(computed_once_p, lambda cotangents, _: computed_once_p(*cotangents))
batching.fancy_primitive_batchers[computed_once_p] = lambda _, images, dims: (
    computed_once_p(jnp.moveaxis(images[0], dims[0] or 0, 0)),
    [None if dims[0] is None else 0],
)
