"""Takes some items out of a list or a pytree, and puts others in their places.

JAX traces arrays alone, so flags, functions and Variables have to go round a trace this way.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

import jax

from ._arrays import IsLeaf, PyTree, is_array


def splice(
    items: Sequence[Any], chosen: Iterable[object]
) -> tuple[list[Any], Callable[[Iterable[Any]], list[Any]]]:
    """The chosen items, and a function that replaces them. It keeps none of them alive."""
    flags = list(chosen)
    others = [None if flag else item for item, flag in zip(items, flags, strict=True)]

    def replace(replacements: Iterable[Any]) -> list[Any]:
        supply = iter(replacements)
        return [next(supply) if flag else item for item, flag in zip(others, flags, strict=True)]

    return list(compress(items, flags)), replace


def splice_tree(
    tree: PyTree, is_chosen: Callable[[Any], bool] = is_array, is_leaf: IsLeaf = None
) -> tuple[list[Any], Callable[[Iterable[Any]], PyTree]]:
    """`splice`, for the leaves of a tree: by default, its arrays."""
    leaves, structure = jax.tree.flatten(tree, is_leaf)
    chosen, replace = splice(leaves, map(is_chosen, leaves))
    return chosen, lambda replacements: jax.tree.unflatten(structure, replace(replacements))
