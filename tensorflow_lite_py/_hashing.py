"""Hashes in 32-bit arithmetic. What users have stored depends on these, so they never change."""

import jax
import numpy as np


def mixed(x: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: every bit of the result depends on every bit of `x`."""
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def scrambled(high: jax.Array, low: jax.Array, seed: int) -> tuple[jax.Array, jax.Array]:
    """A permutation of 64-bit numbers: four rounds of a Feistel network."""
    for turn in range(1, 5):
        key = np.uint32((seed * 0x2C1B3C6D + turn * 0x9E3779B1) % 2**32)
        high, low = low, high ^ mixed(low + key)
    return high, low
