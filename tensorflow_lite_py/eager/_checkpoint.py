"""Saves and restores state by name, through Orbax.

Format 1: `directory/<step>/` is an Orbax checkpoint of two items. `manifest` is JSON: the format's
number, each entry's name, shape and dtype, and the entries that optimizers train. `arrays` maps an
entry's position to its value.
"""

import operator
import os
from collections import Counter
from pathlib import Path
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tensorflow_lite_py._arrays import PyTree, is_array
from tensorflow_lite_py.eager import _tracing
from tensorflow_lite_py.eager._frame import current_frame
from tensorflow_lite_py.eager._names import joined, path_name
from tensorflow_lite_py.eager._optimizer import Optimizer
from tensorflow_lite_py.eager._store import VariableStore
from tensorflow_lite_py.eager._streaming_metric import StreamingMetric
from tensorflow_lite_py.eager._variable import Variable, assign_all, is_variable, locked

_FORMAT = 1
_MANIFEST = "manifest/metadata"
Directory = str | os.PathLike[str]


def save_checkpoint(directory: Directory, step: int, state: PyTree) -> None:
    """Writes `state` to `directory/<step>`, whole or not at all. Every process must call it.

    Args:
        directory: made if need be. All processes must see the same one.
        step: a number that is not yet saved there.
        state: a pytree of arrays, numbers, Variables, Optimizers, StreamingMetrics and
            VariableStores. Each value is named by its path in the tree.
    """
    ocp, path = _orbax(), _step_path(directory, step)
    entries = _entries(state)
    if path.exists():
        raise FileExistsError(f"Step {step} is already saved in {directory}. Use a later step.")
    with locked(filter(is_variable, entries.values())), _tracing.under(_tracing.EAGER):
        values = [x._read(lend=True) if is_variable(x) else x for x in entries.values()]
        described = [{"name": name, **_description(x)} for name, x in entries.items()]
        arrays = {str(i): _savable(x) for i, x in enumerate(values) if np.size(x)}
        manifest = {"format": _FORMAT, "entries": described, "trains": _trained(state, entries)}
        items = {"manifest": ocp.args.JsonSave(manifest)}
        if arrays:
            items["arrays"] = ocp.args.PyTreeSave(arrays)
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            checkpointer.save(path, args=ocp.args.Composite(**items))


def latest_checkpoint(directory: Directory) -> int | None:
    """The step of the last whole checkpoint in `directory`, or None if there is none."""
    # A save works in a directory with a suffix, and takes the step's name only when it is whole.
    names = [path.parent.parent.name for path in Path(directory).glob(f"*/{_MANIFEST}")]
    return max((int(name) for name in names if name.isdecimal()), default=None)


def restore_checkpoint(directory: Directory, state: PyTree, step: int | None = None) -> PyTree:
    """Reads a checkpoint into `state`, which says what to expect and where to put it.

    Variables, and the objects that hold them, are assigned. Arrays and numbers are replaced in the
    returned tree, each sharded like the leaf it replaces, which may be a `jax.ShapeDtypeStruct`.
    The device count may differ from the saving run's. Any mismatch of names, shapes or dtypes
    raises before anything is changed.

    Args:
        directory: as given to `save_checkpoint`.
        state: a tree like the one that was saved.
        step: the last whole checkpoint by default.
    """
    ocp, entries = _orbax(), _entries(state)
    step = latest_checkpoint(directory) if step is None else step
    if step is None or not ((path := _step_path(directory, step)) / _MANIFEST).is_file():
        which = "checkpoint" if step is None else f"checkpoint of step {step}"
        raise FileNotFoundError(f"{directory} holds no whole {which}. See tfl.latest_checkpoint.")
    with (
        ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer,
        _tracing.under(_tracing.EAGER),
    ):
        manifest = checkpointer.restore(path, ocp.args.Composite(manifest=ocp.args.JsonRestore()))
        names = _matched_names(manifest["manifest"], entries, path)
        _check_same_training(manifest["manifest"].get("trains", {}), _trained(state, entries))
        wanted = {
            str(i): _restore_args(ocp, entries[name])
            for i, name in enumerate(names)
            if np.size(entries[name])
        }
        arrays = {}
        if wanted:
            request = ocp.args.Composite(arrays=ocp.args.PyTreeRestore(restore_args=wanted))
            arrays = checkpointer.restore(path, request)["arrays"]
        values = {name: _like(entries[name], arrays.get(str(i))) for i, name in enumerate(names)}
        variables = {name: x for name, x in entries.items() if is_variable(x)}
        assign_all(list(variables.values()), [values[name] for name in variables])
    return jax.tree.map_with_path(
        lambda path, leaf: leaf if _holds_variables(leaf) else values[path_name(path)],
        state,
        is_leaf=is_variable,
    )


def _orbax() -> ModuleType:
    try:
        import orbax.checkpoint
    except ImportError as error:
        raise ImportError("Checkpoints need Orbax: pip install orbax-checkpoint.") from error
    return orbax.checkpoint


def _step_path(directory: Directory, step: Any) -> Path:
    try:
        number = operator.index(step)
    except TypeError:
        raise TypeError(f"step must be an integer, got {step!r}.") from None
    if number < 0:
        raise ValueError(f"step must be 0 or more, got {number}.")
    return Path(directory).absolute() / str(number)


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


def _matched_names(manifest: dict[str, Any], entries: dict[str, Any], path: Path) -> list[str]:
    if manifest.get("format") != _FORMAT:
        raise ValueError(
            f"{path} has checkpoint format {manifest.get('format')}, and this version reads format "
            f"{_FORMAT}. Upgrade tensorflow_lite_py."
        )
    saved = {entry["name"]: entry for entry in manifest["entries"]}
    problems = [f"{name!r} is not in the checkpoint" for name in entries if name not in saved]
    for name, old in saved.items():
        if name not in entries:
            problems.append(f"{name!r} is in the checkpoint, but not in state")
        elif old != {"name": name, **(new := _description(entries[name]))}:
            problems.append(
                f"{name!r} was saved as {old['dtype']}{old['shape']}, "
                f"but is {new['dtype']}{new['shape']}"
            )
    if problems:
        raise ValueError(
            f"state does not match {path}, so nothing was restored:\n  "
            + "\n  ".join(problems)
            + "\nMake every Variable before restoring; for an Optimizer, call its build method."
        )
    return list(saved)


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


def _restore_args(ocp: Any, leaf: Any) -> Any:
    sharding = _sharding_of(leaf)
    if sharding is None or len(sharding.device_set) == 1:
        return ocp.RestoreArgs(restore_type=np.ndarray)
    return ocp.ArrayRestoreArgs(sharding=sharding)


def _like(leaf: Any, value: Any) -> Any:
    """What Orbax read, as the kind of thing that `leaf` is."""
    if value is None:  # Orbax stores no empty array
        value = np.zeros(leaf.shape, leaf.dtype)
    if isinstance(leaf, np.ndarray | np.generic):
        return np.asarray(value) if isinstance(leaf, np.ndarray) else leaf.dtype.type(value)
    if isinstance(leaf, int | float):
        return np.asarray(value).item()
    value = jax.device_put(value, _sharding_of(leaf))
    return jax.random.wrap_key_data(value, dtype=leaf.dtype) if _is_key(leaf) else value
