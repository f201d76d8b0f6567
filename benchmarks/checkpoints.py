"""Saves and restores of a table and its Adagrad state, beside `np.save` and `np.load`.

It needs Linux. 8 GB of state take 17 GB of memory, and 18 GB in the temporary folder.
`python -m benchmarks.checkpoints 1` runs one size alone.
"""

import gc
import itertools
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import tensorflow_lite_py as tfl
from benchmarks.harness import OURS, Contender, Result, race

WIDTH = 64


@partial(jax.jit, static_argnums=0)
def table_of(rows: int, seed: int) -> jax.Array:
    numbers = jnp.arange(rows * WIDTH, dtype=jnp.uint32).reshape(rows, WIDTH)
    return (numbers * np.uint32(0x9E3779B1) + seed).astype(jnp.float32) / 2.0**32


@partial(jax.jit, donate_argnums=0)
def trained(state: list[jax.Array], ids: jax.Array) -> list[jax.Array]:
    return [x.at[ids].add(0.1) for x in state]


def files_in(folder: Path) -> list[Path]:
    return [x for x in folder.rglob("*") if x.is_file()]


def evict(folder: Path) -> tuple[()]:
    """Drops its files from the page cache."""
    for path in files_in(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return ()


def peak_bytes(act: Callable[[], object]) -> int:
    """The most resident memory that `act` adds."""

    def high_water() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    gc.collect()  # JAX frees some arrays only then
    Path("/proc/self/clear_refs").write_text("5")
    before = high_water()
    act()
    return high_water() - before


class Trainer:
    def __init__(self, root: Path, rows: int) -> None:
        self.root, self.rows, self.steps = root, rows, itertools.count(1)
        self.state, self.saving = [table_of(rows, seed) for seed in (0, 1)], None

    def train(self, count: int) -> None:
        ids = np.random.default_rng(next(self.steps)).choice(self.rows, count, replace=False)
        self.state = jax.block_until_ready(trained(self.state, ids))

    def settle(self, *_: object) -> tuple[()]:
        if self.saving:
            self.saving.result()
        return ()

    def clear(self, name: str, *_: object) -> tuple[()]:
        self.settle()
        shutil.rmtree(self.root / name, ignore_errors=True)
        (self.root / name).mkdir()
        os.sync()
        return ()

    def change_a_hundredth(self, _: int) -> tuple[()]:
        self.train(self.rows // 100)
        return ()

    def save(self, **options: bool) -> None:
        self.saving = tfl.save_checkpoint(self.root / OURS, next(self.steps), self.state, **options)

    def pause(self) -> None:
        """Until the next step has run, which would show a copy that was only put off."""
        self.save(wait=False)
        self.train(1)

    def save_by_numpy(self) -> None:
        for name, array in enumerate(self.state):
            with (self.root / "numpy" / f"{name}.npy").open("wb") as file:
                np.save(file, array)
                file.flush()
                os.fsync(file.fileno())


class Server:
    def __init__(self, run: Path, template: object) -> None:
        self.run, self.steps = run, sorted(int(x.name) for x in run.iterdir())
        self.state = tfl.restore_checkpoint(run, template, self.steps[0])
        self.follow(donate=True)  # which compiles

    def follow(self, donate: bool = False) -> None:
        held, step = self.steps[:2]
        state = tfl.restore_checkpoint(self.run, self.state, step, since=held, donate=donate)
        jax.block_until_ready(state)
        if donate:
            self.state, self.steps = state, self.steps[1:]


def measure(gigabytes: int, root: Path) -> list[Result]:
    size, run, is_small = gigabytes * 2**30, root / OURS, gigabytes < 4
    trainer = Trainer(root, size // (2 * 4 * WIDTH))
    timed = partial(race, rounds=5 if is_small else 2, turn_seconds=0, warm_up=is_small)
    template = jax.eval_shape(lambda x: x, trainer.state)
    trainer.train(1)
    shares = {"Peak memory of the first save": peak_bytes(trainer.save)}

    saves = {
        OURS: Contender(trainer.save, partial(trainer.clear, OURS)),
        "np.save, fsync": Contender(trainer.save_by_numpy, partial(trainer.clear, "numpy")),
    }
    results = [timed(f"Full save, {gigabytes} GB", saves, rounds=5 if is_small else 3)]
    first = tfl.latest_checkpoint(run)
    increments = {
        OURS: Contender(partial(trainer.save, incremental=True), trainer.change_a_hundredth)
    }
    work = f"Increment of 1% of the rows, {gigabytes} GB"
    results += [timed(work, increments, rounds=13 if is_small else 3)]
    last = run / str(tfl.latest_checkpoint(run))
    shares["Bytes of an increment"] = sum(x.stat().st_size for x in files_in(last))
    trainer.state = []

    def restore() -> list[jax.Array]:
        return jax.block_until_ready(tfl.restore_checkpoint(run, template, first))

    def resume() -> None:
        trainer.state = restore()
        trainer.train(1)
        trainer.state = []

    shares["Peak memory of a restore and a step, beyond the state"] = peak_bytes(resume) - size
    server = Server(run, template)
    restores = {
        OURS: restore,
        "np.load": lambda: [np.load(x) for x in files_in(root / "numpy")],
        "tfl, since": server.follow,
        "tfl, since, donate": partial(server.follow, donate=True),
    }
    cold = {name: Contender(act, lambda _: evict(root)) for name, act in restores.items()}
    results += [timed(f"Restore from the disk, {gigabytes} GB", cold)]
    if is_small:  # or the cache could not hold the files
        warm = {name: Contender(act) for name, act in restores.items()}
        for path in files_in(root):
            path.read_bytes()
        results += [timed(f"Restore from the page cache, {gigabytes} GB", warm)]
    server.state = None
    # Last, because the copy's memory is kept, and would compete with NumPy's page cache.
    trainer = Trainer(root, trainer.rows)
    pause = {OURS: Contender(trainer.pause, partial(trainer.clear, OURS))}
    results += [
        timed(f"The first pause with wait=False, {gigabytes} GB", pause, rounds=1, warm_up=0)
    ]
    results += [timed(f"Later pauses, {gigabytes} GB", pause, rounds=3, warm_up=0)]
    trainer.settle()
    for name, count in shares.items():
        print(f"{name}: {count / size:.2%} of the state")
    return results


def small_leaves(root: Path) -> Result:
    state = [jnp.full((32, 16 + i % 7), i, jnp.float32) for i in range(300)]
    steps = itertools.count()
    acts = {
        "tfl, save": Contender(lambda: tfl.save_checkpoint(root, next(steps), state)),
        "tfl, restore": Contender(lambda: tfl.restore_checkpoint(root, state)),
    }
    return race("300 small arrays", acts, rounds=5, warm_up=1)


def run(sizes: tuple[int, ...] = (1, 8)) -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        results = [small_leaves(Path(folder))]
    for gigabytes in sizes:
        with tempfile.TemporaryDirectory() as folder:
            results += measure(gigabytes, Path(folder))
    return results


if __name__ == "__main__":
    run(tuple(map(int, sys.argv[1:])))
