"""The samplers and the sampled losses agree with live TensorFlow."""

from functools import partial

import jax
import numpy as np
import pytest
import tensorflow as tf

import tensorflow_lite_py as tfl
from tests.support import assert_close

SIZE, DRAWS = 30, 3000
COUNTS = np.random.default_rng(0).integers(0, 40, SIZE) * (np.arange(SIZE) != 3)
SAMPLERS = {
    "uniform": (partial(tfl.sampling.uniform, range_max=SIZE), tf.random.uniform_candidate_sampler),
    "log_uniform": (
        partial(tfl.sampling.log_uniform, range_max=SIZE),
        tf.random.log_uniform_candidate_sampler,
    ),
    "unigram": (
        tfl.sampling.Unigram(COUNTS, distortion=0.75),
        partial(tf.random.fixed_unigram_candidate_sampler, unigrams=list(COUNTS), distortion=0.75),
    ),
}


@pytest.mark.parametrize(
    ("name", "count", "unique"),
    [("uniform", 6, True), ("log_uniform", 6, True), ("log_uniform", 27, True)]
    + [("unigram", 6, unique) for unique in (True, False)],
)
def test_frequencies_and_expected_counts(name, count, unique):
    (ours, theirs), labels = SAMPLERS[name], np.arange(SIZE)[:, None]
    draw = jax.jit(jax.vmap(lambda key: ours(key, labels, count, unique=unique)))
    actual = list(map(np.asarray, draw(jax.random.split(jax.random.key(0), DRAWS))))
    tf.random.set_seed(0)
    tensor = tf.constant(labels, tf.int64)
    draws = [theirs(tensor, 1, count, unique, SIZE, seed=1) for _ in range(DRAWS)]
    expected = [np.array([x.numpy() for x in part]) for part in zip(*draws, strict=True)]

    def statistics(ids, of_labels, of_ids):
        return np.hstack([(ids[..., None] == labels.T).sum(1), of_labels[..., 0], of_ids])

    a, e = (statistics(*x) for x in (actual, expected))
    error = np.sqrt((a.var(0) + e.var(0)) / DRAWS)
    assert (abs(a.mean(0) - e.mean(0)) <= 4.5 * error + 1e-5).all()
    # Draws that took as many tries have the same expected counts.
    commonest = [np.unique(x[1], axis=0, return_counts=True) for x in (actual, expected)]
    usual = commonest[1][0][commonest[1][1].argmax()]
    assert np.isclose(commonest[0][0], usual, 1e-5, 0).all((1, 2)).any()


def assert_same_with_gradients(ours, theirs, *shapes):
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    variables = list(map(tf.Variable, inputs))
    with tf.GradientTape() as tape:
        losses = theirs(*variables)
    shares = rng.normal(size=losses.shape).astype(np.float32)
    gradients = tape.gradient(losses, variables, tf.constant(shares))

    def total(inputs):
        return (losses := ours(*inputs)) @ shares, losses

    expected = [tf.convert_to_tensor(g).numpy() for g in gradients], losses.numpy()
    assert_close(jax.jit(tfl.grad(total, has_aux=True))(inputs), expected, 1e-4, 1e-5)


@pytest.mark.parametrize("name", ["sampled_softmax_loss", "nce_loss"])
@pytest.mark.parametrize(
    ("num_true", "options"),
    [(1, {}), (3, {"remove_accidental_hits": True}), (3, {"remove_accidental_hits": False})],
)
def test_sampled_losses(name, num_true, options):
    labels = np.random.default_rng(1).integers(0, 8, (16, num_true))
    tf.random.set_seed(0)
    values = tf.random.log_uniform_candidate_sampler(labels, num_true, 10, True, SIZE, seed=1)
    on_host = [x.numpy() for x in values]
    assert np.isin(labels, on_host[0]).any()

    def ours(weights, biases, inputs):
        return getattr(tfl.losses, name)(weights, biases, labels, inputs, on_host, **options)

    def theirs(weights, biases, inputs):
        arguments = tf.constant(labels), inputs, 10, SIZE, num_true, values
        return getattr(tf.nn, name)(weights, biases, *arguments, **options)

    assert_same_with_gradients(ours, theirs, (SIZE, 5), (SIZE,), (16, 5))


def test_the_in_batch_loss_is_a_sampled_softmax_over_the_batch():
    ids, chances = np.array([4, 1, 4, 9, 0, 1]), np.linspace(0.01, 0.3, SIZE, dtype="f")

    def ours(table, queries):
        options = {"candidate_ids": ids, "candidate_probabilities": chances[ids]}
        rows = tfl.embedding_lookup(table, ids)
        return tfl.losses.in_batch_softmax_loss(queries, rows, **options)

    def theirs(table, queries):
        """One query at a time, because TensorFlow finds hits only among distinct samples."""
        losses = []
        for i, label in enumerate(ids):
            others = ids[ids != label]
            values = others, chances[[[label]]].reshape(1, 1), chances[others]
            arguments = tf.constant([[label]]), queries[i : i + 1], len(others), SIZE, 1, values
            losses.append(tf.nn.sampled_softmax_loss(table, tf.zeros(SIZE), *arguments))
        return tf.concat(losses, 0)

    assert_same_with_gradients(ours, theirs, (SIZE, 5), (6, 5))
