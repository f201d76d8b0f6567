"""Starts some rows afresh, in a table and in whatever else has a row for each of its rows."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal
from jax.typing import ArrayLike

from .. import kernels
from .._arrays import PyTree, as_ids, as_values
from .._jaxprs import bind, live_equations, nested_equations, opened, trace, walk


def reset_rows(tree: PyTree, rows: ArrayLike, init: Callable[[int], PyTree]) -> PyTree:
    """Resets some rows of a table, and of its optimizer's state, to their initial values.

    Args:
        tree: any pytree of arrays, such as `(params, optimizer_state)`.
        rows: those to reset, and -1 for none, such as `Vocabulary.update`'s `fresh`.
        init: `init(height)` makes such a tree anew, with a table of that height. The arrays that
            follow `height` are the ones that are reset, and only they are computed.

    Returns:
        `tree`, with those rows replaced.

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
                f"tree{jax.tree_util.keystr(path)} ({type(leaf).__name__}) hides its state. Pass "
                "the values of its .variables instead, and assign the results to them."
            )
    ids = kernels.unsplit(as_ids(as_values(rows), "rows")).ravel()
    count = max(len(ids), 2)  # a height of 1 could broadcast
    while any(np.shape(x)[:1] == (count,) for x in leaves):  # the table has to show by its height
        count += 1
    traced = trace(lambda: init(count))
    made = jax.tree.leaves(traced.rebuild(traced.jaxpr.out_avals))
    if len(made) != len(leaves):
        raise ValueError(
            f"init must make a tree like the one given, which has {len(leaves)} leaves, but made "
            f"one with {len(made)}. Have it return the parameters and the optimizer's state alike."
        )
    follows = [_follows(*own, new, count) for own, new in zip(named, made, strict=True)]
    heights = {len(x) for x, flag in zip(leaves, follows, strict=True) if flag}
    if len(heights) != 1:
        raise ValueError(
            "init(height) must give that height to one table, or to several of one height, and "
            f"leave the others as they are. It changed arrays of heights {sorted(heights)}."
        )
    (height,) = heights
    kernels.check_in_range(rows, "rows", height, padding_id=-1)

    wanted = [x.shape[:1] == (count,) for x in traced.jaxpr.out_avals]
    _check_same_scale(traced.jaxpr, trace(lambda: init(2 * count)).jaxpr, wanted)
    starts = walk(traced.jaxpr, [], bind, equations=live_equations(traced.jaxpr, wanted))
    supply = (x for x, flag in zip(starts, wanted, strict=True) if flag)
    ids = kernels.group_ids(kernels.saturate_ids(ids, height), height).ids

    @kernels.fuse
    def reset() -> list[jax.Array]:
        return [
            kernels.set_rows(jnp.asarray(x), ids, kernels.unsplit(next(supply))[: len(ids)])
            if flag
            else x
            for x, flag in zip(leaves, follows, strict=True)
        ]

    return jax.tree.unflatten(structure, reset())


def _follows(path: jax.tree_util.KeyPath, old: object, new: object, count: int) -> bool:
    was, now = getattr(old, "shape", ()), getattr(new, "shape", ())
    if was != now and not (was and now == (count, *was[1:])):
        raise ValueError(
            f"tree{jax.tree_util.keystr(path)} has shape {was}, but init({count}) gives it {now}. "
            "Only its first axis may follow the height, or it has no rows to reset."
        )
    return was != now


def _check_same_scale(short: ClosedJaxpr, tall: ClosedJaxpr, wanted: list[bool]) -> None:
    """The rows of a short table stand in for the real one's only if the height sets no scale."""
    pairs = zip(_floats(short, wanted), _floats(tall, wanted), strict=False)
    if not all(math.isclose(a, b, rel_tol=1e-5) for a, b in pairs):
        raise ValueError(
            "init(height) scales the table by its height, as Glorot's initializer does, so fresh "
            "rows would start too large. Give it a fixed scale, as in initializers.normal(0.01)."
        )


def _floats(closed: ClosedJaxpr, wanted: list[bool]) -> list[float]:
    """The floating-point literals that the wanted outputs are made from."""
    live = opened(closed)[0].replace(eqns=live_equations(closed, wanted))
    atoms = (atom for eqn in nested_equations(live) for atom in eqn.invars)
    values = (np.asarray(atom.val) for atom in atoms if isinstance(atom, Literal))
    return [float(x) for x in values if x.ndim == 0 and jnp.issubdtype(x.dtype, jnp.floating)]
