"""Names the values of a state, and compares them with those that a checkpoint lists."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..._arrays import PyTree, is_array
from ...autodiff._caches import CACHES
from ...stores._records import Records
from ...stores._row_store import RowStore, RowStoreContents
from .._names import joined, path_name
from .._optimizer import Optimizer, keys_of
from .._store import VariableStore
from .._streaming_metric import StreamingMetric, state_of
from ..variables._access import is_eager
from ..variables._keras import refuse_keras
from ..variables._variable import Variable, is_variable
from ._leaves import jax_can_hold, stays_on_host
from ._manifests import Saved

Entries = dict[str, Any]  # Variables, arrays and numbers, by name


def holds_variables(leaf: object) -> bool:
    return isinstance(leaf, Variable | Optimizer | StreamingMetric | VariableStore)


def entries_of(state: PyTree) -> Entries:
    """Every Variable, array and number in `state`, by name."""
    if not is_eager():
        raise RuntimeError("Checkpoints hold real values: call this outside tfl.function and jit.")
    found: list[tuple[str, Any]] = []
    for path, leaf in jax.tree.leaves_with_path(state, is_leaf=is_variable):
        name = path_name(path)
        if isinstance(leaf, Optimizer):
            found += [(joined(name, slot.name), slot) for slot in leaf.variables]
        elif isinstance(leaf, StreamingMetric):
            found += [(joined(name, key), variable) for key, variable in state_of(leaf).items()]
        elif isinstance(leaf, VariableStore):
            found += [(joined(name, key), variable) for key, variable in leaf.variables.items()]
        elif isinstance(leaf, RowStore):
            raise TypeError("state holds a RowStore. Put store.contents(cache) in its place.")
        elif _is_more_than_an_array(leaf):
            raise TypeError(
                f"state{jax.tree_util.keystr(path)} is a {type(leaf).__name__}, of which a "
                "checkpoint would keep only the numbers. Pass np.asarray of it, and any mask or "
                "units as arrays of their own."
            )
        elif is_variable(leaf) or is_array(leaf) or isinstance(leaf, int | float | Records):
            found.append((name, leaf))
        else:
            refuse_keras(leaf)
            raise TypeError(
                f"state{jax.tree_util.keystr(path)} is a {type(leaf).__name__}, which a checkpoint "
                "cannot hold. Pass its Variables or arrays, in a dict or another pytree."
            )
    if repeated := [name for name, count in Counter(n for n, _ in found).items() if count > 1]:
        raise ValueError(f"state holds two values under each of the names {repeated}. Rename one.")
    return dict(found)


def with_stores(change: Callable[..., Any], state: PyTree, *others: PyTree) -> PyTree:
    """The last tree, with `change(contents, name, its part)` wherever `state` has a store."""

    def visit(path: Any, *own: Any) -> Any:
        is_store = isinstance(own[0], RowStoreContents)
        return change(own[0], path_name(path), own[-1]) if is_store else own[-1]

    if not any(isinstance(x, RowStoreContents) for x in jax.tree.leaves(state, is_variable)):
        return (state, *others)[-1]
    return jax.tree.map_with_path(visit, state, *others, is_leaf=is_variable)


def check_no_bare_cache(entries: Entries) -> None:
    arrays = [x for x in entries.values() if isinstance(x, jax.Array)]
    if any(guard.is_cache_among(arrays) for guard in list(CACHES)):
        raise ValueError(
            "state holds a RowStore's cache, which has only some of its rows. Put "
            "store.contents(cache) in its place."
        )


def _is_more_than_an_array(leaf: object) -> bool:
    kind = type(leaf)
    is_plain = kind in (np.ndarray, np.memmap) or kind.__module__.startswith("jax.")
    return isinstance(leaf, np.ndarray) and not is_plain


def trained_by(state: PyTree, entries: Entries) -> dict[str, str]:
    """For each key of each optimizer's state, the entry that it belongs to."""
    names = {id(value): name for name, value in entries.items()}
    return {
        joined(path_name(path), key): names[id(variable)]
        for path, leaf in jax.tree.leaves_with_path(state, is_leaf=is_variable)
        if isinstance(leaf, Optimizer)
        for variable, key in keys_of(leaf).items()
        if id(variable) in names
    }


def check_same_training(saved: dict[str, str], current: dict[str, str]) -> None:
    """Unnamed Variables are keyed by their order, so another order would swap their state."""
    for key in sorted(saved.keys() & current.keys()):
        if saved[key] != current[key]:
            raise ValueError(
                f"The optimizer state {key!r} was saved for {saved[key]!r}, but now belongs to "
                f"{current[key]!r}, so nothing was restored. Build the optimizer with its "
                "Variables in the saved order."
            )


def description(leaf: Any) -> dict[str, Any]:
    leaf = np.asarray(leaf) if isinstance(leaf, int | float) else leaf
    return {"shape": list(leaf.shape), "dtype": str(leaf.dtype)}


def check_match(saved: dict[str, Saved], entries: Entries, path: Path, partial: bool) -> None:
    problems = [f"{name!r} is not in the checkpoint" for name in entries if name not in saved]
    stores = [name for name, leaf in entries.items() if isinstance(leaf, Records)]
    caches = tuple(name.removesuffix("records") + "cache" for name in stores)
    for name, old in saved.items():
        if name not in entries:
            if not partial or (name.startswith(caches) and 0 in old.shape):  # a part of each record
                problems.append(f"{name!r} is in the checkpoint, but not in state")
            continue
        new = description(leaf := entries[name])
        if (
            isinstance(leaf, int)
            and {old.dtype, new["dtype"]} == {"int64", "uint64"}
            and not old.shape
        ):
            continue  # a Python int holds either
        shape = tuple(new["shape"])
        has_grown = partial and old.shape and shape[1:] == old.shape[1:] and shape > old.shape
        # The dtype of an IndexedSlices' indices ends in advice, whose wording is not fixed.
        is_retyped = new["dtype"].partition(": ")[0] != old.dtype.partition(": ")[0]
        if is_retyped or not (shape == old.shape or has_grown):
            problems.append(
                f"{name!r} was saved as {old.dtype}{list(old.shape)}, "
                f"but is {new['dtype']}{new['shape']}"
            )
        elif has_grown and isinstance(leaf, jax.ShapeDtypeStruct):
            problems.append(f"{name!r} has grown, but has no values for its further rows")
        elif not (stays_on_host(leaf) or jax_can_hold(leaf)):
            problems.append(
                f"{name!r} is {old.dtype}, which JAX cannot hold: restore it into a NumPy array "
                "or, for 64 bits, turn on jax_enable_x64"
            )
    if problems:
        raise ValueError(
            f"state does not match {path}, so nothing was restored:\n  "
            + "\n  ".join(problems)
            + "\nMake every Variable before restoring; for an Optimizer, call its build method. "
            "partial=True allows fewer names and taller tables, outside a RowStore."
        )
