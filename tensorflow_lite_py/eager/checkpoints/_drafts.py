"""The folders that saves write in. Each has one owner, and is cleared away once that has gone.

Orbax gives all savers of a step one temporary folder, and its clean-up takes live ones too. Here a
folder's name says which process owns it. A lock on a bucket would be seen by one host alone.
"""

import contextlib
import hashlib
import os
import re
import secrets
import shutil
import socket
import time
from pathlib import Path

from ._folders import MANIFEST, SAVE, contents, folder_of, marker_text, names_in

_SILENT_SECONDS = 3600  # after which an owner that cannot be seen counts as gone
_OWNERLESS = re.compile(r"[0-9]+\.(orbax-checkpoint-tmp|deleting)")

in_use: set[Path] = set()  # by this process


def new_name(step: Path) -> Path:
    return step.with_name(f"{step.name}.save-{_machine()}-{os.getpid()}-{secrets.token_hex(4)}")


def clear_abandoned(root: Path) -> None:
    """What cannot be judged or deleted now is left for the next save."""
    with contextlib.suppress(OSError):
        for name in names_in(root):
            if SAVE.fullmatch(name) or _OWNERLESS.fullmatch(name):
                with contextlib.suppress(OSError):
                    _clear_if_abandoned(root / name)


def erase(folder: Path) -> None:
    """The manifest goes first, so that no part of a folder is ever taken for the whole."""
    (folder / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)  # another saver may be at it too


def _clear_if_abandoned(draft: Path) -> None:
    step = draft.with_suffix("")
    if draft.is_symlink() or folder_of(step) == draft or not _owner_has_gone(draft):
        return
    is_forsaken = marker_text(step) == "" and all(map(_owner_has_gone, _drafts_of(step)))
    marker = marker_text(step)  # read last, because an owner may have finished meanwhile
    if is_forsaken and marker == "":  # a saver stopped between making it and filling it
        step.unlink()
    if not marker or (marker != draft.name and folder_of(step).is_dir()):  # it names another
        erase(draft)


def _drafts_of(step: Path) -> list[Path]:
    return [step.with_name(x) for x in names_in(step.parent) if x.startswith(f"{step.name}.save-")]


def _owner_has_gone(draft: Path) -> bool:
    owner = SAVE.fullmatch(draft.name)
    if owner and owner["machine"] == _machine():
        if (pid := int(owner["pid"])) == os.getpid():
            return draft not in in_use
        if _has_ended(pid):
            return True
    return time.time() - _last_write(draft) > _SILENT_SECONDS


def _has_ended(pid: int) -> bool:
    try:
        if os.name == "posix":  # elsewhere, signal 0 is more than a question
            os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _last_write(folder: Path) -> float:
    # A bucket keeps no times for folders, so theirs count only if there is no file.
    times = (x.stat().st_mtime for x in contents(folder) if not x.is_dir())
    return max(times, default=folder.stat().st_mtime)


def _machine() -> str:
    """The same only for processes that see each other's ids, which containers do not."""
    facts = socket.gethostname()
    with contextlib.suppress(FileNotFoundError, PermissionError):
        facts += os.readlink("/proc/self/ns/pid")
        facts += Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.blake2b(facts.encode(), digest_size=6).hexdigest()
