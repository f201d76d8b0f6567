"""Every part works under JAX's checking modes, exports a symbolic batch, and survives a new JAX."""

import contextlib
import gc
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tensorflow_lite_py as tfl
from tests.support import assert_close, integers, normal

IDS = np.array([[1, 1, 7], [3, -1, 0]], np.int32)


def table_of(dtype):
    return normal(0, 41, 3).astype(dtype)


def total(x):
    return jnp.square(x).sum()


def bags(dtype):
    def loss(table, weights):
        padded = tfl.embedding_bag(table, IDS, weights, combiner="sqrtn", padding_id=-1)
        ragged = tfl.embedding_bag(table, IDS[0], combiner="mean", segment_ids=[0, 2, 2])
        return total(padded) + total(ragged) + total(tfl.embedding_lookup(table, 5, max_norm=0.5))

    return jax.jit(tfl.grad(loss, (0, 1)))(table_of(dtype), jnp.ones(IDS.shape, dtype))


def optimizers(dtype):
    table = table_of(dtype)
    gradient = tfl.grad(lambda t: total(tfl.embedding_lookup(t, IDS, padding_id=-1)))(table)
    clip = tfl.optimizers.clip_by_global_norm(1.0)
    results = [tfl.sparse_apply_adagrad(table, abs(table), 0.1, table[:2], [1, 1], epsilon=0.1)]
    for tx in [
        optax.chain(clip, tfl.optimizers.sparse_adagrad(0.1, rowwise=True)),
        tfl.optimizers.lazy(optax.chain(optax.clip_by_block_rms(0.1), optax.trace(0.9))),
    ]:
        results.append(table + jax.jit(tx.update)(gradient, tx.init(table), table)[0])
    return results


def wrapped_step(dtype):
    def step(table):
        gradient = jax.grad(lambda t: total(t[IDS[0]]))(table)
        return table - gradient / (abs(gradient) + 0.5).sum()

    return jax.jit(tfl.row_sparse(step, strict=True))(table_of(dtype))


def clips(dtype):
    def loss(x):
        by_value = tfl.clip_by_value(tfl.clip_by_value_gradient(x, -1, 1, x)[0], -0.5, x[0] + 9)
        by_norms = tfl.clip_by_average_norm(tfl.clip_by_norm(x, 1.0, axes=1), 0.01)
        return total(by_value) + total(tfl.clip_by_global_norm([by_norms, x], 0.1)[0][0])

    return jax.jit(jax.value_and_grad(loss))(table_of(dtype))


def pools(dtype):
    def loss(x):
        options = {"key": jax.random.key(0), "overlapping": True}
        x = tfl.fractional_avg_pool(x, 1.2, pseudo_random=True, **options).output
        return total(tfl.fractional_max_pool(x, 1.5, **options).output)

    return jax.jit(jax.value_and_grad(loss))(normal(0, 1, 5, 5, 2).astype(dtype))


def metrics(dtype):
    scores, weights = table_of(dtype)[:2], jnp.ones(2, dtype)
    return [
        tfl.metrics.GroupedPrecision()(IDS, np.tile(IDS, 12), weights),
        tfl.metrics.GroupedRecall(label_id=1)(np.tile(IDS, 12), np.tile(IDS, 12)),
        tfl.metrics.PrecisionAtK(2)(scores, IDS, exclude=[0, 1]),
        tfl.metrics.NDCG()(np.tile(IDS, 12), IDS, weights),
        tfl.metrics.MRR()(IDS, IDS),
        tfl.metrics.MeanAveragePrecision()(IDS, IDS),
        tfl.metrics.AUC()(jax.nn.sigmoid(scores), IDS > 0, weights[:, None]),
        tfl.metrics.Mean()(scores),
    ]


def raw_ids(dtype):
    vocabulary = tfl.Vocabulary(41, min_count=2)
    ids, fresh, _ = vocabulary.update(vocabulary.init(), tfl.id_keys(IDS))
    return ids, tfl.reset_rows(table_of(dtype), fresh, lambda rows: jnp.ones((rows, 3), dtype))


def sampled_losses(dtype):
    key, labels = jax.random.key(0), abs(IDS)

    def loss(table, biases):
        inputs = tfl.embedding_lookup(table, IDS[0, 1:])
        by_rejection = tfl.sampling.log_uniform(key, labels, 4, 41)
        by_race = tfl.sampling.Unigram(np.arange(1, 42))(key, labels, 41)
        in_batch = {"candidate_ids": [1, 7], "candidate_probabilities": [0.5, 0.25]}
        return (
            tfl.losses.sampled_softmax_loss(table, biases, labels, inputs, by_rejection)
            + tfl.losses.nce_loss(table, biases, labels, inputs, by_race)
            + tfl.losses.in_batch_softmax_loss(inputs, inputs, **in_batch)
        ).sum()

    return jax.jit(tfl.value_and_grad(loss, (0, 1)))(table_of(dtype), jnp.zeros(41, dtype))


def retrieval(dtype):
    def loss(queries, table):
        scores, ids = tfl.top_k(queries, table, 4, exclude=IDS)
        return total(scores), ids

    return jax.jit(tfl.grad(loss, (0, 1), has_aux=True))(table_of(dtype)[:2], table_of(dtype))


def eager_mode(dtype):
    strategy = tfl.distribute.MirroredStrategy()
    with strategy.scope():
        table, optimizer = tfl.Variable(table_of(dtype)), tfl.Optimizer(optax.sgd(0.5))
        precision = tfl.StreamingMetric(tfl.metrics.GroupedPrecision())

    def step(ids):
        with tfl.GradientTape() as tape:
            loss = total(table[ids])
        optimizer.apply_gradients([(tape.gradient(loss, table), table)])
        precision.update(ids, ids)

    ids = integers(0, 41, 8, 1)
    step(ids), tfl.function(step)(ids), strategy.run(step, ids)
    return table.value, precision.result()


@contextlib.contextmanager
def checking():
    gc.freeze()  # each leak check would walk all that earlier tests have cached
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.checking_leaks(),
        jax.debug_nans(True),
    ):
        yield


@pytest.mark.parametrize(
    "part",
    [
        bags,
        optimizers,
        wrapped_step,
        clips,
        pools,
        metrics,
        raw_ids,
        sampled_losses,
        retrieval,
        eager_mode,
    ],
)
def test_checking_modes_change_no_result(part):
    with checking():
        checked = part(jnp.bfloat16)  # in which the library mixes dtypes most
    assert_close(checked, part(jnp.bfloat16), 1e-2)


def segment_means(table, ids):
    segments = jnp.arange(ids.shape[0]) // 2
    count = (ids.shape[0] + 1) // 2
    return tfl.embedding_bag(table, ids, combiner="mean", segment_ids=segments, num_segments=count)


@pytest.mark.parametrize(
    ("function", "example"),
    [
        (lambda ids: segment_means(table_of("f"), ids), integers(0, 41, 5)),
        (lambda ids: tfl.embedding_bag(table_of("f"), ids, combiner="mean"), integers(0, 41, 5, 2)),
        (lambda x: tfl.top_k(x, table_of("f"), 2), normal(1, 5, 3)),
        (lambda x: tfl.fractional_avg_pool(x, 1.5, deterministic=True), normal(0, 3, 5, 5, 2)),
        (lambda x: tfl.fractional_max_pool(x, 1.5, key=jax.random.key(0)), normal(0, 3, 5, 5, 2)),
    ],
)
def test_an_export_takes_any_batch_size(function, example):
    shape = *jax.export.symbolic_shape("batch"), *example.shape[1:]
    exported = jax.export.export(jax.jit(function))(jax.ShapeDtypeStruct(shape, example.dtype))
    assert_close(exported.call(example), jax.jit(function)(example))


WITHOUT_HOOKS = """
import jax, jax.extend.core, jax.numpy as jnp, optax, pytest
from jax.interpreters import batching
del jax.extend.core.set_current_trace, jax.extend.core.find_top_trace, jax.core.Trace
vars(batching).pop("primitive_batchers", None)

import tensorflow_lite_py as tfl
gradient = tfl.grad(lambda t: tfl.embedding_lookup(t, [1]).sum())(table := jnp.ones(3))
tx = tfl.optimizers.lazy(optax.sgd(1.0))
assert (table + tx.update(gradient, tx.init(table))[0]).tolist() == [1, 0, 1]
assert tfl.distribute.Reduction.SUM and not hasattr(tfl, "no_such_name")
for use in lambda: tfl.GradientTape, lambda: tfl.distribute.MirroredStrategy:
    with pytest.raises(ImportError, match="eager mode, which does not work with JAX"):
        use()
"""


def test_the_pure_core_works_without_the_hooks_of_the_tape():
    subprocess.run([sys.executable, "-c", WITHOUT_HOOKS], cwd=Path(__file__).parents[1], check=True)
