"""Writes rows in a loop that takes only as many turns as the batch at hand needs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .. import kernels
from .._arrays import batch_max, vary_alike


def set_in_parts(
    table: jax.Array, parts: jax.Array, make: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """Writes `make(part)` at the ids of each part, up to the first that starts with padding."""
    traced = jax.make_jaxpr(make)(parts[0])
    jaxpr = traced.jaxpr

    def write(turns: Any, table: jax.Array, parts: jax.Array, consts: Any) -> jax.Array:
        def turn(index: jax.Array, table: jax.Array) -> jax.Array:
            (rows,) = jax.core.eval_jaxpr(jaxpr, consts, parts[index])
            return kernels.set_rows(table, parts[index], rows)

        return lax.fori_loop(0, turns, turn, table)

    @jax.custom_jvp
    def needed(table: jax.Array, parts: jax.Array, consts: Any) -> jax.Array:
        return write(
            batch_max((parts[:, 0] < len(table)).sum(dtype=jnp.int32)), table, parts, consts
        )

    # Only a loop of a fixed length can be run backwards.
    needed.defjvp(partial(jax.jvp, partial(write, len(parts))))
    return needed(vary_alike(table, parts, *traced.consts)[0], parts, traced.consts)
