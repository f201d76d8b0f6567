"""What `row_sparse` gains on an unchanged Flax step, and what it costs to compile."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

import tensorflow_lite_py as tfl
from benchmarks import jax_steps
from benchmarks.harness import OURS, Contender, Result, race
from benchmarks.training import race_steps
from benchmarks.work import LEARNING_RATE, Table, Work

CHAIN = optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(LEARNING_RATE))
WRAPPERS = {OURS: tfl.row_sparse, "plain": lambda step: step}


def flax_step() -> Result:
    entrants = {
        name: jax_steps.stock(Work(), name == OURS, CHAIN, jax_steps.flax_embed)
        for name in WRAPPERS
    }
    return race_steps("Flax step with a global clip", entrants)


def no_lookups() -> Result:
    def step(weights: list[jax.Array], x: jax.Array) -> Any:
        gradients = jax.grad(lambda w: (jnp.tanh(x @ w[0]) @ w[1]).sum())(weights)
        return optax.apply_updates(weights, CHAIN.update(gradients, CHAIN.init(weights))[0])

    def contender(jitted: Callable[..., Any]) -> Contender:
        return Contender(lambda: jax.block_until_ready(jitted([x, x], x)))

    x = jax.random.normal(jax.random.key(0), (256, 256))
    entrants = {name: contender(jax.jit(wrap(step))) for name, wrap in WRAPPERS.items()}
    return race("Step with no lookups", entrants, rounds=40)


def stacked(work: Work, lookup: jax_steps.Lookup) -> Contender:
    """`lookup` takes `[fields, batch]` ids, and gives `[batch, fields, width]` rows."""
    tx = optax.adagrad(LEARNING_RATE)

    def loss(params: Any, ids: jax.Array) -> jax.Array:
        stack, mlp = params
        rows = lookup(stack, ids).reshape(work.batch, -1)
        return jax.nn.softplus(jax.nn.relu(rows @ mlp[0]) @ mlp[1]).sum()

    @partial(jax.jit, donate_argnums=(0, 1))
    @partial(tfl.row_sparse, strict=True)
    def step(params: Any, state: Any, ids: jax.Array) -> Any:
        value, gradients = jax.value_and_grad(loss)(params, ids)
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    params = jnp.stack(work.initial_tables()), list(map(jnp.array, work.initial_mlp()))
    state = tx.init(params)

    def run(ids: jax.Array) -> jax.Array:
        nonlocal params, state
        params, state, value = jax.block_until_ready(step(params, state, ids))
        return value

    return Contender(run, lambda call: (jnp.concatenate(work.ids(call)).block_until_ready(),))


def stacked_tables() -> Result:
    work = Work((Table(100_000, 16),) * 26, mlp=True)
    entrants = {
        "separate": jax_steps.stock(work, wrap=True),
        "stack, by vmap": stacked(work, jax.vmap(jax_steps.indexing, out_axes=1)),
        "stack[field, ids]": stacked(work, lambda stack, ids: stack[jnp.arange(26), ids.T]),
    }
    return race_steps("26 tables of 100,000 × 16 and an MLP", entrants, rounds=24)


def compilation(title: str, work: Work) -> Result:
    tables = [jax.ShapeDtypeStruct((t.rows, t.width), jnp.float32) for t in work.tables]
    params = tables, work.initial_mlp()
    arguments = params, jax.eval_shape(CHAIN.init, params), work.ids(0)

    def fresh_step(call: int) -> tuple[Any]:
        jax.clear_caches()
        return (jax_steps.make_step(work, jax.value_and_grad, CHAIN, jax_steps.flax_embed),)

    def contender(wrap: Callable[..., Any]) -> Contender:
        return Contender(
            lambda step: jax.jit(wrap(step), donate_argnums=(0, 1)).lower(*arguments).compile(),
            fresh_step,
        )

    entrants = {name: contender(wrap) for name, wrap in WRAPPERS.items()}
    return race(f"Trace and compile, {title}", entrants, rounds=5, warm_up=1)


def run() -> list[Result]:
    sizes = Work(tuple(Table(100_000 * (1 + i), 16) for i in range(26)), mlp=True)
    return [
        flax_step(),
        no_lookups(),
        stacked_tables(),
        compilation("2 tables", Work()),
        compilation("26 tables", sizes),
    ]
