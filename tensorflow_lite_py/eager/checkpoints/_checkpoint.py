"""Saves and restores state by name, through Orbax.

Format 2: `directory/<step>/` is an Orbax checkpoint of two items. `manifest` is JSON: the format's
number, each entry's name, shape, dtype and checksum, and the entries that optimizers train.
`arrays` maps an entry's position to its value. Format 1 has no checksums.
"""

import contextlib
import glob
import json
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._arrays import PyTree
from .._names import path_name
from ..variables import _tracing
from ..variables._access import peek
from ..variables._cell import locked
from ..variables._variable import assign_all, cell_of, cells_of, is_variable
from . import _folders as folders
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

_FORMATS = 1, 2

# Saves that raised, perhaps only after they were whole. Their caller cannot know, so may try again.
_INTERRUPTED: set[Path] = set()


def save_checkpoint(
    directory: Directory, step: int, state: PyTree, *, keep: int | None = None
) -> None:
    """Writes `state` to `directory/<step>`, whole or not at all. Every process must call it.

    Args:
        directory: made if need be. All processes must see the same one.
        step: a number that is not yet saved there.
        state: a pytree of arrays, numbers, Variables, Optimizers, StreamingMetrics and
            VariableStores. Each value is named by its path in the tree.
        keep: once this step is whole, delete all but the newest `keep`. By default none is deleted.

    >>> tfl.save_checkpoint("run", 7, {"weights": jnp.ones(2)})
    """
    ocp, path, entries = _orbax(), folders.step_path(directory, step), entries_of(state)
    keep = None if keep is None else folders.as_count(keep, "keep", least=1)
    if path.exists() and path not in _INTERRUPTED:
        raise FileExistsError(f"Step {step} is already saved in {directory}. Use a later step.")
    _INTERRUPTED.add(path)
    # Ctrl-C waits too: Orbax's threads would go on writing, under the next save.
    with locked(cells_of(filter(is_variable, entries.values()))), _tracing.under(_tracing.EAGER):
        _write(ocp, path, entries, trained_by(state, entries))
        if keep and jax.process_index() == 0:
            folders.delete_older(directory, int(path.name), keep)
    _INTERRUPTED.discard(path)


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
            taller than the saved one. Its further rows keep their values.

    Returns:
        `state` with its arrays and numbers replaced, each sharded like the leaf it replaces, which
        may be a `jax.ShapeDtypeStruct`. Variables, and the objects that hold them, are assigned.

    >>> tfl.save_checkpoint("run", 7, {"weights": jnp.ones(2)})
    >>> tfl.restore_checkpoint("run", {"weights": jnp.zeros(2)})["weights"].tolist()
    [1.0, 1.0]
    """
    ocp, entries = _orbax(), entries_of(state)
    path = _existing_path(directory, step)
    with _damage_named(path):
        manifest = json.loads((path / MANIFEST).read_bytes())
        version, trains = manifest["format"], dict(manifest.get("trains", {}))
    if version not in _FORMATS:
        raise ValueError(
            f"{path} has checkpoint format {version}, and this version reads up to format "
            f"{_FORMATS[-1]}. Upgrade tensorflow_lite_py."
        )
    with _damage_named(path):
        saved = {x["name"]: Saved.of(i, x, version) for i, x in enumerate(manifest["entries"])}
    check_match(saved, entries, path, partial)
    check_same_training(trains, trained_by(state, entries))
    with _tracing.under(_tracing.EAGER):
        with _damage_named(path):
            arrays = _read(ocp, path, saved, entries)
        values = {
            name: _like(leaf, arrays.get(name), saved[name].shape) for name, leaf in entries.items()
        }
        variables = {name: x for name, x in entries.items() if is_variable(x)}
        assign_all(list(variables.values()), [values[name] for name in variables])
    return jax.tree.map_with_path(
        lambda path, leaf: leaf if holds_variables(leaf) else values[path_name(path)],
        state,
        is_leaf=is_variable,
    )


def _write(ocp: ModuleType, path: Path, entries: Entries, trains: dict[str, str]) -> None:
    values = [peek(cell_of(x)) if is_variable(x) else x for x in entries.values()]
    arrays = {str(i): _savable(x) for i, x in enumerate(values) if np.size(x)}
    sums = dict(zip(arrays, checksums(list(arrays.values())), strict=True))
    described = [
        {"name": name, **description(x), "checksum": f"{sums.get(str(i), 0):016x}"}
        for i, (name, x) in enumerate(entries.items())
    ]
    manifest = {"format": _FORMATS[-1], "entries": described, "trains": trains}
    if (path / MANIFEST).is_file() and json.loads((path / MANIFEST).read_bytes()) == manifest:
        return  # the interrupted save was whole
    items = {"manifest": ocp.args.JsonSave(manifest)}
    if arrays:
        items["arrays"] = ocp.args.PyTreeSave(arrays)
    # Orbax finds the parts of its OCDBT database by a glob, in which it does not escape the path.
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=glob.escape(str(path)) == str(path))
    handlers = ocp.handlers.create_default_handler_registry(
        manifest=ocp.JsonCheckpointHandler(), arrays=handler
    )
    with ocp.Checkpointer(
        ocp.CompositeCheckpointHandler(handler_registry=handlers)
    ) as checkpointer:
        checkpointer.save(path, args=ocp.args.Composite(**items), force=True)


def _read(ocp: ModuleType, path: Path, saved: dict[str, Saved], entries: Entries) -> Entries:
    """The entries that are not empty. Orbax pads a table that has grown with zeros."""
    names = [name for name in entries if 0 not in saved[name].shape]
    wanted = {saved[name].key: _restore_args(ocp, entries[name], saved[name]) for name in names}
    if not wanted:
        return {}
    request = ocp.args.PyTreeRestore(
        dict.fromkeys(wanted, 0), restore_args=wanted, partial_restore=True
    )
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        found = checkpointer.restore(path, ocp.args.Composite(arrays=request))["arrays"]
    arrays = {name: found[saved[name].key] for name in names}
    checked = [name for name in names if saved[name].checksum is not None]
    for name, checksum in zip(checked, checksums([arrays[name] for name in checked]), strict=True):
        if checksum != saved[name].checksum:
            raise ValueError(f"{name!r} does not match its checksum")
    return arrays


@contextlib.contextmanager
def _damage_named(path: Path) -> Iterator[None]:
    try:
        yield
    except (MemoryError, PermissionError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:  # Orbax raises even plain Exceptions
        raise ValueError(
            f"{path} is damaged, so nothing was restored. Restore an earlier step, or another copy "
            f"of this one. The cause: {error!r}"
        ) from error


def _existing_path(directory: Directory, step: int | None) -> Path:
    step = folders.last_step(directory) if step is None else step
    if step is not None:
        path = folders.step_path(directory, step)
        if (path / "manifest").exists() or (path / "arrays").exists():
            return path
    which = "checkpoint" if step is None else f"checkpoint of step {step}"
    raise FileNotFoundError(f"{directory} holds no whole {which}. See tfl.latest_checkpoint.")


def _orbax() -> ModuleType:
    try:
        import orbax.checkpoint
    except ImportError as error:
        raise ImportError("Checkpoints need Orbax: pip install orbax-checkpoint.") from error
    return orbax.checkpoint


def _is_key(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _savable(value: Any) -> Any:
    value = jax.random.key_data(value) if _is_key(value) else value
    # Orbax takes an array of one process alone only from the host; process 0's is saved.
    is_global = isinstance(value, jax.Array) and len(value.sharding.device_set) > 1
    shared = is_global and (jax.process_count() == 1 or not value.is_fully_addressable)
    return value if shared else np.asarray(value)


def _sharding_of(leaf: object) -> jax.sharding.Sharding | None:
    """Where the restored value belongs, or None if that is not fixed."""
    if is_variable(leaf):
        cell = cell_of(leaf)
        if not cell.placement.stores_value:
            return None
        return cell.placement.sharding or (_sharding_of(cell.array) if cell.has_value else None)
    return getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None


def _restore_args(ocp: ModuleType, leaf: Any, saved: Saved) -> object:
    sharding = _sharding_of(leaf)
    if sharding is None or len(sharding.device_set) == 1:
        return ocp.RestoreArgs(restore_type=np.ndarray)
    if leaf.shape == saved.shape:
        return ocp.ArrayRestoreArgs(sharding=sharding)
    shape = jax.eval_shape(jax.random.key_data, leaf).shape if _is_key(leaf) else leaf.shape
    return ocp.ArrayRestoreArgs(sharding=sharding, global_shape=shape, strict=False)


def _like(leaf: Any, value: Any, saved_shape: tuple[int, ...]) -> Any:
    """What Orbax read, as the kind of thing that `leaf` is."""
    if isinstance(leaf, int | float):
        return np.asarray(value).item()
    if leaf.shape != saved_shape:
        value = _over_first_rows(leaf, value, saved_shape[0])
    elif value is None:  # Orbax stores no empty array
        value = np.zeros(leaf.shape, leaf.dtype)
    if isinstance(leaf, np.ndarray | np.generic):
        return np.asarray(value) if isinstance(leaf, np.ndarray) else leaf.dtype.type(value)
    value = jax.device_put(value, _sharding_of(leaf))
    return jax.random.wrap_key_data(value, dtype=leaf.dtype) if _is_key(leaf) else value


def _over_first_rows(leaf: Any, value: Any, count: int) -> Any:
    current = leaf.value if is_variable(leaf) else leaf
    current = jax.random.key_data(current) if _is_key(leaf) else current
    if value is None:
        return current
    if isinstance(value, np.ndarray):
        return np.concatenate([value, np.asarray(current)[count:]])
    is_saved = np.arange(len(value)).reshape(-1, *[1] * (value.ndim - 1)) < count
    return jax.jit(jnp.where, out_shardings=value.sharding)(is_saved, value, current)
