"""Bytes that the sharded main step holds and exchanges, read from its compiled program.

Nothing is run, so any table size will do: `python -m benchmarks.traffic`.
"""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl
from benchmarks.jax_steps import make_step
from benchmarks.work import LEARNING_RATE, Table, Work

_COLLECTIVE = (
    r"= (\(.*?\)|\S+) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\("
)


def collectives(compiled: Any) -> list[int]:
    """The bytes in each collective's result, on one device. One in a loop counts once."""
    return [
        sum(
            int(bits or 8) // 8 * math.prod(int(size) for size in shape.split(",") if size)
            for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result)
        )
        for result in re.findall(_COLLECTIVE, compiled.as_text())
    ]


def exchanged_bytes(compiled: Any) -> int:
    return sum(collectives(compiled))


def main_step(rows: int, mesh: Mesh) -> jax.stages.Lowered:
    """With 4,096 triples for each device."""

    def placed(x: Any, *spec: Any) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, P(*spec[: x.ndim]))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    work, axes = Work((Table(rows), Table(rows, lookups=2))), mesh.axis_names
    tx = tfl.optimizers.sparse_adagrad(LEARNING_RATE)
    params = [jax.ShapeDtypeStruct((rows, table.width), jnp.float32) for table in work.tables], []
    state = jax.tree.map(lambda x: placed(x, axes), (params, jax.eval_shape(tx.init, params)))
    shapes = [(table.lookups, work.batch * mesh.size) for table in work.tables]
    ids = [placed(jax.ShapeDtypeStruct(shape, jnp.int32), None, axes) for shape in shapes]
    step = make_step(work, tfl.value_and_grad, tx, tfl.embedding_lookup)
    return jax.jit(step, donate_argnums=(0, 1)).lower(*state, ids)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 64)
    for kind in AxisType.Explicit, AxisType.Auto:
        for rows, devices in (10**7, 4), (10**7, 64), (10**9, 64):
            mesh = jax.make_mesh((devices,), ("i",), (kind,), devices=jax.devices("cpu")[:devices])
            compiled = main_step(rows, mesh).compile()
            memory, sizes = compiled.memory_analysis(), collectives(compiled)
            print(
                f"{rows:,} rows on {devices} devices, {kind.name} axes. MiB on each: "
                f"{memory.argument_size_in_bytes / 2**20:,.1f} held, "
                f"{memory.temp_size_in_bytes / 2**20:.1f} temporary, "
                f"{sum(sizes) / 2**20:.1f} in {len(sizes)} collectives"
            )
