"""The main step with its rows in a `RowStore`: in host memory, and on disk."""

import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
import optax

import tensorflow_lite_py as tfl
from benchmarks import jax_steps
from benchmarks.harness import WRAPPED, Contender, Result, race
from benchmarks.work import LEARNING_RATE, Table, Work

KEYS, STEPS = 10**7, 8  # a call runs that many steps, so that fetches and steps can overlap
TX = optax.adagrad(LEARNING_RATE)


class Stream(Work):
    """No batch comes round again, which would flatter a cache."""

    def ids(self, call: int) -> list[np.ndarray]:
        rng, batch = np.random.default_rng(call), []
        for table in self.tables:
            shape = table.lookups, self.batch
            ranks = rng.zipf(1.1, shape) if self.zipf else rng.integers(0, table.rows, shape)
            batch.append((ranks % table.rows * 7919 % table.rows).astype(np.int32))
        return batch


def main_step(keys: int, zipf: bool) -> Stream:
    return Stream((Table(keys // 2), Table(keys // 2, lookups=2)), zipf=zipf)


def start(height: int, key: jax.Array) -> tuple:
    table = 0.05 * jax.random.normal(key, (height, 64))
    return table, TX.init(table)


@jax.jit(donate_argnums=0)
@tfl.row_sparse
def step(caches: list, ids: list) -> tuple[list, jax.Array]:
    loss = jax_steps.make_loss(Work())
    value, (gradients, _) = jax.value_and_grad(loss)(([table for table, _ in caches], []), ids)
    updated = [TX.update(x, state) for x, (_, state) in zip(gradients, caches, strict=True)]
    return [(x[0] + y[0], y[1]) for x, y in zip(caches, updated, strict=True)], value


class Stores:
    """One for each table, which already holds every key."""

    def __init__(self, work: Work, cache_rows: int, folder: Path | None = None) -> None:
        folders = [folder and folder / str(i) for i in range(2)]
        self.stores = [tfl.RowStore(start, cache_rows, folder=x) for x in folders]
        self.caches = [store.init() for store in self.stores]
        rows = start(50_000, jax.random.key(0))
        for i, (store, table) in enumerate(zip(self.stores, work.tables, strict=True)):
            for ids in np.arange(table.rows).reshape(-1, 50_000):
                self.caches[i] = store.write(self.caches[i], tfl.id_keys(ids), rows)

    def run(self, *batches: list[np.ndarray]) -> None:
        for keys in batches:
            ids, caches = zip(*map(tfl.RowStore.fetch, self.stores, self.caches, keys), strict=True)
            self.caches, _ = step(list(caches), list(ids))
        jax.block_until_ready(self.caches)

    def contender(self, work: Work, warm_up: int) -> Contender:
        def prepare(call: int) -> list:
            return [list(map(tfl.id_keys, work.ids(STEPS * call + i))) for i in range(STEPS)]

        for call in range(warm_up // STEPS):  # until the cache has turned over
            self.run(*prepare(10**6 + call))
        for store in self.stores:
            store.hits = store.misses = 0
        return Contender(self.run, prepare)

    def hit_rate(self) -> float:
        return sum(x.hits for x in self.stores) / sum(x.hits + x.misses for x in self.stores)


def in_memory() -> list[Result]:
    results, stores = [], Stores(main_step(KEYS, True), KEYS // 2 // 20)
    whole = jax_steps.stock(main_step(KEYS, True), wrap=True)
    for zipf in True, False:
        work = main_step(KEYS, zipf)

        def prepare(call: int, work: Work = work) -> list:
            return [jax_steps.ids_on_device(work, STEPS * call + i)[0] for i in range(STEPS)]

        contenders = {WRAPPED: Contender(whole.run, prepare)}
        contenders["RowStore, 5% cached"] = stores.contender(work, 320)
        name = f"{STEPS} main steps, 10M keys, {'Zipf' if zipf else 'uniform'} ids"
        results.append(race(name, contenders))
        print(f"  hit rate {stores.hit_rate():.3f}")
    return results


def on_disk(keys: int) -> Result:
    """With the files in the page cache, and then with them dropped from it before every step."""
    work, times = main_step(keys, True), {}
    with tempfile.TemporaryDirectory(dir=".") as folder:
        stores = Stores(work, 25_000, Path(folder))
        os.sync()
        timed = stores.contender(work, 64)
        files = [store._host.records._file for store in stores.stores]
        for name in "in the page cache", "from the disk":
            seconds = []
            for batch in (x for call in range(3) for x in timed.prepare(call + 3 * len(times))):
                for file in files if times else ():
                    os.fsync(file)
                    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
                began = time.perf_counter()
                stores.run(batch)
                seconds.append(time.perf_counter() - began)
            times[name] = 1e3 * statistics.median(seconds)
    print(result := Result(f"The main step, {keys:,} keys on disk, 50,000 cached", times))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    state = keys * 512 / 2**30
    print(f"  hit rate {stores.hit_rate():.3f}; {state:.2f} GiB of rows; peak {peak:.2f} GiB")
    return result


def run() -> list[Result]:
    # A process each, so that the peak memory is its own.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        results = list(pool.map(on_disk, [KEYS // 10, KEYS]))
    return results + in_memory()
