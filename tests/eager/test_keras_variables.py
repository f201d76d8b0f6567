"""A Keras model under the tape trains as its own stateless calls do, and stays a Keras model."""

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

import tensorflow_lite_py as tfl
from tests.support import MIB, assert_close, integers, is_sparse, needs_cpu, normal

IDS, TARGETS = integers(0, 50, 8), normal(1, 8, 1)
layers = keras.layers


def make(rows=50):
    keras.utils.set_random_seed(0)
    head = layers.Dense(1, kernel_regularizer="l2", kernel_constraint="non_neg", name="head")
    body = layers.Embedding(rows, 4), layers.BatchNormalization(), layers.Dropout(0.5, seed=1)
    return keras.Sequential([keras.Input((), dtype="int32"), *body, head])


def stepper(model, tx):
    variables, optimizer = tfl.keras_variables(model), tfl.Optimizer(tx)

    def step(ids, targets):
        with tfl.GradientTape() as tape:
            loss = jnp.mean((model(ids, training=True) - targets) ** 2) + sum(model.losses)
        gradients = tape.gradient(loss, variables)
        optimizer.apply_gradients(zip(gradients, variables, strict=True))
        return gradients[0]

    return step


@pytest.fixture(scope="module")
def after_two_steps():
    model = make()

    def loss(weights, rest):
        out, rest, losses = model.stateless_call(
            weights, rest, IDS, training=True, return_losses=True
        )
        return jnp.mean((out - TARGETS) ** 2) + sum(losses), rest

    weights = [x.value for x in model.trainable_variables]
    rest, grad = (
        [x.value for x in model.non_trainable_variables],
        jax.jit(jax.grad(loss, has_aux=True)),
    )
    for _ in range(2):
        gradients, rest = grad(weights, rest)
        weights = [x - 0.1 * g for x, g in zip(weights, gradients, strict=True)]
        weights[-2] = jnp.maximum(weights[-2], 0)
    return weights + rest


@pytest.mark.parametrize("compile", [lambda step: step, tfl.function], ids=["eager", "compiled"])
def test_weights_statistics_seeds_penalties_and_constraints(compile, after_two_steps):
    model = make()
    step = compile(stepper(model, optax.sgd(0.1)))
    assert all(is_sparse(step(IDS, TARGETS)) for _ in range(2))
    state = [x.numpy() for x in model.trainable_variables + model.non_trainable_variables]
    assert_close(state, after_two_steps, atol=1e-5)


def test_keras_and_the_variables_see_each_others_writes(tmp_path):
    model = make()
    variables = tfl.keras_variables(model)
    variables[-2].assign(jnp.zeros((4, 1)))
    variables[-1].assign([3.0])
    assert model.predict(IDS, verbose=0).ravel().tolist() == [3] * 8
    model.save(tmp_path / "model.keras")
    model.compile(keras.optimizers.SGD(0.25), "mse")
    model.fit(IDS, jnp.ones(8), verbose=0)
    assert variables[-1].tolist() == [2]
    model.set_weights(keras.saving.load_model(tmp_path / "model.keras").get_weights())
    assert variables[-1].tolist() == [3]

    state = tfl.keras_variables(model, trainable_only=False)
    assert len(state) == len(model.variables) and state[0] is variables[0]
    tfl.save_checkpoint(tmp_path, 0, state)
    model.layers[-1].bias.assign([9.0])
    tfl.restore_checkpoint(tmp_path, state)
    assert model.layers[-1].bias.numpy() == 3


def test_a_layer_that_is_thawed_later_trains():
    layer = layers.Dense(1, trainable=False)
    layer.build((2,))
    assert tfl.keras_variables(layer) == []
    layer.trainable = True
    with tfl.GradientTape() as tape:
        total = layer(jnp.ones((3, 2))).sum()
    assert tape.gradient(total, tfl.keras_variables(layer))[1].tolist() == [3]


@needs_cpu
def test_a_compiled_step_costs_its_rows():
    step = tfl.function(stepper(make(rows=200_000), optax.adagrad(0.1)))
    assert step.lower(IDS, TARGETS).compile().memory_analysis().temp_size_in_bytes < MIB / 8


def test_replicas_average_statistics_and_draw_their_own_masks():
    strategy = tfl.distribute.MirroredStrategy(Mesh(jax.devices("cpu")[:2], "replicas"))
    norm, dropout = layers.BatchNormalization(momentum=0.0), layers.Dropout(0.5)
    model = keras.Sequential([keras.Input((64,)), norm, dropout])
    with strategy.scope("mean"):
        tfl.keras_variables(model)

    def masks(x):
        return model(x, training=True)[0] != 0

    x = jnp.tile(jnp.array([[0.0], [2.0], [4.0], [6.0]]), 64)
    drawn = np.concatenate([strategy.run(masks, x) for _ in range(2)])
    assert len(np.unique(drawn, axis=0)) == 4
    assert_close(norm.moving_mean.numpy(), np.full(64, 3))


def test_keras_own_variables_are_refused_with_the_way_out(tmp_path):
    model = make()
    own = model.trainable_variables
    for misuse in (
        lambda: tfl.GradientTape().watch(own),
        lambda: tfl.GradientTape().gradient(jnp.ones(()), own),
        lambda: tfl.Optimizer(optax.sgd(1.0)).apply_gradients([(jnp.ones(1), own[-1])]),
        lambda: tfl.save_checkpoint(tmp_path, 0, model),
    ):
        with pytest.raises(TypeError, match=r"tfl\.keras_variables\(model\)"):
            misuse()
    with tfl.GradientTape(), pytest.raises(RuntimeError, match="before the first step"):
        tfl.keras_variables(model)
    with pytest.raises(ValueError, match="no weights yet"):
        tfl.keras_variables(layers.Dense(1))
    with pytest.raises(TypeError, match="Keras 3 model"):
        tfl.keras_variables(own)
