"""Two processes with one core each, over gloo, against one. Each has the same batch."""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl
from benchmarks import jax_steps
from benchmarks.harness import OURS, WRAPPED, Result, cpu_peer, in_processes, race, report
from benchmarks.training import IDS
from benchmarks.work import LEARNING_RATE, MIXED_TABLES, Work

Step = Callable[[int], float]

SPLIT_FROM = 100_000  # rows; smaller tables are whole in each process


def in_jax(kind: AxisType, wrap: bool, work: Work, index: int, count: int, address: str) -> Step:
    if count > 1:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, count, index, **options)
    mesh = jax.make_mesh((count,), ("i",), (kind,))
    tx = (optax.adagrad if wrap else tfl.optimizers.sparse_adagrad)(LEARNING_RATE)

    def placed(x: np.ndarray, is_split: bool) -> jax.Array:
        sharding = NamedSharding(mesh, P("i") if is_split and count > 1 else P())
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    jax.set_mesh(mesh)
    tables = [placed(x, len(x) >= SPLIT_FROM) for x in work.initial_tables()]
    params = tables, [placed(x, False) for x in work.initial_mlp()]
    state = tx.init(params)
    step = jax_steps.make_step(work, (jax if wrap else tfl).value_and_grad, tx)
    step = jax.jit(tfl.row_sparse(step, strict=True) if wrap else step, donate_argnums=(0, 1))
    batches = [[placed(ids, True) for ids in work.ids(call)] for call in range(32)]

    def run(call: int) -> float:
        nonlocal params, state
        params, state, loss = jax.block_until_ready(step(params, state, batches[call % 32]))
        return float(loss)

    return run


def in_torchrec(work: Work, index: int, count: int, address: str) -> Step:
    """TorchRec's planner places the tables, and FBGEMM applies Adagrad in the backward pass."""
    import torch
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"tcp://{address}", world_size=count, rank=index)
    names, own = [f"t{i}" for i in range(len(work.tables))], work.batch // count
    configs = [
        torchrec.EmbeddingBagConfig(table.rows, table.width, name, feature_names=[name])
        for name, table in zip(names, work.tables, strict=True)
    ]

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.bags = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
            self.mlp = torch.nn.ParameterList(map(torch.tensor, work.initial_mlp()))

        def forward(self, ids: torchrec.KeyedJaggedTensor) -> torch.Tensor:
            logits = (self.bags(ids).values() @ self.mlp[0]).relu() @ self.mlp[1]
            return torch.nn.functional.softplus(logits).sum()

    def features(call: int) -> torchrec.KeyedJaggedTensor:
        ids = [torch.tensor(x[index * own :][:own]).ravel() for x in work.ids(call)]
        lengths = torch.tensor([x.lookups for x in work.tables]).repeat_interleave(own)
        return torchrec.KeyedJaggedTensor(names, torch.cat(ids).long(), lengths=lengths)

    model = Model()
    _apply_optimizer_in_backward(
        torch.optim.Adagrad, model.bags.parameters(), {"lr": LEARNING_RATE}
    )
    model = torchrec.distributed.DistributedModelParallel(model, device=torch.device("cpu"))
    dense = torchrec.optim.optimizers.in_backward_optimizer_filter(model.named_parameters())
    optimizer = torch.optim.Adagrad([x for _, x in dense], LEARNING_RATE)
    batches = list(map(features, range(32)))

    def run(call: int) -> float:
        optimizer.zero_grad()
        (loss := model(batches[call % 32])).backward()
        optimizer.step()
        return loss.item()

    return run


BUILDERS = {
    WRAPPED: partial(in_jax, AxisType.Explicit, True),
    f"{WRAPPED}, automatic axes": partial(in_jax, AxisType.Auto, True),
    f"{OURS}.grad": partial(in_jax, AxisType.Explicit, False),
    "TorchRec": in_torchrec,
}


def scale_out(ids: str) -> Result:
    def commands(name: str, count: int, first_core: int = 0) -> list[list[object]]:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        return [[__name__, name, ids, address, i, count, first_core + i] for i in range(count)]

    entrants = {
        f"{WRAPPED}, one": commands(WRAPPED, 1),
        f"{WRAPPED}, two that never talk": commands(WRAPPED, 1) + commands(WRAPPED, 1, 1),
        f"{WRAPPED}, two": commands(WRAPPED, 2),
        f"{WRAPPED}, two, automatic axes": commands(f"{WRAPPED}, automatic axes", 2),
        f"{OURS}.grad, one": commands(f"{OURS}.grad", 1),
        f"{OURS}.grad, two": commands(f"{OURS}.grad", 2),
    }
    if cpu_peer("torchrec"):
        entrants |= {
            "TorchRec, one": commands("TorchRec", 1),
            "TorchRec, two": commands("TorchRec", 2),
        }
    with ExitStack() as stack:
        running = {name: stack.enter_context(in_processes(x)) for name, x in entrants.items()}
        return race(f"26 tables and an MLP over gloo, {ids} ids", running, turn_seconds=0.4)


def run() -> list[Result]:
    return list(map(scale_out, IDS))


if __name__ == "__main__":
    name, ids, address = sys.argv[1:4]
    index, count, core = map(int, sys.argv[4:])
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[core]})
    work = Work(MIXED_TABLES, 4096 * count, zipf=ids == "Zipf", mlp=True)
    step = BUILDERS[name](work, index, count, address)
    for call, _ in enumerate(sys.stdin):
        report(step(call))
