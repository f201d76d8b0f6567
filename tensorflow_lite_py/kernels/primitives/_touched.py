"""What lazy means: an optimizer's results are kept in the rows that its gradient reads.

These plain forms always give that result. The pass only makes it cost less.
"""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp

from ..._arrays import vary_alike
from ._ids import per_row
from ._kernel import Kernel
from ._sharding import sharding_of, unsplit

SparsityPattern = Callable[..., jax.Array]  # gives a gradient's like, nonzero where that reads


def keep(new: jax.Array, touched: jax.Array, old: jax.Array | None = None) -> jax.Array:
    """`new` in the touched rows, and `old` or zero in the others."""
    old = jnp.zeros_like(new) if old is None else jnp.asarray(old).astype(new.dtype)
    return keep_p(new, old, touched)[0]


def touched_rows(
    gradient: jax.Array,
    *inputs: jax.Array,
    pattern: SparsityPattern | None = None,
    axes: int = 1,
    **notes: object,
) -> jax.Array:
    """A float for each row, or for each place on that many axes: positive if the gradient reads it.

    `pattern(*inputs)` tells which those are. Without one, all are.
    """
    return touched_p(gradient, *inputs, pattern=pattern, axes=axes, **notes)[0]


def listed(shape: tuple[int, ...], *ids: jax.Array) -> jax.Array:
    """The pattern of a gradient of that shape which reads these rows."""
    counts = jnp.zeros(shape[0], jnp.float32)
    for own in ids:
        counts = counts.at[unsplit(own)].add(1, mode="drop", wrap_negative_indices=False)
    return counts.reshape(-1, *[1] * len(shape[1:]))


def listed_rows(gradient: jax.Array, ids: jax.Array) -> jax.Array:
    return touched_rows(gradient, ids, pattern=functools.partial(listed, gradient.shape))


def _keep(new: jax.Array, old: jax.Array, touched: jax.Array) -> list[jax.Array]:
    if new.shape[: touched.ndim] != touched.shape:  # state for each table of a stack
        touched = touched.max(1)
    touched = per_row(touched > 0, new)
    if split := sharding_of(new) or sharding_of(old) or sharding_of(touched):
        whole = (jnp.broadcast_to(x, new.shape) for x in (touched, new, old))
        touched, new, old = (jax.sharding.reshard(x, split) for x in whole)
    return [jnp.where(touched, new, old)]


def _touched(
    gradient: jax.Array, *inputs: jax.Array, pattern: SparsityPattern | None, axes: int, **_: object
) -> list[jax.Array]:
    reads = pattern(*inputs) if pattern else jnp.ones_like(gradient)
    touched = (reads != 0).any(tuple(range(axes, gradient.ndim))).astype(jnp.float32)
    return vary_alike(touched, gradient)[:1]


def _cover(like: jax.Array, *parts: jax.Array) -> list[jax.Array]:
    anywhere = functools.reduce(operator.or_, (x != 0 for x in parts)) if parts else True
    return [jnp.where(anywhere, jnp.ones_like(like), jnp.zeros_like(like))]


keep_p = Kernel("keep", _keep, types=lambda new, *_: [new])
touched_p = Kernel(
    "touched", _touched, types=lambda x, *_, axes, **__: _touched(x, pattern=None, axes=axes)
)
# cover(like, *parts) is 1 wherever a part is nonzero, or everywhere if there is no part.
cover_p = Kernel("cover", _cover, types=lambda like, *_: [like])
