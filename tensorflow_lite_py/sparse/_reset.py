"""Starts some rows afresh, in a table and in whatever else has a row for each of its rows."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from .. import kernels
from .._arrays import PyTree, as_ids, as_values, concrete, is_compiling
from .._jaxprs import Traced, trace
from ._in_parts import set_in_parts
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
    named, structure = _flattened(tree)
    leaves = [leaf for _, leaf in named]
    ids = kernels.unsplit(as_ids(as_values(rows), "rows")).ravel()
    given, size = len(ids), math.isqrt(4 * len(ids))  # few parts, and little waste in the last
    if not is_compiling():  # one part, of a size that recurs, because each op is compiled for it
        ids = ids if (host := concrete(ids)) is None else jnp.asarray(_without_padding(host))
        size = len(ids)
    size = _unused_height(leaves, size)
    short = trace(lambda: init(size))
    follows, height = _tables_in(named, init, short, size)
    kernels.check_in_range(rows, "rows", height, padding_id=-1)
    tall = trace(lambda: init(height))
    if any(_following(named, tall)):
        raise ValueError(f"init({height}) must give the table {height} rows, and no more or fewer.")
    outputs = jax.tree.leaves(tall.rebuild(range(len(tall.jaxpr.out_avals))))
    ids = _distinct_first(kernels.saturate_ids(ids, height), height, size)

    def start(place: int, like: Traced, part: jax.Array) -> jax.Array:
        made = SomeRows(tall.jaxpr, like.jaxpr, height, part).output(outputs[place])
        return kernels.unsplit(jnp.asarray(made))

    def reset(place: int, table: jax.Array) -> jax.Array:
        try:
            if size < height and is_compiling():
                return set_in_parts(table, ids.reshape(-1, size), partial(start, place, short))
            if size < height:
                return kernels.set_rows(table, ids, start(place, short, ids))
        except NotByRowsError as error:
            if given < height:  # or else the whole table is no more than the rows
                raise ValueError(
                    f"init cannot make some rows of tree{keystr(named[place][0])} without the "
                    f"others, because of its op {str(error)!r}. Draw each row on its own, as "
                    "initializers.normal does; or make the table once, and have init return "
                    "start[:height]."
                ) from None
        return kernels.set_rows(table, ids, kernels.take_rows(start(place, tall, ids), ids))

    return structure.unflatten(
        reset(place, jnp.asarray(x)) if follows[place] else x for place, x in enumerate(leaves)
    )


def grown(tree: PyTree, rows: int, sources: np.ndarray, init: Callable[[int], PyTree]) -> PyTree:
    """Row `r` is the old row `sources[r]`, or `init`'s for -1. Any beyond `rows` stay last."""
    named, _ = _flattened(tree)
    size = _unused_height([leaf for _, leaf in named], 0)
    follows, height = _tables_in(named, init, trace(lambda: init(size)), size)
    if height < rows:
        raise ValueError(f"The table has {height} rows, fewer than the Vocabulary's {rows}.")
    sources = np.append(sources, np.arange(rows, height, dtype=np.int32))
    made, structure = jax.tree.flatten(init(len(sources)))
    leaves = []
    for (path, old), new, is_table in zip(named, made, follows, strict=True):
        if np.shape(new)[:1] != ((len(sources),) if is_table else np.shape(old)[:1]):
            raise ValueError(f"init({len(sources)}) gives tree{keystr(path)} {len(new)} rows.")
        if is_table:
            old, new = jnp.asarray(old), jnp.asarray(new)
            split = (new if len(new.devices()) > 1 else old).sharding
            old = jax.jit(_merged, out_shardings=split)(old, jax.device_put(new, split), sources)
        leaves.append(old)
    return jax.tree.unflatten(structure, leaves)


def _merged(old: jax.Array, new: jax.Array, sources: jax.Array) -> jax.Array:
    moved = old.at[sources].get(mode="clip", out_sharding=kernels.sharding_of(new))
    return jnp.where(kernels.per_row(sources >= 0, new), moved, new.astype(old.dtype))


def _without_padding(ids: np.ndarray) -> np.ndarray:
    ids = ids[ids != -1]
    return np.resize(ids, 2 ** (len(ids) - 1).bit_length()) if len(ids) else ids


@partial(jax.jit, static_argnums=(1, 2))
def _distinct_first(ids: jax.Array, height: int, size: int) -> jax.Array:
    """Each row once, and then padding, up to a multiple of `size`."""

    def pack(ids: jax.Array) -> jax.Array:
        ids = kernels.group_ids(ids, height).ids
        return kernels.picked(ids, kernels.packed(ids < height), height)

    ids = jnp.pad(ids, (0, -len(ids) % size if len(ids) else size), constant_values=height)
    ids = kernels.pad_out_of_range(ids, height)
    return jax.lax.cond(ids.min() < height, pack, lambda ids: ids, ids)


def _flattened(tree: PyTree) -> tuple[Named, Any]:
    named, structure = jax.tree.flatten_with_path(tree)
    for path, leaf in named:
        if hasattr(leaf, "variables"):
            raise TypeError(
                f"tree{keystr(path)} ({type(leaf).__name__}) hides its state. Pass "
                "the values of its .variables instead, and assign the results to them."
            )
    return named, structure


def _tables_in(
    named: Named, init: Callable[[int], PyTree], short: Traced, size: int
) -> tuple[list[bool], int]:
    """Which leaves follow the height, and theirs. `short` is the trace of `init(size)`."""
    leaves, follows = [leaf for _, leaf in named], _following(named, short)
    # `stored[:size]` looks fixed if it has fewer rows than that, so ask again for fewer.
    fixed = _heights(leaves, [not flag for flag in follows])
    if min(fixed & (_heights(leaves, follows) or fixed), default=size) < size:
        follows = _following(named, trace(lambda: init(_unused_height(leaves, 0))))
    if len(heights := _heights(leaves, follows)) != 1:
        raise ValueError(
            "init(height) must give that height to one table, or to several of one height, and "
            f"leave the others as they are. It changed arrays of heights {sorted(heights)}."
        )
    return follows, heights.pop()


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
