"""Seals indices in a dtype that refuses arithmetic.

A pytree's leaves are fair game for `jax.tree.map`, so a stock optax transform would scale or clip
plain integer indices along with the values, and update the wrong rows without a word. PRNG keys
cross every JAX transformation but take part in no arithmetic, and their dtype's name, which JAX
prints in the error, is ours to choose.
"""

from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl

from ..kernels import saturate_ids

REMEDY = (
    "wrap stock optax transforms in tfl.optimizers.sparse(...), add up a loop's gradients by "
    "stacking them as its outputs and calling their own .sum(0) or .mean(0), or call .to_dense()"
)


def _refuse(*_: object) -> NoReturn:
    raise TypeError(f"These are the indices of an IndexedSlices, not random keys: {REMEDY}.")


_SEAL: Any = define_prng_impl(
    key_shape=(1,),
    seed=_refuse,
    split=_refuse,
    random_bits=_refuse,
    fold_in=_refuse,
    name="indices",
    tag=f"indices of an IndexedSlices: {REMEDY}",
)


@partial(jax.jit, static_argnames="height")
def seal(indices: jax.Array, height: int) -> jax.Array:
    # The xor makes zero mean padding, so `zeros_like` over the tree touches no row.
    bits = (saturate_ids(indices, height) ^ height).astype(jnp.uint32)
    return jax.random.wrap_key_data(bits[..., None], impl=_SEAL)


@partial(jax.jit, static_argnames="height")
def unseal(sealed: jax.Array, height: int) -> jax.Array:
    return jax.random.key_data(sealed)[..., 0].astype(jnp.int32) ^ height


def is_sealed(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
