"""Savers in real processes, which race or are killed. It prints the steps whose saves returned.

Each is forked before JAX starts, so that none has to import anything.
"""

import contextlib
import errno
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import numpy as np
import orbax.checkpoint  # noqa: F401

import tensorflow_lite_py as tfl

FORKS = multiprocessing.get_context("fork")


def state_of(step, saver=0):
    table = np.random.default_rng([step, saver]).random(50_000)
    return {"table": table, "step": step, "seen": np.arange(100) < step}


def flat_bucket(rename):
    """As gcsfuse does, it renames files and refuses folders."""

    def refusing(old, new, **options):
        if os.path.isdir(old):
            raise OSError(errno.ENOTSUP, "Operation not supported")
        rename(old, new, **options)

    return refusing


def race(root, count, saver, steps, barrier, returned):
    delays = np.random.default_rng(saver).uniform(0, 0.01, count)
    take_name = os.rename

    def together(old, new, **options):  # a real race seldom meets at the commit itself
        if trial % 2 and Path(new).name == str(steps[saver]):
            barrier.wait()
        take_name(old, new, **options)

    for trial, delay in enumerate(delays):
        if saver == 0:
            tfl.save_checkpoint(root / str(trial), 0, state_of(0))
        barrier.wait()
        time.sleep(0 if trial % 2 else delay)
        os.rename = together
        with contextlib.suppress(FileExistsError):
            tfl.save_checkpoint(
                root / str(trial), steps[saver], state_of(steps[saver], saver), keep=1
            )
            returned.put((trial, saver))


def races(root, count, steps):
    barrier, returned = FORKS.Barrier(2, timeout=100), FORKS.SimpleQueue()
    savers = [
        FORKS.Process(target=race, args=(root, count, saver, steps, barrier, returned))
        for saver in (0, 1)
    ]
    for saver in savers:
        saver.start()
    winners = [[] for _ in range(count)]
    while any(saver.is_alive() for saver in savers) or not returned.empty():
        if returned.empty():
            time.sleep(0.01)
        else:
            trial, saver = returned.get()
            winners[trial].append(saver)
    assert [saver.exitcode for saver in savers] == [0, 0]
    return winners


def keep_saving(run, returned):
    for step in range(1, 1000):
        tfl.save_checkpoint(run, step, state_of(step), keep=1, incremental=True)
        returned.value = step


def kills(root, count):
    for trial, delay in enumerate(np.random.default_rng(0).uniform(0, 0.1, count)):
        returned = FORKS.RawValue("i")
        saver = FORKS.Process(target=keep_saving, args=(root / str(trial), returned))
        saver.start()
        while not returned.value and saver.is_alive():
            time.sleep(0.001)
        time.sleep(delay)
        assert saver.is_alive()
        saver.kill()
        saver.join()
        yield returned.value


if __name__ == "__main__":
    root, count = Path(sys.argv[1]), int(sys.argv[2])
    outcomes = {}
    for store in "disk", "bucket":
        if store == "bucket":
            os.rename = flat_bucket(os.rename)
        outcomes[store] = {
            "same": races(root / store / "same", count, (1, 1)),
            "different": races(root / store / "different", count, (1, 2)),
            "killed": list(kills(root / store / "killed", count)),
        }
    print(json.dumps(outcomes))
