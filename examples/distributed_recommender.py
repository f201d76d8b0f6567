"""The recommender with its tables split by rows over every device, in one process or several."""

import argparse
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import numpy as np
import ratings
import recommender
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl

PATIENCE_SECONDS = 20  # a process that is silent for this long is taken for dead


def train(flags: argparse.Namespace) -> None:
    mesh = jax.make_mesh((jax.device_count(),), ("devices",))
    say = partial(print, flush=True) if jax.process_index() == 0 else lambda text: None
    likes = ratings.load(flags)
    say(f"{jax.device_count()} device(s) in {jax.process_count()} process(es)")

    # The tables' heights are part of a checkpoint, so they must not depend on the device count.
    heights = [rows + -rows % flags.row_multiple for rows in (likes.users, likes.items)]

    def make(name: str) -> jax.Array:
        return recommender.init(jax.random.key(flags.seed), *heights)[name]

    names = "users", "items", "bias"
    params = {name: tfl.distribute.shard_table(partial(make, name), mesh) for name in names}
    state = recommender.OPTIMIZER.init(params)  # sharded like the tables
    done = tfl.latest_checkpoint(flags.checkpoints) if flags.checkpoints else None
    if done is not None:
        params, state = tfl.restore_checkpoint(flags.checkpoints, (params, state), done)
        say(f"Resumed after epoch {done}")

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params: recommender.Params, state: object, batch: recommender.Batch) -> tuple:
        *examples, shared = batch
        if len(examples[0]) % mesh.size == 0:  # or every device works on all of them
            examples = jax.sharding.reshard(examples, NamedSharding(mesh, P("devices")))
        return recommender.step(params, state, (*examples, shared))

    for epoch in range(done or 0, flags.epochs):
        for batch in recommender.batches(likes, flags.seed, epoch):
            params, state, loss = jax.block_until_ready(step(params, state, batch))
        if flags.checkpoints:
            tfl.save_checkpoint(flags.checkpoints, epoch + 1, (params, state))
        say(f"epoch {epoch + 1}: loss {float(loss):.4f}")

    @jax.jit
    def scores(params: recommender.Params, users: np.ndarray) -> jax.Array:
        whole = jax.sharding.reshard(
            recommender.scores_for(params, users), NamedSharding(mesh, P())
        )
        return whole[:, : likes.items]  # without the spare rows

    precision = recommender.precision_at_10(likes, lambda users: np.asarray(scores(params, users)))
    say(f"precision@10: {precision:.4f} (most popular: {recommender.most_popular(likes):.4f})")


def start_local_processes(count: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, *sys.argv, "--coordinator", coordinator, "--process-id"]
    workers = [subprocess.Popen([*command, str(index)]) for index in range(count)]
    if any(codes := [worker.wait() for worker in workers]):
        raise SystemExit(f"The processes ended with {codes}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=recommender.positive, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoints", type=Path, help="saves each epoch here, and resumes")
    parser.add_argument(
        "--row-multiple",
        type=recommender.positive,
        default=3072,
        help="pads tables to a multiple of this, which the device count must divide",
    )
    parser.add_argument("--processes", type=recommender.positive, default=1)
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    parser.add_argument("--process-id", type=int, help="with --coordinator: 0, 1, ...")
    ratings.add_flags(parser)
    flags = parser.parse_args()
    if (flags.coordinator is None) != (flags.process_id is None):
        parser.error("--coordinator and --process-id go together")

    if flags.coordinator:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(
            flags.coordinator,
            flags.processes,
            flags.process_id,
            coordinator_bind_address=flags.coordinator,
            cluster_detection_method="deactivate",
            heartbeat_timeout_seconds=PATIENCE_SECONDS,
            shutdown_timeout_seconds=PATIENCE_SECONDS,
        )
    elif flags.processes > 1:
        return start_local_processes(flags.processes)
    if flags.row_multiple % jax.device_count():
        parser.error(f"--row-multiple must be a multiple of the {jax.device_count()} devices")
    train(flags)


if __name__ == "__main__":
    main()
