"""Tells a damaged checkpoint from a machine that cannot read or write just now."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

import jax

from ._folders import contents, folder_of, step_at

_SIGNS_OF_DAMAGE = errno.ENOENT, errno.ENOTDIR, errno.EISDIR
_NEVER_DAMAGE = MemoryError, ImportError, jax.errors.JaxRuntimeError


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _raise_if_of_the_system(error, path)
        raise


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _raise_if_of_the_system(error, path)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            contents(folder_of(path))  # Orbax takes a folder that it may not open for an empty one
        if step_at(path) is None:
            raise FileNotFoundError(
                f"{path} was deleted while it was being read, so nothing was restored. Restore a "
                "later step, and save with a larger keep."
            ) from error
        raise ValueError(
            f"{path} is damaged, so nothing was restored. Restore an earlier step, or another copy "
            f"of this one. The cause: {error!r}"
        ) from error


def _raise_if_of_the_system(error: Exception, path: Path) -> None:
    """Orbax wraps errors in plain Exceptions, and TensorStore gives the system's code as text."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, _NEVER_DAMAGE) or "can't start new thread" in str(cause):
            raise cause
        quoted = re.search(r"os_error_code='(\d+)'", str(cause))
        code = int(quoted[1]) if quoted else getattr(cause, "errno", None)
        if code and code not in _SIGNS_OF_DAMAGE:
            raise OSError(code, os.strerror(code), str(path)) from error
        cause = cause.__cause__
