"""Trains a recommender with row-sparse gradients, and compares it with the most popular items."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import ratings
from matplotlib.figure import Figure
from tqdm import trange

import tensorflow_lite_py as tfl

WIDTH, BATCH, NEGATIVES, L2 = 32, 1024, 256, 0.05
USERS_PER_CHUNK = 256  # ranked at a time, so that memory does not follow users × items

Params = dict[str, jax.Array]
Batch = tuple[np.ndarray, np.ndarray, np.ndarray]

OPTIMIZER = optax.chain(
    tfl.optimizers.clip_by_global_norm(300.0),
    tfl.optimizers.sparse_adagrad(0.1),
)
ROUNDING_OPTIMIZER = tfl.optimizers.stochastic_rounding(OPTIMIZER)
PRECISION = tfl.metrics.PrecisionAtK(10)


def init(key: jax.Array, users: int, items: int) -> Params:
    user_key, item_key = jax.random.split(key)
    return {
        "users": 0.05 * jax.random.normal(user_key, (users, WIDTH)),
        "items": 0.05 * jax.random.normal(item_key, (items, WIDTH)),
        "bias": jnp.zeros(items),
    }


def optimizer_for(params: Params) -> optax.GradientTransformation:
    return OPTIMIZER if params["items"].dtype == jnp.float32 else ROUNDING_OPTIMIZER


def rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    return tfl.embedding_lookup(table, ids).astype(jnp.float32)


def loss(params: Params, batch: Batch) -> jax.Array:
    """A softmax over each user's liked item and some random ones that the batch shares."""
    users, liked, others = batch
    user = rows(params["users"], users)
    good, bad = rows(params["items"], liked), rows(params["items"], others)
    good_score = (user * good).sum(1) + rows(params["bias"], liked)
    scores = jnp.column_stack([good_score, user @ bad.T + rows(params["bias"], others)])
    penalty = sum((x**2).sum() for x in (user, good, bad))
    return (jax.nn.logsumexp(scores, 1) - good_score).sum() + L2 * penalty


@partial(jax.jit, donate_argnums=(0, 1))
def step(
    params: Params, state: optax.OptState, batch: Batch
) -> tuple[Params, optax.OptState, jax.Array]:
    value, gradients = tfl.value_and_grad(loss, sparse=True)(params, batch)
    updates, state = optimizer_for(params).update(gradients, state, params)
    return optax.apply_updates(params, updates), state, value / len(batch[0])


def batches(likes: ratings.Likes, seed: int, epoch: int) -> Iterator[Batch]:
    rng = np.random.default_rng([seed, epoch])
    pairs, size = rng.permutation(likes.train), min(BATCH, len(likes.train))
    for start in range(0, len(pairs) - size + 1, size):
        yield *pairs[start : start + size].T, rng.integers(0, likes.items, NEGATIVES, np.int32)


@jax.jit
def scores_for(params: Params, users: jax.Array) -> jax.Array:
    return rows(params["users"], users) @ params["items"].T + params["bias"]


def precision_at_10(likes: ratings.Likes, score: Callable[[np.ndarray], jax.Array]) -> float:
    """Over users with held-out likes. Items that a user liked in training are never ranked."""

    def items_of(users: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        starts, ends = np.searchsorted(pairs[:, 0], [users, users + 1])
        width = 1 << int((ends - starts).max()).bit_length()  # few shapes, so few compilations
        places = starts[:, None] + np.arange(width)
        return np.where(places < ends[:, None], pairs[:, 1].take(places, mode="clip"), -1)

    state, judged = PRECISION.init(), np.unique(likes.held_out[:, 0])
    for users in np.split(judged, range(USERS_PER_CHUNK, len(judged), USERS_PER_CHUNK)):
        targets, seen = items_of(users, likes.held_out), items_of(users, likes.train)
        state = PRECISION.update(state, score(users), targets, exclude=seen)
    return float(PRECISION.compute(state))


def most_popular(likes: ratings.Likes) -> float:
    counts = jnp.bincount(likes.train[:, 1], length=likes.items).astype(jnp.float32)
    return precision_at_10(likes, lambda users: jnp.tile(counts, (len(users), 1)))


def plot(path: Path, losses: list[float], precisions: list[float], baseline: float) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    epochs = range(1, len(losses) + 1)
    left.plot(epochs, losses)
    left.set(xlabel="epoch", title="Training loss per like")
    right.plot(epochs, precisions, label="trained")
    right.axhline(baseline, color="gray", linestyle="--", label="most popular")
    right.set(xlabel="epoch", title="Held-out precision@10")
    right.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, got {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=positive, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--plot", type=Path, default=Path("out/learning_curve.png"))
    ratings.add_flags(parser)
    flags = parser.parse_args()

    likes = ratings.load(flags)
    print(
        f"{likes.users:,} users, {likes.items:,} items, {len(likes.train):,} likes to train on, "
        f"{len(likes.held_out):,} held out ({flags.ratings or 'MovieLens, by GroupLens'})"
    )
    params = init(jax.random.key(flags.seed), likes.users, likes.items)
    params = {name: table.astype(flags.dtype) for name, table in params.items()}
    state = optimizer_for(params).init(params)
    losses, precisions = [], []
    for epoch in (progress := trange(flags.epochs, unit="epoch")):
        values = []
        for batch in batches(likes, flags.seed, epoch):
            params, state, value = step(params, state, batch)
            values.append(value)
        losses.append(float(np.mean(values)))
        precisions.append(precision_at_10(likes, partial(scores_for, params)))
        progress.set_postfix(loss=losses[-1], precision=precisions[-1])

    baseline = most_popular(likes)
    plot(flags.plot, losses, precisions, baseline)
    print(f"Saved the learning curve to {flags.plot}")
    print(f"precision@10: {precisions[-1]:.4f} (most popular: {baseline:.4f})")


if __name__ == "__main__":
    main()
