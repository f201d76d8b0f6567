"""Starts some rows afresh, in a table and in whatever else has a row for each of its rows."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from .. import kernels
from .._arrays import PyTree, as_ids, as_values
from .._jaxprs import Traced, trace
from ._some_rows import NotByRowsError, SomeRows

Named = Sequence[tuple[KeyPath, Any]]  # a tree's leaves, each with its path


def reset_rows(tree: PyTree, rows: ArrayLike, init: Callable[[int], PyTree]) -> PyTree:
    """Resets some rows of a table, and of its optimizer's state, to their initial values.

    Args:
        tree: any pytree of arrays, such as `(params, optimizer_state)`.
        rows: those to reset, and -1 for none, such as `Vocabulary.update`'s `fresh`.
        init: `init(height)` makes such a tree anew, with a table of that height. The arrays that
            follow `height` are the ones that are reset, and only those rows are computed.
            So it raises if a row needs the others, as an orthogonal table's does.

    Returns:
        `tree`, with those rows as `init` makes them at the table's own height.

    >>> def init(height):
    ...     table = jnp.zeros(height)
    ...     return table, optax.scale_by_rss(0.5).init(table).sum_of_squares
    >>> [x.tolist() for x in tfl.reset_rows((jnp.ones(3), jnp.ones(3)), [2, -1], init)]
    [[1.0, 1.0, 0.0], [1.0, 1.0, 0.5]]
    """
    named, structure = jax.tree.flatten_with_path(tree)
    leaves = [leaf for _, leaf in named]
    for path, leaf in named:
        if hasattr(leaf, "variables"):
            raise TypeError(
                f"tree{keystr(path)} ({type(leaf).__name__}) hides its state. Pass "
                "the values of its .variables instead, and assign the results to them."
            )
    ids = kernels.unsplit(as_ids(as_values(rows), "rows")).ravel()
    count = _unused_height(leaves, len(ids))
    short = trace(lambda: init(count))
    follows = _following(named, short)
    # `stored[:count]` looks fixed if the ids outnumber its rows, so ask again for fewer.
    fixed = _heights(leaves, [not flag for flag in follows])
    if min(fixed & (_heights(leaves, follows) or fixed), default=count) < count:
        follows = _following(named, trace(lambda: init(_unused_height(leaves, 0))))
    if len(heights := _heights(leaves, follows)) != 1:
        raise ValueError(
            "init(height) must give that height to one table, or to several of one height, and "
            f"leave the others as they are. It changed arrays of heights {sorted(heights)}."
        )
    (height,) = heights
    kernels.check_in_range(rows, "rows", height, padding_id=-1)
    tall = trace(lambda: init(height))
    if any(_following(named, tall)):
        raise ValueError(f"init({height}) must give the table {height} rows, and no more or fewer.")

    ids = kernels.group_ids(kernels.saturate_ids(ids, height), height).ids
    padded = jnp.pad(ids, (0, count - len(ids)))
    is_short = count < height  # or else the whole table is no more than the rows
    table = SomeRows(tall.jaxpr, (short if is_short else tall).jaxpr, height, padded)
    outputs = jax.tree.leaves(tall.rebuild(range(len(tall.jaxpr.out_avals))))

    def start(place: int) -> jax.Array:
        try:
            made = kernels.unsplit(jnp.asarray(table.output(outputs[place])))
        except NotByRowsError as error:
            raise ValueError(
                f"init cannot make some rows of tree{keystr(named[place][0])} without the others, "
                f"because of its op {str(error)!r}. Draw each row on its own, as "
                "initializers.normal does; or make the table once, and have init return "
                "start[:height]."
            ) from None
        return made[: len(ids)] if is_short else kernels.take_rows(made, ids)

    starts = {place: start(place) for place, flag in enumerate(follows) if flag}

    @kernels.fuse
    def reset() -> list[jax.Array]:
        return [
            kernels.set_rows(jnp.asarray(x), ids, starts[place]) if place in starts else x
            for place, x in enumerate(leaves)
        ]

    return jax.tree.unflatten(structure, reset())


def _heights(leaves: list[Any], chosen: list[bool]) -> set[int]:
    return {len(x) for x in itertools.compress(leaves, chosen) if np.ndim(x)}


def _unused_height(leaves: list[Any], least: int) -> int:
    """The table has to show by its height, and one of 1 could broadcast."""
    taken = {np.shape(x)[:1] for x in leaves}
    return next(height for height in itertools.count(max(least, 2)) if (height,) not in taken)


def _following(named: Named, traced: Traced) -> list[bool]:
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
