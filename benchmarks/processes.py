"""Two processes with one core each, over gloo, against one. Each has the same batch."""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl
from benchmarks import jax_steps
from benchmarks.harness import OURS, Result, in_processes, race, report
from benchmarks.training import IDS, MIXED_TABLES
from benchmarks.work import LEARNING_RATE, Work

SPLIT_FROM = 100_000  # rows; smaller tables are whole in each process


def in_jax(work: Work, index: int, count: int, address: str) -> Callable[[int], float]:
    if count > 1:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, count, index, **options)
    mesh, tx = jax.make_mesh((count,), ("i",)), tfl.optimizers.sparse_adagrad(LEARNING_RATE)

    def placed(x: np.ndarray, is_split: bool) -> jax.Array:
        sharding = NamedSharding(mesh, P("i") if is_split and count > 1 else P())
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    jax.set_mesh(mesh)
    tables = [placed(x, len(x) >= SPLIT_FROM) for x in work.initial_tables()]
    params = tables, [placed(x, False) for x in work.initial_mlp()]
    state = tx.init(params)
    step = jax.jit(jax_steps.make_step(work, tfl.value_and_grad, tx), donate_argnums=(0, 1))
    batches = [[placed(ids, True) for ids in work.ids(call)] for call in range(32)]

    def run(call: int) -> float:
        nonlocal params, state
        params, state, loss = jax.block_until_ready(step(params, state, batches[call % 32]))
        return float(loss)

    return run


def scale_out(ids: str) -> Result:
    libraries = [OURS]
    with ExitStack() as stack:
        entrants = {}
        for library in libraries:
            for count in 1, 2:
                with socket.create_server(("127.0.0.1", 0)) as free:
                    address = f"127.0.0.1:{free.getsockname()[1]}"
                commands = [[__name__, library, ids, address, i, count] for i in range(count)]
                entrants[f"{library}, {count} × 4,096"] = stack.enter_context(
                    in_processes(commands)
                )
        return race(f"26 tables and an MLP over gloo, {ids} ids", entrants, turn_seconds=0.4)


def run() -> list[Result]:
    return list(map(scale_out, IDS))


if __name__ == "__main__":
    library, ids, address = sys.argv[1:4]
    index, count = map(int, sys.argv[4:])
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[index]})
    work = Work(MIXED_TABLES, 4096 * count, zipf=ids == "Zipf", mlp=True)
    step = in_jax(work, index, count, address)
    for call, _ in enumerate(sys.stdin):
        report(step(call))
