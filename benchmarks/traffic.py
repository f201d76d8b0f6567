"""What the sharded main step holds and exchanges: `python -m benchmarks.traffic`.

Bytes are read from the compiled program, so any table size will do. Rounds are counted in a run.
"""

import math
import re
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl
from benchmarks.jax_steps import Lookup
from benchmarks.work import LEARNING_RATE
from tensorflow_lite_py.kernels.mesh import _exchange

Program = tuple[Callable[..., Any], Any]  # a step, and its optimizer

# These change the machine code of each kernel, and no collective.
QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    QUICK_TO_COMPILE["xla_cpu_use_fusion_emitters"] = False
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


def by_lookups(tables: Any, ids: jax.Array, lookup: Lookup = tfl.embedding_lookup) -> jax.Array:
    user, liked, other = (lookup(tables[min(i, 1)], ids[:, i]) for i in range(3))
    return jax.nn.softplus((user * (other - liked)).sum(1)).sum()


def by_jagged_bags(tables: Any, ids: jax.Array) -> jax.Array:
    """Three ids for each example on average. The bags follow from the ids, so they are ragged."""
    segments = (jnp.arange(len(ids))[:, None] + ids % 2).ravel()
    bags = tfl.embedding_bag(
        tables[1], ids.ravel(), combiner="mean", segment_ids=segments, num_segments=len(ids)
    )
    return jax.nn.softplus((tfl.embedding_lookup(tables[0], ids[:, 0]) * bags).sum(1)).sum()


def indexing(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Explicit axes refuse a bare `table[ids]`."""
    split = jax.typeof(ids).sharding
    return table.at[ids].get(out_sharding=split) if any(split.spec) else table[ids]


def in_halves(ids: jax.Array) -> jax.Array:
    """Two micro-batches, each split over all devices."""
    return ids.reshape(-1, 2, 3).swapaxes(0, 1)


def accumulated(tables: Any, ids: jax.Array) -> Any:
    def add(total: Any, ids: jax.Array) -> Any:
        gradients = jax.grad(by_lookups)(tables, ids)
        return jax.tree.map(lambda total, x: total + x / 2, total, gradients), None

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, tables), in_halves(ids))[0]


def stacked(tables: Any, ids: jax.Array) -> Any:
    stacks = jax.lax.map(partial(tfl.grad(by_lookups), tables), in_halves(ids))
    return [x.mean(0) for x in stacks]


def updating(gradient: Callable[..., Any], tx: Any, wrap: Any = lambda step: step) -> Program:
    def step(tables: Any, state: Any, ids: jax.Array) -> Any:
        updates, state = tx.update(gradient(tables, ids), state, tables)
        return optax.apply_updates(tables, updates), state

    return wrap(step), tx


def in_a_scan(step: Callable[..., Any], tx: Any) -> Program:
    def steps(tables: Any, state: Any, ids: jax.Array) -> Any:
        return jax.lax.scan(lambda x, ids: (step(*x, ids), None), (tables, state), in_halves(ids))[
            0
        ]

    return steps, tx


ADAGRAD, STOCK = tfl.optimizers.sparse_adagrad(LEARNING_RATE), optax.adagrad(LEARNING_RATE)
PROGRAMS = {
    "the main step": updating(tfl.grad(by_lookups), ADAGRAD),
    "table[ids]": updating(jax.grad(partial(by_lookups, lookup=indexing)), STOCK, tfl.row_sparse),
    "lazy Adam": updating(tfl.grad(by_lookups), tfl.optimizers.lazy(optax.adam(0.01, eps=1e-3))),
    "jagged bags": updating(tfl.grad(by_jagged_bags), ADAGRAD),
    "steps in a scan": in_a_scan(*updating(tfl.grad(by_lookups), ADAGRAD)),
    "summed micro-batches": updating(accumulated, STOCK, tfl.row_sparse),
    "stacked micro-batches": updating(stacked, ADAGRAD),
}


def lowered(name: str, rows: int, mesh: Mesh, batch: int = 4096) -> jax.stages.Lowered:
    """On two tables of width 64, with `batch` triples for each device."""

    def placed(x: Any) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, P(mesh.axis_names) if x.ndim else P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    (step, tx), tables = PROGRAMS[name], [jax.ShapeDtypeStruct((rows, 64), jnp.float32)] * 2
    ids = jax.ShapeDtypeStruct((batch * mesh.size, 3), jnp.int32)
    arguments = jax.tree.map(placed, (tables, jax.eval_shape(tx.init, tables), ids))
    return jax.jit(step, donate_argnums=(0, 1)).lower(*arguments)


def row_exchanges(rows: int, mesh: Mesh, batches: Iterable[np.ndarray]) -> list[int]:
    """For each `[triples, 3]` of ids, the all-to-alls of rows that the main step runs."""

    def counted(tree: Any, axes: Any, swap: Any = _exchange.swap) -> Any:
        if floats := [x for x in jax.tree.leaves(tree) if x.dtype == jnp.float32]:
            jax.debug.callback(lambda _: swaps.append(1), floats[0].ravel()[0])
        return swap(tree, axes)

    tables = [tfl.distribute.shard_table(np.ones((rows, 1), np.float32), mesh)] * 2
    step, tx = PROGRAMS["the main step"]
    jitted, swaps, counts = (
        jax.jit(lambda *arguments: step(*arguments), compiler_options=QUICK_TO_COMPILE),
        [],
        [],
    )
    with mock.patch.object(_exchange, "swap", counted):
        for ids in batches:
            swaps.clear()
            split = jax.device_put(ids, NamedSharding(mesh, P(mesh.axis_names)))
            jax.block_until_ready(jitted(tables, tx.init(tables), split))
            jax.effects_barrier()
            counts.append(len(swaps) // mesh.size)
    return counts


def mesh_of(devices: int, kind: AxisType = AxisType.Explicit) -> Mesh:
    return jax.make_mesh((devices,), ("i",), (kind,), devices=jax.devices("cpu")[:devices])


def print_bytes(name: str, rows: int, devices: int, kind: AxisType) -> None:
    compiled = lowered(name, rows, mesh_of(devices, kind)).compile(QUICK_TO_COMPILE)
    memory, sizes = compiled.memory_analysis(), [x / 2**20 for x in collectives(compiled)]
    print(
        f"{name}, {rows:,} rows on {devices} devices, {kind.name} axes. MiB on each: "
        f"{memory.temp_size_in_bytes / 2**20:.1f} temporary, "
        f"{sum(sizes):.2f} in all {len(sizes)} collectives, {max(sizes):.2f} in the largest"
    )


def skews(rows: int, devices: int, batch: int = 4096) -> dict[str, np.ndarray]:
    """`[triples, 3]` of ids, with `batch` triples for each device."""
    rng, shape = np.random.default_rng(0), (batch * devices, 3)
    by_popularity = (rng.zipf(1.1, shape) - 1) % rows
    batches = {
        "uniform": rng.integers(0, rows, shape),
        "Zipf": by_popularity * 7919 % rows,
        "Zipf, sorted by popularity": by_popularity,
        "the same, interleaved": tfl.distribute.interleave_ids(by_popularity, rows),
        "all on one shard": rng.integers(0, rows // devices, shape),
    }
    return {name: np.array(ids, np.int32) for name, ids in batches.items()}


def print_rounds(rows: int, devices: int) -> None:
    batches = skews(rows, devices)
    counts = row_exchanges(rows, mesh_of(devices), batches.values())
    print(f"All-to-alls of rows on {devices} devices:", dict(zip(batches, counts, strict=True)))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 64)
    for name, kind, devices in product(PROGRAMS, (AxisType.Explicit, AxisType.Auto), (4, 64)):
        print_bytes(name, 10**9, devices, kind)
    for devices in 4, 64:
        print_rounds(10**7, devices)
