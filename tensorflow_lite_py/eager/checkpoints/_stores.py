"""Spreads each `RowStore` in a state into values that a checkpoint holds, and gathers them back."""

from collections.abc import Callable
from typing import Any

import jax

from ..._arrays import PyTree
from ...autodiff._caches import CACHES
from ...stores._row_store import RowStore, RowStoreContents
from .._names import joined, path_name
from ..variables._variable import is_variable
from ._manifests import Saved


def to_save(state: PyTree) -> PyTree:
    leaves = [x for x in jax.tree.leaves(state, is_variable) if isinstance(x, jax.Array)]
    if any(guard.is_cache_among(leaves) for guard in list(CACHES)):
        raise ValueError(
            "state holds a RowStore's cache, which has only some of its rows. Put "
            "store.contents(cache) in its place."
        )
    return _replaced(lambda _, x, __: x._to_save(), state, state)


def to_restore(state: PyTree, saved: dict[str, Saved]) -> PyTree:
    def blank(name: str, contents: RowStoreContents, _: Any) -> dict[str, Any]:
        keys = saved.get(joined(name, "keys"))  # if it is missing, the names will not match
        return contents._to_restore(keys.shape[0] if keys and keys.shape else 0)

    return _replaced(blank, state, state)


def restored(state: PyTree, values: PyTree) -> PyTree:
    return _replaced(lambda _, x, own: x._restored(own), state, values)


def _replaced(change: Callable[..., Any], state: PyTree, values: PyTree) -> PyTree:
    def visit(path: Any, leaf: Any, value: Any) -> Any:
        return change(path_name(path), leaf, value) if isinstance(leaf, RowStoreContents) else value

    kinds = set(map(type, jax.tree.leaves(state, is_variable)))
    if RowStore in kinds:
        raise TypeError("state holds a RowStore. Put store.contents(cache) in its place.")
    if RowStoreContents not in kinds:
        return values
    return jax.tree.map_with_path(visit, state, values, is_leaf=is_variable)
