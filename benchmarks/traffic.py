"""What the sharded main step holds and exchanges: `python -m benchmarks.traffic`.

Bytes are read from the compiled program, so any table size will do. Rounds are counted in a run.
"""

import math
import re
from collections.abc import Iterable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl
from benchmarks.jax_steps import make_step
from benchmarks.work import LEARNING_RATE, Table, Work
from tensorflow_lite_py.kernels.mesh import _exchange

_COLLECTIVE = (
    r"= (\(.*?\)|\S+) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\("
)


def bytes_in(types: str) -> int:
    """Of the arrays that this part of an HLO instruction names."""
    return sum(
        int(bits or 8) // 8 * math.prod(int(size) for size in shape.split(",") if size)
        for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", types)
    )


def collectives(compiled: Any) -> list[int]:
    """The bytes in each collective's result, on one device. One in a loop counts once."""
    return list(map(bytes_in, re.findall(_COLLECTIVE, compiled.as_text())))


def exchanged_bytes(compiled: Any) -> int:
    return sum(collectives(compiled))


def main_step(rows: int, mesh: Mesh, batch: int = 4096) -> jax.stages.Lowered:
    """With `batch` triples for each device."""

    def placed(x: Any, *spec: Any) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, P(*spec[: x.ndim]))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    work, axes = Work((Table(rows), Table(rows, lookups=2))), mesh.axis_names
    tx = tfl.optimizers.sparse_adagrad(LEARNING_RATE)
    params = [jax.ShapeDtypeStruct((rows, table.width), jnp.float32) for table in work.tables], []
    state = jax.tree.map(lambda x: placed(x, axes), (params, jax.eval_shape(tx.init, params)))
    shapes = [(table.lookups, batch * mesh.size) for table in work.tables]
    ids = [placed(jax.ShapeDtypeStruct(shape, jnp.int32), None, axes) for shape in shapes]
    step = make_step(work, tfl.value_and_grad, tx, tfl.embedding_lookup)
    return jax.jit(step, donate_argnums=(0, 1)).lower(*state, ids)


def row_exchanges(rows: int, mesh: Mesh, batches: Iterable[np.ndarray]) -> list[int]:
    """For each `[3, triples]` of ids, the all-to-alls of rows that the main step runs."""

    def counted(tree: Any, axes: Any, swap: Any = _exchange.swap) -> Any:
        if floats := [x for x in jax.tree.leaves(tree) if x.dtype == jnp.float32]:
            jax.debug.callback(lambda _: swaps.append(1), floats[0].ravel()[0])
        return swap(tree, axes)

    work = Work((Table(rows, width=1), Table(rows, width=1, lookups=2)))
    tx = tfl.optimizers.sparse_adagrad(LEARNING_RATE)
    params = [tfl.distribute.shard_table(x, mesh) for x in work.initial_tables()], []
    step = jax.jit(make_step(work, tfl.value_and_grad, tx, tfl.embedding_lookup))
    split, swaps, counts = NamedSharding(mesh, P(None, mesh.axis_names)), [], []
    with mock.patch.object(_exchange, "swap", counted):
        for ids in batches:
            swaps.clear()
            jax.block_until_ready(
                step(params, tx.init(params), jax.device_put([ids[:1], ids[1:]], split))
            )
            jax.effects_barrier()
            counts.append(len(swaps) // mesh.size)
    return counts


def mesh_of(devices: int, kind: AxisType = AxisType.Explicit) -> Mesh:
    return jax.make_mesh((devices,), ("i",), (kind,), devices=jax.devices("cpu")[:devices])


def print_bytes(rows: int, devices: int, kind: AxisType) -> None:
    compiled = main_step(rows, mesh_of(devices, kind)).compile()
    memory, sizes = compiled.memory_analysis(), [x / 2**20 for x in collectives(compiled)]
    print(
        f"{rows:,} rows on {devices} devices, {kind.name} axes. MiB on each: "
        f"{memory.argument_size_in_bytes / 2**20:,.1f} held, "
        f"{memory.temp_size_in_bytes / 2**20:.1f} temporary, "
        f"{sum(sizes):.2f} in all collectives, {max(sizes):.2f} in the largest"
    )


def print_rounds(rows: int, devices: int) -> None:
    rng, shape = np.random.default_rng(0), (3, 4096 * devices)
    by_popularity = (rng.zipf(1.1, shape) - 1) % rows
    batches = {
        "uniform": rng.integers(0, rows, shape),
        "Zipf": by_popularity * 7919 % rows,
        "Zipf, sorted by popularity": by_popularity,
        "the same, interleaved": tfl.distribute.interleave_ids(by_popularity, rows),
        "all on one shard": rng.integers(0, rows // devices, shape),
    }
    counts = row_exchanges(
        rows, mesh_of(devices), [np.array(x, np.int32) for x in batches.values()]
    )
    print(f"All-to-alls of rows on {devices} devices:", dict(zip(batches, counts, strict=True)))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 64)
    for kind in AxisType.Explicit, AxisType.Auto:
        for rows, devices in (10**7, 4), (10**7, 64), (10**9, 64):
            print_bytes(rows, devices, kind)
    for devices in 4, 64:
        print_rounds(10**7, devices)
