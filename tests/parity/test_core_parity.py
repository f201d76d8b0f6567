"""On ordinary input, each op agrees with live TensorFlow."""

import jax
import numpy as np
import optax
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import tensorflow_lite_py as tfl
from tests.recommender_step import random_tables, train, triples
from tests.support import assert_close

RNGS = st.integers(0, 2**31).map(np.random.default_rng)
LIMITS = st.sampled_from([0.05, 0.5, 2.0, 30.0])


def floats(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def assert_same_with_gradients(rng, ours, theirs, *inputs):
    tensors = list(map(tf.constant, inputs))
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        expected = theirs(*tensors)
    cotangent = floats(rng, *expected.shape)
    gradients = tape.gradient(expected, tensors, tf.constant(cotangent))
    actual, pullback = jax.vjp(ours, *inputs)
    assert_close(actual, expected.numpy())
    assert_close(
        pullback(cotangent), tuple(tf.convert_to_tensor(g).numpy() for g in gradients), 1e-4, 1e-5
    )


@given(RNGS, st.sampled_from([(), (3,), (4, 1), (4, 3)]))
def test_clip_by_value(rng, shape):
    x, low = floats(rng, 4, 3).round(1), np.float32(-rng.random(shape).round(1))  # ties happen
    assert_same_with_gradients(rng, tfl.clip_by_value, tf.clip_by_value, x, low, abs(low))


@given(RNGS, LIMITS, st.sampled_from([None, [0], [1], [0, 1], []]))
def test_clip_by_norm(rng, limit, axes):
    ours, theirs = (lambda x, c, lib=lib: lib.clip_by_norm(x, c, axes) for lib in (tfl, tf))
    assert_same_with_gradients(rng, ours, theirs, floats(rng, 4, 3), np.float32(limit))


@given(RNGS, LIMITS)
def test_clip_by_average_norm(rng, limit):
    theirs = tf.compat.v1.clip_by_average_norm
    assert_same_with_gradients(
        rng, tfl.clip_by_average_norm, theirs, floats(rng, 4, 3), np.float32(limit)
    )


@given(RNGS, LIMITS)
def test_global_norm_and_its_clip(rng, limit):
    inputs = floats(rng, 4, 3), floats(rng, 2)
    assert_same_with_gradients(
        rng, lambda *x: tfl.global_norm(x), lambda *x: tf.linalg.global_norm(x), *inputs
    )
    ours, theirs = (
        lambda *x, lib=lib: lib.clip_by_global_norm(x, limit)[0][0] for lib in (tfl, tf)
    )
    assert_same_with_gradients(rng, ours, theirs, *inputs)


@given(RNGS, LIMITS)
def test_indexed_slices_without_duplicates(rng, limit):
    values, ids = floats(rng, 4, 3), rng.permutation(9)[:4]
    ours = tfl.IndexedSlices(values, ids, (9, 3))
    theirs = tf.IndexedSlices(*map(tf.constant, (values, ids, (9, 3))))
    for clip in (
        lambda lib, x: lib.clip_by_value(x, -limit, limit),
        lambda lib, x: lib.clip_by_norm(x, limit),
        lambda lib, x: lib.clip_by_global_norm([x], limit)[0][0],
    ):
        assert_close(clip(tfl, ours), tf.convert_to_tensor(clip(tf, theirs)).numpy())


@given(RNGS, st.sampled_from([None, 1.5]))
def test_embedding_lookup(rng, max_norm):
    ids = rng.integers(0, 6, (2, 4))
    ours, theirs = (
        lambda t, lib=lib: lib.embedding_lookup(t, ids, max_norm=max_norm) for lib in (tfl, tf.nn)
    )
    assert_same_with_gradients(rng, ours, theirs, floats(rng, 6, 3))


@given(RNGS, st.sampled_from(["sum", "mean", "sqrtn"]))
def test_embedding_bag(rng, combiner):
    ids, bags = rng.integers(0, 6, 9), np.sort([0, 1, 2, *rng.integers(0, 3, 6)])

    def ours(table, weights):
        return tfl.embedding_bag(table, ids, weights, combiner=combiner, segment_ids=bags)

    def theirs(table, weights):
        ragged = (tf.RaggedTensor.from_value_rowids(x, bags) for x in (ids, weights))
        return tf.nn.embedding_lookup_sparse(table, *ragged, combiner=combiner)

    assert_same_with_gradients(rng, ours, theirs, floats(rng, 6, 3), abs(floats(rng, 9)) + 0.1)


@given(RNGS, st.booleans(), st.sampled_from([None, 0.01]))
def test_sparse_apply_adagrad(rng, update_slots, epsilon):
    start, sums = floats(rng, 5, 3), abs(floats(rng, 5, 3)) + 0.1
    options = {
        "lr": 0.3,
        "grad": floats(rng, 12, 3),
        "indices": rng.integers(0, 5, 12),
        "update_slots": update_slots,
    }
    op = tf.raw_ops.ResourceSparseApplyAdagrad
    if epsilon is not None:
        op, options["epsilon"] = tf.raw_ops.ResourceSparseApplyAdagradV2, epsilon
    var, accum = tf.Variable(start), tf.Variable(sums)
    op(var=var.handle, accum=accum.handle, **options)
    assert_close(tfl.sparse_apply_adagrad(start, sums, **options), (var.numpy(), accum.numpy()))


def test_200_steps_with_many_duplicates_match_v1_adagrad():
    start, batches = random_tables(50), triples(200, 128, 40)
    users, items = (tf.Variable(np.asarray(start[name])) for name in ("users", "items"))
    optimizer = tf.compat.v1.train.AdagradOptimizer(0.1)

    @tf.function
    def step(batch):
        with tf.GradientTape() as tape:
            gaps = tf.gather(items, batch[2]) - tf.gather(items, batch[1])
            loss = tf.reduce_sum(
                tf.nn.softplus(tf.reduce_sum(tf.gather(users, batch[0]) * gaps, -1))
            )
        optimizer.apply_gradients(
            zip(tape.gradient(loss, [users, items]), [users, items], strict=True)
        )

    for batch in batches:
        step(batch)
    trained = train(
        tfl.value_and_grad, optax.chain(tfl.optimizers.sparse_adagrad(0.1)), start, batches
    )
    assert_close(trained, {"users": users.numpy(), "items": items.numpy()}, 0, 1e-5)


@pytest.mark.parametrize("kind", ["Precision", "Recall"])
@given(RNGS, st.sampled_from([None, 1]), st.booleans())
def test_metrics(kind, rng, label_id, from_scores):
    scores, targets, weights = (
        floats(rng, 30, 6),
        rng.integers(0, 6, (30, 4)),
        np.float32(rng.random(30)),
    )
    predictions = np.argsort(-scores)[:, :3] if from_scores else rng.integers(0, 6, (30, 3))
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        metric = getattr(tf.compat.v1.metrics, f"{kind.lower()}_at_top_k")
        _, update = metric(targets, tf.constant(predictions), 3, label_id, weights)
        session.run(tf.compat.v1.local_variables_initializer())
        expected = session.run(update)
    if from_scores:
        actual = getattr(tfl.metrics, f"{kind}AtK")(3, label_id=label_id)(scores, targets, weights)
    else:
        actual = getattr(tfl.metrics, f"Grouped{kind}")(label_id=label_id)(
            predictions, targets, weights
        )
    assert_close(actual, expected)


def test_auc_and_mean():
    """Keras's thresholds lie between these probabilities, so that its AUC is exact too."""
    rng = np.random.default_rng(0)
    values, weights = np.float32(rng.integers(0, 9, 50) / 8), np.float32(rng.random(50))
    labels = np.float32(rng.random(50) < values)
    expected = tf.keras.metrics.AUC()(labels, values, weights)
    assert_close(tfl.metrics.AUC()(values, labels, weights), np.asarray(expected))
    expected = tf.keras.metrics.Mean()(values, weights)
    assert_close(tfl.metrics.Mean()(values, weights), np.asarray(expected))


def test_top_k_and_its_ties():
    rng = np.random.default_rng(0)
    queries, table = (np.float32(rng.integers(1, 4, (rows, 3))) for rows in (5, 400))
    expected = tf.math.top_k(tf.matmul(queries, table, transpose_b=True), 7)
    assert_close(tfl.top_k(queries, table, 7), tuple(x.numpy() for x in expected), 0, 0)


@pytest.mark.parametrize("power", [-0.5, -0.25])
def test_lazy_ftrl_is_the_sparse_op(power):
    rng, rate, beta = np.random.default_rng(0), 0.3, 0.4
    table = jax.numpy.asarray(floats(rng, 9, 3))
    var, accum, linear = (tf.Variable(np.float32(x)) for x in (table, 0 * table + 0.1, 0 * table))
    options = {"l1": 0.6, "l2_shrinkage": 0.1}
    ftrl = tfl.optimizers.ftrl(rate, learning_rate_power=power, l2=0.2, beta=beta, **options)
    state = (tx := tfl.optimizers.lazy(ftrl)).init(table)
    for _ in range(4):
        ids, rows = rng.permutation(8)[:3], floats(rng, 3, 3)
        updates, state = tx.update(tfl.IndexedSlices(rows, ids, table.shape), state, table)
        table = optax.apply_updates(table, updates)
        tf.raw_ops.ResourceSparseApplyFtrlV2(
            var=var.handle,
            accum=accum.handle,
            linear=linear.handle,
            grad=rows,
            indices=ids,
            lr=rate,
            l2=0.2 + beta / (2 * rate),
            lr_power=power,
            **options,
        )
    expected = [x.numpy() for x in (var, accum, linear)]
    assert_close([table, state.sum_of_squares, state.linear], expected, 1e-4, 1e-5)
