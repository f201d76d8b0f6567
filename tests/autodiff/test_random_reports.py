"""`explain` and `strict=True` call a random step sparse exactly when its compiled program is."""

import contextlib
import random

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import tensorflow_lite_py as tfl
from tests.support import needs_cpu, struct

FIELDS, ROWS, WIDTH = 2, 2**22, 4
FIELD = jnp.arange(4) % FIELDS


@jax.custom_vjp
def scattering(table, ids):
    return table[ids]


scattering.defvjp(
    lambda table, ids: (table[ids], (table, ids)),
    lambda saved, rows: (jnp.zeros_like(saved[0]).at[saved[1]].add(rows), None),
)

# Each reads a table with four ids.
LOOKUPS = [
    lambda t, i: t[i],
    lambda t, i: jnp.take(t, i, axis=0),
    lambda t, i: tfl.embedding_lookup(t, i),
    lambda t, i: tfl.embedding_bag(t, i.reshape(2, 2), combiner="mean"),
    lambda t, i: t[i, :2],
    lambda t, i: t[:, :2][i],
    lambda t, i: t.T[:, i],
    lambda t, i: (2 * t)[i],
    lambda t, i: t.astype(jnp.bfloat16)[i].astype(t.dtype),
    lambda t, i: (t / jnp.linalg.norm(t, axis=1, keepdims=True))[i],
    lambda t, i: (t - t.mean(0))[i],
    lambda t, i: jnp.concatenate([t, jnp.zeros_like(t[:1])])[i],
    lambda t, i: jax.vmap(lambda i: lax.dynamic_index_in_dim(t, i))(i),
    lambda t, i: jax.vmap(lambda i: lax.cond(i > 3, lambda: t[i], lambda: 2 * t[i + 1]))(i),
    lambda t, i: jax.vmap(scattering, (None, 0))(t, i.reshape(2, 2)),
    lambda t, i: lax.map(lambda i: t[i], i),
    scattering,
]
STACK_LOOKUPS = [
    lambda t, i: jax.vmap(lambda t, i: t[i])(t, i.reshape(FIELDS, -1)),
    lambda t, i: t[FIELD, i],
    lambda t, i: t.reshape(-1, WIDTH)[FIELD * ROWS + i],
    lambda t, i: t[1][i],
    lambda t, i: t[:, i],
    lambda t, i: t[FIELD, i, :2],
    lambda t, i: lax.map(lambda pair: pair[0][pair[1]], (t, i.reshape(FIELDS, -1))),
]
AROUND = [
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    lambda f: lambda t, i: lax.cond(i[0] > 0, f, lambda t, i: -f(t, i), t, i),
    lambda f: lambda t, i: jnp.stack([f(t, i), f(t, i + 1)]),
    lambda f: lambda t, i: lax.map(lambda i: f(t, i), jnp.stack([i, i + 1])),
]
PENALTIES = [*[lambda t: 0] * 6, lambda t: jnp.square(t).sum(), lambda t: jnp.tanh(t @ FIELD).max()]
OPTIMIZERS = [
    optax.sgd(0.1),
    optax.adagrad(0.1),
    optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(0.1)),
    optax.apply_if_finite(optax.adagrad(0.1), 2),
    optax.sgd(0.1, momentum=0.9),
    optax.adamw(0.1),
    optax.lamb(0.1),
]
LOGS = [*[lambda t, g: None] * 4, lambda t, g: optax.tree.norm(g), lambda t, g: jnp.abs(t).max()]
MASK_BETWEEN_BRANCHES = 133  # a seed whose only table-sized work is on a mask that `vmap` made


def random_step(seed):
    rng = random.Random(seed)
    lookup = (LOOKUPS + STACK_LOOKUPS)[seed % len(LOOKUPS + STACK_LOOKUPS)]
    table = struct(*[FIELDS] * (lookup in STACK_LOOKUPS), ROWS, WIDTH)
    around, penalty, tx, log = map(rng.choice, (AROUND, PENALTIES, OPTIMIZERS, LOGS))

    def loss(table, ids):
        return jnp.tanh(around(lookup)(table, ids)).sum() + penalty(table)

    def step(table, state, ids):
        gradient = jax.grad(loss)(table, ids)
        updates, state = tx.update(gradient, state, table)
        table = optax.apply_updates(table, updates)
        return table, state, log(table, gradient)

    return (
        step,
        (table, jax.eval_shape(tx.init, table), struct(4, dtype=jnp.int32)),
        rng.random() < 0.6,
    )


@needs_cpu
@pytest.mark.parametrize("seed", [*range(len(LOOKUPS + STACK_LOOKUPS)), MASK_BETWEEN_BRANCHES])
def test_the_report_agrees_with_the_compiled_program(seed):
    step, arguments, lazy = random_step(seed)
    wrapped = jax.jit(tfl.row_sparse(step, lazy=lazy), donate_argnums=(0, 1))
    compiled = wrapped.lower(*arguments).compile()
    work = compiled.cost_analysis().get("flops", 0), compiled.memory_analysis().temp_size_in_bytes
    is_sparse = max(work) < ROWS
    report = tfl.explain(wrapped, *arguments)
    (table,) = report.tables
    assert not report.copied
    assert (table.path, table.sparse, not table.source) == ("table", is_sparse, is_sparse), work
    refusal = pytest.raises(ValueError, match="does not stay row-sparse")
    with contextlib.nullcontext() if is_sparse else refusal:
        jax.eval_shape(tfl.row_sparse(step, strict=True, lazy=lazy), *arguments)
