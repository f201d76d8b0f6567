"""Finds the steps in a run's directory, and puts them in order. It changes nothing."""

import operator
import os
import re
import stat
import warnings
from pathlib import Path
from typing import NamedTuple

from . import _background as background

Directory = str | os.PathLike[str]

MANIFEST = "manifest/metadata"
ROLLBACKS = "rollbacks-"
# Where a save writes, before it has the step's name.
SAVE = re.compile(r"[0-9]+\.save-(?P<machine>[0-9a-f]+)-(?P<pid>[0-9]{1,9})-[0-9a-f]+")


class SavedStep(NamedTuple):
    """Steps sort from the first to the last: those saved since a rollback follow all others."""

    rollbacks: int
    number: int
    is_whole: bool


def latest_checkpoint(directory: Directory) -> int | None:
    """Finds the last whole checkpoint.

    It waits for this process's saves to `directory`. It warns if resuming from there would pass
    over a later, broken one, or over TensorFlow's.

    Args:
        directory: as given to `save_checkpoint`. It need not exist.

    Returns:
        The step, or None if there is none.

    >>> print(tfl.latest_checkpoint("new-run"))
    None
    """
    background.wait(root := local_path(directory))
    steps = steps_in(root)
    if steps and not steps[-1].is_whole:
        warnings.warn(
            f"Step {steps[-1].number} in {directory} has lost its {MANIFEST}.", stacklevel=2
        )
    elif not steps and any(root.glob("*.data-*-of-*")):
        warnings.warn(
            f"{directory} holds TensorFlow checkpoints, which this library cannot read, so a run "
            "would start from step 0. Read them with tf.train.load_checkpoint instead.",
            stacklevel=2,
        )
    return next((step.number for step in reversed(steps) if step.is_whole), None)


def steps_in(root: Path) -> list[SavedStep]:
    """Every step that a save finished, whatever has become of it since."""
    while True:
        names = {name for name in names_in(root) if re.fullmatch("0|[1-9][0-9]*", name)}
        steps = sorted(filter(None, (step_at(root / name) for name in names)))
        if names <= names_in(root):  # or else a saver has just replaced one by a later step
            return steps


def step_at(path: Path) -> SavedStep | None:
    names = names_in(folder := folder_of(path))
    if folder == path and not names & {"manifest", "arrays"}:
        return None
    counts = (re.fullmatch(f"{ROLLBACKS}([0-9]+)", name) for name in names)
    rollbacks = max((int(count[1]) for count in counts if count), default=0)
    return SavedStep(rollbacks, int(path.name), has_manifest(folder))


def has_manifest(folder: Path) -> bool:
    return (folder / MANIFEST).name in names_in((folder / MANIFEST).parent)


def folder_of(path: Path) -> Path:
    """Where a step's files are: `path`, unless that is a marker file, which names their folder."""
    name = marker_text(path) or ""
    is_own = SAVE.fullmatch(name) and name.startswith(f"{path.name}.")
    return path.with_name(name) if is_own else path


def marker_text(path: Path) -> str | None:
    try:
        if stat.S_ISREG(path.stat().st_mode):
            with path.open(errors="replace") as file:
                return file.read(255)
    except (FileNotFoundError, NotADirectoryError):
        pass
    return None


def names_in(folder: Path) -> set[str]:
    # `glob` and `exists` would take a folder that cannot be read just now for an empty one.
    try:
        return set(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return set()


def contents(folder: Path) -> list[Path]:
    """Everything below `folder`. Unlike `rglob`, it raises if it cannot look."""
    with os.scandir(folder) as scan:
        found = [(Path(x), x.is_dir(follow_symlinks=False)) for x in scan]
    return [x for path, is_dir in found for x in [*(contents(path) if is_dir else []), path]]


def as_count(value: int, name: str, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}.") from None
    if number < least:
        raise ValueError(f"{name} must be {least} or more, got {number}.")
    return number


def local_path(directory: Directory) -> Path:
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", name := os.fspath(directory)):  # Path drops a slash
        raise ValueError(
            f"directory is a URL, {name!r}, but checkpoints need a file system. Mount the bucket, "
            f"or save to a local folder and copy it. For a folder of this name, write ./{name}."
        )
    return Path(name).resolve()
