"""Reads a value, block by block, into the one buffer that then holds it, and finds any damage."""

import contextlib
import errno
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..._arrays import aligned_empty
from ...stores._records import Records
from ..variables._variable import is_variable
from . import _manifests as manifests
from . import _storage as storage
from ._boxes import Box, all_of, cut, overlap, shape_of, within
from ._buffers import in_numpy
from ._checksums import share_of, total
from ._commits import note_damage
from ._entries import Entries
from ._folders import step_at, steps_in
from ._leaves import Held, built, plain
from ._manifests import LaterFormatError, Manifest, Saved
from ._processes import Team, in_threads
from ._storage import ARRAYS, StoredArray

Shares = set[tuple[Box, int]]  # of a checksum. A box that several processes hold counts once.

_SIGNS_OF_DAMAGE = errno.ENOENT, errno.ENOTDIR, errno.EISDIR
_NEVER_DAMAGE = MemoryError, ImportError, LaterFormatError, jax.errors.JaxRuntimeError


def read(manifest: Manifest, entries: Entries, team: Team) -> Entries:
    """The entries that are not empty. A table that has grown keeps its further rows."""
    names = [name for name in entries if 0 not in manifest.entries[name].shape]
    chain = team.first(manifest.chain) if names else []
    histories, arrays = {name: manifests.history(chain, name) for name in names}, {}

    def read_own(name: str) -> Shares:
        arrays[name], shares = _read_leaf(histories[name], entries[name])
        return shares

    found = team.each(lambda: {name: read_own(name) for name in names})
    for name, (first, *_) in histories.items():
        if first.checksum not in (None, checksum_of([x[name] for x in found], first.version)):
            raise ValueError(f"{name!r} in {first.folder} does not match its checksum")
    return arrays


def checksum_of(found: list[Shares], version: int) -> int:
    return total((share for _, share in set().union(*found)), version)


def read_box(
    history: list[Saved], plane: str, stored: StoredArray, box: Box, out: np.ndarray
) -> int:
    """Reads the last step's values. Returns their share of the checksum before any patch."""
    first, *later = history

    def read_block(block: Box) -> int:
        stored.read(block, values := out[within(box, block)])
        values = plain(values) if first.version != 2 else values
        return share_of(values, block, stored.shape, first) if plane == ARRAYS else 0

    shares = in_threads(read_block, cut(overlap(box, all_of(stored.shape)), stored.chunk))
    storage.apply(storage.patches(later, plane, box, stored.dtype), out)
    return total(shares, first.version)


@contextlib.contextmanager
def judging_errors(path: Path, team: Team) -> Iterator[None]:
    """Tells a damaged checkpoint from a machine that cannot read just now."""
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
        sound = team.first(lambda: _last_sound_step(path.parent))
        advice = "No step there is whole" if sound is None else f"Step {sound} is whole"
        raise ValueError(
            f"{path} is damaged, or a step that it builds on is, so nothing was restored. "
            f"{advice}. The cause: {error}"
        ) from error


def _last_sound_step(root: Path) -> int | None:
    """Reads the files, but holds only a few blocks at a time."""

    @functools.cache
    def is_sound(path: Path) -> bool:
        with contextlib.suppress(Exception):
            manifest = manifests.load(path)
            has_links = all(is_sound(x.path) for x in manifest.chain()[1:])
            return has_links and all(map(_has_sound_files, manifest.entries.values()))
        return False

    numbers = (step.number for step in reversed(steps_in(root)))
    return next((x for x in numbers if is_sound(root / str(x))), None)


def _has_sound_files(saved: Saved) -> bool:
    if not saved.is_whole:
        return all(storage.patch_bytes(saved, x[ARRAYS]) for x in saved.changes["patches"])
    return saved.checksum in (None, checksum_of_files(saved))


def checksum_of_files(saved: Saved) -> int:
    if 0 in saved.shape:
        return 0
    stored = StoredArray(saved, ARRAYS)

    def share(block: Box) -> int:
        out = aligned_empty(shape_of(block), stored.dtype)
        return read_box([saved], ARRAYS, stored, block, out)

    blocks = cut(all_of(stored.store.shape), stored.chunk)  # opening it checks all its metadata
    return total(in_threads(share, blocks), saved.version)


def _read_leaf(history: list[Saved], leaf: Any) -> tuple[Any, Shares]:
    stored, taller = StoredArray(history[0], ARRAYS), None
    shares: Shares = set()
    if np.shape(leaf) != history[0].shape:
        taller = Held.of(leaf := leaf.value if is_variable(leaf) else leaf, with_replicas=True)

    def fill(box: Box, out: np.ndarray) -> None:
        if taller:
            taller.copy_shard(box, out)
        shares.add((box, read_box(history, ARRAYS, stored, box, out)))

    if isinstance(leaf, Records):  # which may be far larger than memory
        for box in cut(all_of(stored.shape), tuple(2 * x for x in stored.chunk)):
            leaf[box[0]] = in_numpy(box, stored.dtype, fill)
        return leaf, shares
    return built(leaf, (taller or stored).shape, stored.dtype, fill), shares
