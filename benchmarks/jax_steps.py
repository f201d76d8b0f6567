"""The step in JAX: by `tfl.grad`, by `tfl.row_sparse`, and plain."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import tensorflow_lite_py as tfl
from benchmarks.harness import Contender
from benchmarks.work import LEARNING_RATE, Work

Lookup = Callable[[jax.Array, jax.Array], jax.Array]


def indexing(table: jax.Array, ids: jax.Array) -> jax.Array:
    return table[ids]


def flax_embed(table: jax.Array, ids: jax.Array) -> jax.Array:
    return nn.Embed(*table.shape).apply({"params": {"embedding": table}}, ids)


def make_step(work: Work, grad: Any, tx: Any, lookup: Lookup = indexing) -> Callable[..., Any]:
    def loss(params: Any, ids: list[jax.Array]) -> jax.Array:
        (tables, mlp), rows = params, []
        for spec, table, own in zip(work.tables, tables, ids, strict=True):
            rows += [tfl.embedding_bag(table, own)] if spec.bag else [lookup(table, i) for i in own]
        if work.mlp:
            return jax.nn.softplus(jax.nn.relu(jnp.concatenate(rows, 1) @ mlp[0]) @ mlp[1]).sum()
        user, liked, other = rows
        return jax.nn.softplus((user * (other - liked)).sum(1)).sum()

    def step(params: Any, state: Any, ids: list[jax.Array]) -> Any:
        value, gradients = grad(loss)(params, ids)
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def contender(work: Work, step: Callable[..., Any], tx: Any) -> Contender:
    params = jax.tree.map(jnp.array, (work.initial_tables(), work.initial_mlp()))
    state, jitted = tx.init(params), jax.jit(step, donate_argnums=(0, 1))

    def run(ids: list[jax.Array]) -> jax.Array:
        nonlocal params, state
        params, state, value = jax.block_until_ready(jitted(params, state, ids))
        return value

    return Contender(run, lambda call: (jax.block_until_ready(jax.device_put(work.ids(call))),))


def by_grad(work: Work, tx: Any = None, lookup: Lookup = tfl.embedding_lookup) -> Contender:
    tx = tx or tfl.optimizers.sparse_adagrad(LEARNING_RATE)
    return contender(work, make_step(work, tfl.value_and_grad, tx, lookup), tx)


def stock(work: Work, wrap: bool, tx: Any = None, lookup: Lookup = indexing) -> Contender:
    """`jax.grad` and stock optax, with or without `tfl.row_sparse` around the step."""
    tx = tx or optax.adagrad(LEARNING_RATE)
    step = make_step(work, jax.value_and_grad, tx, lookup)
    return contender(work, tfl.row_sparse(step, strict=True) if wrap else step, tx)
