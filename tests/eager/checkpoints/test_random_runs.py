"""Random runs of training, saves, kills, damage and growth, with restores on other devices.

Every restore gives the saved bits, and only damage may make one raise. RUNS sets how many are run.
"""

import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorflow_lite_py as tfl
from tensorflow_lite_py.eager.checkpoints import _boxes, _leaves, _writing
from tests.eager.checkpoints.savers import flat_bucket
from tests.eager.checkpoints.states import bits, placed

# Each has its rows where the size is None.
LEAVES = {
    "table": ((None, 16), np.float32),
    "stack": ((2, None, 32), jnp.bfloat16),
    "keys": ((2, None), np.uint32),
    "seen": ((None,), np.int8),
    "dense": ((4, 4), np.float32),
}


class Run:
    def __init__(self, root, rng, monkeypatch):
        self.root, self.rng, self.monkeypatch = root / "0", rng, monkeypatch
        self.state = {name: self.noise(name, 40) for name in LEAVES}
        self.step, self.saved, self.served, self.is_damaged = 0, {}, None, False
        self.move()

    def noise(self, name, rows):
        shape, dtype = LEAVES[name]
        shape = [size or rows for size in shape]
        data = bytearray(self.rng.bytes(np.prod(shape) * np.dtype(dtype).itemsize))
        return np.frombuffer(data, dtype).reshape(shape)

    def any_layout(self):
        devices, axis = self.rng.choice([0, 1, 2, 4, 8]), self.rng.integers(3)
        return lambda state: jax.tree.map(lambda x: placed(x, devices, axis), state)

    def move(self):
        self.place = self.any_layout()

    def train(self):
        rows = len(self.state["seen"])
        ids = self.rng.choice(
            rows, self.rng.choice([0, 1, 2, 3, rows], p=[0.1, 0.3, 0.3, 0.25, 0.05])
        )
        for name, (shape, _) in LEAVES.items():
            index = tuple(slice(None) if size else ids for size in shape)
            self.state[name][index] = self.noise(name, len(ids))

    def grow(self):
        rows = len(self.state["seen"]) + 8
        new = {name: self.noise(name, rows) for name in LEAVES}
        if self.saved and not self.is_damaged:
            expected, old = new["table"].copy(), self.saved[self.last()]["table"]
            expected[: len(old)] = old
            taller = self.any_layout()({"table": new["table"]})
            grown = tfl.restore_checkpoint(self.root, taller, partial=True)
            assert bits(grown["table"]) == bits(expected)
        self.state, self.served = new, None

    def last(self):
        return tfl.latest_checkpoint(self.root)

    def save(self, wait=None):
        self.train()
        self.step += 1
        self.saved[self.step] = jax.tree.map(np.copy, self.state)
        keep, incremental = self.rng.choice([None, 1, 2, 4]), self.rng.random() < 0.85
        wait = wait or self.rng.random() < 0.5
        state = self.place(self.state)
        tfl.save_checkpoint(
            self.root, self.step, state, keep=keep, incremental=incremental, wait=wait
        )
        if not wait:
            jax.tree.map(lambda x: x.delete() if isinstance(x, jax.Array) else x.fill(0), state)
        assert self.last() == self.step

    def kill(self):
        """Goes on from a copy of the directory, taken before one of a save's acts on it."""
        before, image = self.last(), self.root.with_name(str(self.step + 1))
        names = ["rename", "unlink", "rmdir", "fsync"]
        name, countdown = self.rng.choice(names), iter(range(self.rng.integers(4), -1, -1))
        act = getattr(os, name)

        def watched(*args, **options):
            if next(countdown, None) == 0:
                shutil.copytree(self.root, image)
            return act(*args, **options)

        with self.monkeypatch.context() as patch:
            patch.setattr(os, name, watched)
            self.save(wait=True)
        self.root = image if image.exists() else self.root
        assert self.last() in (before, self.step)
        if self.last() is None:
            self.saved.clear()
        self.restore_all()

    def damage(self):
        files = sorted(x for x in self.root.glob("*/[ap]*/**/*") if x.is_file())
        if files := [x for x in files if x.stat().st_size]:
            data = bytearray((file := files[self.rng.integers(len(files))]).read_bytes())
            data[self.rng.integers(len(data))] ^= 1 << self.rng.integers(8)
            file.write_bytes(data) if self.rng.random() < 0.7 else file.unlink()
            self.is_damaged = True
            self.restore_all()

    def restored(self, state, step, **options):
        try:
            state = tfl.restore_checkpoint(self.root, state, step, **options)
        except ValueError as error:
            assert self.is_damaged and "is damaged" in str(error)
            return None
        assert bits(state) == bits(self.saved[step])
        return step, state

    def restore_all(self):
        for step in self.saved:
            if (self.root / str(step)).exists():
                blank = jax.tree.map(np.zeros_like, self.saved[step])
                self.restored(self.any_layout()(blank), step)

    def follow(self):
        if not self.saved:
            return
        step, state = self.served or (None, self.any_layout()(self.saved[self.last()]))
        if state["seen"].shape != self.saved[self.last()]["seen"].shape:
            self.served = None
            return
        donate = step is not None and self.rng.random() < 0.5
        self.served = self.restored(state, self.last(), since=step, donate=donate) or self.served
        if step is not None and (not donate or self.served[0] != self.last()):
            assert bits(state) == bits(self.saved[step])


@pytest.mark.parametrize("seed", range(int(os.environ.get("RUNS", 3))))
def test_every_restore_is_the_saved_bits(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(_boxes, "BLOCK", int(rng.choice([100, 400, 2**22])))
    monkeypatch.setattr(_leaves, "_LEAST_ELEMENTS", 0)
    monkeypatch.setattr(_writing, "_MOST_INCREMENTS", 4)
    if seed % 3 == 2:
        monkeypatch.setattr(os, "rename", flat_bucket(os.rename))
    run = Run(tmp_path, rng, monkeypatch)
    acts = [run.save] * 8 + [run.follow] * 6 + [run.kill, run.move] * 2 + [run.grow]
    for turn in range(30):
        rng.choice(acts + [run.damage] * 2 * (turn > 20))()
    run.restore_all()
