"""Real processes over gloo on loopback: the single-device result, even after one is killed."""

import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp

import tensorflow_lite_py as tfl
from tests.support import assert_close

SCRIPT = Path(__file__).parents[2] / "examples/distributed_recommender.py"
EPOCHS = 4
ENDS_WITHIN_SECONDS = 60  # as docs/distribution.md states


def command(folder, *flags):
    return [sys.executable, SCRIPT, "--epochs", str(EPOCHS), "--checkpoints", folder, *flags]


def finish(folder, *flags):
    """Runs to the end. Returns the lines printed, and the last checkpoint's arrays."""
    output = subprocess.check_output(command(folder, *flags), text=True, timeout=600)
    path, checkpointer = folder / f"{EPOCHS}/arrays", ocp.PyTreeCheckpointer()
    as_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
    names = checkpointer.metadata(path).item_metadata.tree
    return output.splitlines(), checkpointer.restore(
        path, restore_args=dict.fromkeys(names, as_numpy)
    )


def kill_one_of_two(folder, moment_has_come):
    """Returns the other's exit code."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = "--processes", "2", "--coordinator", f"127.0.0.1:{free.getsockname()[1]}"
    survivor, victim = workers = [
        subprocess.Popen(
            command(folder, *flags, "--process-id", index),
            stdout=subprocess.PIPE,
            text=True,
        )
        for index in "01"
    ]
    watchdog = threading.Timer(300, survivor.kill)  # a hang fails the test, and does not stall it
    watchdog.start()
    try:
        while not moment_has_come(survivor):
            assert survivor.poll() is None
            time.sleep(0.001)
        victim.kill()
        return survivor.wait(ENDS_WITHIN_SECONDS)
    finally:
        watchdog.cancel()
        for worker in workers:
            worker.kill()
            worker.communicate()


def test_two_processes_survive_kills_and_match_one_device(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    expected_lines, expected = finish(tmp_path / "one")
    folder = tmp_path / "two"

    def training_epoch_2(survivor):
        return survivor.stdout.readline().startswith("epoch 1")

    def saving_epoch_3(survivor):
        return any(folder.glob("3.*"))

    assert kill_one_of_two(folder, training_epoch_2) != 0
    assert tfl.latest_checkpoint(folder) == 1
    assert kill_one_of_two(folder, saving_epoch_3) != 0
    assert tfl.latest_checkpoint(folder) == 2

    lines, trained = finish(folder, "--processes", "2")
    assert {"2 device(s) in 2 process(es)", "Resumed after epoch 2"} <= set(lines)
    assert lines[-1] == expected_lines[-1]
    assert len(trained) == 7
    assert_close(trained, expected, 1e-5, 1e-5)
