"""Bytes that the sharded main step holds and exchanges, read from its compiled program.

Nothing is run, so any table size will do: `python -m benchmarks.traffic`.
"""

import math
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl
from benchmarks.jax_steps import make_step
from benchmarks.work import LEARNING_RATE, Table, Work

_COLLECTIVE = (
    r"= (\(.*?\)|\S+) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)"
)


def exchanged_bytes(compiled: Any) -> int:
    """The summed sizes of the collectives' results, on one device."""
    results = " ".join(re.findall(_COLLECTIVE, compiled.as_text()))
    return sum(
        int(bits or 8) // 8 * math.prod(int(size) for size in shape.split(",") if size)
        for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", results)
    )


def compile_step(rows: int, devices: int) -> Any:
    mesh = jax.make_mesh((devices,), ("i",), (AxisType.Auto,), devices=jax.devices("cpu")[:devices])

    def placed(x: Any, *spec: str | None) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, P(*spec[: x.ndim]))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    work = Work((Table(rows), Table(rows, lookups=2)))
    tx = tfl.optimizers.sparse_adagrad(LEARNING_RATE)
    params = [jax.ShapeDtypeStruct((rows, table.width), jnp.float32) for table in work.tables], []
    state = jax.tree.map(lambda x: placed(x, "i"), (params, jax.eval_shape(tx.init, params)))
    step = jax.jit(make_step(work, tfl.value_and_grad, tx), donate_argnums=(0, 1))
    return step.lower(*state, [placed(ids, None, "i") for ids in work.ids(0)]).compile()


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 64)
    for rows, devices in (10**5, 8), (10**7, 8), (10**9, 64):
        compiled = compile_step(rows, devices)
        memory = compiled.memory_analysis()
        print(
            f"{rows:,} rows on {devices} devices, bytes per device: "
            f"{memory.argument_size_in_bytes:,} held, {memory.temp_size_in_bytes:,} temporary, "
            f"{exchanged_bytes(compiled):,} in collectives"
        )
