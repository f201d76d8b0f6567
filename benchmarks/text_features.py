"""Eight jagged text features and an MLP, from text to weights, beside TensorFlow and TorchRec.

Each library gets its batch in the form that suits it, untimed. Their hashes differ, and so do their
losses. This library and TorchRec give each id a row of its own; TensorFlow's hashing does not.
"""

import itertools
import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pyarrow as pa

import tensorflow_lite_py as tfl
from benchmarks.harness import OURS, Contender, Result, cpu_peer, race
from benchmarks.raw_ids import CASES, as_text, draw
from benchmarks.work import HIDDEN, LEARNING_RATE

FEATURES, ROWS, WIDTH, ITEMS = 8, 250_000, 32, 200_000
MEAN_LENGTH = 4
VOCABULARY, TX = tfl.Vocabulary(ROWS), optax.adagrad(LEARNING_RATE)
MLP = [
    np.random.default_rng(1).normal(0, 0.1, shape).astype(np.float32)
    for shape in ((FEATURES * WIDTH, HIDDEN), (HIDDEN, 1))
]

Batch = list[pa.ListArray]


def batches(count: int, kind: str) -> list[Batch]:
    """About `count` ids in each, in lists of 1 to 7."""
    examples, seeds = count // (FEATURES * MEAN_LENGTH), itertools.count()

    def column(seed: int) -> pa.ListArray:
        lengths = np.random.default_rng(seed).integers(1, 2 * MEAN_LENGTH, examples)
        ids = as_text(draw(lengths.sum(), kind, seed, ITEMS))
        return pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), ids)

    return [[column(next(seeds)) for _ in range(FEATURES)] for _ in range(max(4, 2**18 // count))]


def start(heights: list[int]) -> tuple[Any, Any]:
    keys = jax.random.split(jax.random.key(0), FEATURES)
    tables = [0.05 * jax.random.normal(k, (n, WIDTH)) for k, n in zip(keys, heights, strict=True)]
    params = tables, list(map(jnp.array, MLP))
    return params, TX.init(params)


def step(examples: int, words: list[Any], trained: Any, features: list[Any]) -> tuple[Any, ...]:
    updated = (VOCABULARY.update(x, keys) for x, (keys, _) in zip(words, features, strict=True))
    ids, fresh, words = map(list, zip(*updated, strict=True))
    for i, rows in enumerate(fresh):
        trained = tfl.reset_rows(
            trained, rows, lambda n, i=i: start([n if j == i else ROWS for j in range(FEATURES)])
        )

    def loss(params: Any) -> jax.Array:
        (tables, mlp), bag = (
            params,
            partial(tfl.embedding_bag, padding_id=-1, num_segments=examples),
        )
        each = zip(tables, ids, features, strict=True)
        rows = jnp.hstack([bag(table, own, segment_ids=x[1]) for table, own, x in each])
        return jax.nn.softplus(jax.nn.relu(rows @ mlp[0]) @ mlp[1]).sum()

    value, gradients = jax.value_and_grad(loss)(trained[0])
    updates, state = TX.update(gradients, trained[1])
    return words, (optax.apply_updates(trained[0], updates), state), value


def ours(data: list[Batch]) -> tuple[Contender, float]:
    """Also gives the seconds that tracing and compiling take."""
    capacity = max(len(column.values) for batch in data for column in batch)
    state = [VOCABULARY.init() for _ in range(FEATURES)], start([ROWS] * FEATURES)

    def features(batch: Batch) -> list[Any]:
        return [tfl.jagged_keys(column, capacity) for column in batch]

    def run(batch: Batch) -> float:
        nonlocal state
        *state, loss = jitted(*state, features(batch))
        return float(loss)

    jitted = jax.jit(tfl.row_sparse(partial(step, len(data[0][0]))), donate_argnums=(0, 1))
    began = time.perf_counter()
    run(data[0])
    return Contender(run, lambda call: (data[call % len(data)],)), time.perf_counter() - began


def in_tensorflow(tf: Any, data: list[Batch], by_table: bool) -> Contender:
    """The lookup tables know every id beforehand."""
    tables = [tf.Variable(tf.random.normal((ROWS, WIDTH), 0, 0.05)) for _ in range(FEATURES)]
    mlp, optimizer = list(map(tf.Variable, MLP)), tf.compat.v1.train.AdagradOptimizer(LEARNING_RATE)
    rows_of = partial(tf.strings.to_hash_bucket_fast, num_buckets=ROWS)
    if by_table:
        known = as_text(draw(ITEMS, "distinct", 0, ITEMS)).to_pylist()
        pairs = tf.lookup.KeyValueTensorInitializer(known, np.arange(ITEMS))
        rows_of = tf.lookup.StaticHashTable(pairs, 0).lookup

    @tf.function(input_signature=[[tf.RaggedTensorSpec((None, None), tf.string)] * FEATURES])
    def train(features: list[Any]) -> Any:
        bag = partial(tf.nn.embedding_lookup_sparse, combiner="sum", allow_fast_lookup=True)
        with tf.GradientTape() as tape:
            ids = (x.with_values(rows_of(x.values)) for x in features)
            rows = tf.concat([bag(*pair, None) for pair in zip(tables, ids, strict=True)], 1)
            loss = tf.reduce_sum(tf.nn.softplus(tf.nn.relu(rows @ mlp[0]) @ mlp[1]))
        optimizer.apply_gradients(zip(tape.gradient(loss, tables + mlp), tables + mlp, strict=True))
        return loss

    ragged = tf.RaggedTensor.from_row_splits
    given = [
        [ragged(x.values.to_numpy(False), np.int64(x.offsets)) for x in batch] for batch in data
    ]
    return Contender(lambda batch: train(batch).numpy(), lambda call: (given[call % len(given)],))


def in_torchrec(torchrec: Any, data: list[Batch]) -> Contender:
    """It takes integers, which pandas makes. As by default, it admits new ids every 10 steps."""
    import torch
    from torchrec.modules import mc_embedding_modules, mc_modules

    names, cpu = [f"f{i}" for i in range(FEATURES)], torch.device("cpu")
    configs = [torchrec.EmbeddingBagConfig(ROWS, WIDTH, x, feature_names=[x]) for x in names]
    bags = torchrec.EmbeddingBagCollection(configs, device=cpu)
    for table in bags.embedding_bags.values():
        table.sparse = True
    modules = {
        name: mc_modules.MCHManagedCollisionModule(ROWS, cpu, mc_modules.LRU_EvictionPolicy(), 10)
        for name in names
    }
    model = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(
        bags, mc_modules.ManagedCollisionCollection(modules, configs)
    )
    torch.sparse.check_sparse_tensor_invariants.disable()
    mlp = [torch.tensor(x, requires_grad=True) for x in MLP]
    optimizer = torch.optim.Adagrad([*model.parameters(), *mlp], LEARNING_RATE)

    def run(texts: np.ndarray, lengths: Any) -> float:
        ids = torch.from_numpy((pd.util.hash_array(texts, categorize=False) >> 1).view(np.int64))
        rows = model(torchrec.KeyedJaggedTensor(names, ids, lengths=lengths))[0].values()
        optimizer.zero_grad()
        (loss := torch.nn.functional.softplus((rows @ mlp[0]).relu() @ mlp[1]).sum()).backward()
        optimizer.step()
        return loss.item()

    joined = map(pa.concat_arrays, data)
    given = [(x.values.to_numpy(False), torch.tensor(np.diff(x.offsets))) for x in joined]
    return Contender(run, lambda call: given[call % len(given)])


def job(count: int, kind: str) -> list[Result]:
    data, work = batches(count, kind), f"{FEATURES} text features, {count:,} {kind} ids"
    contender, seconds = ours(data)
    contenders = {OURS: contender}
    if tf := cpu_peer("tensorflow"):
        contenders["TensorFlow, hashing"] = in_tensorflow(tf, data, by_table=False)
        contenders["TensorFlow, lookup tables"] = in_tensorflow(tf, data, by_table=True)
    if torchrec := cpu_peer("torchrec"):
        contenders["TorchRec"] = in_torchrec(torchrec, data)
    print(first := Result(f"{work}: the first call, with compiling", {OURS: 1e3 * seconds}))
    return [first, race(work, contenders, rounds=6, warm_up=min(len(data), 8))]


def run() -> list[Result]:
    return [result for case in CASES for result in job(*case)]
