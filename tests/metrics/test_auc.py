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


def test_float64_keeps_apart_what_float32_would_round_to_1():
    probabilities, labels = clicks(25)
    expected = roc_auc_score(labels, probabilities)
    assert_close(METRIC(probabilities, labels), expected, 0, 1e-4)
    with jax.enable_x64():
        assert_close(jax.jit(METRIC)(probabilities, labels), expected, 0, 1e-4)


def test_16_bit_probabilities_have_a_bucket_each():
    probabilities, labels = clicks(-2)
    probabilities = probabilities.astype(jnp.bfloat16)
    assert_close(METRIC(probabilities, labels), roc_auc_score(labels, np.float32(probabilities)))


@pytest.mark.rounding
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
        (1.5, 1, 1, "sigmoid"),
        (-1e-9, 0, 1, "sigmoid"),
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
