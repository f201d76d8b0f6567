"""Writes rows in a loop that takes only as many turns as the batch at hand needs."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr

from .. import kernels
from .._arrays import Arrays, batch_max, is_compiling, vary_alike
from .._splices import splice_tree
from ._some_rows import SomeRows


class Start(NamedTuple):
    """One output of `init`, traced at the table's height and at a part's."""

    tall: ClosedJaxpr
    short: ClosedJaxpr
    height: int
    output: int

    def rows(self, ids: jax.Array) -> jax.Array:
        made = SomeRows(self.tall, self.short, self.height, ids).output(self.output)
        return kernels.unsplit(jnp.asarray(made))


@partial(jax.jit, static_argnums=(1, 2))
def in_parts(ids: jax.Array, height: int, size: int) -> jax.Array:
    """`[parts, size]`: each row once, and then padding."""

    def pack(ids: jax.Array) -> jax.Array:
        ids = kernels.group_ids(ids, height).ids
        return kernels.picked(ids, kernels.packed(ids < height), height)

    spare = -len(ids) % size if len(ids) else size
    ids = kernels.pad_out_of_range(kernels.unsplit(ids), height)
    ids = jnp.pad(ids, (0, spare), constant_values=height)
    return lax.cond(ids.min() < height, pack, lambda ids: ids, ids).reshape(-1, size)


def set_in_parts(table: jax.Array, ids: jax.Array, parts: jax.Array, start: Start) -> jax.Array:
    """Starts the rows `ids`, which `parts` holds too. A split table's are made where they lie."""
    if not is_compiling():
        return kernels.set_rows(table, parts[0], start.rows(parts[0]))
    given, consts = splice_tree(start.tall.consts, lambda x: isinstance(x, jax.Array))
    # The program keeps the functions below, so they may hold no tracer.
    tall, short = (ClosedJaxpr(x.jaxpr, [0] * len(x.consts)) for x in (start.tall, start.short))
    start, count = start._replace(tall=tall, short=short), len(parts)

    def write(table: Any, parts: Any, given: Arrays, first: Any = 0, turns: Any = None) -> Any:
        def turn(index: jax.Array, table: jax.Array) -> jax.Array:
            return kernels.set_rows(table, parts[index], own.rows(first + parts[index]))

        own = start._replace(tall=ClosedJaxpr(start.tall.jaxpr, consts(given)))
        turns = turns or batch_max((parts[:, 0] < len(table)).sum(dtype=jnp.int32))
        return lax.fori_loop(0, turns, turn, table)

    def run(place: kernels.Spread | None, table: Any, ids: Any, parts: Any, given: Arrays) -> Any:
        # Every device would need all of a stored table that `init` reads.
        if place is None or any(x.size >= len(table) for x in given):
            return write(table, parts, given)
        shards, rows = kernels.Shards(len(table) // place.devices, place.axes), jax.P(place.axes)

        def send(shard: jax.Array, ids: jax.Array, given: Arrays) -> jax.Array:
            own = partial(in_parts, height=shards.own, size=parts.shape[1])
            return shards.write(lambda x, ids: write(x, own(ids), given, shards.first), shard, ids)

        specs, ids = (rows, rows, jax.P()), place.split(ids, jax.typeof(ids), -1)
        each = jax.shard_map(send, mesh=place.mesh, in_specs=specs, out_specs=rows, check_vma=False)
        return each(table, ids, list(map(kernels.unsplit, given)))

    needed = jax.custom_jvp(lambda *x: kernels.call_opaque(run, x[0], *x, explained=True))
    # Only a loop of a fixed length can be run backwards.
    needed.defjvp(partial(jax.jvp, lambda x, _, parts, given: write(x, parts, given, 0, count)))
    return needed(vary_alike(table, parts, *given)[0], ids, parts, given)
