"""A real server follows a real trainer, and each answer is that of one whole step."""

import json
import re
import subprocess
import sys
from pathlib import Path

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
