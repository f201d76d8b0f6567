"""A trainer publishes int8 tables as it goes, and a server follows it by the rows that changed.

Start `train DIRECTORY` and `serve DIRECTORY` in two terminals, in either order. The clicks are made
up: a few users and items get most of them, and each user clicks the items of one of 16 topics.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import tensorflow_lite_py as tfl

ROWS, WIDTH, TOPICS, BATCH, PUBLISH_EVERY = 100_000, 64, 16, 256, 20
OPTIMIZER = optax.adagrad(0.5)

Tables = dict[str, jax.Array]


def init() -> Tables:
    users, items = 0.01 * jax.random.normal(jax.random.key(0), (2, ROWS, WIDTH))
    return {"users": users, "items": items}


def quantized(tables: Tables) -> dict[str, tfl.QuantizedTable]:
    return {name: tfl.quantize_table(table) for name, table in tables.items()}


def clicks(step: int) -> tuple[np.ndarray, np.ndarray]:
    """An id's topic is its remainder by `TOPICS`."""
    rng = np.random.default_rng(step)
    ranks = rng.zipf(1.5, (2, BATCH)) % (ROWS // TOPICS)
    users, items = ranks * TOPICS + rng.integers(TOPICS, size=BATCH)
    return users, items


def loss(tables: Tables, users: jax.Array, items: jax.Array) -> jax.Array:
    scores = tables["users"][users] @ tables["items"][items].T  # other items are the negatives
    return optax.softmax_cross_entropy_with_integer_labels(scores, jnp.arange(BATCH)).sum()


@partial(jax.jit, donate_argnums=(0, 1))
@tfl.row_sparse
def train_step(tables: Tables, slots: optax.OptState, *batch: jax.Array) -> tuple:
    updates, slots = OPTIMIZER.update(jax.grad(loss)(tables, *batch), slots)
    return optax.apply_updates(tables, updates), slots


def train(directory: Path, steps: int) -> None:
    tables = init()
    slots, done = OPTIMIZER.init(tables), tfl.latest_checkpoint(directory) or 0
    if done:
        state = tfl.restore_checkpoint(directory, {"training": (tables, slots)}, partial=True)
        tables, slots = state["training"]
    for step in range(done + 1, steps + 1):
        tables, slots = train_step(tables, slots, *clicks(step))
        if step % PUBLISH_EVERY == 0 or step == steps:
            state = {"training": (tables, slots), "serving": quantized(tables)}
            tfl.save_checkpoint(directory, step, state, keep=3, incremental=True, wait=False)
            print(f"Publishing step {step}", flush=True)


@jax.jit
def recommend(tables: dict[str, tfl.QuantizedTable], users: jax.Array) -> jax.Array:
    return tfl.top_k(tfl.embedding_lookup(tables["users"], users), tables["items"], 5)[1]


def serve(directory: Path, steps: int) -> None:
    """It takes updates between requests, so it can let them write in place."""
    state, held = jax.eval_shape(lambda: {"serving": quantized(init())}), None
    users = np.arange(TOPICS, 2 * TOPICS)  # the most active, in place of real requests
    while held is None or held < steps:
        if (latest := tfl.latest_checkpoint(directory)) in (None, held):
            time.sleep(0.05)
            continue
        try:
            state = tfl.restore_checkpoint(
                directory, state, latest, partial=True, since=held, donate=held is not None
            )
        except FileNotFoundError:  # the trainer has deleted it, so there is a later one
            continue
        except ValueError:  # a rollback may have deleted or replaced the step that it holds
            if held is None:
                raise
            held = None
            continue
        held, items = latest, np.asarray(recommend(state["serving"], users))
        on_topic = np.mean(items % TOPICS == users[:, None] % TOPICS)
        print(f"Serving step {held}: {on_topic:.0%} on topic, {items[0].tolist()}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["train", "serve"])
    parser.add_argument("directory", type=Path, help="where the trainer saves, and resumes from")
    parser.add_argument("--steps", type=int, default=1000, help="both stop at this step")
    flags = parser.parse_args()
    (train if flags.role == "train" else serve)(flags.directory, flags.steps)
