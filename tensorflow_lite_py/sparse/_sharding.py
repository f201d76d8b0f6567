"""Where rows live on a mesh: a table's rows may be split, but touched rows are on every device.

With automatic axes XLA works the rest out. With explicit axes, each gather and scatter has to
name its result's sharding.
"""

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def explicit_sharding(aval: Any) -> NamedSharding | None:
    """The sharding in an array's type, if it is split over any explicit axis."""
    return aval.sharding if any(aval.sharding.spec) else None


def lookup_sharding(table: jax.Array, ids: jax.Array) -> NamedSharding | None:
    """The explicit sharding of `table[ids]`: split like the ids, then like the table's columns."""
    table_type, ids_type = jax.typeof(table), jax.typeof(ids)
    if (split := explicit_sharding(table_type) or explicit_sharding(ids_type)) is None:
        return None
    spec = PartitionSpec(*ids_type.sharding.spec, *table_type.sharding.spec[1:])
    return NamedSharding(split.mesh, spec)


def unsplit(x: jax.Array) -> jax.Array:
    """`x`, whole on every device of its explicit mesh."""
    split = explicit_sharding(jax.typeof(x))
    return x if split is None else on_mesh(x, split.mesh)


def on_mesh(x: jax.Array, mesh: Any) -> jax.Array:
    return jax.sharding.reshard(x, NamedSharding(mesh, PartitionSpec()))


def replicated(x: jax.Array) -> jax.Array:
    """Like `unsplit`, and tells XLA the same for automatic axes."""
    mesh = jax.typeof(x).sharding.mesh
    if mesh.empty or not mesh.are_all_axes_auto:
        return unsplit(x)
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec()))
