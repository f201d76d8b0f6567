"""A gradient is summed over the replicas exactly once, or the step is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tensorflow_lite_py as tfl
from tensorflow_lite_py.distribute import MirroredStrategy, Reduction, all_reduce

X = jnp.arange(1.0, 9.0)
TOTAL = 36


def loss(w, x):
    return (w[jnp.zeros(len(x), int)] * x).sum()


def own(w, x):
    with tfl.GradientTape() as tape:
        value = loss(w, x)
    return tape.gradient(value, w)


def summed(x):
    return all_reduce(x, Reduction.SUM, "replicas")


def centred(w, x):
    """Its backward pass sums over the replicas, as a batch norm's does."""
    with tfl.GradientTape() as tape:
        scores = w[0] * x
        value = (2 * scores - jax.lax.pmean(scores, "replicas")).sum()
    return tape.gradient(value, w)


def moved_by(gradient, steps=1):
    strategy = MirroredStrategy()
    with strategy.scope():
        w, optimizer = tfl.Variable(jnp.zeros(2)), tfl.Optimizer(optax.sgd(1.0))

    def step(x):
        for _ in range(steps):
            optimizer.apply_gradients([(gradient(w, x), w)])

    strategy.run(step, X)
    return -w[0]


@pytest.mark.parametrize(
    ("gradient", "expected"),
    [
        (lambda w, x: jnp.where(jnp.isfinite(x[0]), own(w, x).to_dense(), 0), TOTAL),
        (lambda w, x: jnp.where(summed(x[0]) > 0, jax.grad(loss)(w, x), 0), TOTAL),
        (lambda w, x: own(w, x) * (1 / summed(x.sum())), 1),
        (lambda w, x: own(w, x) / tfl.global_norm(summed(own(w, x))), 1),
        (lambda w, x: all_reduce(jax.grad(loss)(w, x), Reduction.MEAN, "replicas"), TOTAL),
        (centred, TOTAL),
    ],
)
def test_a_gradient_that_is_summed_once_is_applied(gradient, expected):
    np.testing.assert_allclose(moved_by(gradient), expected, 1e-6)


def test_a_weight_that_took_a_step_is_not_a_summed_gradient():
    assert moved_by(lambda w, x: own(w, x) + w.value / 8, steps=2) == TOTAL


@pytest.mark.parametrize(
    "gradient",
    [
        lambda w, x: jnp.where(jnp.isfinite(x[0]), jax.grad(loss)(w, x), 0),
        lambda w, x: tfl.grad(loss)(w, x) / x[0],
        lambda w, x: summed(own(w, x)) * x[0],
        lambda w, x: jax.jit(jax.grad(loss))(w, x) + own(w, x),
        lambda w, x: summed(jax.grad(loss)(w, x)),
    ],
)
def test_a_second_sum_is_refused(gradient):
    with pytest.raises(ValueError, match="a second time"):
        moved_by(gradient)
