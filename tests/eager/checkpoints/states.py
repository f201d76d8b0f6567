"""Compares states by their bits, and measures what a step holds."""

import json

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def bits(state):
    return jax.tree.map(lambda x: (np.shape(x), np.asarray(x).tobytes()), state)


def size_of(folder):
    return sum(x.stat().st_size for x in folder.rglob("*") if x.is_file())


def manifest_of(step):
    return json.loads((step / "manifest/metadata").read_text())


def placed(array, devices, axis=0):
    """With no devices, in NumPy. Its buffer is its own, so it may be donated."""
    if not devices:
        return np.array(array)
    spec = P(*[None] * axis, "x") if array.ndim > axis and array.shape[axis] % devices == 0 else P()
    return jax.device_put(np.array(array), NamedSharding(Mesh(jax.devices()[:devices], "x"), spec))
