import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tensorflow_lite_py as tfl
from tensorflow_lite_py.optimizers import ftrl, lazy
from tests.recommender_step import make_step
from tests.support import MIB, assert_close, normal, struct, temporaries

START, GRADIENTS = normal(0, 6, 3), normal(1, 5, 6, 3)
KERAS_NAMES = {
    "l1": "l1_regularization_strength",
    "l2": "l2_regularization_strength",
    "l2_shrinkage": "l2_shrinkage_regularization_strength",
}


def trained(tx, gradients=GRADIENTS, weights=START):
    state, update = tx.init(weights), jax.jit(tx.update)
    for gradient in gradients:
        updates, state = update(gradient, state, weights)
        weights = optax.apply_updates(weights, updates)
    return weights, state


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"l1": 1.5, "l2": 0.3, "l2_shrinkage": 0.2, "beta": 0.7, "initial_accumulator_value": 2.0},
        {"learning_rate_power": -0.3, "l1": 0.5},
        {"learning_rate_power": 0.0},
    ],
)
@pytest.mark.parametrize("build", [ftrl, optax.inject_hyperparams(ftrl)])
def test_it_is_kerass(build, options):
    keras = pytest.importorskip("keras")
    variable = keras.Variable(START)
    optimizer = keras.optimizers.Ftrl(0.3, **{KERAS_NAMES.get(k, k): x for k, x in options.items()})
    for gradient in GRADIENTS:
        optimizer.apply([gradient], [variable])
    weights, _ = trained(build(0.3, **options))
    assert_close(weights, variable.value, 1e-4, 1e-5)
    assert ((weights == 0) == (variable.value == 0)).all()
    assert bool((weights == 0).any()) == ("l1" in options)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_inside_lazy_it_steps_the_touched_rows_alone(dtype):
    start, rows, ids = START.astype(dtype), GRADIENTS[:, :2].astype(dtype), np.array([4, 1])
    slices = [tfl.IndexedSlices(x, ids, start.shape) for x in rows]
    weights, state = trained(lazy(ftrl(0.3, l1=0.5)), slices, start)
    assert_close(weights, start.at[ids].set(trained(ftrl(0.3, l1=0.5), rows, start[ids])[0]))
    assert (weights.dtype, state.linear.dtype) == (dtype, jnp.float32)
    assert_close(
        trained(ftrl(0.3), slices, start), trained(ftrl(0.3), [x.to_dense() for x in slices], start)
    )


def test_inside_lazy_it_costs_the_touched_rows():
    tx, params = lazy(ftrl(0.3, l1=0.5)), dict.fromkeys(["users", "items"], struct(10**6, 8))
    arguments = params, jax.eval_shape(tx.init, params), struct(3, 64, dtype=jnp.int32)
    assert temporaries(make_step(tfl.value_and_grad, tx), *arguments, donate=(0, 1)) < MIB


def test_zeros_divide_nothing():
    warming_up = ftrl(lambda step: jnp.where(step == 0, 0, 0.3))
    assert_close(trained(warming_up)[0], trained(ftrl(0.3), GRADIENTS[1:])[0])
    assert not trained(ftrl(0.3, initial_accumulator_value=0.0), 0 * GRADIENTS)[0].any()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: ftrl(0.1, l1=-1.0), "l1 must be 0 or more"),
        (lambda: ftrl(-0.1), "learning_rate must be 0 or more"),
        (lambda: ftrl(0.1, learning_rate_power=0.5), "must be 0 or less"),
        (lambda: ftrl(0.1).update(START, ftrl(0.1).init(START)), "needs the parameters"),
        (lambda: trained(ftrl(0.1), GRADIENTS[:, 0]), "have the shapes"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()
