"""Exact retrieval beside PyTorch and FAISS, and the metrics that judge it."""

import time
from functools import partial
from types import ModuleType

import jax
import numpy as np

import tensorflow_lite_py as tfl
from benchmarks.harness import OURS, Contender, Result, cpu_peer, race
from benchmarks.ops import jitted

ROWS = 1_000_000
# Queries in a block and rows in a chunk. PyTorch gets whichever pair is its fastest here.
TILES = [
    *((1024, 2**power) for power in (12, 14, 16)),
    *((block, 2**power) for block in (16, 64) for power in (16, 18, 20)),
    (256, 2**14),
    (256, 2**17),
]


def pytorch(torch: ModuleType, queries: np.ndarray, table: np.ndarray, k: int) -> Contender:
    queries, table = torch.from_numpy(queries), torch.from_numpy(table)
    scratch = torch.empty(max(block * chunk for block, chunk in TILES))  # spares it page faults

    def search_block(block, chunk):
        scores, ids = [], []
        for index, rows in enumerate(table.split(chunk)):
            products = scratch[: len(block) * len(rows)].view(len(block), len(rows))
            best = torch.matmul(block, rows.T, out=products).topk(k, sorted=False)
            scores.append(best.values)
            ids.append(best.indices + index * chunk)
        best = torch.cat(scores, 1).topk(k)
        return best.values, torch.cat(ids, 1).gather(1, best.indices)

    @torch.inference_mode()
    def search(block, chunk):
        found = [search_block(part, chunk) for part in queries.split(block)]
        return [torch.cat(parts) for parts in zip(*found, strict=True)]

    def seconds(tile):
        start = time.perf_counter()
        search(*tile)
        return time.perf_counter() - start

    finalists = sorted(TILES, key=seconds)[:3]
    tile = min(finalists, key=lambda tile: min(seconds(tile), seconds(tile)))
    print(f"PyTorch takes {min(tile[0], len(queries))} queries and {tile[1]:,} rows at a time")
    return Contender(partial(search, *tile))


def flat_index(faiss: ModuleType, queries: np.ndarray, table: np.ndarray, k: int) -> Contender:
    index = faiss.IndexFlatIP(table.shape[1])
    index.add(table)
    return Contender(lambda: index.search(queries, k))


def scratch_memory(function, *arguments) -> str:
    compiled = jax.jit(function).lower(*arguments).compile()
    return f"{compiled.memory_analysis().temp_size_in_bytes / 2**20:.0f} MiB of temporaries"


def search(table: np.ndarray, count: int, k: int) -> Result:
    rng, width = np.random.default_rng(1), table.shape[1]
    queries, seen = (
        rng.standard_normal((count, width), np.float32),
        rng.integers(0, ROWS, (count, 100)),
    )

    def ours(queries, table, exclude=None):
        return tfl.top_k(queries, table, k, exclude=exclude)

    contenders = {OURS: jitted(ours, queries, table)}
    if torch := cpu_peer("torch"):
        contenders["PyTorch"] = pytorch(torch, queries, table, k)
    if faiss := cpu_peer("faiss"):
        contenders["FAISS"] = flat_index(faiss, queries, table, k)
    expected = contenders[OURS].run()[0]
    for name, contender in contenders.items():
        np.testing.assert_allclose(np.asarray(contender.run()[0]), expected, 1e-4, err_msg=name)
    contenders[f"{OURS}, 100 ids excluded"] = jitted(ours, queries, table, seen)
    for bits in 8, 4:
        contenders[f"{OURS}, int{bits}"] = jitted(ours, queries, tfl.quantize_table(table, bits))
    result = race(f"Top {k} for {count:,} × 1M × {width}", contenders, rounds=5, warm_up=1)
    print(" ", scratch_memory(ours, queries, table, seen))
    return result


def recall() -> Result:
    rng, metric = np.random.default_rng(2), tfl.metrics.RecallAtK(10)
    scores = jax.device_put(rng.random((256, ROWS), np.float32))
    targets, seen = (rng.integers(0, ROWS, (256, width)) for width in (10, 100))

    def excluding(scores, targets, seen):
        return metric(scores, targets, exclude=seen)

    contenders = {
        OURS: jitted(metric, scores, targets),
        f"{OURS}, 100 ids excluded": jitted(excluding, scores, targets, seen),
    }
    result = race("Recall at 10 of 256 × 1M scores", contenders, rounds=5, warm_up=1)
    print(" ", scratch_memory(excluding, scores, targets, seen))
    return result


def auc() -> Result:
    rng, metric = np.random.default_rng(3), tfl.metrics.AUC()
    probabilities, labels = rng.random(4096, np.float32), np.float32(rng.random(4096) < 0.01)
    contenders = {OURS: jitted(metric.update, metric.init(), probabilities, labels)}
    return race("AUC update, 4,096 examples", contenders)


def run() -> list[Result]:
    tables = (np.random.default_rng(0).standard_normal((ROWS, n), np.float32) for n in (32, 128))
    searches = [search(x, *size) for x in tables for size in [(1024, 10), (1024, 100), (1, 10)]]
    return [*searches, recall(), auc()]
