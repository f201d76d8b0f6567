import argparse
import importlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
HEADER = "userId,movieId,rating,timestamp"
# Each of three users likes ten movies, at times that run backwards, and dislikes one.
ROWS = [f"{user},{movie + user},4.5,{100 - movie}" for user in (1, 2, 10) for movie in range(10)]
ROWS += ["1,99,2,0"]


def run(script, *flags, cwd):
    command = [sys.executable, EXAMPLES / script, *map(str, flags)]
    return subprocess.run(command, cwd=cwd, check=True, text=True, stdout=subprocess.PIPE).stdout


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    ratings = importlib.import_module("ratings")

    def load(text, *flags, encoding="utf-8"):
        path, parser = tmp_path / "ratings.csv", argparse.ArgumentParser()
        path.write_text(text, encoding)
        ratings.add_flags(parser)
        return ratings.load(parser.parse_args(["--ratings", str(path), *flags]))

    return load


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


CLEAN = "\n".join([HEADER, *ROWS])


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        (CLEAN, []),
        ("\ufeff" + CLEAN.replace("\n", "\r\n") + "\r\n,,,\r\n\r\n", []),
        (CLEAN.replace(",", " , "), []),
        (CLEAN.replace(",", "\t"), ["--sep", r"\t"]),
        (
            CLEAN.replace(",", "::").replace("userId", "who"),
            ["--sep", "::", "--user-column", "who"],
        ),
        (re.sub(r",(\d+)$", lambda m: f",{1900 + int(m[1])}-01-31", CLEAN, flags=re.M), []),
        ("\n".join([HEADER, *ROWS[::-1], *ROWS]), []),
    ],
)
def test_each_users_latest_fifth_is_held_out(load, text, flags):
    likes = load(text, *flags)
    assert (likes.users, likes.items, len(likes.train)) == (3, 19, 24)
    np.testing.assert_array_equal(likes.held_out, [[0, 1], [0, 0], [1, 2], [1, 1], [2, 10], [2, 9]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("rating", "stars"), "no column 'rating'.*--rating-column"),
        (CLEAN.replace(",", ";"), "--sep"),
        (CLEAN.replace("99,2,", "99,two,"), "'rating' has 'two' in data row 31"),
        (CLEAN.replace("99,2,", "99,inf,"), "'rating' has 'inf'"),
        (CLEAN.replace("1,99", ",99"), "'userId' has '' in data row 31"),
        (CLEAN.replace(",2,0", ",2,01/02/2024"), "'timestamp' has '01/02/2024'"),
        (CLEAN.replace("4.5", "4,5"), "as many fields"),
        (CLEAN.replace("4.5", "3.5"), "--min-rating"),
        ("", "Cannot read"),
    ],
)
def test_a_bad_file_names_the_cause(load, text, message):
    with pytest.raises(SystemExit, match=message):
        load(text)


def test_another_encoding(load):
    with pytest.raises(SystemExit, match="--encoding"):
        load(CLEAN, encoding="utf-16")
    assert load(CLEAN, "--encoding", "utf-16", encoding="utf-16").users == 3
