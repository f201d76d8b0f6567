"""Gives a finished save its step's name, which only one saver can get, and deletes older steps.

Orbax's own commit is not exclusive, and its retention goes by a list that each saver keeps apart.
"""

import contextlib
import errno
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import jax

from . import _drafts as drafts
from ._folders import ROLLBACKS, SavedStep, contents, folder_of, has_manifest, names_in, steps_in
from ._processes import on_first_process

# Directories from which this process has restored an earlier step than the last, and not yet saved.
_ROLLED_BACK: set[Path] = set()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        # Steps that were committed, but whose save then raised. Its caller may try again.
        self.unreported: set[Path] = set()


_thread = _ThisThread()


@contextlib.contextmanager
def committing(path: Path, keep: int | None) -> Iterator[Path]:
    """A folder for all processes to write in. If the block succeeds, it becomes the step `path`."""
    draft = path.with_name(on_first_process(lambda: _begin(path).name))
    drafts.in_use.add(draft)
    try:
        yield draft
        on_first_process(lambda: _finish(draft, path, keep))
    finally:
        drafts.in_use.remove(draft)
        if jax.process_index() == 0:
            drafts.clear_abandoned(path.parent)


def note_return(path: Path) -> None:
    _thread.unreported.discard(path)


def note_restore(root: Path, is_last: bool) -> None:
    (_ROLLED_BACK.discard if is_last else _ROLLED_BACK.add)(root)


def _begin(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    drafts.clear_abandoned(path.parent)  # first, because this save may need the room
    if path.name in names_in(path.parent) and path not in _thread.unreported:
        raise _already_saved(path)
    return drafts.new_name(path)


def _finish(draft: Path, path: Path, keep: int | None) -> None:
    root, step = path.parent, _place_of(path)
    if step.rollbacks:
        (draft / f"{ROLLBACKS}{step.rollbacks}").touch()
    _flush(*contents(draft), draft)
    if not has_manifest(draft):
        raise FileNotFoundError(f"{draft} was deleted while it was being written. Save again.")
    if path in _thread.unreported:
        _withdraw(path)
        _thread.unreported.remove(path)
    _take_name(draft, path)
    _thread.unreported.add(path)
    _ROLLED_BACK.discard(root)
    _flush(root)  # before anything older is deleted
    if keep:
        # Later steps are another run's, or another saver's, so they neither count nor go.
        earlier = [x for x in reversed(steps_in(root)) if x.is_whole and x < step]
        for old in earlier[keep - 1 :]:
            _withdraw(root / str(old.number))


def _place_of(path: Path) -> SavedStep:
    number = int(path.name)
    last = max(steps_in(path.parent), default=SavedStep(0, 0, True))
    starts_anew = path.parent in _ROLLED_BACK and number < last.number
    return SavedStep(last.rollbacks + starts_anew, number, True)


def _take_name(draft: Path, path: Path) -> None:
    """Neither a rename nor an exclusive marker can replace a step that is there."""
    try:
        draft.rename(path)
    except FileNotFoundError:
        raise
    except OSError:  # the name is taken, or a flat bucket refuses, with any of several codes
        _mark(draft, path)


def _mark(draft: Path, path: Path) -> None:
    try:
        with path.open("x") as marker:
            marker.write(draft.name)
            marker.flush()
            os.fsync(marker.fileno())
    except OSError as error:
        # A bucket tells the loser only when the file is sent.
        if error.errno in (errno.EEXIST, errno.ESTALE):
            raise _already_saved(path) from None
        raise


def _withdraw(path: Path) -> None:
    """Takes a step's name from it at one stroke, so that a kill leaves no part of a step."""
    with contextlib.suppress(FileNotFoundError):  # another saver was quicker
        if (folder := folder_of(path)) != path:
            path.unlink()
            drafts.erase(folder)
        elif path.is_symlink():
            path.unlink()
        else:
            try:
                path.rename(drafts.new_name(path))  # and so it is cleared away
            except OSError:  # it was copied into a bucket
                drafts.erase(path)


def _flush(*paths: Path) -> None:
    """Orbax leaves its small files in the page cache, where a power cut would lose them."""
    for path in paths if os.name == "posix" else ():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # nothing here to flush
                raise
        finally:
            os.close(descriptor)


def _already_saved(path: Path) -> FileExistsError:
    return FileExistsError(
        f"Step {path.name} is already saved in {path.parent}. Use another step or directory, or "
        "delete that step. If this run did not save it, see whether a second copy is running."
    )
