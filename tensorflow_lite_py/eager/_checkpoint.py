"""Saves and restores state by name, through Orbax.

Format 2: `directory/<step>/` is an Orbax checkpoint of two items. `manifest` is JSON: the format's
number, each entry's name, shape, dtype and checksum, and the entries that optimizers train.
`arrays` maps an entry's position to its value. Format 1 has no checksums.
"""

import contextlib
import glob
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from tensorflow_lite_py._arrays import PyTree, is_array
from tensorflow_lite_py.eager import _checkpoint_folders as folders
from tensorflow_lite_py.eager import _tracing
from tensorflow_lite_py.eager._checkpoint_folders import MANIFEST, Directory
from tensorflow_lite_py.eager._checksums import checksums
from tensorflow_lite_py.eager._frame import current_frame
from tensorflow_lite_py.eager._names import joined, path_name
from tensorflow_lite_py.eager._optimizer import Optimizer
from tensorflow_lite_py.eager._store import VariableStore
from tensorflow_lite_py.eager._streaming_metric import StreamingMetric
from tensorflow_lite_py.eager._variable import Variable, assign_all, is_variable, locked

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
    """
    ocp, path, entries = _orbax(), folders.step_path(directory, step), _entries(state)
    keep = None if keep is None else folders.as_count(keep, "keep", least=1)
    if path.exists() and path not in _INTERRUPTED:
        raise FileExistsError(f"Step {step} is already saved in {directory}. Use a later step.")
    _INTERRUPTED.add(path)
    # Ctrl-C waits too: Orbax's threads would go on writing, under the next save.
    with locked(filter(is_variable, entries.values())), _tracing.under(_tracing.EAGER):
        _write(ocp, path, entries, _trained(state, entries))
        if keep and jax.process_index() == 0:
            folders.delete_older(directory, int(path.name), keep)
    _INTERRUPTED.discard(path)


def restore_checkpoint(
    directory: Directory, state: PyTree, step: int | None = None, *, partial: bool = False
) -> PyTree:
    """Reads a checkpoint into `state`, which says what to expect and where to put it.

    Variables, and the objects that hold them, are assigned. Arrays and numbers are replaced in the
    returned tree, each sharded like the leaf it replaces, which may be a `jax.ShapeDtypeStruct`.
    The device count may differ from the saving run's. Damage, or any mismatch of names, shapes or
    dtypes, raises a `ValueError` before anything is changed.

    Args:
        directory: as given to `save_checkpoint`.
        state: a tree like the one that was saved.
        step: the last checkpoint by default.
        partial: let the checkpoint hold more names than `state`, and let a table in `state` be
            taller than the saved one. Its further rows keep their values.
    """
    ocp, entries = _orbax(), _entries(state)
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
        saved = {x["name"]: _Saved.of(i, x, version) for i, x in enumerate(manifest["entries"])}
    _check_match(saved, entries, path, partial)
    _check_same_training(trains, _trained(state, entries))
    with _tracing.under(_tracing.EAGER):
        with _damage_named(path):
            arrays = _read(ocp, path, saved, entries)
        values = {
            name: _like(leaf, arrays.get(name), saved[name].shape) for name, leaf in entries.items()
        }
        variables = {name: x for name, x in entries.items() if is_variable(x)}
        assign_all(list(variables.values()), [values[name] for name in variables])
    return jax.tree.map_with_path(
        lambda path, leaf: leaf if _holds_variables(leaf) else values[path_name(path)],
        state,
        is_leaf=is_variable,
    )


class _Saved(NamedTuple):
    key: str  # among Orbax's arrays
    shape: tuple[int, ...]
    dtype: str
    checksum: int | None

    @classmethod
    def of(cls, position: int, entry: dict[str, Any], version: int) -> "_Saved":
        checksum = int(entry["checksum"], 16) if version > 1 else None
        return cls(str(position), tuple(entry["shape"]), entry["dtype"], checksum)


def _write(ocp: Any, path: Path, entries: dict[str, Any], trains: dict[str, str]) -> None:
    values = [x._read(lend=True) if is_variable(x) else x for x in entries.values()]
    arrays = {str(i): _savable(x) for i, x in enumerate(values) if np.size(x)}
    sums = dict(zip(arrays, checksums(list(arrays.values())), strict=True))
    described = [
        {"name": name, **_description(x), "checksum": f"{sums.get(str(i), 0):016x}"}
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


def _read(
    ocp: Any, path: Path, saved: dict[str, _Saved], entries: dict[str, Any]
) -> dict[str, Any]:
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


def _holds_variables(leaf: Any) -> bool:
    return isinstance(leaf, Variable | Optimizer | StreamingMetric | VariableStore)


def _entries(state: PyTree) -> dict[str, Any]:
    """Every Variable, array and number in `state`, by name."""
    if current_frame() is not None or _tracing.surroundings().base is not _tracing.EAGER:
        raise RuntimeError("Checkpoints hold real values: call this outside tfl.function and jit.")
    found: list[tuple[str, Any]] = []
    for path, leaf in jax.tree.leaves_with_path(state, is_leaf=is_variable):
        name = path_name(path)
        if isinstance(leaf, Optimizer):
            found += [(joined(name, slot.name), slot) for slot in leaf.variables]
        elif isinstance(leaf, StreamingMetric):
            found += zip((joined(name, key) for key in leaf._keys), leaf.variables, strict=True)
        elif isinstance(leaf, VariableStore):
            found += [(joined(name, key), variable) for key, variable in leaf.variables.items()]
        elif is_variable(leaf) or is_array(leaf) or isinstance(leaf, int | float):
            found.append((name, leaf))
        else:
            raise TypeError(
                f"state{jax.tree_util.keystr(path)} is a {type(leaf).__name__}, which a checkpoint "
                "cannot hold. Pass its Variables or arrays, in a dict or another pytree."
            )
    if repeated := [name for name, count in Counter(n for n, _ in found).items() if count > 1]:
        raise ValueError(f"state holds two values under each of the names {repeated}. Rename one.")
    return dict(found)


def _trained(state: PyTree, entries: dict[str, Any]) -> dict[str, str]:
    """For each key of each optimizer's state, the entry that it belongs to."""
    names = {id(value): name for name, value in entries.items()}
    return {
        joined(path_name(path), key): names[id(variable)]
        for path, leaf in jax.tree.leaves_with_path(state, is_leaf=is_variable)
        if isinstance(leaf, Optimizer) and leaf._step
        for variable, key in leaf._step.keys.items()
        if id(variable) in names
    }


def _check_same_training(saved: dict[str, str], current: dict[str, str]) -> None:
    """Unnamed Variables are keyed by their order, so another order would swap their state."""
    for key in sorted(saved.keys() & current.keys()):
        if saved[key] != current[key]:
            raise ValueError(
                f"The optimizer state {key!r} was saved for {saved[key]!r}, but now belongs to "
                f"{current[key]!r}, so nothing was restored. Build the optimizer with its "
                "Variables in the saved order."
            )


def _description(leaf: Any) -> dict[str, Any]:
    leaf = np.asarray(leaf) if isinstance(leaf, int | float) else leaf
    return {"shape": list(leaf.shape), "dtype": str(leaf.dtype)}


def _check_match(
    saved: dict[str, _Saved], entries: dict[str, Any], path: Path, partial: bool
) -> None:
    problems = [f"{name!r} is not in the checkpoint" for name in entries if name not in saved]
    for name, old in saved.items():
        if name not in entries:
            problems += [] if partial else [f"{name!r} is in the checkpoint, but not in state"]
            continue
        new = _description(entries[name])
        shape = tuple(new["shape"])
        has_grown = partial and old.shape and shape[1:] == old.shape[1:] and shape > old.shape
        if new["dtype"] != old.dtype or not (shape == old.shape or has_grown):
            problems.append(
                f"{name!r} was saved as {old.dtype}{list(old.shape)}, "
                f"but is {new['dtype']}{new['shape']}"
            )
        elif has_grown and isinstance(entries[name], jax.ShapeDtypeStruct):
            problems.append(f"{name!r} has grown, but has no values for its further rows")
    if problems:
        raise ValueError(
            f"state does not match {path}, so nothing was restored:\n  "
            + "\n  ".join(problems)
            + "\nMake every Variable before restoring; for an Optimizer, call its build method. "
            "partial=True allows fewer names and taller tables."
        )


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _savable(value: Any) -> Any:
    value = jax.random.key_data(value) if _is_key(value) else value
    # Orbax takes an array of one process alone only from the host; process 0's is saved.
    is_global = isinstance(value, jax.Array) and len(value.sharding.device_set) > 1
    shared = is_global and (jax.process_count() == 1 or not value.is_fully_addressable)
    return value if shared else np.asarray(value)


def _sharding_of(leaf: Any) -> Any:
    """Where the restored value belongs, or None if that is not fixed."""
    if is_variable(leaf):
        placement = leaf._placement
        if not placement.stores_value:
            return None
        return placement.sharding or (_sharding_of(leaf._array) if leaf._has_value else None)
    return getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None


def _restore_args(ocp: Any, leaf: Any, saved: _Saved) -> Any:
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
