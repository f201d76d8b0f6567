"""Finds the arrays of a tree that have a row for each of a table's, by tracing its `init`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import KeyPath, keystr

from .._arrays import PyTree
from .._jaxprs import Traced, trace

Named = Sequence[tuple[KeyPath, Any]]  # a tree's leaves, each with its path


def flattened(tree: PyTree) -> tuple[Named, Any]:
    named, structure = jax.tree.flatten_with_path(tree)
    for path, leaf in named:
        if hasattr(leaf, "variables"):
            raise TypeError(
                f"tree{keystr(path)} ({type(leaf).__name__}) hides its state. Pass "
                "the values of its .variables instead, and assign the results to them."
            )
    return named, structure


def tables_in(
    named: Named, init: Callable[[int], PyTree], short: Traced, size: int
) -> tuple[list[bool], int]:
    """Which leaves follow the height, and theirs. `short` is the trace of `init(size)`."""
    leaves, follows = [leaf for _, leaf in named], following(named, short)
    # `stored[:size]` looks fixed if it has fewer rows than that, so ask again for fewer.
    fixed = _heights(leaves, [not flag for flag in follows])
    if min(fixed & (_heights(leaves, follows) or fixed), default=size) < size:
        follows = following(named, trace(lambda: init(unused_height(named))))
    if len(heights := _heights(leaves, follows)) != 1:
        raise ValueError(
            "init(height) must give that height to one table, or to several of one height, and "
            f"leave the others as they are. It changed arrays of heights {sorted(heights)}."
        )
    return follows, heights.pop()


def _heights(leaves: list[Any], chosen: list[bool]) -> set[int]:
    return {len(x) for x in itertools.compress(leaves, chosen) if np.ndim(x)}


def unused_height(named: Named, least: int = 0) -> int:
    """The table has to show by its height, one of 1 could broadcast, and `init` may split it."""
    meshes = [jax.typeof(x).sharding.mesh for _, x in named if isinstance(x, jax.Array)]
    taken, step = {np.shape(x)[:1] for _, x in named}, max([1, *(x.size for x in meshes)])
    return next(
        x for x in itertools.count(-(-max(least, 2) // step) * step, step) if (x,) not in taken
    )


def following(named: Named, traced: Traced) -> list[bool]:
    """For each leaf of the tree, whether `init` gave it another height."""
    made = jax.tree.leaves_with_path(traced.rebuild(traced.jaxpr.out_avals))
    advice = "Have it return the parameters and the optimizer's state in the same containers."
    if len(made) != len(named):
        raise ValueError(
            f"init must make a tree like the one given, which has {len(named)} leaves, but made "
            f"one with {len(made)}. {advice}"
        )
    follows = []
    for (path, old), (own_path, new) in zip(named, made, strict=True):
        # A path may go on, into a box such as a Variable. Static fields may follow the height.
        if any(_name(a) != _name(b) for a, b in zip(path, own_path, strict=False)):
            raise ValueError(
                f"init must make a tree like the one given, but has {keystr(own_path)} where that "
                f"has {keystr(path)}. {advice}"
            )
        was, now = getattr(old, "shape", ()), getattr(new, "shape", ())
        if (len(was), was[1:]) != (len(now), now[1:]):
            raise ValueError(
                f"tree{keystr(path)} has shape {was}, but init gives it {now}. Only its first axis "
                "may follow the height, or it has no rows to reset."
            )
        follows.append(was != now)
    return follows


def _name(key: object) -> str:
    return keystr((key,), simple=True)
