"""The base of all metrics serves ones with other sums than precision's two."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorflow_lite_py as tfl
from tensorflow_lite_py.metrics._metric import Metric
from tests.support import assert_close, integers, normal


class Variance(Metric):
    _SUMS = 3

    def update(self, state, values, weights=None):
        return self._add(state, [values * values, values, jnp.ones_like(values)], weights)

    @staticmethod
    def _value(sums):
        return sums[0] / sums[2] - (sums[1] / sums[2]) ** 2


@pytest.mark.parametrize("values", [normal(0, 2, 5, 3), integers(0, 9, 2, 5, 3) - 6])
@pytest.mark.parametrize("weights", [None, abs(normal(1, 5, 3))])
def test_three_sums_of_floats_or_integers(values, weights):
    metric = Variance()
    states = [jax.jit(metric.update)(metric.init(), batch, weights) for batch in values]
    streaming = tfl.StreamingMetric(metric)
    for batch in values:
        streaming.update(batch, weights)
    each = None if weights is None else np.tile(np.ravel(weights), 2)
    expected = np.cov(np.ravel(values), aweights=each, bias=True)
    assert_close([metric.compute(metric.merge(*states)), streaming.result()], [expected] * 2)


class Mean(Metric):
    def update(self, state, values, weights=None):
        return self._add(state, [values, jnp.ones(values.shape, jnp.int32)], weights)


@pytest.mark.parametrize(
    ("values", "weights", "expected"),
    [
        (jnp.full(4096, 10**6, jnp.uint32), None, 1e6),
        (jnp.full(257, 3, jnp.bfloat16), None, 3),
        (jnp.array([np.nan, 2.0]), [0, 1], 2),
        (jnp.array([np.inf, 2.0]), None, np.inf),
    ],
)
def test_terms_at_the_edges(values, weights, expected):
    assert_close(Mean()(values, weights), expected)


def test_the_number_of_terms_is_checked():
    with pytest.raises(ValueError, match="2 sums, but got 1"):
        Mean()._add(Mean().init(), [jnp.ones(2)], None)
