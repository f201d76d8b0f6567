"""No step whose save returned is lost: to another saver, a kill, a rollback or a failing machine.

SAVERS sets how many races and kills of each kind are run.
"""

import contextlib
import errno
import json
import os
import resource
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorflow_lite_py as tfl
from tensorflow_lite_py.eager.checkpoints import _drafts, _reading, _writing
from tests.distribute.two_processes import run_in_two_processes
from tests.eager.checkpoints.savers import flat_bucket, state_of

HERE = Path(__file__).parent


@pytest.fixture(params=["disk", "bucket"])
def store(request, monkeypatch):
    if request.param == "bucket":
        monkeypatch.setattr(os, "rename", flat_bucket(os.rename))
    return request.param


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    root, count = tmp_path_factory.mktemp("savers"), os.environ.get("SAVERS", "4")
    command = [sys.executable, "-m", "tests.eager.checkpoints.savers", root, count]
    return root, json.loads(subprocess.check_output(command, cwd=HERE.parents[2]))


def save(run, *steps, keep=None):
    for step in steps:
        tfl.save_checkpoint(run, step, state_of(step), keep=keep)


def assert_holds(run, step, saver=0):
    np.testing.assert_equal(tfl.restore_checkpoint(run, state_of(0), step), state_of(step, saver))


def assert_only(run, *steps):
    """Nothing else is there, but for the folder that each marker names."""
    named = [path.read_text() for step in steps if (path := run / str(step)).is_file()]
    assert sorted(os.listdir(run)) == sorted([*map(str, steps), *named])


def during_a_save(monkeypatch, event):
    """Runs `event` once, when the next save has written its files and not yet committed them."""
    write = _writing.write

    def interrupted(folder, *args):
        monkeypatch.setattr(_writing, "write", write)
        write(folder, *args)
        event(folder)

    monkeypatch.setattr(_writing, "write", interrupted)


def age(folder, seconds):
    for path in folder, *folder.rglob("*"):
        os.utime(path, (time.time() - seconds,) * 2)


def test_one_of_two_savers_of_a_step_wins(trials, store):
    root, outcomes = trials
    for trial, (winner,) in enumerate(winners := outcomes[store]["same"]):
        assert_holds(run := root / store / "same" / str(trial), 1, winner)
        assert_only(run, 1)
    print(f"{len(winners)} races, of which the second saver won {np.sum(winners)}")


def test_savers_of_two_steps_both_return_and_the_later_stays(trials, store):
    root, outcomes = trials
    for trial, winners in enumerate(outcomes[store]["different"]):
        assert sorted(winners) == [0, 1]
        run = root / store / "different" / str(trial)
        assert tfl.latest_checkpoint(run) == 2
        assert_holds(run, 2, saver=1)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_kill_loses_no_step_and_its_remains_are_cleared(trials, store):
    (root, outcomes), untidy = trials, 0
    for trial, returned in enumerate(outcomes[store]["killed"]):
        last = tfl.latest_checkpoint(run := root / store / "killed" / str(trial))
        assert last in (returned, returned + 1)
        assert_holds(run, last)
        untidy += len(os.listdir(run)) > 1 + (store == "bucket")
        save(run, last + 1, keep=1)
        assert_only(run, last + 1)
    print(f"{trial + 1} kills, of which {untidy} left something to clear")


def test_one_of_two_threads_wins(tmp_path, store):
    barrier = threading.Barrier(2, timeout=100)

    def wins(step, saver):
        barrier.wait()
        with contextlib.suppress(FileExistsError):
            tfl.save_checkpoint(tmp_path, step, state_of(step, saver), keep=1)
            return True
        return False

    with ThreadPoolExecutor(2) as pool:
        for step in range(4):
            (winner,) = np.flatnonzero(list(pool.map(wins, [step] * 2, (0, 1))))
            assert_holds(tmp_path, step, winner)
            assert_only(tmp_path, step)


def test_a_loser_cannot_replace_the_winner_by_trying_again(tmp_path, store, monkeypatch):
    during_a_save(monkeypatch, lambda _: save(tmp_path, 1))
    for _ in range(2):
        with pytest.raises(FileExistsError, match="already saved"):
            tfl.save_checkpoint(tmp_path, 1, state_of(1, saver=1))
    assert_holds(tmp_path, 1)
    assert_only(tmp_path, 1)


@pytest.mark.parametrize("machine", [_drafts._machine(), "ab"], ids=["here", "elsewhere"])
def test_a_live_saver_is_left_alone(tmp_path, store, monkeypatch, machine):
    def another_saves(_):
        with monkeypatch.context() as patch:
            patch.setattr(_drafts, "_machine", lambda: machine)
            patch.setattr(os, "getpid", os.getppid)
            save(tmp_path, 2, keep=1)

    during_a_save(monkeypatch, another_saves)
    save(tmp_path, 1, keep=1)
    assert_holds(tmp_path, 1), assert_holds(tmp_path, 2)


def test_remains_from_elsewhere_go_after_an_hour_and_nothing_else_does(
    tmp_path, store, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(_drafts, "_machine", lambda: "ab")
        save(tmp_path, 1)
    remains, mine = ["2.save-ab-7-00", "2.orbax-checkpoint-tmp", "0.deleting"], ["2.best", "logs"]
    for name in remains + mine:
        (tmp_path / name).mkdir(), (tmp_path / name / "file").touch()
    for step, seconds, left in (2, 3500, remains + mine), (3, 3700, mine):
        age(tmp_path, seconds)
        save(tmp_path, step)
        assert [name for name in remains + mine if (tmp_path / name).exists()] == left
    assert_holds(tmp_path, 1)


def test_a_save_that_was_cleared_away_raises(tmp_path, store, monkeypatch):
    save(tmp_path, 1)
    during_a_save(monkeypatch, lambda folder: shutil.rmtree(folder / "manifest"))
    with pytest.raises(FileNotFoundError, match="Save again"):
        save(tmp_path, 2, keep=1)
    assert_only(tmp_path, 1)


def test_an_empty_marker_goes_only_when_its_saver_has(tmp_path):
    (tmp_path / "1").touch()
    (live := tmp_path / "1.save-ab-7-00").mkdir(), (dead := tmp_path / "1.save-ab-8-00").mkdir()
    age(dead, 3700)
    with pytest.raises(FileExistsError):
        save(tmp_path, 1)
    assert (tfl.latest_checkpoint(tmp_path), live.exists(), dead.exists()) == (None, True, False)
    age(live, 3700)
    save(tmp_path, 1)
    assert_only(tmp_path, 1)


def test_a_damaged_marker_costs_no_files(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "rename", flat_bucket(os.rename))
    save(tmp_path, 1)
    name = (tmp_path / "1").read_text()
    (tmp_path / "1").write_text(name[:-1])
    with pytest.warns(UserWarning, match="Step 1"):
        assert tfl.latest_checkpoint(tmp_path) is None
    save(tmp_path, 2, keep=1)
    (tmp_path / "1").write_text(name)
    assert_holds(tmp_path, 1)


def test_keep_deletes_a_copied_step_and_not_the_target_of_a_link(tmp_path, store):
    shutil.copytree(HERE / "checkpoint_format_2", run := tmp_path / "run")
    shutil.copytree(run / "1", tmp_path / "best")
    (run / "2").symlink_to(tmp_path / "best")
    save(run, 3, keep=1)
    assert_only(run, 3)
    assert (tmp_path / "best/manifest/metadata").exists()


def test_keep_spares_a_new_run_and_the_later_steps_of_an_old_one(tmp_path, store):
    save(tmp_path, 100, 200, 1, 2, 3, keep=2)
    assert_only(tmp_path, 2, 3, 100, 200)


def test_a_run_that_was_rolled_back_goes_on_from_its_own_steps(tmp_path, store):
    save(tmp_path, 10, 20, 30)
    assert_holds(tmp_path, 10)
    save(tmp_path, 11, keep=4)
    assert tfl.latest_checkpoint(tmp_path) == 11
    assert tfl.restore_checkpoint(tmp_path, state_of(0))["step"] == 11
    save(tmp_path, 12, 13, 14, keep=3)
    assert_only(tmp_path, 12, 13, 14)
    assert_holds(tmp_path, 12)  # and once more
    save(tmp_path, 5, keep=1)
    assert_only(tmp_path, 5)


def test_a_look_at_an_earlier_step_is_no_rollback(tmp_path):
    save(tmp_path, 10, 20)
    assert_holds(tmp_path, 10)
    save(tmp_path, 30, 15, keep=2)
    assert_only(tmp_path, 15, 20, 30)
    assert tfl.latest_checkpoint(tmp_path) == 30


def test_the_sample_of_a_bucket_after_a_rollback_still_opens():
    assert tfl.latest_checkpoint(run := HERE / "checkpoint_in_a_bucket") == 2
    assert [tfl.restore_checkpoint(run, 0, step) for step in (None, 3)] == [2, 3]


def test_a_reader_is_not_misled_by_keep(tmp_path, store, monkeypatch):
    save(tmp_path, 1)
    listdir, read = os.listdir, _reading.read

    def outdated(path):
        monkeypatch.setattr(os, "listdir", listdir)
        names = listdir(path)
        save(tmp_path, 2, keep=1)
        return names

    monkeypatch.setattr(os, "listdir", outdated)
    assert tfl.latest_checkpoint(tmp_path) == 2
    monkeypatch.setattr(_reading, "read", lambda *args: save(tmp_path, 3, keep=1) or read(*args))
    with pytest.raises(FileNotFoundError, match="deleted while it was being read"):
        tfl.restore_checkpoint(tmp_path, state_of(0))


def test_a_step_is_on_the_disk_before_an_older_one_goes(tmp_path, monkeypatch):
    save(tmp_path, 1)
    flushed = set()

    def fsync(descriptor):
        assert (tmp_path / "1").exists()
        flushed.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    save(tmp_path, 2, keep=1)
    assert flushed == {path.stat().st_ino for path in [tmp_path, *tmp_path.rglob("*")]}


@contextlib.contextmanager
def limited(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def test_a_save_with_no_room_says_so_and_leaves_nothing(tmp_path, store):
    save(tmp_path, 1)
    with pytest.raises(OSError, match="too large"), limited(resource.RLIMIT_FSIZE, 100_000):
        save(tmp_path, 2, keep=1)
    assert_only(tmp_path, 1)
    save(tmp_path, 2, keep=1)
    assert_holds(tmp_path, 2)


@pytest.mark.parametrize("call", ["save", "restore", "latest"])
def test_too_many_open_files_are_no_damage(tmp_path, call):
    save(tmp_path, 1)
    assert_holds(tmp_path, 1)
    attempt = {
        "save": lambda: save(tmp_path, 2, keep=1) or assert_holds(tmp_path, 2),
        "restore": lambda: assert_holds(tmp_path, 1),
        "latest": lambda: np.testing.assert_equal(tfl.latest_checkpoint(tmp_path), 1),
    }[call]
    codes = []
    for spare in 0, 1, 2, 3, 4, 6, 8, 16, 32, 200:
        os.close(first_free := os.open(os.devnull, os.O_RDONLY))
        try:
            with limited(resource.RLIMIT_NOFILE, first_free + spare):
                attempt()
            break
        except OSError as error:
            codes.append(error.errno)
    assert set(codes) == {errno.EMFILE}
    assert len(codes) < 10


@pytest.mark.parametrize("code", [errno.ENOMEM, errno.EACCES, errno.EIO, errno.ENOSPC])
def test_the_systems_errors_are_no_damage(tmp_path, monkeypatch, code):
    save(tmp_path, 1)
    for cause in OSError(code, "No"), ValueError(f"Error reading file [os_error_code='{code}']"):

        def failing(*_, cause=cause):
            raise cause

        monkeypatch.setattr(_reading, "read", failing)
        with pytest.raises(OSError, match=os.strerror(code)):
            assert_holds(tmp_path, 1)


TOGETHER = """
import os, numpy as np, pytest, tensorflow_lite_py as tfl
from tests.eager.checkpoints.savers import flat_bucket

mesh = jax.make_mesh((2,), ("rows",))
table = lambda step: tfl.distribute.shard_table(np.arange(8) + step, mesh)
rename = os.rename
for run, os.rename in ("disk", rename), ("bucket", flat_bucket(rename)):
    for step in 1, 2:
        tfl.save_checkpoint(run, step, table(step), keep=1)
    with pytest.raises(FileExistsError):
        tfl.save_checkpoint(run, 2, table(0))
    assert tfl.restore_checkpoint(run, table(0)).sum() == 28 + 8 * 2

    def beaten(old, new, rename=os.rename):  # only process 0 sees it
        os.makedirs(f"{new}/another's")
        rename(old, new)

    os.rename = beaten
    with pytest.raises(FileExistsError):
        tfl.save_checkpoint(run, 3, table(3), keep=1)
"""


def test_the_processes_of_a_job_win_and_lose_together(tmp_path):
    run_in_two_processes(TOGETHER, tmp_path, devices_each=1)
    for run in tmp_path / "disk", tmp_path / "bucket":
        shutil.rmtree(run / "3")
        assert_only(run, 2)
        assert tfl.restore_checkpoint(run, np.zeros(8, np.int32)).tolist() == list(range(2, 10))
