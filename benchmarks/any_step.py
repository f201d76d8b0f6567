"""Steps that do more than look up and update, and tables too small to gain, wrapped and plain."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.experimental import sparse

import tensorflow_lite_py as tfl
from benchmarks.harness import OURS, Contender, Result, race

Array, WIDTH = jax.Array, 64
ADAGRAD, ADAMW = optax.adagrad(0.1), optax.adamw(1e-3)


def gradient_of(read: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return jax.grad(lambda table, ids: jax.nn.softplus(read(table, ids)).sum())


by_index = gradient_of(lambda table, ids: table[ids])


class Case(NamedTuple):
    tx: Any = ADAMW
    lazy: bool = True
    gradient: Callable[[Array, Array], Array] = by_index
    # From the new table, the update, a second table and the ids, to a table and what else is kept.
    finish: Callable[..., tuple[Array, Any]] = lambda table, update, other, ids: (table, other)
    rows: int = 500_000
    batch: int = 2048


def logging(log: Callable[..., Array]) -> Case:
    return Case(finish=lambda t, u, other, ids: (t, other.at[0, 0].set(log(t, u, ids))))


def as_matrix(ids: Array, rows: int) -> sparse.BCOO:
    bags = ids.reshape(-1, 8, 1)
    return sparse.BCOO((jnp.ones(bags.shape[:2]), bags), shape=(len(bags), rows))


def clipped_one_by_one(table: Array, ids: Array) -> Array:
    each = jax.vmap(by_index, (None, 0))(table, ids.reshape(4, -1))
    return jnp.tensordot(1 / jnp.maximum(jax.vmap(optax.tree.norm)(each), 1), each, 1)


def by_another_name(read: Callable[[Array, Array], Array], batch: int = 2048) -> Case:
    return Case(ADAGRAD, False, gradient_of(read), batch=batch)


CASES = {
    "The update's norm is logged": logging(lambda t, u, ids: optax.tree.norm(u)),
    "The table's norm is logged": logging(lambda t, u, ids: optax.tree.norm(t)),
    "The same, under a cond": logging(
        lambda t, u, ids: lax.cond(ids[0] < 0, optax.tree.norm, lambda _: 0.0, t)
    ),
    "An average of the table": Case(
        finish=lambda t, u, mean, ids: (t, optax.incremental_update(t, mean, 0.01))
    ),
    "A reset by a mask": Case(
        finish=lambda t, u, other, ids: (jnp.where(other[:, :1] > 9, 0, t), other)
    ),
    "Micro-batches by lax.map": Case(
        gradient=lambda t, ids: lax.map(lambda x: by_index(t, x), ids.reshape(4, -1)).mean(0)
    ),
    "Lazy LAMB": Case(optax.lamb(1e-3)),
    "Lazy Adafactor": Case(optax.adafactor(1e-3)),
    "Lazy, after transposing": Case(gradient=gradient_of(lambda t, ids: t.T[:, ids])),
    "Lazy, after slicing": Case(gradient=gradient_of(lambda t, ids: t[:, :32][ids])),
    "A fixed row": by_another_name(lambda t, ids: t[ids] - t[0]),
    "A one-hot product": by_another_name(lambda t, ids: jax.nn.one_hot(ids, len(t)) @ t, 64),
    "A sparse matrix": by_another_name(lambda t, ids: as_matrix(ids, len(t)) @ t),
    "Windows": by_another_name(
        jax.vmap(lambda t, i: lax.dynamic_slice_in_dim(t, i, 4), (None, 0)), 512
    ),
    "Gradients clipped one by one": Case(ADAGRAD, False, clipped_one_by_one),
    "Dense Adam": Case(lazy=False),
    "Dense RMSprop": Case(optax.rmsprop(1e-3), False),
    "MultiSteps": Case(optax.MultiSteps(ADAGRAD, 4), False),
    "A tied table": Case(gradient=gradient_of(lambda t, ids: t[ids] @ t.T), rows=20_000, batch=128),
    **{
        f"{name}, {rows:,} rows, {batch:,} ids": Case(tx, lazy, rows=rows, batch=batch)
        for name, tx, lazy in [("Adagrad", ADAGRAD, False), ("Lazy AdamW", ADAMW, True)]
        for rows, batch in [
            (10, 4),
            (100, 16),
            (10, 2048),
            (1000, 128),
            (1000, 2048),
            (1000, 65_536),
            (10_000, 2048),
        ]
    },
}


def contender(case: Case, wrap: bool) -> Contender:
    def step(table: Array, state: Any, other: Array, ids: Array) -> Any:
        update, state = case.tx.update(case.gradient(table, ids), state, table)
        table, other = case.finish(table + update, update, other, ids)
        return table, state, other

    jitted = jax.jit(
        tfl.row_sparse(step, lazy=case.lazy) if wrap else step, donate_argnums=(0, 1, 2)
    )
    table = 0.1 * jax.random.normal(jax.random.key(0), (case.rows, WIDTH))
    carried = table, case.tx.init(table), table + 1
    batches = list(jnp.array(np.random.default_rng(0).integers(0, case.rows, (64, case.batch))))

    def run(ids: Array) -> None:
        nonlocal carried
        carried = jax.block_until_ready(jitted(*carried, ids))

    return Contender(run, lambda call: (batches[call % len(batches)],))


def run() -> list[Result]:
    return [
        race(title, {OURS: contender(case, True), "plain": contender(case, False)}, rounds=8)
        for title, case in CASES.items()
    ]
