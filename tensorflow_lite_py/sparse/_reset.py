"""Starts some rows afresh, in a table and in whatever else has a row for each of its rows."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr
from jax.typing import ArrayLike

from .. import kernels
from .._arrays import PyTree, as_ids, as_values, concrete, is_compiling
from .._jaxprs import trace
from ._heights import flattened, following, tables_in, unused_height
from ._in_parts import Start, in_parts, set_in_parts
from ._some_rows import NotByRowsError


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
    named, structure = flattened(tree)
    given = as_ids(as_values(rows), "rows")
    ids, size = _ids_and_part_size(given)
    short = trace(partial(init, size := unused_height(named, size)))
    follows, height = tables_in(named, init, short, size)
    kernels.check_in_range(rows, "rows", height, padding_id=-1)
    tall = trace(partial(init, height))
    if any(following(named, tall)):
        raise ValueError(f"init({height}) must give the table {height} rows, and no more or fewer.")
    outputs = jax.tree.leaves(tall.rebuild(range(len(tall.jaxpr.out_avals))))
    ids = kernels.saturate_ids(ids, height)
    parts = in_parts(ids, height, size)

    def reset(place: int, table: jax.Array) -> jax.Array:
        start = Start(tall.jaxpr, short.jaxpr, height, outputs[place])
        try:
            if size < height:
                return set_in_parts(table, ids, parts, start)
        except NotByRowsError as error:
            if given.size < height:  # or else the whole table is no more than the rows
                raise ValueError(
                    f"init cannot make some rows of tree{keystr(named[place][0])} without the "
                    f"others, because of its op {str(error)!r}. Draw each row on its own, as "
                    "initializers.normal does; or make the table once, and have init return "
                    "start[:height]."
                ) from None
        return _set_from_whole(table, parts.ravel(), start)

    return structure.unflatten(
        reset(place, jnp.asarray(x)) if follows[place] else x for place, (_, x) in enumerate(named)
    )


def _ids_and_part_size(ids: jax.Array) -> tuple[jax.Array, int]:
    ids = ids if ids.ndim == 1 else kernels.unsplit(ids).ravel()
    if is_compiling():  # few parts on each device, and little waste in the last
        return ids, math.isqrt(4 * len(ids) // max(jax.typeof(ids).sharding.mesh.size, 1))
    if (host := concrete(ids)) is not None:  # a size that recurs, as each op is compiled for it
        host = host[host != -1]
        ids = jnp.asarray(np.resize(host, len(host) and 2 ** (len(host) - 1).bit_length()))
    return ids, len(ids)


def _set_from_whole(table: jax.Array, ids: jax.Array, start: Start) -> jax.Array:
    whole = start._replace(short=start.tall).rows(ids)
    return kernels.set_rows(table, ids, kernels.take_rows(whole, ids))
