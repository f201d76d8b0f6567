"""Saves and restores state by name. docs/eager-checkpoints.md gives the format."""

import json
from typing import Any

import jax
import numpy as np

from ..._arrays import PyTree
from .._names import path_name
from ..variables import _tracing
from ..variables._access import peek
from ..variables._cell import locked
from ..variables._variable import assign_all, cell_of, cells_of, is_variable
from . import _commits as commits
from . import _errors as errors
from . import _folders as folders
from . import _storage as storage
from ._checksums import checksums
from ._entries import (
    Entries,
    Saved,
    check_match,
    check_same_training,
    description,
    entries_of,
    holds_variables,
    trained_by,
)
from ._folders import MANIFEST, Directory
from ._leaves import check_savable, like, savable
from ._processes import on_first_process

_FORMATS = 1, 2


def save_checkpoint(
    directory: Directory, step: int, state: PyTree, *, keep: int | None = None
) -> None:
    """Writes `state` to `directory/<step>`, whole or not at all. Every process must call it.

    Args:
        directory: made if need be. All processes must see the same one.
        step: a number that is not yet saved there. Of two savers of one step, one raises
            `FileExistsError`.
        state: a pytree of arrays, numbers, Variables, Optimizers, StreamingMetrics and
            VariableStores. Each value is named by its path in the tree.
        keep: once this step is whole, delete all that come before it but the last `keep - 1`.
            By default none is deleted.

    >>> tfl.save_checkpoint("run", 7, {"weights": jnp.ones(2)})
    """
    storage.orbax()
    path, entries = folders.step_path(directory, step), entries_of(state)
    keep = None if keep is None else folders.as_count(keep, "keep", least=1)
    for name, leaf in entries.items():
        check_savable(name, leaf)
    # Ctrl-C waits too: Orbax's threads would go on writing, under the next save.
    with locked(cells_of(filter(is_variable, entries.values()))), _tracing.under(_tracing.EAGER):
        values = [peek(cell_of(x)) if is_variable(x) else x for x in entries.values()]
        arrays = {str(i): savable(x) for i, x in enumerate(values) if np.size(x)}
        with commits.committing(path, keep) as draft, errors.writing(path):
            storage.write(draft, _manifest(state, entries, arrays), arrays)
    commits.note_return(path)


def restore_checkpoint(
    directory: Directory, state: PyTree, step: int | None = None, *, partial: bool = False
) -> PyTree:
    """Reads a checkpoint into `state`, which says what to expect and where to put it.

    The device count may differ from the saving run's. Damage, or any mismatch of names, shapes or
    dtypes, raises a `ValueError` before anything is changed.

    Args:
        directory: as given to `save_checkpoint`.
        state: a tree like the one that was saved.
        step: the last checkpoint by default.
        partial: let the checkpoint hold more names than `state`, and let a table in `state` be
            taller than the saved one. Its further rows keep their values. Saved rows keep their
            numbers, so go on giving `hash_ids` and `interleave_ids` the `rows` that they had.

    Returns:
        `state` with its arrays and numbers replaced, each sharded like the leaf it replaces, which
        may be a `jax.ShapeDtypeStruct`. Variables, and the objects that hold them, are assigned.
        A `ShapeDtypeStruct` of a dtype that JAX would cut to 32 bits becomes a NumPy array.

    >>> tfl.save_checkpoint("run", 7, {"weights": jnp.ones(2)})
    >>> tfl.restore_checkpoint("run", {"weights": jnp.zeros(2)})["weights"].tolist()
    [1.0, 1.0]
    """
    storage.orbax()
    entries = entries_of(state)
    step = None if step is None else folders.as_count(step, "step", least=0)
    number, is_last = on_first_process(lambda: _find(directory, step))
    folder = folders.folder_of(path := folders.step_path(directory, number))
    with errors.reading(path):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version, trains = manifest["format"], dict(manifest.get("trains", {}))
    if version not in _FORMATS:
        raise ValueError(
            f"{path} has checkpoint format {version}, and this version reads up to format "
            f"{_FORMATS[-1]}. Upgrade tensorflow_lite_py."
        )
    with errors.reading(path):
        saved = {x["name"]: Saved.of(i, x, version) for i, x in enumerate(manifest["entries"])}
    check_match(saved, entries, path, partial)
    check_same_training(trains, trained_by(state, entries))
    with _tracing.under(_tracing.EAGER):
        with errors.reading(path):
            arrays = storage.read(folder, saved, entries)
        values = {
            name: like(leaf, arrays.get(name), saved[name].shape) for name, leaf in entries.items()
        }
        variables = {name: x for name, x in entries.items() if is_variable(x)}
        assign_all(list(variables.values()), [values[name] for name in variables])
    commits.note_restore(path.parent, is_last)
    return jax.tree.map_with_path(
        lambda path, leaf: leaf if holds_variables(leaf) else values[path_name(path)],
        state,
        is_leaf=is_variable,
    )


def _manifest(state: PyTree, entries: Entries, arrays: Entries) -> dict[str, Any]:
    sums = dict(zip(arrays, checksums(list(arrays.values())), strict=True))
    described = [
        {"name": name, **description(x), "checksum": f"{sums.get(str(i), 0):016x}"}
        for i, (name, x) in enumerate(entries.items())
    ]
    return {"format": _FORMATS[-1], "entries": described, "trains": trained_by(state, entries)}


def _find(directory: Directory, step: int | None) -> tuple[int, bool]:
    """The step to restore, and whether it is the last."""
    numbers = [x.number for x in folders.steps_in(folders.local_path(directory))]
    if numbers and step in (None, numbers[-1]):
        return numbers[-1], True
    if step in numbers:
        return step, False
    which = "checkpoint" if step is None else f"checkpoint of step {step}"
    raise FileNotFoundError(f"{directory} holds no whole {which}. See tfl.latest_checkpoint.")
