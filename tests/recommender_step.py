"""The main job in miniature: two tables and a pairwise loss."""

import jax
import numpy as np
import optax

from tests.support import normal


def random_tables(rows, width=8):
    return {"users": 0.3 * normal(0, rows, width), "items": 0.3 * normal(1, rows, width)}


def triples(steps, batch, distinct):
    return np.random.default_rng(0).integers(0, distinct, (steps, 3, batch), np.int32)


def pairwise_loss(params, batch):
    user, liked, other = (
        params["users"][batch[0]],
        params["items"][batch[1]],
        params["items"][batch[2]],
    )
    return jax.nn.softplus((user * (other - liked)).sum(-1)).sum()


def make_step(value_and_grad, tx, loss=pairwise_loss):
    def step(params, state, batch):
        value, gradients = value_and_grad(loss)(params, batch)
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def train(value_and_grad, tx, params, batches):
    step, state = jax.jit(make_step(value_and_grad, tx)), tx.init(params)
    for batch in batches:
        params, state, _ = step(params, state, batch)
    return params
