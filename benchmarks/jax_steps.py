"""The step in JAX: by `tfl.grad`, by `tfl.row_sparse`, by refs, and plain."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import tensorflow_lite_py as tfl
from benchmarks.harness import Contender
from benchmarks.work import LEARNING_RATE, Work

Lookup = Callable[[jax.Array, jax.Array], jax.Array]


def indexing(table: jax.Array, ids: jax.Array) -> jax.Array:
    return table[ids]


def flax_embed(table: jax.Array, ids: jax.Array) -> jax.Array:
    return nn.Embed(*table.shape).apply({"params": {"embedding": table}}, ids)


def make_loss(work: Work, lookup: Lookup = indexing) -> Callable[..., jax.Array]:
    def loss(params: Any, ids: list[jax.Array]) -> jax.Array:
        (tables, mlp), rows = params, []
        for spec, table, own in zip(work.tables, tables, ids, strict=True):
            rows += [tfl.embedding_bag(table, own)] if spec.bag else [lookup(table, i) for i in own]
        rows = [row.astype(jnp.float32) for row in rows]
        if work.mlp:
            return jax.nn.softplus(jax.nn.relu(jnp.concatenate(rows, 1) @ mlp[0]) @ mlp[1]).sum()
        user, liked, other = rows
        return jax.nn.softplus((user * (other - liked)).sum(1)).sum()

    return loss


def make_step(work: Work, grad: Any, tx: Any, lookup: Lookup = indexing) -> Callable[..., Any]:
    def step(params: Any, state: Any, ids: list[jax.Array]) -> Any:
        value, gradients = grad(make_loss(work, lookup))(params, ids)
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def contender(work: Work, step: Callable[..., Any], tx: Any) -> Contender:
    tables = [jnp.array(table, work.dtype) for table in work.initial_tables()]
    params = tables, list(map(jnp.array, work.initial_mlp()))
    state, jitted = tx.init(params), jax.jit(step, donate_argnums=(0, 1))

    def run(*batches: list[jax.Array]) -> jax.Array:
        nonlocal params, state
        for ids in batches:
            params, state, value = jitted(params, state, ids)
        return jax.block_until_ready((params, state, value))[2]

    return Contender(run, partial(ids_on_device, work))


def ids_on_device(work: Work, call: int) -> tuple[list[jax.Array]]:
    return (jax.block_until_ready(jax.device_put(work.ids(call))),)


def by_grad(work: Work, tx: Any = None, lookup: Lookup = tfl.embedding_lookup) -> Contender:
    tx = tx or tfl.optimizers.sparse_adagrad(LEARNING_RATE)
    return contender(work, make_step(work, tfl.value_and_grad, tx, lookup), tx)


def stock(
    work: Work, wrap: bool, tx: Any = None, lookup: Lookup = indexing, lazy: bool = False
) -> Contender:
    """`jax.grad` and stock optax, with or without `tfl.row_sparse` around the step."""
    tx = tx or optax.adagrad(LEARNING_RATE)
    step = make_step(work, jax.value_and_grad, tx, lookup)
    return contender(work, tfl.row_sparse(step, strict=True, lazy=lazy) if wrap else step, tx)


def repeated(work: Work, count: int, wrap: bool, scan: bool) -> Contender:
    """That many steps in each call: in one `scan`, or else each dispatched by a Python loop."""
    tx = (optax.adagrad if wrap else tfl.optimizers.sparse_adagrad)(LEARNING_RATE)
    grad, lookup = (jax, indexing) if wrap else (tfl, tfl.embedding_lookup)
    step = make_step(work, grad.value_and_grad, tx, lookup)
    step = tfl.row_sparse(step) if wrap else step

    def scanned(params: Any, state: Any, batches: list[jax.Array]) -> Any:
        def body(carry: Any, ids: list[jax.Array]) -> Any:
            *carry, value = step(*carry, ids)
            return carry, value

        carry, values = jax.lax.scan(body, [params, state], batches)
        return *carry, values[-1]

    def prepare(call: int) -> Any:
        batches = [work.ids(count * call + i) for i in range(count)]
        batches = [jax.tree.map(lambda *x: np.stack(x), *batches)] if scan else batches
        return jax.block_until_ready(jax.device_put(batches))

    return Contender(contender(work, scanned if scan else step, tx).run, prepare)


def by_refs(work: Work) -> Contender:
    """JAX's own way: gradients are added into table-sized refs, which are cleared row by row."""
    gradients = [jax.new_ref(jnp.zeros((table.rows, table.width))) for table in work.tables]
    tx = optax.scale_by_rss()

    def step(params: Any, state: Any, ids: list[jax.Array]) -> Any:
        (tables, mlp), sums, loss = params, state.sum_of_squares[0], make_loss(work)
        value, pullback = jax.vjp(lambda tables: loss((tables, mlp), ids), tables)
        pullback.with_refs(gradients)(1.0)
        for i, (gradient, own) in enumerate(zip(gradients, map(jnp.ravel, ids), strict=True)):
            # Duplicates all read the same sum, so they all write the same row. Indexing a ref
            # itself is slower, and given plain zeros XLA would copy the table to read it first.
            rows = gradient[...][own]
            gradient[...] = gradient[...].at[own].set(0 * rows)
            new_sums = sums[i][own] + rows * rows
            sums[i] = sums[i].at[own].set(new_sums)
            new_rows = tables[i][own] - LEARNING_RATE * rows / jnp.sqrt(new_sums + 1e-7)
            tables[i] = tables[i].at[own].set(new_rows)
        return params, state, value

    return contender(work, step, tx)
