"""`Vocabulary.update` of 4,096 keys, on a full vocabulary, beside TorchRec's."""

import jax
import numpy as np

import tensorflow_lite_py as tfl
from benchmarks.harness import OURS, Contender, Result, cpu_peer, race

KEYS = 4096


def batch(call: int) -> np.ndarray:
    """Zipf ids from an unbounded stream, so every batch has keys that are new."""
    ranks = np.random.default_rng(call).zipf(1.1, KEYS).astype(np.uint64)
    return (ranks * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(2)).astype(np.int64)


def earlier_ids(rows: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 2**62, rows)


def ours(rows: int, min_count: int = 1) -> Contender:
    vocabulary = tfl.Vocabulary(rows, min_count=min_count)
    update, state = jax.jit(vocabulary.update, donate_argnums=0), vocabulary.init()
    for ids in np.split(earlier_ids(2 * rows), 20):
        state = update(state, tfl.id_keys(ids.repeat(min_count)))[2]

    def run(keys: jax.Array) -> None:
        nonlocal state
        state = jax.block_until_ready(update(state, keys))[2]

    return Contender(run, lambda call: (jax.device_put(tfl.id_keys(batch(call))),))


def in_torchrec(rows: int) -> Contender:
    """It starts empty. As ours does, it gives a new id its row in the step that first sees it.

    TorchRec's other module, `HashZchManagedCollisionModule`, cannot train on a CPU.
    """
    import torch
    from torchrec import JaggedTensor
    from torchrec.modules.mc_modules import LRU_EvictionPolicy, MCHManagedCollisionModule

    module = MCHManagedCollisionModule(rows, torch.device("cpu"), LRU_EvictionPolicy(), 1)

    def features(call: int) -> tuple[dict[str, JaggedTensor]]:
        return (
            {"f": JaggedTensor(torch.tensor(batch(call)), lengths=torch.ones(KEYS, dtype=int))},
        )

    return Contender(lambda ids: (module(ids), module.evict()), features)


def run() -> list[Result]:
    heights = 10**5, 10**7
    work = f"Vocabulary.update of {KEYS:,} keys"
    results = [race(work, {f"{rows:,} rows": ours(rows) for rows in heights})]
    for rows in heights:
        contenders = {OURS: ours(rows), f"{OURS}, min_count=2": ours(rows, 2)}
        if cpu_peer("torchrec"):
            contenders["TorchRec"] = in_torchrec(rows)
        results.append(race(f"{work}, {rows:,} rows", contenders))
    return results
