"""Keeps an optimizer to the rows that its gradient touches.

A gradient that is sparse names those rows, and the pass reads them off it. But a table that was not
read at all, or was read in a way that the pass cannot follow, has a dense gradient, whose type must
stay that of `jax.grad`. It says which rows are untouched by holding -0.0 there: the one number that
changes nothing when it is added, and that passes through sums, clips and `jit` as a flag would not.
"""

import jax
import jax.numpy as jnp

from ._ids import per_row
from ._primitive import Kernel


@jax.custom_jvp
def mark_untouched(gradient: jax.Array) -> jax.Array:
    """The same numbers, with each zero made -0.0. A row of those counts as untouched."""
    return jnp.where(gradient == 0, -jnp.zeros((), gradient.dtype), gradient)


mark_untouched.defjvp(lambda primals, tangents: (mark_untouched(*primals), tangents[0]))


def _on_touched(x: jax.Array, gradient: jax.Array, *old: jax.Array, **_: object) -> list[jax.Array]:
    zero = gradient == 0
    # Arithmetic makes a -0.0 by chance, but seldom without a +0.0 beside it.
    is_marked = ~(zero & (1 / gradient.real > 0)).any()  # the pass cannot follow `signbit`
    untouched = is_marked & zero.all(tuple(range(1, gradient.ndim)))
    elsewhere = (old[0] if old else jnp.array(-0.0)).astype(x.dtype)
    return [jnp.where(per_row(untouched, x), elsewhere, x)]


# on_touched(x, gradient, *old) is `x` in the touched rows, and `old` or zero in the others.
on_touched_p = Kernel("on_touched", _on_touched, types=lambda x, *_, **__: [x])
