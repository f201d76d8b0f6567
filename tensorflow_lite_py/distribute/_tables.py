"""Tables whose rows are split over the devices of a mesh."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from .._arrays import as_ids, as_size, check_fits, check_not_negative
from ..kernels import MAX_HEIGHT
from ..sparse._quantized import QuantizedTable


def padded_rows(rows: int, mesh: Mesh) -> int:
    """The height of a table that `shard_table` can split.

    Args:
        rows: how many the table needs.
        mesh: the devices that are to share it.

    Returns:
        The smallest count, from `rows` up, that divides evenly over them.

    >>> tfl.distribute.padded_rows(1001, jax.sharding.AbstractMesh((8,), ("rows",)))
    1008
    """
    check_not_negative(rows := operator.index(rows), "rows")
    return rows + -rows % mesh.size


def shard_table(table: ArrayLike | QuantizedTable | Callable[[], Any], mesh: Mesh) -> Any:
    """Splits a table over devices, so that no host has to hold all of it.

    Args:
        table: an array, or a function that makes it, so that each device computes only its own
            rows. Of a memory-mapped NumPy array, each process reads only its own rows.
        mesh: its size must divide the row count; see `padded_rows`.

    Returns:
        An ordinary array or `QuantizedTable`, with an equal run of the rows on each device.

    >>> mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    >>> tfl.distribute.shard_table(lambda: jnp.ones((64, 4)), mesh).shape
    (64, 4)
    """
    if isinstance(table, QuantizedTable):
        return jax.tree.map(lambda packed: shard_table(packed, mesh), table)

    def make() -> jax.Array:
        return _checked(table())  # type: ignore[operator]

    shape = jax.eval_shape(make).shape if callable(table) else np.shape(table)
    if not shape:
        raise ValueError("table must be [rows, ...], got a scalar.")
    if shape[0] % mesh.size:
        raise ValueError(
            f"table has {shape[0]} rows, which do not divide over {mesh.size} devices. Make it "
            f"with tfl.distribute.padded_rows({shape[0]}, mesh) = {padded_rows(shape[0], mesh)} "
            "rows, and keep the spare ones out of rankings, as with top_k's allowed."
        )
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    if callable(table):
        # Explicit axes would type the fresh table as replicated, and make it on every device.
        split = jax.sharding.auto_axes(make, out_sharding=sharding) if mesh.explicit_axes else make
        return jax.jit(split, out_shardings=sharding)()
    if isinstance(table, jax.core.Tracer):
        constrain = jax.sharding.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
        return constrain(table, sharding)
    if isinstance(table, jax.Array):
        return jax.device_put(table, sharding)
    host = np.asanyarray(table)
    return jax.make_array_from_callback(shape, sharding, lambda rows: _checked(host[rows]))


def _checked(rows: Any) -> Any:
    check_fits(rows, "table")
    return np.asarray(rows, rows.dtype.newbyteorder("=")) if isinstance(rows, np.ndarray) else rows


def interleave_ids(ids: ArrayLike, rows: int) -> jax.Array:
    """Renumbers ids so that neighbours fall on different shards, however many there are.

    Ids that are sorted by popularity put most of a batch on the first shard, which takes many
    rounds to exchange. The new numbers depend only on `rows`, and are the same in every release.

    Args:
        ids: integers of any shape. Padding and other ids out of range stay as they are.
        rows: the table's height. Another `rows` gives other numbers, so keep it if the table grows.

    Returns:
        The rows to look up. No two ids share one.

    >>> tfl.distribute.interleave_ids(jnp.array([0, 1, 2, 3, -1]), 1000).tolist()
    [0, 480, 240, 720, -1]
    """
    rows = as_size(rows, "rows", MAX_HEIGHT)
    ids = as_ids(ids, "ids")
    # Stored tables depend on this. Ids are dealt to blocks of rows, in the order of the blocks'
    # numbers read backwards in binary, which always fills the widest gap. The last few stay.
    bits = rows.bit_length() * 2 // 3
    block = sum((ids >> i & 1) << (bits - 1 - i) for i in range(bits))
    size = rows >> bits
    return jnp.where((ids >= 0) & (ids < size << bits), block * size + (ids >> bits), ids)
