"""Tables whose rows are split over the devices of a mesh."""

import operator
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from tensorflow_lite_py._arrays import check_not_negative


def padded_rows(rows: int, mesh: Mesh) -> int:
    """The smallest row count, from `rows` up, that divides evenly over the mesh's devices."""
    check_not_negative(rows := operator.index(rows), "rows")
    return rows + -rows % mesh.size


def shard_table(table: ArrayLike | Callable[[], jax.Array], mesh: Mesh) -> jax.Array:
    """The same table as an ordinary array, with an equal run of its rows on each device.

    So that no host has to hold the whole table, `table` may be a function that makes it, such as
    `lambda: jax.random.normal(key, shape)`: each device then computes only its own rows. Of a
    memory-mapped NumPy array, each process reads only its own rows.
    """
    shape = jax.eval_shape(table).shape if callable(table) else np.shape(table)
    if not shape:
        raise ValueError("table must be [rows, ...], got a scalar.")
    if shape[0] % mesh.size:
        raise ValueError(
            f"table has {shape[0]} rows, which do not divide over {mesh.size} devices. Make it "
            f"with tfl.distribute.padded_rows({shape[0]}, mesh) = {padded_rows(shape[0], mesh)} "
            "rows, and keep the spare ones out of rankings."
        )
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    if callable(table):
        # Explicit axes would type the fresh table as replicated, and make it on every device.
        make = jax.sharding.auto_axes(table, out_sharding=sharding) if mesh.explicit_axes else table
        return jax.jit(make, out_shardings=sharding)()
    if isinstance(table, jax.core.Tracer):
        constrain = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
        return constrain(table, sharding)
    if isinstance(table, jax.Array):
        return jax.device_put(table, sharding)
    return jax.make_array_from_callback(shape, sharding, np.asarray(table).__getitem__)
