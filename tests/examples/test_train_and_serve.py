"""A real server follows a real trainer, and each answer is that of one whole step."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np

import tensorflow_lite_py as tfl
from tests.eager.checkpoints.states import size_of

SCRIPT = Path(__file__).parents[2] / "examples/train_and_serve.py"


def test_the_server_follows_a_trainer_that_stops_and_resumes(tmp_path):
    def command(role, steps):
        return [sys.executable, SCRIPT, role, tmp_path, "--steps", str(steps)]

    with subprocess.Popen(command("serve", 80), stdout=subprocess.PIPE, text=True) as server:
        try:
            subprocess.run(command("train", 20), check=True, timeout=300)
            output = server.stdout.readline()
            subprocess.run(command("train", 80), check=True, timeout=300)
            output += server.communicate(timeout=300)[0]
        finally:
            server.kill()
    answers = re.findall(r"Serving step (\d+): (\d+)% on topic, (.*)", output)
    assert (answers[0][0], answers[-1][0], int(answers[-1][1]) > 90) == ("20", "80", True)
    blank = tfl.quantize_table(jnp.zeros((100_000, 64)))
    for step, _, items in answers:
        state = {"serving": {"users": blank, "items": blank}}
        tables = tfl.restore_checkpoint(tmp_path, state, int(step), partial=True)["serving"]
        scores = np.asarray(tables["items"].dequantize()) @ tables["users"].dequantize()[16]
        np.testing.assert_allclose(
            scores[np.array(json.loads(items))], np.sort(scores)[:-6:-1], 1e-4
        )
    assert size_of(tmp_path / "80") < size_of(tmp_path / "20") / 50


def test_the_server_follows_every_kind_of_rollback(tmp_path, monkeypatch, capsys):
    example = runpy.run_path(str(SCRIPT))["serve"].__globals__
    example["ROWS"], best = 64, []

    def publish(step, deleted=(), restored=None):
        """Each step has a best item of its own."""
        best.append(len(best) + 1)
        ones = jnp.ones((64, 64))
        state = {
            "serving": example["quantized"]({"users": ones, "items": ones.at[best[-1]].set(2)})
        }
        for old in deleted:
            shutil.rmtree(tmp_path / str(old))
        if restored:
            tfl.restore_checkpoint(tmp_path, state, restored)
        tfl.save_checkpoint(tmp_path, step, state, incremental=True)

    # Step 25 is replaced, which shows at the next one.
    acts = [(10,), (30,), (20, [30]), (25, [20]), (25, [25]), (26,), (12, [], 10), (40,)]
    monkeypatch.setitem(example, "time", SimpleNamespace(sleep=lambda _: publish(*acts.pop(0))))
    example["serve"](tmp_path, 40)
    answers = re.findall(r"step (\d+):.*\[(\d+)", capsys.readouterr().out)
    expected = [(10, 1), (30, 2), (20, 3), (25, 4), (26, 6), (12, 7), (40, 8)]
    assert [(int(step), int(item)) for step, item in answers] == expected
