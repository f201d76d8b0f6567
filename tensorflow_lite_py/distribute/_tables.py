"""Tables whose rows are split over the devices of a mesh."""

import operator

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from tensorflow_lite_py._arrays import check_not_negative


def padded_rows(rows: int, mesh: Mesh) -> int:
    """The smallest row count, from `rows` up, that divides evenly over the mesh's devices."""
    check_not_negative(rows := operator.index(rows), "rows")
    return rows + -rows % mesh.size


def shard_table(table: ArrayLike, mesh: Mesh) -> jax.Array:
    """The same table as an ordinary array, with an equal run of its rows on each device.

    Called under `jit` on a fresh initializer's result, each device makes only its own rows. Given
    a NumPy array, such as a memory-mapped one, each process reads only its own rows.
    """
    shape = np.shape(table)
    if not shape:
        raise ValueError("table must be [rows, ...], got a scalar.")
    if shape[0] % mesh.size:
        raise ValueError(
            f"table has {shape[0]} rows, which do not divide over {mesh.size} devices. Make it "
            f"with tfl.distribute.padded_rows({shape[0]}, mesh) = {padded_rows(shape[0], mesh)} "
            "rows, and keep the spare ones out of rankings."
        )
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    if isinstance(table, jax.core.Tracer):
        constrain = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
        return constrain(table, sharding)
    if isinstance(table, jax.Array):
        return jax.device_put(table, sharding)
    return jax.make_array_from_callback(shape, sharding, np.asarray(table).__getitem__)
