"""Gives a finished save its step's name, which only one saver can get, and deletes older steps.

Orbax's own commit is not exclusive, and its retention goes by a list that each saver keeps apart.
"""

import contextlib
import errno
import os
import threading
from collections.abc import Callable
from pathlib import Path

import jax

from . import _drafts as drafts
from . import _manifests as manifests
from ._folders import ROLLBACKS, SavedStep, contents, folder_of, has_manifest, names_in, steps_in
from ._processes import Team, in_threads
from ._storage import flush

# Until this process next saves in a directory: the step that it restored, if that was not the last,
# and whether it has met damage.
_ROLLED_BACK: dict[Path, int] = {}
_DAMAGED: set[Path] = set()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        # Steps that were committed, but whose save then raised. Its caller may try again.
        self.unreported: set[Path] = set()


_thread = _ThisThread()


class Commit:
    """One save's way to the step `path`. Another thread may finish what the caller's begins."""

    def __init__(self, path: Path, keep: int | None, team: Team) -> None:
        self._path, self._keep, self._team, self._unreported = path, keep, team, _thread.unreported
        self._draft = path.with_name(team.first(self._begin))

    def run(self, write: Callable[[Path], None]) -> None:
        """All processes write in one folder. If they succeed, it becomes the step."""
        drafts.in_use.add(self._draft)
        try:
            write(self._draft)
            self._team.first(self._finish)
        finally:
            drafts.in_use.remove(self._draft)
            if jax.process_index() == 0:
                drafts.clear_abandoned(self._path.parent)

    def parent(self) -> Path | None:
        """The step to build on. Those that a rollback left behind may be damaged, or deleted."""
        root, before = self._path.parent, int(self._path.name) - 1
        highest = min(before, _ROLLED_BACK.get(root, before))
        earlier = [x.number for x in steps_in(root) if x.is_whole and x.number <= highest]
        return root / str(earlier[-1]) if earlier and root not in _DAMAGED else None

    def note_return(self) -> None:
        self._unreported.discard(self._path)

    def _begin(self) -> str:
        path = self._path
        path.parent.mkdir(parents=True, exist_ok=True)
        drafts.clear_abandoned(path.parent)  # first, because this save may need the room
        if path.name in names_in(path.parent) and path not in self._unreported:
            raise _already_saved(path)
        return drafts.new_name(path).name

    def _finish(self) -> None:
        path, draft = self._path, self._draft
        root, step = path.parent, _place_of(path)
        if step.rollbacks:
            (draft / f"{ROLLBACKS}{step.rollbacks}").touch()
        paths = [*contents(draft), draft]  # many at once share the disk's commits
        in_threads(lambda x: list(map(flush, paths[x::16])), range(16), idle=14)
        if not has_manifest(draft) or not _needs(draft) <= names_in(root):
            raise FileNotFoundError(
                f"{draft}, or a step that it builds on, was deleted while it was being written. "
                "Save again."
            )
        if path in self._unreported:
            _withdraw(path)
            self._unreported.remove(path)
        _take_name(draft, path)
        self._unreported.add(path)
        _ROLLED_BACK.pop(root, None)
        _DAMAGED.discard(root)
        flush(root)  # before anything older is deleted
        if self._keep:
            _delete_before(step, root, self._keep)


def note_restore(path: Path, is_last: bool) -> None:
    if is_last:
        _ROLLED_BACK.pop(path.parent, None)
    else:
        _ROLLED_BACK[path.parent] = int(path.name)


def note_damage(root: Path) -> None:
    _DAMAGED.add(root)


def _delete_before(step: SavedStep, root: Path, keep: int) -> None:
    """Later steps are another run's, or another saver's, so they neither count nor go."""
    steps = [x for x in reversed(steps_in(root)) if x.is_whole]
    if old := [x for x in steps if x < step][keep - 1 :]:
        needed = set().union(*(_needs(root / str(x.number)) for x in steps if x not in old))
        for name in (str(x.number) for x in old):  # the last first, so that a kill breaks no chain
            if name not in needed:
                _withdraw(root / name)


def _needs(path: Path) -> set[str]:
    with contextlib.suppress(*manifests.UNREADABLE):
        return set(map(str, manifests.load(path).needs))
    return set()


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


def _already_saved(path: Path) -> FileExistsError:
    return FileExistsError(
        f"Step {path.name} is already saved in {path.parent}. Use another step or directory, or "
        "delete that step. If this run did not save it, see whether a second copy is running."
    )
