"""Quantized rows, and bags of them. Their bytes are a stored format: see docs/quantized.md."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import batching

from ._ids import MAX_HEIGHT, per_row
from ._kernel import Kernel
from ._lookups import batch_ids, look_up

# Leaves room to round a scale up, so that no code reads as infinite.
_LARGEST = np.float32(np.finfo(np.float32).max * (1 - 2**-14))


def encode_rows(rows: jax.Array, bits: int) -> jax.Array:
    """float32 `[rows, width]` as bytes. A row that is not finite gets an offset of NaN."""
    middle = (2**bits - 1) / 2  # counting from here, no range overflows
    # As two reductions, XLA would hold a float32 copy of a 16-bit table, and take twice as long.
    starts = np.float32(np.inf), np.float32(-np.inf)
    ends = lax.reduce(
        (rows, rows), starts, lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1])), [1]
    )
    least, most = (x[:, None] for x in ends)
    low, high = (x.clip(-_LARGEST, _LARGEST) for x in (least, most))
    # With 16 bits its products are exact, so rows read alike with or without fused multiply-adds.
    scale = lax.reduce_precision((high / 2 - low / 2) / middle, exponent_bits=8, mantissa_bits=15)
    offset = jnp.where(scale == 0, least, low + middle * scale)
    steps = jnp.where(scale > 0, (rows - offset) / scale + middle, 0)
    codes = steps.round().clip(0, 2 * middle).astype(jnp.uint8)
    if bits == 4:
        first, second = jnp.split(jnp.pad(codes, [(0, 0), (0, codes.shape[1] % 2)]), 2, axis=1)
        codes = first | second << 4
    offset = jnp.where(jnp.isfinite(least) & jnp.isfinite(most), offset, jnp.nan)
    return jnp.hstack([codes, scale.view(jnp.uint8), offset.view(jnp.uint8)])


def decode_rows(packed: jax.Array, bits: int, width: int) -> jax.Array:
    """Padding's bytes, all zeros, read as zeros. A wrong id's, all ones, read as NaN."""
    codes, scale, offset = packed[..., :-8], _float_at(packed, -8), _float_at(packed, -4)
    if bits == 4:
        codes = jnp.concatenate([codes & 15, codes >> 4], axis=-1)[..., :width]
    return offset + scale * (codes.astype(jnp.float32) - (2**bits - 1) / 2)


def _float_at(packed: jax.Array, start: int) -> jax.Array:
    """By shifts, because a `view` of another size breaks an export for any batch size."""
    parts = (packed[..., start + i, None].astype(jnp.uint32) << 8 * i for i in range(4))
    return lax.bitcast_convert_type(sum(parts), jnp.float32)


def _sum_bags(
    packed: jax.Array, ids: jax.Array, weights: jax.Array, bits: int, width: int
) -> list[jax.Array]:
    """`sum_bags` of the decoded table, whose bytes travel. Weights of fewer axes are all alike."""
    weights = jnp.where(ids == len(packed), 0, per_row(weights, ids))
    return [(decode_rows(look_up(packed, ids), bits, width) * weights[..., None]).sum(-2)]


def refuse_row(row: jax.Array) -> None:
    """`MAX_HEIGHT` stands for no row."""
    if int(row) < MAX_HEIGHT:
        raise ValueError(
            f"Row {row} of table holds NaN, infinity or a number too large for float32. Reset the "
            "row, or quantize a step from before training diverged."
        )


sum_quantized_bags_p = Kernel("sum_quantized_bags", _sum_bags, is_job=True)
batching.fancy_primitive_batchers[sum_quantized_bags_p] = partial(batch_ids, sum_quantized_bags_p)
# Gives back the bytes. Its back end calls `refuse_row`, which an export could not hold.
refuse_row_p = Kernel("refuse_row", lambda packed, row: [packed])
batching.fancy_primitive_batchers[refuse_row_p] = lambda _, x, dims: (refuse_row_p(*x), dims[:1])
