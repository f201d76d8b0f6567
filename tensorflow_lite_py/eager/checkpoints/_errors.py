"""Tells a damaged checkpoint from a machine that cannot read just now."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

import jax

from ._commits import note_damage
from ._folders import step_at
from ._manifests import LaterFormatError
from ._processes import Team
from ._reading import last_sound_step

_SIGNS_OF_DAMAGE = errno.ENOENT, errno.ENOTDIR, errno.EISDIR
_NEVER_DAMAGE = MemoryError, ImportError, LaterFormatError, jax.errors.JaxRuntimeError


@contextlib.contextmanager
def reading(path: Path, team: Team) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, _NEVER_DAMAGE) or "can't start new thread" in str(error):
            raise
        quoted = re.search(r"os_error_code='(\d+)'", str(error))  # as TensorStore gives it
        code = int(quoted[1]) if quoted else getattr(error, "errno", None)
        if code and code not in _SIGNS_OF_DAMAGE:
            raise OSError(code, os.strerror(code), str(path)) from error
        if team.first(lambda: step_at(path)) is None:
            raise FileNotFoundError(
                f"{path} was deleted while it was being read, so nothing was restored. Restore a "
                "later step, and save with a larger keep."
            ) from error
        note_damage(path.parent)
        sound = team.first(lambda: last_sound_step(path.parent))
        advice = "No step there is whole" if sound is None else f"Step {sound} is whole"
        raise ValueError(
            f"{path} is damaged, or a step that it builds on is, so nothing was restored. "
            f"{advice}. The cause: {error}"
        ) from error
