"""Writes a step's values: whole, or as the rows that differ from the step before."""

import contextlib
import itertools
import math
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..._arrays import aligned_empty
from . import _boxes as boxes
from . import _manifests as manifests
from . import _storage as storage
from ._boxes import Box, chunk_of, cut, shape_of, within
from ._checksums import digest, total, words_of
from ._folders import MANIFEST
from ._leaves import Held, plain
from ._manifests import Manifest, Saved
from ._processes import Team, in_threads
from ._reading import read_box
from ._storage import ARRAYS, PRINTS, StoredArray

_MOST_INCREMENTS = 16  # in a row, after which a step is written whole


class _Difference(NamedTuple):
    """How one shard differs from the step before."""

    is_changed: np.ndarray  # for each row
    prints: np.ndarray  # of the changed rows
    share: int  # of the checksum
    saved_share: int  # of the saved value's checksum, if its rows were compared directly


def chain_of(parent: Path | None) -> list[Manifest]:
    """The steps to build on, or none if one of them has lost so much as a byte."""
    with contextlib.suppress(*manifests.UNREADABLE):
        chain = manifests.load(parent).chain() if parent else []
        if all(x.facts["bytes"] == storage.size_of(x.folder) for x in chain):
            return chain
    return []


def write(
    folder: Path, facts: dict[str, Any], values: list[Held], chain: list[Manifest], team: Team
) -> None:
    """`facts` are those of the manifest that the state's structure gives."""
    # First, so that a save whose folder is cleared away meanwhile fails at its end.
    team.first(lambda: (folder / MANIFEST).parent.mkdir(parents=True))
    entries, whole = facts["entries"], {}
    for key, (entry, held) in enumerate(zip(entries, values, strict=True)):
        entry |= {"checksum": f"{0:016x}", "whole": True, "prints": held.has_prints, "changes": {}}
        if 0 in held.shape:
            continue
        old = chain[0].entries.get(entry["name"]) if chain else None
        kind = tuple(entry["shape"]), entry["dtype"], held.has_prints
        if old and held.shape and (old.shape, old.dtype, old.has_prints) == kind:
            entry |= _write_changes(folder, held, manifests.history(chain, entry["name"]), team)
        entry["whole"] |= len(chain) > _MOST_INCREMENTS
        if entry["whole"]:
            whole[str(key)] = held
    for name, checksum in _write_whole(folder, whole, team).items():
        entries[int(name)]["checksum"] = f"{checksum:016x}"
    needs = [] if all(x["whole"] for x in entries) else [int(x.path.name) for x in chain]
    parent = {"step": int(chain[0].path.name), "id": chain[0].facts["id"]} if chain else None

    def finish() -> None:
        storage.list_for_orbax(folder, list(whole))
        more = {"parent": parent, "needs": needs, "bytes": storage.size_of(folder)}
        (folder / MANIFEST).write_text(manifests.text_of(facts | more))

    team.first(finish)


def _write_whole(folder: Path, values: dict[str, Held], team: Team) -> dict[str, int]:
    """Returns the checksums."""

    def write_block(job: tuple[str, Box, Box]) -> tuple[str, int]:
        key, box, block = job
        held = values[key]
        shape, chunk, axes = held.shape, held.chunk, held.axes
        prints, share = digest(data := held.read(box, block), block, shape)
        if held.has_prints:
            layout = shape[:axes], chunk[:axes], block[:axes]
            storage.write_block(folder / PRINTS / key, *layout, prints)
        storage.write_block(folder / ARRAYS / key, shape, chunk, block, data)
        return key, share

    # Two shards may meet within a file, and hosts may not see each other's locks. So the blocks
    # that start in the middle of a file wait until all others are written.
    turns: list[list[tuple[str, Box, Box]]] = [[], []]
    for key, held in values.items():
        for box, block in held.blocks():
            turns[storage.place_of(block, held.chunk)[1] > 0].append((key, box, block))
    shares = defaultdict(list)
    for jobs in turns:
        for found in team.each(lambda: in_threads(write_block, jobs)):  # noqa: B023
            for key, share in found:
                shares[key].append(share)
    return {key: total(shares[key]) for key in values}


def _write_changes(folder: Path, held: Held, history: list[Saved], team: Team) -> dict[str, Any]:
    """Writes the changed rows, and returns the facts for the manifest: none if it gave up."""
    found: dict[Box, _Difference] = {}

    def compare() -> list[tuple[int, int, int]]:
        found.update({box: _difference(held, box, history) for box in held.shards})
        return [(int(np.count_nonzero(x.is_changed)), *x[2:]) for x in found.values()]

    try:
        counts, shares, saved_shares = zip(*itertools.chain(*team.each(compare)), strict=True)
    except manifests.UNREADABLE:
        return {}
    fraction = sum(counts) * math.prod(held.shard_shape[held.axes :]) / math.prod(held.shape)
    if fraction > 0.5 or not (held.has_prints or total(saved_shares) == history[0].checksum):
        return {}
    lists = team.each(lambda: [x for own in found.items() for x in _write_rows(folder, held, *own)])
    changes = {"from": f"{history[-1].checksum:016x}", "axes": held.axes, "fraction": fraction}
    changes["patches"] = [x for listed in lists for x in listed]
    # A step that is whole lists its changes too, for those who follow with `since`.
    is_whole = fraction + sum(x.changes["fraction"] for x in history[1:]) > 0.5
    return {"checksum": f"{total(shares):016x}", "whole": is_whole, "changes": changes}


def _difference(held: Held, box: Box, history: list[Saved]) -> _Difference:
    """Compares fingerprints. A row too short to have one is compared with the saved row itself."""
    plane, end = (PRINTS, held.axes) if held.has_prints else (ARRAYS, None)
    stored, rows = StoredArray(history[0], plane), box[: held.axes]
    is_changed = np.empty(shape_of(rows), bool)

    def compare(block: Box) -> tuple[np.ndarray, int]:
        data = held.read(box, block)
        prints, share = digest(data, block, held.shape)
        new, old = prints if held.has_prints else data, saved[within(slab[:end], block[:end])]
        differs = (words_of(new, 8) != words_of(plain(old), 8)).reshape(*prints.shape, -1)
        differs = differs.any(-1) if differs.shape[-1] > 1 else differs[..., 0]
        is_changed[within(rows, block[: held.axes])] = differs
        return prints[differs & held.has_prints], share

    # Each read of the saved values opens the patches that it meets, so one serves many blocks.
    grid = tuple(math.ceil(a / b) for a, b in zip(held.shape, held.chunk, strict=True))
    blocks = chunk_of(grid, held.axes, max(4 * boxes.BLOCK // math.prod(held.chunk[:end]), 1))
    results, saved_shares = [], []
    for slab in cut(box, tuple(a * b for a, b in zip(blocks, held.chunk, strict=True))):
        saved = aligned_empty(shape_of(slab[:end]), stored.dtype)
        saved_shares.append(read_box(history, plane, stored, slab[:end], saved))
        results += in_threads(compare, cut(slab, held.chunk))
    prints, shares = zip(*results, strict=True)
    return _Difference(is_changed, np.concatenate(prints), total(shares), total(saved_shares))


def _write_rows(folder: Path, held: Held, box: Box, found: _Difference) -> list[dict[str, Any]]:
    numbers = np.flatnonzero(found.is_changed)
    count = max(boxes.BLOCK // 8 // math.prod(shape_of(box[held.axes :])), 1)

    def write_run(run: slice) -> dict[str, Any]:
        rows = np.unravel_index(numbers[run], found.is_changed.shape)
        planes = {ARRAYS: plain(held.shards[box][rows])}
        planes |= {PRINTS: found.prints[run]} if held.has_prints else {}
        return storage.write_patch(folder, box, rows, planes)

    return in_threads(write_run, (slice(x, x + count) for x in range(0, len(numbers), count)))
