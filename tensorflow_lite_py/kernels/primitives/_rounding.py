"""Rounds to 16 bits at random, with draws that are hashes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._hashing import mixed
from ._kernel import Kernel

_EXPONENT_BITS = np.uint32(0x7F800000)


def _round(x: jax.Array, rows: jax.Array, columns: jax.Array, dtype: np.dtype) -> list[jax.Array]:
    """One of the two numbers of `dtype` around each finite `x`, still in float32.

    An element's draw is a hash of `rows + columns`, which are uint32 and broadcast against it.
    """
    info, bits = jnp.finfo(dtype), lax.bitcast_convert_type(x, jnp.uint32)
    power_of_two = lax.bitcast_convert_type(bits & _EXPONENT_BITS, jnp.float32)
    smallest = max(float(info.smallest_subnormal), float(jnp.finfo(jnp.float32).tiny))
    spacing = jnp.maximum(power_of_two * float(info.eps), smallest)
    below, draws = jnp.floor(x / spacing), (mixed(rows + columns) >> 8).astype(x.dtype) * 2.0**-24
    return [(below + (draws < x / spacing - below)) * spacing]


round_at_random_p = Kernel("round_at_random", _round)
