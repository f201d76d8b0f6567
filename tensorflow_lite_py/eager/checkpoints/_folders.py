"""The folders of a run's checkpoints: naming, finding and deleting them."""

import operator
import os
import re
import shutil
import warnings
from pathlib import Path

Directory = str | os.PathLike[str]

MANIFEST = "manifest/metadata"
_DELETING = ".deleting"


def latest_checkpoint(directory: Directory) -> int | None:
    """Finds the last whole checkpoint.

    It warns if resuming from there would pass over a later, broken one, or over TensorFlow's.

    Args:
        directory: as given to `save_checkpoint`. It need not exist.

    Returns:
        The step, or None if there is none.

    >>> print(tfl.latest_checkpoint("new-run"))
    None
    """
    last = max(whole_steps(directory), default=None)
    if (begun := last_step(directory)) != last:
        warnings.warn(f"Step {begun} in {directory} has lost its {MANIFEST}.", stacklevel=2)
    elif last is None and any(local_path(directory).glob("*.data-*-of-*")):
        warnings.warn(
            f"{directory} holds TensorFlow checkpoints, which this library cannot read, so a run "
            "would start from step 0. Read them with tf.train.load_checkpoint instead.",
            stacklevel=2,
        )
    return last


def whole_steps(directory: Directory) -> list[int]:
    return _steps_with(MANIFEST, directory)


def last_step(directory: Directory) -> int | None:
    """The last step that a save finished, whatever has become of it since."""
    return max(
        [*_steps_with("manifest", directory), *_steps_with("arrays", directory)], default=None
    )


def step_path(directory: Directory, step: int) -> Path:
    return local_path(directory) / str(as_count(step, "step", least=0))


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
    return Path(name).absolute()


def delete_older(directory: Directory, step: int, keep: int) -> None:
    """Keeps the newest `keep` whole steps, and `step`. A folder loses its name before its files."""
    for old in sorted(whole_steps(directory))[:-keep]:
        if old != step and (path := step_path(directory, old)).is_dir():
            shutil.rmtree(path.with_suffix(_DELETING), ignore_errors=True)
            path.rename(path.with_suffix(_DELETING))
    for path in local_path(directory).glob(f"*{_DELETING}"):
        if path.stem.isdecimal():
            path.unlink() if path.is_symlink() else shutil.rmtree(path)


def _steps_with(item: str, directory: Directory) -> list[int]:
    # A save works in a folder with a suffix, and takes the step's name only when it is whole.
    root = local_path(directory)
    names = (path.relative_to(root).parts[0] for path in root.glob(f"*/{item}"))
    return [int(name) for name in names if name.isdecimal()]
