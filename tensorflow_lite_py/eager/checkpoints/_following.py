"""Brings a state from one step to a later one, by the rows that changed in between."""

import contextlib
import functools
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import _manifests as manifests
from . import _storage as storage
from ._boxes import Box, box_at
from ._checksums import share_of
from ._entries import Entries
from ._leaves import Held, is_key, joined
from ._manifests import Manifest, Saved
from ._processes import Team, in_threads
from ._reading import Shares, checksum_of
from ._storage import ARRAYS, ChangedRows

Patches = dict[Box, list[ChangedRows]]  # for each shard

# JAX's arrays never change, so one that a restore gave need not be read again to be known.
_checksums: dict[int, int] = {}
_taken = jax.jit(jnp.copy, donate_argnums=0)  # moves a buffer to a new array


def remember(array: Any, saved: Saved) -> None:
    is_new = isinstance(array, jax.Array) and id(array) not in _checksums
    if is_new and saved.version == manifests.FORMAT and array.shape == saved.shape:
        _checksums[id(array)] = saved.checksum
        weakref.finalize(array, _checksums.pop, id(array))


def changes_since(
    since: int, manifest: Manifest, values: Entries, team: Team
) -> dict[str, Patches]:
    """Checks that `values` are that step's. Any that the result lacks has to be read whole."""
    held = {name: Held.of(x, with_replicas=True) for name, x in values.items() if np.size(x)}
    steps, expected = team.first(lambda: _way(since, manifest, list(held)))
    expected = {name: x for name, x in expected.items() if x.shape == np.shape(values[name])}
    found = team.each(lambda: {n: _shares(values[n], held[n], x) for n, x in expected.items()})
    for name, saved in expected.items():
        if checksum_of([x[name] for x in found], saved.version) != saved.checksum:
            raise ValueError(
                f"state is not step {since} of {manifest.path.parent}: {name!r} differs, so "
                "nothing was restored. Give the step that it holds, or leave since out."
            )
    changes: dict[str, Patches] = {}

    def read(name: str) -> None:
        listed = functools.partial(storage.patches, steps[name], ARRAYS, dtype=held[name].dtype)
        is_changed = any(x.changes["patches"] for x in steps[name])  # in any process
        changes[name] = {box: list(listed(box)) for box in held[name].shards if is_changed}

    tables = [x for x in expected if x in steps and np.ndim(values[x]) and not is_key(values[x])]
    with contextlib.suppress(*manifests.UNREADABLE):  # the last step may not need what is lost
        team.each(lambda: in_threads(read, tables))
        return changes
    return {}


def patched(value: Any, patches: Patches, donate: bool) -> Any:
    if not patches:
        return value
    if donate and isinstance(value, jax.Array):
        own = [(x.data, patches[box_at(x.index, value.shape)]) for x in value.addressable_shards]
        shards = in_threads(lambda x: functools.reduce(_set_in_place, x[1], _taken(x[0])), own)
        if len(value.sharding.device_set) == 1:  # which may not be committed to its device
            return shards[0]
        new = jax.make_array_from_single_device_arrays(value.shape, value.sharding, shards)
        value.delete()  # JAX does not know that its shards have gone, and would crash on them
        return new
    held = Held.of(value, with_replicas=True)
    held = held if donate and value.flags.writeable else held.copy()
    for box, shard in held.shards.items():
        for patch in patches[box]:
            shard[*patch.rows, *patch.columns] = patch.values
    return joined(held.shards, held.shape, getattr(value, "sharding", None))


def _way(
    since: int, manifest: Manifest, names: list[str]
) -> tuple[dict[str, list[Saved]], dict[str, Saved]]:
    """For each value, the steps that lead on from `since`, and what it was there, if known."""
    steps, expected = {}, {}
    with contextlib.suppress(*manifests.UNREADABLE):  # `keep` may have deleted it
        start = manifests.load(manifest.path.with_name(str(since))).entries
        expected = {x: start[x] for x in names if x in start and start[x].version > 1}
    if since == int(manifest.path.name):
        return {name: [] for name in expected}, expected
    with contextlib.suppress(*manifests.UNREADABLE):
        links = [manifest]
        while (parent := links[0].facts["parent"]) and parent["step"] > since:
            links.insert(0, links[0].parent())
        for name in names if parent and parent["step"] == since else ():
            way = [link.entries.get(name) for link in links]
            known = [x for x in way if x and x.changes]
            if known == way and sum(x.changes["fraction"] for x in known) <= 0.5:
                steps[name] = known
                expected[name] = known[0]._replace(checksum=int(known[0].changes["from"], 16))
    return steps, expected


def _shares(value: Any, held: Held, saved: Saved) -> Shares:
    if id(value) in _checksums and saved.version == manifests.FORMAT:
        return {((), _checksums[id(value)])}

    def share(job: tuple[Box, Box]) -> tuple[Box, int]:
        return job[1], share_of(held.read(*job), job[1], held.shape, saved)

    return set(in_threads(share, held.blocks()))


def _set_in_place(array: jax.Array, patch: ChangedRows) -> jax.Array:
    """The last row is repeated up to a power of two, so that little is compiled."""
    picks = np.minimum(np.arange(1 << len(patch.values).bit_length()), len(patch.values) - 1)
    bounds = tuple((x.start, x.stop) for x in patch.columns)
    rows, values = [x[picks] for x in patch.rows], patch.values[picks]
    return _set(array, *jax.device_put((rows, values)), bounds)


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def _set(array: Any, rows: Any, values: Any, bounds: tuple[tuple[int, int], ...]) -> Any:
    dtype = array.dtype
    # XLA would widen these, and so alter NaNs.
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        array, values = (x.view(f"u{dtype.itemsize}") for x in (array, values))
    return array.at[*rows, *(slice(*x) for x in bounds)].set(values).view(dtype)
