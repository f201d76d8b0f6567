"""Brings a state from one step to a later one, by the rows that changed in between."""

import contextlib
import functools
import weakref
from collections import Counter
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import _manifests as manifests
from . import _storage as storage
from ._boxes import Box, all_of, box_at
from ._checksums import share_of
from ._entries import Entries, check_match
from ._folders import steps_in
from ._leaves import Held, built, is_key
from ._manifests import Manifest, Saved
from ._processes import Team, in_threads
from ._reading import Shares, checksum_of, checksum_of_files
from ._storage import ARRAYS, ChangedRows

Patches = dict[Box, list[ChangedRows]]  # for each shard

# Of the arrays that a restore gave, by `id`. JAX's never change, so `since` need not read them.
_checksums: dict[int, Any] = {}
_taken = jax.jit(jnp.copy, donate_argnums=0)  # so that a shard with no patch is donated too


def remember(array: Any, saved: Saved) -> None:
    is_new = isinstance(array, jax.Array) and id(array) not in _checksums
    if is_new and saved.version == manifests.FORMAT and array.shape == saved.shape:
        _checksums[id(array)] = saved.checksum
        weakref.finalize(array, _checksums.pop, id(array))


def changes(
    since: int, manifest: Manifest, values: Entries, partial: bool, team: Team
) -> dict[str, Patches]:
    """Checks that `values` are step `since`, and reads the patches that lead on to `manifest`.

    A value that the result does not name has to be read whole.
    """
    path = manifest.path.with_name(str(since))
    start, is_listed = team.first(lambda: _entries_at(path))
    if is_listed:
        check_match(start, values, path, partial)
    expected = {
        name: saved
        for name, saved in start.items()
        if name in values and saved.shape == np.shape(values[name]) and 0 not in saved.shape
    }
    held = {name: Held.of(values[name], with_replicas=True) for name in expected}
    steps = team.first(lambda: _way(since, manifest, expected))
    found = team.each(lambda: {n: _shares(values[n], held[n], x) for n, x in expected.items()})
    for name, saved in expected.items():
        if checksum_of([x[name] for x in found], saved.version) != saved.checksum:
            raise ValueError(
                f"state is not step {since} of {manifest.path.parent}: {name!r} differs, so "
                "nothing was restored. Give the step that it holds, or leave since out."
            )
    patches: dict[str, Patches] = {}

    def read(name: str) -> None:
        listed = functools.partial(storage.patches, steps[name], ARRAYS, dtype=held[name].dtype)
        is_changed = any(x.changes["patches"] for x in steps[name])  # in any process
        patches[name] = {box: list(listed(box)) for box in held[name].shards if is_changed}

    tables = [x for x in steps if np.ndim(values[x]) and not is_key(values[x])]
    with contextlib.suppress(*manifests.UNREADABLE):  # the last step may not need what is lost
        team.each(lambda: in_threads(read, tables))
        return patches
    return {}


def unshared(values: Entries) -> set[str]:
    """The names of those that can be written in place without changing or deleting another."""

    def addresses(value: Any) -> set[int]:
        if isinstance(value, jax.Array) and not is_key(value):
            return {x.data.unsafe_buffer_pointer() for x in value.addressable_shards}
        return {value.ctypes.data} if isinstance(value, np.ndarray) else set()

    found = {name: addresses(x) for name, x in values.items()}
    uses = Counter(x for own in found.values() for x in own)
    return {name for name, own in found.items() if all(uses[x] == 1 for x in own)}


def patched(value: Any, patches: Patches, donate: bool) -> Any:
    if not patches:
        return value
    if donate and isinstance(value, jax.Array):
        own = [(x.data, patches[box_at(x.index, value.shape)]) for x in value.addressable_shards]
        shards = in_threads(lambda x: _patched_in_place(*x), own)
        if len(value.sharding.device_set) == 1:  # which may not be committed to its device
            return shards[0]
        new = jax.make_array_from_single_device_arrays(value.shape, value.sharding, shards)
        value.delete()  # JAX does not know that its shards have gone, and would crash on them
        return new
    if donate and value.flags.writeable:
        storage.apply(patches[all_of(value.shape)], value)
        return value
    held = Held.of(value, with_replicas=True)

    def fill(box: Box, out: np.ndarray) -> None:
        held.copy_shard(box, out)
        storage.apply(patches[box], out)

    return built(value, held.shape, held.dtype, fill)


def _entries_at(path: Path) -> tuple[dict[str, Saved], bool]:
    """What is known of a step, and whether that is all. If it is gone, the next one knows some."""
    with contextlib.suppress(*manifests.UNREADABLE):
        entries = manifests.load(path).entries
        for name in [name for name, x in entries.items() if x.checksum is None]:  # in format 1
            entries[name] = entries[name]._replace(checksum=checksum_of_files(entries[name]))
        return entries, True
    for step in (x.number for x in steps_in(path.parent) if x.number > int(path.name)):
        with contextlib.suppress(*manifests.UNREADABLE):
            later = manifests.load(path.with_name(str(step)))
            if (parent := later.facts["parent"]) and parent["step"] == int(path.name):
                known = {name: x for name, x in later.entries.items() if x.changes}
                return {name: x._replace(checksum=x.origin) for name, x in known.items()}, False
    return {}, False


def _way(since: int, manifest: Manifest, start: dict[str, Saved]) -> dict[str, list[Saved]]:
    """The steps whose patches lead on from `since`, for each value of which few rows changed."""
    if since == int(manifest.path.name):
        return {name: [] for name in start}
    steps = {}
    with contextlib.suppress(*manifests.UNREADABLE):  # `keep` may have deleted a link
        links = [manifest]
        while (parent := links[0].facts["parent"]) and parent["step"] > since:
            links.insert(0, links[0].parent())
        for name, saved in start.items():
            way = [x for link in links if (x := link.entries.get(name)) and x.changes]
            is_unbroken = len(way) == len(links) and way[0].origin == saved.checksum
            if is_unbroken and sum(x.changes["fraction"] for x in way) <= 0.5:
                steps[name] = way
    return steps


def _shares(value: Any, held: Held, saved: Saved) -> Shares:
    if id(value) in _checksums and saved.version == manifests.FORMAT:
        return {((), _checksums[id(value)])}

    def share(job: tuple[Box, Box]) -> tuple[Box, int]:
        return job[1], share_of(held.read(*job), job[1], held.shape, saved)

    return set(in_threads(share, held.blocks()))


def _patched_in_place(shard: jax.Array, patches: list[ChangedRows]) -> jax.Array:
    with jax.set_mesh(None), jax.enable_x64(True):  # alike, in whichever thread this runs
        shard = _taken(shard)
        for rows, columns, values in patches:
            # The last row is repeated up to a power of two, so that little is compiled.
            picks = np.minimum(np.arange(1 << len(values).bit_length()), len(values) - 1)
            padded = jax.device_put(([x[picks] for x in rows], values[picks]))
            shard = _set(shard, *padded, tuple((x.start, x.stop) for x in columns))
    return shard


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _set(array: Any, rows: Any, values: Any, bounds: tuple[tuple[int, int], ...]) -> Any:
    dtype = array.dtype
    # XLA would widen these, and so alter NaNs.
    if jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits in (8, 16):
        array, values = (x.view(f"u{dtype.itemsize}") for x in (array, values))
    return array.at[*rows, *(slice(*x) for x in bounds)].set(values).view(dtype)
