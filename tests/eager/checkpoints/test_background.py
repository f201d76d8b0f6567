"""With `wait=False`, a checkpoint holds the step that was saved, and no failure goes unseen."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorflow_lite_py as tfl
from tensorflow_lite_py.eager.checkpoints import _writing


@pytest.fixture
def gate(monkeypatch):
    """Nothing is written until it is set."""
    write, event = _writing.write, threading.Event()
    monkeypatch.setattr(_writing, "write", lambda *args: event.wait(100) and write(*args))
    yield event
    event.set()


def test_training_goes_on_in_place_and_does_not_reach_the_checkpoint(tmp_path, gate):
    array, host, variable = jnp.arange(1000.0) * 0, np.zeros(3), tfl.Variable([0.0])
    address = array.unsafe_buffer_pointer()
    saving = tfl.save_checkpoint(tmp_path, 1, [array, host, variable], wait=False)
    array = jax.jit(lambda x: x + 1, donate_argnums=0)(array)
    host += 1
    variable.assign_add([1.0])
    assert array.unsafe_buffer_pointer() == address
    assert not saving.cancel() and not saving.done() and not (tmp_path / "1").exists()
    threading.Timer(0.05, gate.set).start()
    assert tfl.latest_checkpoint(tmp_path) == 1
    restored = tfl.restore_checkpoint(tmp_path, [array, host, variable])
    assert (saving.result(), [np.any(np.asarray(x)) for x in restored]) == (None, [False] * 3)
    with pytest.raises(FileExistsError):
        tfl.save_checkpoint(tmp_path, 1, 0.0, wait=False)


def test_saves_that_share_their_memory_each_hold_their_own_step(tmp_path):
    def state(step):
        return [np.full(5, step, np.int8), jnp.full((3000, 7), step + 0.5), np.zeros(0), step]

    for step in range(4):
        tfl.save_checkpoint(tmp_path, step, state(step), wait=False)
    for step in range(4):
        restored = tfl.restore_checkpoint(tmp_path, state(9), step)
        assert all(map(np.array_equal, restored, state(step)))


@pytest.mark.parametrize("is_asked", [False, True])
def test_a_failure_is_raised_once_by_its_result_or_by_the_next_save(
    tmp_path, monkeypatch, is_asked
):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError, match="wait=False"):
        patch.setattr(_writing, "write", lambda *_: 1 / 0)
        saving = tfl.save_checkpoint(tmp_path, 1, 1.0, wait=False)
        saving.result() if is_asked else tfl.save_checkpoint(tmp_path, 2, 2.0)
    assert not os.listdir(tmp_path)
    tfl.save_checkpoint(tmp_path, 1, 1.0)


def test_a_wait_that_times_out_has_not_heard_of_the_failure(tmp_path, gate, monkeypatch):
    monkeypatch.setattr(_writing, "_write_whole", lambda *_: 1 / 0)
    with pytest.raises(TimeoutError):
        tfl.save_checkpoint(tmp_path, 1, 1.0, wait=False).result(0)
    gate.set()
    with pytest.raises(ZeroDivisionError, match="wait=False"):
        tfl.save_checkpoint(tmp_path, 2, 2.0)


EXITING = """
import resource, sys, time, numpy as np, tensorflow_lite_py as tfl
from tensorflow_lite_py.eager.checkpoints import _writing

write = _writing.write
_writing.write = lambda *args: time.sleep(0.2) or write(*args)
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
(log := open("log", "w")).write("trained")
tfl.save_checkpoint("run", 1, np.ones(50_000), wait=False)
"""


@pytest.mark.parametrize("has_room", [True, False])
def test_the_exit_waits_and_tells_of_a_failure(tmp_path, has_room):
    command = [sys.executable, "-B", "-c", EXITING, str(10**9 if has_room else 100_000)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (ended.returncode, "too large" in ended.stderr) == (1 - has_room, not has_room)
    assert os.listdir(tmp_path / "run") == ["1"] * has_room
    assert (tmp_path / "log").read_text() == "trained"
