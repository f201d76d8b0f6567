from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from tensorflow_lite_py.metrics import AUC
from tests.support import assert_close

METRIC, COUNT = AUC(), 50_000


def clicks(centre, spread=1.0):
    """Float64 probabilities round a logit, and labels of which 1% are clicks."""
    rng = np.random.default_rng(0)
    labels = rng.random(COUNT) < 0.01
    return 1 / (1 + np.exp(-centre - spread * (rng.normal(size=COUNT) + labels))), labels


@pytest.mark.parametrize(
    ("centre", "spread"),
    [(-4.6, 1), (-4.6, 0.01), (0, 0.01), (0, 8), (-14, 0.05), (-70, 0.3), (9, 0.1), (15, 1)],
)
def test_matches_scikit_learn_wherever_the_probabilities_lie(centre, spread):
    probabilities, labels = clicks(centre, spread)
    probabilities = np.float32(probabilities)
    for weights in None, np.random.default_rng(1).exponential(size=COUNT):
        expected = roc_auc_score(labels, probabilities, sample_weight=weights)
        assert_close(METRIC(probabilities, labels, weights), expected, 0, 5e-4)


def clustered(rng, centres, width):
    """Each cluster has its own click rate, and is about `width` floats wide."""
    own = rng.integers(len(centres), size=COUNT)
    labels = rng.random(COUNT) < rng.uniform(0.02, 0.9, len(centres))[own]
    centres = np.float32(centres)[own]
    offsets = width * abs(np.spacing(centres)) * (rng.normal(size=COUNT) + 2 * labels)
    return np.float32(centres + offsets), labels


@pytest.mark.parametrize("from_logits", [False, True])
@pytest.mark.parametrize("clusters", [1, 2, 7, 40, 150, 500])
def test_clusters_of_any_width_at_any_centre(from_logits, clusters):
    rng, metric = np.random.default_rng(clusters), AUC(from_logits=from_logits)
    for width in 0.4, 5, 100, 3000, 50_000:
        centres = rng.choice([0.9 * rng.random(clusters), 10 ** rng.uniform(-30, -1, clusters)])
        if from_logits:
            centres *= rng.choice([-100, 100, 1e30], clusters)
        scores, labels = clustered(rng, centres, width)
        scattered = (rng.random(COUNT) < rng.choice([0, 0.5, 0.9])) & ~labels
        scores[scattered] = rng.random(scattered.sum())
        weights = rng.lognormal(size=COUNT)
        expected = roc_auc_score(labels, scores, sample_weight=weights)
        assert_close(metric(scores, labels, weights), expected, 0, 0.002)


@pytest.mark.parametrize("centre", [0, 2.0**-9, 0.5, 1])
def test_a_cluster_across_a_seam_of_the_scale(centre):
    scores, labels = clustered(np.random.default_rng(0), [centre or 1e-20], 20)
    logits, probabilities = scores - np.float32(0 if centre else 1e-20), np.minimum(scores, 1)
    for metric, own in (AUC(from_logits=True), logits), (METRIC, probabilities):
        assert_close(metric(own, labels), roc_auc_score(labels, own), 0, 1e-4)


@pytest.mark.parametrize("drift", [1e-7, 1e-5, 1e-3])
def test_a_cluster_that_drifts_over_batches_and_devices(drift):
    scores, labels = clustered(np.random.default_rng(0), [0.3], 10)
    batches = scores.reshape(2, 25, -1) + np.float32(drift * np.arange(50).reshape(2, 25, 1))

    @partial(jax.vmap, axis_name="devices")
    def value(*batches):
        state, _ = jax.lax.scan(lambda s, x: (METRIC.update(s, *x), None), METRIC.init(), batches)
        return METRIC.compute(jax.lax.psum(state, "devices"))

    expected = roc_auc_score(labels, batches.ravel())
    assert_close(jax.jit(value)(batches, labels.reshape(batches.shape))[0], expected, 0, 5e-4)


def test_logits_may_be_any_numbers_and_have_a_state_of_their_own():
    metric, ordered = AUC(from_logits=True), [-np.inf, -3e38, -1e-37, 0, 1e-37, 40, 3e38, np.inf]
    for place in range(8):
        assert_close(metric(ordered, np.arange(8) == place), place / 7)
    assert metric([-0.0, 0.0], [0, 1]) == 0.5 and metric([-7, 3], [0, 1]) == 1
    assert np.isnan(jax.jit(metric)(np.float32([0, 1, np.nan]), np.array([0, 1, 1])))
    with pytest.raises(ValueError, match="logits must be numbers"):
        metric([np.nan], [1])
    with pytest.raises(ValueError, match="cannot share a state"):
        metric.update(METRIC.init(), [1], [1])


def test_float64_keeps_apart_what_float32_would_round_to_1():
    probabilities, labels = clicks(25)
    expected = roc_auc_score(labels, probabilities)
    assert_close(METRIC(probabilities, labels), expected, 0, 1e-4)
    with jax.enable_x64():
        assert_close(jax.jit(METRIC)(probabilities, labels), expected, 0, 1e-4)


def test_16_bit_probabilities_are_tied_only_if_equal():
    probabilities, labels = clicks(-2)
    probabilities = probabilities.astype(jnp.bfloat16)
    expected = roc_auc_score(labels, np.float32(probabilities))
    assert_close(METRIC(probabilities, labels), expected, 0, 2e-5)


def test_a_bucket_neither_stalls_nor_drifts():
    """Against one negative at 0.5, the value is the share of the positives that lie above it."""
    state = METRIC.update(METRIC.init(), [0.5, 0.9, 0.1], [0, 1, 1], [1, 2.0**33, 2.0**33])
    high, one = jnp.full(256, 0.9), jnp.ones(256)  # each batch is under half of float32's last bit
    state = jax.lax.fori_loop(0, 1024, lambda _, s: METRIC.update(s, high, one), state)
    assert_close(METRIC.compute(state), (2**33 + 2**18) / (2**34 + 2**18), 0, 2e-7)

    probabilities, weights = np.full(10**6, 0.9), np.full(10**6, 0.1)
    probabilities[:2], weights[1] = (0.5, 0.1), 0.1 * (10**6 - 2)
    assert_close(METRIC(probabilities, np.arange(10**6) > 0, weights), 0.5, 0, 1e-4)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (([0.0, 1.0, 0.5], [0, 1, 0]), 1),
        (([-0.0, 0.0, 0.0], [0, 1, 1]), 0.5),
        (([0.4999999, 0.5, 0.5000001], [0, 1, 0]), 0.5),
        (([[0.1], [0.9], [0.3]], [1, 0, 0]), 0),
        (([0.1, 0.9, 0.3], [1, 1, 1]), 0),
        (([0.1, 0.9, np.nan], [0, 1, -1], [1e30, 1e30, 0]), 1),
        (([], []), 0),
    ],
)
def test_edges(arguments, expected):
    assert METRIC(*arguments) == expected


@pytest.mark.parametrize(
    ("probability", "label", "weight", "message"),
    [
        (np.nan, 1, 1, "from 0 to 1, got nan"),
        (1.5, 1, 1, "from_logits=True"),
        (-1e-9, 0, 1, "from_logits=True"),
        (0.5, -1, 1, "labels must be 0 or 1, got -1"),
        (0.5, 0.5, 1, "labels must be 0 or 1"),
        (0.5, 1, -1, "weights must be 0 or more"),
    ],
)
def test_a_wrong_example_raises_or_if_traced_gives_nan(probability, label, weight, message):
    batch = np.float32([[0.1, 0.9, probability], [0, 1, label], [1, 1, weight]])
    with pytest.raises(ValueError, match=message):
        METRIC(*batch)
    assert np.isnan(jax.jit(METRIC)(*batch))


def test_shapes_must_match():
    with pytest.raises(ValueError, match="second column"):
        METRIC([[0.1, 0.9], [0.8, 0.2]], [1, 0])
