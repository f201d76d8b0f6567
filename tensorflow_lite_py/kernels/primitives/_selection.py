"""The `k` best of each row of scores, exactly, a chunk of columns at a time.

Ties go to the lower id, and NaN ranks as -inf. Where too few ids are left, the rest are -1.
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from ..._arrays import vary_alike, widen
from ._ids import in_range

Best = tuple[jax.Array, jax.Array]  # scores and their ids, best first
Columns = Callable[[jax.Array, int], jax.Array]  # for a run of ids, given its start and size

_MIN_GROUP, _MAX_GROUP = 8, 128
# Each chunk goes over all the excluded ids, so there are few; and none is too narrow for groups.
_CHUNKS, _MIN_CHUNK = 32, 2**15


def best_ids(scores: jax.Array, k: int, exclude: jax.Array | None) -> jax.Array:
    """For scores that are already in memory. It copies only a chunk of them."""
    width, mesh = scores.shape[1], jax.typeof(scores).sharding.mesh
    if mesh.auto_axes:  # if columns are split over devices, they move once, and not for each chunk
        scores = lax.with_sharding_constraint(scores, NamedSharding(mesh, P(P.UNCONSTRAINED, None)))
    chunk = max(width // _CHUNKS, _MIN_CHUNK) if isinstance(width, int) else width
    return best_in_chunks(partial(slice_in_loop, scores, axis=1), width, chunk, k, exclude)[1]


def best_in_chunks(
    columns: Columns,
    width: int,
    chunk: int,
    k: int,
    exclude: jax.Array | None,
    allowed: Columns | None = None,
) -> Best:
    """`columns` gives scores and `allowed` gives bools, for about `chunk` ids at most."""
    count, size, group = _layout(width, chunk, k)
    # The loop starts from none of the scores, padded, so that it is mapped and split as they are.
    none = widen(columns(jnp.int32(0), 1)[:, :0])
    if exclude is None:  # without a scatter, older XLA copies a chunk once for each of its uses
        exclude = _padded(none.astype(jnp.int32), 1, -1)
    exclude = jnp.where(in_range(exclude, width), exclude.astype(jnp.int32), -1)
    none, struck = vary_alike(none, exclude)

    def add_chunk(columns: Columns, struck: jax.Array, index: jax.Array, best: Best) -> Best:
        start = jnp.minimum(index * size, width - size)  # the last chunk overlaps the one before
        is_new = jnp.arange(size, dtype=jnp.int32) >= index * size - start
        scores = _comparable(
            columns(start, size), is_new & allowed(start, size) if allowed else is_new
        )
        scores = _padded(scores, -size % group, _lowest(scores))
        scores = _set(scores, struck - start, _lowest(scores))
        scores, places = _contenders(scores, k, group)
        scores, chosen = lax.top_k(jnp.concatenate([best[0], scores], axis=1), k)
        return scores, _take(jnp.concatenate([best[1], start + places], axis=1), chosen)

    def rank(columns: Columns, struck: jax.Array) -> Best:
        nothing = _padded(none, k, _lowest(none)), _padded(none.astype(jnp.int32), k, -1)
        step = partial(add_chunk, columns, struck)
        return lax.fori_loop(np.int32(0), np.int32(count), step, nothing)

    def refill() -> jax.Array:
        """Ids that are ruled out tie with any that really score lowest, so choose those again.

        A row that has such a place already lists every better id. Its first free ids come next.
        """
        taken = jnp.concatenate([jnp.where(is_last, -1, ids), struck], axis=1)
        if allowed:
            found, free = rank(lambda _, size: _padded(none, size, 1), taken)
        else:  # they are among the first few
            found, free = lax.top_k(_set(jnp.ones(taken.shape, jnp.float32), taken, 0), k)
        free = jnp.where((found > 0) & (free < width), free, -1)
        return jnp.where(is_last, _take(free, jnp.maximum(is_last.cumsum(1) - 1, 0)), ids)

    scores, ids = rank(columns, struck)
    is_last = scores == _lowest(scores)
    return scores, lax.cond(is_last.any(), refill, lambda: ids)


def slice_in_loop(x: jax.Array, start: jax.Array, size: int, axis: int = 0) -> jax.Array:
    if x.dtype.itemsize < 4:  # or older XLA would widen all of a bfloat16 array, before the loop
        x, start = lax.optimization_barrier((x, start))
    return lax.dynamic_slice_in_dim(x, start, size, axis)


def _layout(width: int, chunk: int, k: int) -> tuple[int, int, int]:
    """How many chunks there are, their size, and the size of a group; 1 for no groups."""
    if not isinstance(width, int):  # an export for any width
        return 1, width, 1
    size = min(width, math.ceil(width / math.ceil(width / chunk) / _MAX_GROUP) * _MAX_GROUP)
    # At the square root, the maxima and the members that are kept take as long to rank.
    group = min(2 ** round(math.log2(size / k) / 2), _MAX_GROUP)
    return math.ceil(width / size), size, group if group >= _MIN_GROUP else 1


def _contenders(scores: jax.Array, k: int, group: int) -> tuple[jax.Array, jax.Array]:
    """A few of each row's scores, in order and with their columns, among which are the `k` best.

    `lax.top_k` is slow on a CPU, and a maximum is quick. So only the `k` groups of neighbours with
    the best maxima are kept: each of them holds a score that comes before all in the other groups.
    """
    rows, width = scores.shape
    if group == 1:
        return scores, lax.broadcasted_iota(jnp.int32, scores.shape, 1)
    groups = scores.reshape(rows, width // group, group)
    kept = lax.sort(lax.top_k(groups.max(2), k)[1], is_stable=False)[..., None]
    members, places = _take(groups, kept), kept * group + jnp.arange(group, dtype=jnp.int32)
    return members.reshape(rows, k * group), places.reshape(rows, k * group)


def _lowest(scores: jax.Array) -> np.ndarray:
    is_float = jnp.issubdtype(scores.dtype, jnp.floating)
    return np.array(-np.inf if is_float else jnp.iinfo(scores.dtype).min, scores.dtype)


def _comparable(scores: jax.Array, counts: jax.Array) -> jax.Array:
    """`lax.top_k` would rank NaN first, and 0.0 above -0.0."""
    scores = widen(scores)
    return jnp.where(
        counts & ~jnp.isnan(scores), jnp.where(scores == 0, 0, scores), _lowest(scores)
    )


def _padded(x: jax.Array, extra: int, value: ArrayLike) -> jax.Array:
    return jnp.pad(x, [(0, 0), (0, extra)], constant_values=value)


def _set(x: jax.Array, columns: jax.Array, value: ArrayLike) -> jax.Array:
    """Sets these columns of each row, and passes over those out of range."""
    rows = jnp.arange(x.shape[0])[:, None]
    return x.at[rows, columns].set(value, mode="drop", wrap_negative_indices=False)


def _take(x: jax.Array, columns: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, columns, axis=1, mode="promise_in_bounds")
