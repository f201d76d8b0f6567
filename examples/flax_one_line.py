"""An ordinary Flax model and optax chain, before and after one line: `tfl.row_sparse`."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

import tensorflow_lite_py as tfl


class TwoTowers(nn.Module):
    rows: int

    @nn.compact
    def __call__(self, users: jax.Array, items: jax.Array) -> jax.Array:
        user = nn.Dense(64)(nn.Embed(self.rows, 64, name="users")(users))
        return (user * nn.Embed(self.rows, 64, name="items")(items)).sum(-1)


def step(state: TrainState, users: jax.Array, items: jax.Array, clicks: jax.Array) -> TrainState:
    def loss(params: Any) -> jax.Array:
        logits = state.apply_fn(params, users, items)
        return optax.sigmoid_binary_cross_entropy(logits, clicks).sum()

    return state.apply_gradients(grads=jax.grad(loss)(state.params))


before = jax.jit(step, donate_argnums=0)
after = jax.jit(tfl.row_sparse(step), donate_argnums=0)


def train(jitted_step: Callable[..., TrainState], rows: int) -> tuple[TrainState, float]:
    """Ten steps on random clicks. Returns the state, and the median milliseconds of a step."""
    rng, model = np.random.default_rng(0), TwoTowers(rows)
    batches = [(*rng.integers(0, rows, (2, 1024)), rng.random(1024) < 0.5) for _ in range(10)]
    state = TrainState.create(
        apply_fn=model.apply,
        params=jax.jit(model.init)(jax.random.key(0), *batches[0][:2]),
        tx=optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(0.1)),
    )
    if jitted_step is after:
        print(tfl.explain(after, state, *batches[0]), end="\n\n")
    times = []
    for batch in batches:
        start = time.perf_counter()
        state = jax.block_until_ready(jitted_step(state, *batch))
        times.append(1e3 * (time.perf_counter() - start))
    return state, statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000, help="in each table")
    rows = parser.parse_args().rows
    (dense, dense_ms), (sparse, sparse_ms) = train(before, rows), train(after, rows)
    gaps = jax.tree.map(lambda a, b: float(abs(a - b).max()), dense.params, sparse.params)
    print(f"before: {dense_ms:.1f} ms a step")
    print(f"after:  {sparse_ms:.1f} ms a step")
    print(f"largest difference in any weight: {max(jax.tree.leaves(gaps)):.1e}")


if __name__ == "__main__":
    main()
