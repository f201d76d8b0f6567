"""Finds which parameter each leaf of an optax state belongs to."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax.tree_util import GetAttrKey, KeyPath

from .._arrays import PyTree

Init = Callable[[PyTree], PyTree]

# States that hold gradients back for a later step, and the field that they are in.
_HOLDING = {optax.MultiStepsState: "acc_grads", optax.ApplyEvery: "grad_acc"}


def held_gradients(state: PyTree) -> list[tuple[str, PyTree]]:
    """The name of each state that holds gradients back, and those gradients."""
    found = []
    for node in jax.tree.leaves(state, is_leaf=lambda node: type(node) in _HOLDING):
        if type(node) in _HOLDING:
            found.append((type(node).__name__, getattr(node, _HOLDING[type(node)])))
            found += held_gradients(tuple(node))
    return found


class RowLayout(NamedTuple):
    owners: list[int | None]  # for each leaf of the state, the parameter whose rows it follows
    refusals: dict[int, str]  # why a parameter's state cannot be stepped row by row


def row_layout(init: Init, params: PyTree, tables: Collection[int], state: PyTree) -> RowLayout:
    """Found by initialising on imagined tables: each is made taller by its own amount, then wider.

    `tables` are positions among the leaves of `params`.
    """
    with_paths, structure = jax.tree.flatten_with_path(params)
    paths, leaves = zip(*with_paths, strict=True)
    growth = {table: rank + 1 for rank, table in enumerate(tables)}

    def state_shapes(
        resize: Callable[[int, tuple[int, ...]], tuple[int, ...]],
    ) -> dict[KeyPath, tuple[int, ...]]:
        imagined = [
            jax.ShapeDtypeStruct(resize(i, x.shape), x.dtype) if i in growth else x
            for i, x in enumerate(leaves)
        ]
        try:
            made = jax.eval_shape(init, jax.tree.unflatten(structure, imagined))
        except Exception:  # it is written for the real shapes alone
            return {}
        return {path: x.shape for path, x in jax.tree.leaves_with_path(made)}

    taller = state_shapes(lambda i, shape: (shape[0] + growth[i], *shape[1:]))
    wider = state_shapes(lambda _, shape: (shape[0], *(size + 1 for size in shape[1:])))
    layout = RowLayout([], {})
    for path, leaf in jax.tree.leaves_with_path(state):
        shape, tall = np.shape(leaf), taller.get(path)
        is_constant = path[-1:] == (GetAttrKey("row_numbers"),)  # a RowStore adds it for rounding
        if not shape or is_constant or shape == tall == wider.get(path):
            layout.owners.append(None)
            continue
        by_path = max(
            (i for i, own in enumerate(paths) if _holds(path, own)),
            key=lambda i: len(paths[i]),
            default=None,
        )
        grown = (i for i in growth if tall == (shape[0] + growth[i], *shape[1:]))
        owner = next((i for i in grown if leaves[i].shape[0] == shape[0]), None)
        if owner is None and by_path in growth:  # a mask may treat the imagined table otherwise
            whole = leaves[by_path].shape
            owner = by_path if shape == whole or (tall is None and shape == whole[:1]) else None
        layout.owners.append(owner)
        if owner is None and np.size(leaf) > 1:
            for table in growth if by_path is None else [by_path]:
                layout.refusals.setdefault(
                    table,
                    f"lazy needs state that is laid out by rows, but {_name_of(state, path)} has "
                    f"shape {shape}. Make the state with this optimizer's init, or use "
                    "tfl.optimizers.sparse for this transform; it gives the dense result.",
                )
    return layout


def owned_by(init: Init, params: dict[str, PyTree], keys: Collection[str]) -> dict[KeyPath, str]:
    """The state that belongs to these parameters: what `init` does not make if they are absent."""

    def state_paths(params: dict[str, PyTree]) -> set[KeyPath]:
        return {path for path, _ in jax.tree.leaves_with_path(jax.eval_shape(init, params))}

    try:
        left = state_paths(params | {key: _Absent(params[key]) for key in keys})
    except (AttributeError, TypeError, ValueError):  # it takes each value for an array
        left = state_paths({key: x for key, x in params.items() if key not in keys})
    owners = {}
    for path in state_paths(params) - left:
        named = [part.key for part in path if getattr(part, "key", None) in keys]
        if not named:
            raise ValueError(
                f"This transform's state{jax.tree_util.keystr(path)} is not laid out like the "
                f"parameters, so {sorted(keys)} cannot be skipped. Give them zero gradients."
            )
        owners[path] = named[-1]
    return owners


@jax.tree_util.register_static
class _Absent:
    """A pytree with no leaves, which a mask can still ask for its shape."""

    def __init__(self, x: jax.Array) -> None:
        self.shape, self.ndim, self.size, self.dtype = x.shape, x.ndim, x.size, x.dtype


def _holds(path: KeyPath, part: KeyPath) -> bool:
    return any(path[i : i + len(part)] == part for i in range(len(path) - len(part) + 1))


def _name_of(state: PyTree, path: KeyPath) -> str:
    """Like `FactoredState.v_row['table']`: the path, from the innermost optax state on it."""
    name = "state"
    for key in path:
        if hasattr(state, "_fields"):
            name = type(state).__name__
        name += jax.tree_util.keystr((key,))
        children, _ = jax.tree.flatten_with_path(state, is_leaf=lambda x, root=state: x is not root)
        state = dict(children)[(key,)]
    return name
