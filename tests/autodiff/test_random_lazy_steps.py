"""Random lazy steps, against the definition of lazy written out in plain JAX."""

import random
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.experimental import sparse

import tensorflow_lite_py as tfl
from tests.support import assert_close, integers, normal

HEIGHT, WIDTH, BATCH = 96, 3, 4


def as_matrix(ids):
    places = jnp.stack([jnp.arange(len(ids)) // 2, ids], 1)
    return sparse.BCOO((jnp.cos(ids), places), shape=(len(ids) // 2, HEIGHT))


def window(table, start):
    return lax.dynamic_slice_in_dim(table, start, 3)


# Each is a way to read a table, and the rows that it reads if those are not just the ids.
LOOKUPS = {
    "index": (lambda t, i: t[i], None),
    "take": (lambda t, i: jnp.take(t, i, 0), None),
    "bag": (lambda t, i: tfl.embedding_bag(t, i[None], combiner="mean"), None),
    "parts": (lambda t, i: t[i, :2], None),
    "scaled first": (lambda t, i: jnp.tanh(t)[i], None),
    "masked rows": (lambda t, i: jnp.where(i[:, None] % 2 == 0, t[i], 0), None),
    "one-hot": (lambda t, i: jax.nn.one_hot(i, HEIGHT) @ t, None),
    "einsum": (lambda t, i: jnp.einsum("vd,abv->dab", t, jax.nn.one_hot(i[None], HEIGHT)), None),
    "sparse matrix": (lambda t, i: as_matrix(i) @ t, None),
    "loop": (lambda t, i: lax.map(lambda i: t[i], i), None),
    "checkpoint": (jax.checkpoint(lambda t, i: jax.nn.one_hot(i, HEIGHT) @ t), None),
    "padding row": (lambda t, i: t.at[0].set(0)[i], None),
    "fixed row": (lambda t, i: t[i] + t[5], lambda i: jnp.append(i, 5)),
    "slice": (lambda t, i: t[i].sum(0) * t[2:8:2], lambda i: jnp.append(i, jnp.array([2, 4, 6]))),
    "one window": (lambda t, i: window(t, i[0]), lambda i: i[0] + jnp.arange(3)),
    "windows": (jax.vmap(window, (None, 0)), lambda i: (i[:, None] + jnp.arange(3)).ravel()),
    # The pass cannot hold the gradients of these by rows.
    "one-hot in a loop": (lambda t, i: lax.map(lambda i: jax.nn.one_hot(i, HEIGHT) @ t, i), None),
    "sum of one-hots": (lambda t, i: jax.nn.one_hot(i, HEIGHT).sum(0) @ t, None),
    "columns first": (lambda t, i: t[:, :2][i], None),
    "transposed": (lambda t, i: t.T[:, i], None),
    "flat": (lambda t, i: t.ravel()[WIDTH * i], None),
    "projected": (lambda t, i: (t @ normal(9, WIDTH, 2))[i], None),
    "shifted": (lambda t, i: t[1:][i], lambda i: i + 1),
    "long slice": (
        lambda t, i: t[i].sum() * t[50:] / 9,
        lambda i: jnp.append(i, jnp.arange(50, HEIGHT)),
    ),
    "tied": (lambda t, i: t[i] @ t.T / HEIGHT, lambda i: jnp.arange(HEIGHT)),
}


def clipped_one_by_one(grad, t, i):
    each = jax.vmap(grad, (None, 0))(t, i.reshape(2, -1))
    return jnp.tensordot(jnp.minimum(1, 1 / jax.vmap(optax.tree.norm)(each)), each, 1)


def summed_in_scan(grad, t, i):
    def add(total, part):
        return total + optax.projections.projection_l2_ball(grad(t, part), 5.0), None

    return lax.scan(add, jnp.zeros_like(t), i.reshape(2, -1))[0]


# Each takes the gradient of both halves of the ids.
GRADIENTS = {
    "sum": lambda grad, t, i: sum(grad(t, part) for part in i.reshape(2, -1)),
    "erased": lambda grad, t, i: (grad(t, i[:2]) + grad(t, i[2:])).at[i[0]].set(0),
    "map": lambda grad, t, i: lax.map(partial(grad, t), i.reshape(2, -1)).mean(0),
    "scan": summed_in_scan,
    "each": clipped_one_by_one,
}
OPTIMIZERS = {
    "adam": optax.adam(0.1),
    "adamw": optax.adamw(0.1, weight_decay=0.2),
    "momentum": optax.chain(optax.add_decayed_weights(0.2), optax.sgd(0.1, 0.9, nesterov=True)),
    "adagrad": optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(0.1)),
    "rmsprop": optax.rmsprop(0.1, centered=True, initial_scale=1.0),
    "amsgrad": optax.amsgrad(0.1),
    "lamb": optax.lamb(0.1),
    "clipped update": optax.chain(optax.adam(0.1), optax.clip_by_global_norm(0.1)),
    "noise": optax.noisy_sgd(0.1, key=0),
    "madgrad": optax.contrib.madgrad(0.1),
    "ftrl": tfl.optimizers.ftrl(0.1, l1=0.01),
    "if finite": optax.apply_if_finite(optax.adamw(0.1), 3),
}


def dead(spare):
    return spare[:, :1] > 1


def bump(i):
    return jax.ops.segment_sum(jnp.ones((BATCH, WIDTH)), i // 2, HEIGHT)


def lookahead(t, slow, i, alike):
    slow = jnp.where(i[0] % 2 == 0, 0.5 * slow + 0.5 * t, slow)
    return jnp.where(i[0] % 2 == 0, slow, t), slow


# Each maps a table and a spare array to new ones. `alike` applies what counts as the optimizer's.
CHANGES = {
    "nothing": lambda t, spare, i, alike: (t, spare),
    "mask": lambda t, spare, i, alike: (jnp.where(dead(spare), 0.0, t), spare),
    "shrink some": lambda t, spare, i, alike: (jnp.where(dead(spare), t / 2, t), spare),
    "product": lambda t, spare, i, alike: (t * (spare > -1), spare),
    "set": lambda t, spare, i, alike: (t.at[i + 1].set(spare[i] * 0 + 0.5), spare),
    "renormalise": lambda t, spare, i, alike: (t.at[i].set(jnp.tanh(t[i])), spare),
    "add": lambda t, spare, i, alike: (t + bump(i), spare),
    "blend": lambda t, spare, i, alike: (0.9 * t + 0.1 * spare, spare),
    "pull": lambda t, spare, i, alike: (t - 0.1 * (t - spare), spare),
    "average": lambda t, spare, i, alike: (t, optax.incremental_update(t, spare, 0.1)),
    "target": lambda t, spare, i, alike: (t, optax.periodic_update(t, spare, i[0], 2)),
    "lookahead": lookahead,
    "decay": lambda t, spare, i, alike: (alike(0.9 * t, t), spare),
    "clip": lambda t, spare, i, alike: (alike(jnp.clip(t, -0.5, 0.5), t), spare),
}
STATE_CHANGES = {
    **dict.fromkeys("abcd", lambda x, spare, i: x),
    "mask": lambda x, spare, i: jnp.where(dead(spare), 0.5, x),
    "set": lambda x, spare, i: x.at[i + 1].set(0.5),
}
APPLICATIONS = {
    "apply": lambda t, u, i: optax.apply_updates(t, u),
    "reversed": lambda t, u, i: u + t,
    "halved": lambda t, u, i: t + u / 2,
    "with rows": lambda t, u, i: t + (u + bump(i)),
    "but the first": lambda t, u, i: t + u.at[i[0]].set(0),
    "if finite": lambda t, u, i: jnp.where(i[0] > 9, t + u, t),
}
LOGS = {
    "norms": lambda old, g, u, new, s: [optax.tree.norm(x) for x in (old, g, u, new)],
    "change": lambda old, g, u, new, s: (abs(new - old).max(), (u != 0).any(1).sum()),
    "state": lambda old, g, u, new, s: [x[:5] for x in jax.tree.leaves(s) if x.ndim],
    "arrays": lambda old, g, u, new, s: {"g": g, "u": u, "size": abs(new)},
    "now and then": lambda old, g, u, new, s: lax.cond(g.sum() > 0, jnp.sum, jnp.max, new * u),
}
LOOPS = {
    "once": lambda step, c, batches: step(c, batches[0]),
    "jit": lambda step, c, batches: jax.jit(step)(c, batches[0]),
    "python": lambda step, c, batches: step(step(c, batches[0])[0], batches[1]),
    "scan": lambda step, c, batches: lax.scan(step, c, batches),
    "while": lambda step, c, batches: (
        lax.fori_loop(0, 1 + batches[0, 0] % 2, lambda n, c: step(c, batches[n])[0], c),
        (),
    ),
    "cond": lambda step, c, batches: (
        lax.cond(batches[0, 0] > 0, lambda c: step(c, batches[0])[0], lambda c: c, c),
        (),
    ),
}


class Recipe(NamedTuple):
    lookup: str
    gradient: str
    optimizer: str
    before: str
    application: str
    after: str
    state_change: str
    log: str
    loop: str
    mapped: bool

    @classmethod
    def of(cls, seed):
        """Any run of seeds goes through each list, in an order of its own."""
        lists = LOOKUPS, GRADIENTS, OPTIMIZERS, CHANGES, APPLICATIONS, CHANGES, STATE_CHANGES
        names = []
        for number, choices in enumerate([*lists, LOGS, LOOPS, [False] * 4 + [True]]):
            turn, place = divmod(seed, len(choices))
            names.append(random.Random(f"{number} {turn}").sample([*choices], len(choices))[place])
        return cls(*names)

    @property
    def may_be_refused(self):
        """Nothing tells whether a decay ends one step or starts the next."""
        return self.before in ("decay", "clip") and self.loop == "python"


def make_step(recipe, by_definition, logs=True):
    (read, rows_of), tx = LOOKUPS[recipe.lookup], OPTIMIZERS[recipe.optimizer]
    grad = jax.grad(lambda t, i: jnp.sin(read(t, i) + 1).sum())

    def step(carry, ids):
        rows = [rows_of(x) if rows_of else x for x in ids.reshape(2, -1)]
        touched = jnp.zeros((HEIGHT, 1), bool).at[jnp.concatenate(rows)].set(True)

        def keep(new, old):
            return jnp.where(touched, new, old) if by_definition and new.ndim == 2 else new

        start, state, spare = carry
        table, spare = CHANGES[recipe.before](start, spare, ids, keep)
        gradient = GRADIENTS[recipe.gradient](grad, table, ids)
        updates, new_state = tx.update(gradient, state, table)
        updates, state = keep(updates, 0), jax.tree.map(keep, new_state, state)
        if by_definition and recipe.before in ("decay", "clip"):
            # The optimizer is computed whole, so it sees every row decayed.
            whole = CHANGES[recipe.before](start, spare, ids, lambda new, _: new)[0]
            updates = keep(tx.update(gradient, carry[1], whole)[0], 0)
        table = APPLICATIONS[recipe.application](table, updates, ids)
        table, spare = CHANGES[recipe.after](table, spare, ids, keep)
        change = STATE_CHANGES[recipe.state_change]
        state = jax.tree.map(lambda x: change(x, carry[2], ids) if x.ndim else x, state)
        logged = LOGS[recipe.log](start, gradient, updates, table, state) if logs else ()
        return (table, state, spare), logged

    run = partial(LOOPS[recipe.loop], step)
    return jax.vmap(run) if recipe.mapped else run


def arguments_for(recipe, seed):
    table, tx = normal(seed, HEIGHT, WIDTH), OPTIMIZERS[recipe.optimizer]
    state = jax.jit(lambda: tx.update(jnp.cos(table), tx.init(table), table)[1])()
    carry, ids = (table, state, normal(seed + 1, HEIGHT, WIDTH)), integers(seed, 40, 2, 2, BATCH)
    if recipe.mapped:
        return jax.tree.map(lambda x: jnp.stack([x, x]), carry), ids
    return carry, ids[0]


@pytest.mark.parametrize("seed", range(2 * len(LOOKUPS)))
def test_a_step_is_lazy_by_the_definition_with_or_without_its_logs(seed):
    recipe = Recipe.of(seed)
    arguments = arguments_for(recipe, seed)
    logging, silent = (
        jax.jit(tfl.row_sparse(make_step(recipe, False, logs), lazy=True)) for logs in (True, False)
    )
    try:
        results = logging(*arguments)
    except ValueError as error:
        assert recipe.may_be_refused and "lazy=True cannot tell" in str(error)
    else:
        assert_close(results, jax.jit(make_step(recipe, True))(*arguments), 2e-4, 2e-5)
        assert_close(silent(*arguments)[0], results[0], 1e-5, 1e-6)
