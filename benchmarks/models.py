"""Models other than the main step, as their users write them, in Flax, Keras and eager mode."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import tensorflow_lite_py as tfl
from benchmarks.harness import OURS, Contender, Result, peer
from benchmarks.training import race_steps
from benchmarks.work import LEARNING_RATE

Draw = Callable[[int], np.ndarray]


def weights(*shapes: tuple[int, ...]) -> list[np.ndarray]:
    block = np.random.default_rng(0).normal(0, 0.05, 100_003).astype(np.float32)
    return [np.resize(block, shape) for shape in shapes]


def zipf_ids(height: int, *shape: int) -> Draw:
    ids = np.random.default_rng(1).zipf(1.1, (32, *shape)) % height * 7919 % height
    return lambda call: ids[call % len(ids)].astype(np.int32)


def on_device(draw: Draw) -> Callable[[int], tuple[jax.Array]]:
    return lambda call: (jnp.asarray(draw(call)).block_until_ready(),)


def in_jax(loss: Callable[..., Any], params: Any, draw: Draw, wrap: bool = True) -> Contender:
    params, tx = jax.tree.map(jnp.array, params), optax.adagrad(LEARNING_RATE)
    state = tx.init(params)

    def step(params: Any, state: Any, batch: jax.Array) -> Any:
        value, gradients = jax.value_and_grad(loss)(params, batch)
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    jitted = jax.jit(tfl.row_sparse(step) if wrap else step, donate_argnums=(0, 1))

    def run(batch: jax.Array) -> jax.Array:
        nonlocal params, state
        params, state, value = jax.block_until_ready(jitted(params, state, batch))
        return value

    return Contender(run, on_device(draw))


def in_torch(loss: Callable[..., Any], arrays: list[np.ndarray], draw: Draw) -> Contender | None:
    """`loss` gets `torch.nn.functional`, the ids and the weights."""
    if (torch := peer("torch")) is None:
        return None
    torch.sparse.check_sparse_tensor_invariants.disable()
    params = [torch.tensor(x, requires_grad=True) for x in arrays]
    optimizer = torch.optim.Adagrad(params, LEARNING_RATE, initial_accumulator_value=0.1)

    def run(ids: Any) -> float:
        optimizer.zero_grad()
        value = loss(torch.nn.functional, ids, *params)
        value.backward()
        optimizer.step()
        return value.item()

    return Contender(run, lambda call: (torch.tensor(draw(call)).long(),))


def hash_grid(points: int) -> Result:
    """Müller et al., "Instant Neural Graphics Primitives" (2022): 16 levels of 2¹⁹ × 2."""
    levels, height = 16, 2**19
    corners = np.indices((2, 2, 2)).reshape(3, -1).T

    def loss(params: list[jax.Array], positions: jax.Array) -> jax.Array:
        *tables, hidden, output = params
        features = []
        for table, cells in zip(tables, np.geomspace(16, 2048, levels).round(), strict=True):
            offsets, cell = jnp.modf(positions[:, None] * cells)
            x, y, z = jnp.unstack((cell + corners).astype(jnp.uint32), axis=-1)
            ids = (x ^ y * np.uint32(2654435761) ^ z * np.uint32(805459861)) % height
            shares = jnp.where(corners, offsets, 1 - offsets).prod(-1, keepdims=True)
            features.append((table[ids] * shares).sum(1))
        colors = jax.nn.relu(jnp.concatenate(features, 1) @ hidden) @ output
        return jnp.square(colors - jnp.sin(9 * positions)).sum()

    def draw(call: int) -> np.ndarray:
        return np.random.default_rng(call).random((points, 3), np.float32)

    params = weights(*[(height, 2)] * levels, (2 * levels, 64), (64, 3))
    entrants = {OURS: in_jax(loss, params, draw), "plain": in_jax(loss, params, draw, wrap=False)}
    return race_steps(f"Hash grid, {points:,} points", entrants)


def deep_fm() -> Result:
    """39 fields share a table of width 10 and one of width 1."""
    height, draw = 5_000_000, zipf_ids(5_000_000, 2000, 39)
    arrays = weights((height, 10), (height, 1), (390, 100), (100, 1))

    class DeepFM(nn.Module):
        @nn.compact
        def __call__(self, ids: jax.Array) -> jax.Array:
            rows, linear = nn.Embed(height, 10)(ids), nn.Embed(height, 1)(ids).sum((1, 2))
            pairs = (rows.sum(1) ** 2 - (rows**2).sum(1)).sum(1) / 2
            hidden = nn.relu(nn.Dense(100, use_bias=False)(rows.reshape(len(ids), -1)))
            return nn.softplus(linear + pairs + nn.Dense(1, use_bias=False)(hidden)[:, 0]).mean()

    def theirs(functional: Any, ids: Any, table: Any, biases: Any, hidden: Any, out: Any) -> Any:
        rows, linear = (functional.embedding(ids, x, sparse=True) for x in (table, biases))
        pairs = (rows.sum(1) ** 2 - (rows**2).sum(1)).sum(1) / 2
        deep = (rows.flatten(1) @ hidden).relu() @ out
        return functional.softplus(linear.sum((1, 2)) + pairs + deep[:, 0]).mean()

    names = (
        ("Embed_0", "embedding"),
        ("Embed_1", "embedding"),
        *((f"Dense_{i}", "kernel") for i in (0, 1)),
    )
    params = {layer: {name: x} for (layer, name), x in zip(names, arrays, strict=True)}
    ours = in_jax(DeepFM().apply, {"params": params}, draw)
    return race_steps("DeepFM in Flax", {OURS: ours, "PyTorch": in_torch(theirs, arrays, draw)})


def text_classifier() -> Result:
    """The mean of 200 words' rows, as in fastText."""
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    draw, arrays = zipf_ids(400_000, 256, 200), weights((400_000, 100), (100, 20))
    labels, layers = np.arange(256) % 20, keras.layers
    stack = layers.Embedding(400_000, 100), layers.GlobalAveragePooling1D()
    model = keras.Sequential(
        [keras.Input((200,), dtype="int32"), *stack, layers.Dense(20, use_bias=False)]
    )
    model.set_weights(arrays)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adagrad(LEARNING_RATE), loss)
    model.train_step = tfl.row_sparse(model.train_step, strict=True)

    def theirs(functional: Any, ids: Any, table: Any, output: Any) -> Any:
        means = functional.embedding_bag(ids, table, sparse=True)
        return functional.cross_entropy(means @ output, ids.new_tensor(labels))

    ours = Contender(partial(model.train_on_batch, y=labels), on_device(draw))
    entrants = {OURS: ours, "PyTorch": in_torch(theirs, arrays, draw)}
    return race_steps("A text classifier in Keras", entrants)


def trans_e() -> Result:
    """Each example is a head, a relation, a tail and a false tail."""
    draw, arrays = zipf_ids(3_000_000, 4, 1000), weights((3_000_000, 50), (1300, 50))

    def margins(lookup: Callable[..., Any], ids: Any, entities: Any, relations: Any) -> Any:
        rows = lookup(entities, ids[:3])
        moved = rows[0] + lookup(relations, ids[3] % 1300)
        return 1 + abs(moved - rows[1]).sum(1) - abs(moved - rows[2]).sum(1)

    def ours(wrap: Callable[..., Any]) -> Contender:
        tables = list(map(tfl.Variable, arrays))
        optimizer = tfl.Optimizer(tfl.optimizers.sparse_adagrad(LEARNING_RATE))

        @wrap
        def step(ids: jax.Array) -> jax.Array:
            with tfl.GradientTape() as tape:
                loss = jax.nn.relu(margins(lambda table, ids: table[ids], ids, *tables)).sum()
            optimizer.apply_gradients(zip(tape.gradient(loss, tables), tables, strict=True))
            return loss

        def run(ids: jax.Array) -> jax.Array:
            loss = step(ids)
            if wrap is not tfl.function:  # one call updates both tables, and this read waits for it
                tfl.embedding_lookup(tables[0], 0).block_until_ready()
            return loss.block_until_ready()

        return Contender(run, on_device(draw))

    def theirs(functional: Any, *operands: Any) -> Any:
        lookup = lambda table, ids: functional.embedding(ids, table, sparse=True)  # noqa: E731
        return margins(lookup, *operands).relu().sum()

    entrants = {f"{OURS}.function": ours(tfl.function), f"{OURS}, not compiled": ours(lambda x: x)}
    return race_steps(
        "TransE in eager mode", entrants | {"PyTorch": in_torch(theirs, arrays, draw)}
    )


def run() -> list[Result]:
    return [*map(hash_grid, (1024, 16_384)), deep_fm(), text_classifier(), trans_e()]
