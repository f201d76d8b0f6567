import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(script, *flags, cwd):
    command = [sys.executable, EXAMPLES / script, *map(str, flags)]
    return subprocess.run(command, cwd=cwd, check=True, text=True, stdout=subprocess.PIPE).stdout


def test_movielens_beats_the_most_popular_items(tmp_path):
    last_line = run("recommender.py", cwd=tmp_path).splitlines()[-1]
    trained, popular = map(float, re.findall(r"0\.\d+", last_line))
    assert popular == 0.0446
    assert trained >= 0.058
    assert (tmp_path / "out/learning_curve.png").read_bytes().startswith(b"\x89PNG")


def test_the_flax_example_gives_the_same_weights(tmp_path):
    output = run("flax_one_line.py", "--rows", 5000, cwd=tmp_path)
    assert len(re.findall(r"1,024 of 5,000 +sparse", output)) == 2
    assert float(output.split()[-1]) < 1e-6


def test_the_crosses_score_the_same_with_and_without_the_line(tmp_path):
    plain, wrapped = re.findall(
        r"AUC (0\.\d+)", run("feature_crosses.py", "--bits", 18, cwd=tmp_path)
    )
    assert abs(float(plain) - float(wrapped)) < 2e-4 and float(wrapped) > 0.75
