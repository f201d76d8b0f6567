import argparse
import gzip
import importlib
import os
import re
from pathlib import Path

import numpy as np
import pytest

HEADER = "userId,movieId,rating,timestamp"
# Each of three users likes ten movies, at times that run backwards, and dislikes one.
ROWS = [f"{user},{movie + user},4.5,{100 - movie}" for user in (1, 2, 10) for movie in range(10)]
ROWS += ["1,99,2,0"]
BARE = "\n".join(ROWS)
CLEAN = f"{HEADER}\n{BARE}"
SEMICOLONS = CLEAN.replace(",", ";")


@pytest.fixture
def load_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    ratings, parser = importlib.import_module("ratings"), argparse.ArgumentParser()
    ratings.add_flags(parser)
    return lambda path, *flags: ratings.load(parser.parse_args(["--ratings", str(path), *flags]))


@pytest.fixture
def load(load_path, tmp_path):
    def load(text, flags="", encoding="utf-8"):
        (tmp_path / "ratings.csv").write_text(text, encoding)
        return load_path(tmp_path / "ratings.csv", *flags.split())

    return load


def dated(write):
    return re.sub(r",(\d+)$", lambda time: f",{write(int(time[1]))}", CLEAN, flags=re.M)


def assert_latest_are_held_out(likes):
    assert (likes.users, likes.items, len(likes.train)) == (3, 19, 24)
    np.testing.assert_array_equal(likes.held_out, [[0, 1], [0, 0], [1, 2], [1, 1], [2, 10], [2, 9]])


DAY_FIRST = dated(lambda time: f"{time % 10 + 1:02}/{time // 10 + 1:02}/2024")
READABLE = {
    "clean": (CLEAN, ""),
    "from Windows": ("\ufeff\n" + CLEAN.replace("\n", "\r\n") + "\r\n,,,\r\n\r\n", ""),
    "spaces": (CLEAN.replace(",", " , "), ""),
    "only spaces": (CLEAN.replace(",", " "), ""),
    "lined up": (" " + CLEAN.replace(",", "   ").replace("\n", " \n  "), ""),
    "spaces and no header": (BARE.replace(",", " "), "--no-header"),
    "anonymous": (f"{CLEAN}\nNA,50,5,1\n\\N,51,NA,NA\n1,null,5,1", ""),
    "anonymous by flag": (f"{CLEAN}\n0,50,5,1".replace("\n10,", "\nNULL,"), "--missing 0"),
    "tabs": (CLEAN.replace(",", "\t"), ""),
    "tabs by flag": (CLEAN.replace(",", "\t"), r"--sep \t"),
    "semicolons": (SEMICOLONS, ""),
    "decimal commas": (SEMICOLONS.replace(".", ","), ""),
    "thousands": (SEMICOLONS.replace("4.5", "1.234"), "--decimal , --min-rating 1000"),
    "another case": (f"USERID,Movie ID,Rating,time_stamp\n{BARE}", ""),
    "another name": (CLEAN.replace(",", "::").replace("userId", "who"), "--user-column who"),
    "a title": (f"Ratings, 2024\n{CLEAN}", "--skip-lines 1"),
    "u.data": (BARE.replace(",", "\t"), "--no-header"),
    "ratings.dat": (BARE.replace(",", "::"), "--no-header"),
    "by number": (
        "\n".join(f"x,{row}" for row in ROWS),
        "--no-header --user-column 2 --item-column 3 --rating-column 4 --time-column 5",
    ),
    "ISO dates": (dated(lambda time: f"{1900 + time}-01-31"), ""),
    "other dates": (DAY_FIRST, "--date-format %d/%m/%Y"),
    "no rating": (CLEAN.removesuffix("\n1,99,2,0").replace("rating", "x"), "--no-rating"),
    "twice over": ("\n".join([HEADER, *ROWS[::-1], *ROWS]), ""),
}


@pytest.mark.parametrize("form", READABLE)
def test_each_users_latest_fifth_is_held_out(load, form):
    assert_latest_are_held_out(load(*READABLE[form]))


def test_rows_that_are_left_out_are_counted(load, capsys):
    load(f"{CLEAN}\nNA,50,5,1\nNA,51,5,1")
    assert "Left out 2 of 33 rows, whose user is unknown: ['NA']" in capsys.readouterr().err


def test_a_compressed_file_and_a_pipe(load_path, tmp_path):
    (tmp_path / "ratings.csv.gz").write_bytes(gzip.compress(SEMICOLONS.encode()))
    assert_latest_are_held_out(load_path(tmp_path / "ratings.csv.gz"))
    source, sink = os.pipe()
    with open(source):
        with open(sink, "w") as pipe:
            pipe.write(SEMICOLONS)
        assert_latest_are_held_out(load_path(f"/dev/fd/{source}"))


def test_with_no_time_a_random_fifth_is_held_out_whatever_the_order(load):
    pairs = [(user, item) for user in range(50) for item in range(10)]
    last_fm = "userID\tartistID\tweight\n" + "".join(f"{u}\t{i}\t13883\n" for u, i in pairs)
    goodbooks = "user_id,book_id\n" + "".join(f"{u},{i}\n" for u, i in pairs[::-1] * 2)
    likes = load(last_fm, "--item-column artistID --rating-column weight --no-time")
    again = load(goodbooks, "--item-column book_id --no-rating --no-time")
    np.testing.assert_array_equal(likes.held_out, again.held_out)
    assert sorted(map(tuple, [*likes.train, *likes.held_out])) == pairs
    assert set(np.bincount(likes.held_out[:, 0])) == {2}
    assert set(likes.held_out[:, 1]) == set(range(10))


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (CLEAN.replace("rating", "stars"), "", "no column 'rating'.*--rating-column.*--no-rating"),
        (CLEAN.replace("timestamp", "when"), "", "no column 'timestamp'.*--no-time"),
        (f"UserID,movieId,rating,USERID\n{BARE}", "", "user could be any of"),
        (BARE, "", "--no-header"),
        (CLEAN, "--no-header", "row 1 has 'rating' as its rating"),
        (CLEAN.replace(",", ":"), "", "--sep"),
        (CLEAN.replace(",99,", ",,").replace(",", " "), "--no-time", "row 31 has fewer fields"),
        (f"Ratings\n{CLEAN}", "", "--skip-lines"),
        (CLEAN.replace("99,2,", "99,two,"), "", "data row 31 has 'two' as its rating"),
        (CLEAN.replace("99,2,", "99,inf,"), "", "'inf' as its rating"),
        (CLEAN.replace("1,99", ",99"), "", "data row 31 has '' as its user.*--missing"),
        (CLEAN.replace("\n2,3,", '\n"2,3,').replace("\n2,5,", '\n2",5,'), "", "closing quote"),
        (CLEAN.replace(",2,0", ",2,2024-01-31"), "", "row 31 has '2024-01-31' as its time"),
        (DAY_FIRST, "", "--date-format"),
        (DAY_FIRST.replace("/", ""), "", "looks like a date.*--date-format"),
        (SEMICOLONS.replace("4.5", "1,234"), "", "'1,234'.*thousands.*--decimal"),
        (SEMICOLONS, "--decimal ,", "'4.5' as its rating"),
        (CLEAN.replace("4.5", "4,5"), "", "as many fields"),
        (CLEAN.replace("4.5", "3.5"), "", "--min-rating"),
        (CLEAN, "--no-time --date-format %Y", "does not go with"),
        (HEADER, "", "no rows"),
        ("", "", "Cannot read"),
    ],
    ids=lambda x: x[-20:],
)
def test_a_bad_file_names_the_cause(load, text, flags, message):
    with pytest.raises(SystemExit, match=message):
        load(text, flags)


def test_another_encoding(load):
    with pytest.raises(SystemExit, match="--encoding"):
        load(CLEAN, encoding="utf-16")
    assert_latest_are_held_out(load(CLEAN, "--encoding utf-16", encoding="utf-16"))
