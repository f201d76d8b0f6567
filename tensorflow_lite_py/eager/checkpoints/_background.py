"""Runs the saves that are not waited for, and sees that someone hears of each failure."""

import atexit
import concurrent.futures.thread
import contextlib
import gc
import io
import os
import threading
import traceback
from collections.abc import Callable
from pathlib import Path


class _Save(concurrent.futures.Future[None]):
    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        _unheard.pop(self, None)
        return error


_unheard: dict[_Save, Path] = {}  # saves whose outcome nobody has asked for
_has_failed = threading.Event()


def start(path: Path, *acts: Callable[[], None]) -> concurrent.futures.Future[None]:
    def run() -> None:
        try:
            for act in acts:
                act()
        except BaseException as error:
            error.add_note(f"So {path}, which was saved with wait=False, has failed.")
            save.set_exception(error)
        else:
            save.set_result(None)

    save = _Save()
    save.set_running_or_notify_cancel()
    threading.Thread(target=run, name="save_checkpoint").start()
    _unheard[save] = path
    return save


def wait(root: Path) -> None:
    concurrent.futures.wait([x for x, to in _unheard.copy().items() if to.parent == root])


def raise_any_failure() -> None:
    for save in list(_unheard):
        save.result()


def _wait_at_exit() -> None:
    while _unheard:
        try:
            raise_any_failure()
        except Exception:
            traceback.print_exc()
            _has_failed.set()


@atexit.register
def _exit_if_failed() -> None:
    """Only `os._exit` can still set the status. It would drop what open files have buffered."""
    if _has_failed.is_set():
        for file in [x for x in gc.get_objects() if issubclass(type(x), io.IOBase)]:
            with contextlib.suppress(Exception):
                file.flush()
        os._exit(1)


# Thread pools close before `atexit` runs, by this same hook, and a save needs them to the end.
threading._register_atexit(_wait_at_exit)  # type: ignore[attr-defined]
if os.name == "posix":
    os.register_at_fork(after_in_child=_unheard.clear)
