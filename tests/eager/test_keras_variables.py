"""A Keras model under the tape trains as its own stateless calls do, and stays a Keras model."""

import functools
import pickle
import signal
import subprocess
import sys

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


def test_a_compiled_step_follows_freezing_thawing_and_new_constraints():
    layer, traces = layers.Dense(1, bias_initializer="ones"), []
    model = keras.Sequential([keras.Input((1,)), layer, layers.Dense(1, kernel_initializer="ones")])
    variables, optimizer = tfl.keras_variables(model), tfl.Optimizer(optax.sgd(1.0))

    @tfl.function
    def step():
        traces.append(None)
        with tfl.GradientTape() as tape:
            loss = layer(jnp.zeros((1, 1))).sum() + variables[-1].sum()
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return variables[1]

    biases = []
    for layer.trainable in True, False, True, False, True:
        biases.append(step().item())
    assert (biases, len(traces)) == ([0, 0, -1, -1, -2], 2)
    layer.bias.constraint = abs
    assert step() == 3


def test_fit_and_predict_leave_earlier_reads_whole():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="ones")])
    kernel, x = tfl.keras_variables(model)[0], np.ones((2, 1), np.float32)
    model.compile("sgd", "mse")
    for use in lambda x, _: model.predict(x), model.evaluate, model.train_on_batch, model.fit:
        before, expected = kernel.value, kernel.numpy()
        use(x, 0 * x)
        assert before == expected
    assert pickle.loads(pickle.dumps(model.weights))[0].numpy() == kernel.numpy() < 1


def test_a_stateful_rnn_keeps_its_state():
    x, outputs = normal(0, 2, 3, 1), []
    for compiled in False, True:
        keras.utils.set_random_seed(0)
        call = keras.Sequential([keras.Input(batch_shape=x.shape), layers.GRU(1, stateful=True)])
        if compiled:
            tfl.keras_variables(call)
            call = tfl.function(lambda x, model=call: model(x))
        outputs.append([call(x) for _ in range(2)])
    assert_close(*outputs)


def test_a_metric_counts_across_calls_and_replicas():
    strategy = tfl.distribute.MirroredStrategy(Mesh(jax.devices("cpu")[:2], "replicas"))
    mean, total = keras.metrics.Mean(), keras.metrics.Sum()
    tfl.keras_variables(mean)
    with strategy.scope("mean"):
        tfl.keras_variables(total)
    update = tfl.function(lambda x: mean.update_state(x))
    for x in jnp.array([[1.0, 2.0], [3.0, 6.0]]):
        update(x)
        strategy.run(total.update_state, x)
    assert (mean.result(), total.result()) == (3, 12)
    total.reset_state()
    assert total.result() == 0


def test_a_write_that_compiling_would_lose_raises():
    model, mean, optimizer = make(), keras.metrics.Mean(), keras.optimizers.SGD(momentum=0.9)
    builds_late = keras.metrics.R2Score()
    for write in (
        lambda: builds_late.update_state(TARGETS, TARGETS),
        lambda: model(IDS, training=True),
        lambda: mean.update_state(1.0),
        lambda: optimizer.apply([jnp.ones(1)], model.trainable_variables[-1:]),
    ):
        with pytest.raises(TypeError, match=r"would be\s+lost.*keras_variables.*tfl\.Optimizer"):
            tfl.function(write)()
    assert (mean(4.0), optimizer.iterations.numpy()) == (4, 0)
    assert tfl.function(lambda x: keras.metrics.Mean()(x))(jnp.arange(3.0)) == 1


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


def address(variable):
    return variable.value.unsafe_buffer_pointer()


@needs_cpu
@pytest.mark.parametrize("compile", [lambda step: step, tfl.function], ids=["eager", "compiled"])
def test_no_call_copies_a_table(compile):
    table = layers.Embedding(1_000_000, 8)
    model = keras.Sequential([keras.Input((), dtype="int32"), table, layers.Dense(1)])
    tower = keras.Sequential([keras.Input((), dtype="int32"), table])
    model.compile("sgd", "mse")
    model.train_step = tfl.row_sparse(model.train_step)
    step, variable = compile(stepper(model, optax.sgd(0.1))), tfl.keras_variables(model)[0]
    start = address(variable)
    for use in (
        lambda: model.predict_on_batch(IDS),
        lambda: model.predict(IDS, batch_size=4, verbose=0),
        lambda: tower.predict(IDS, verbose=0),
        lambda: model.evaluate(IDS, TARGETS, verbose=0),
        lambda: model.train_on_batch(IDS, TARGETS),
        lambda: model.fit(IDS, TARGETS, verbose=0),
        lambda: model(IDS),
        model.get_weights,
    ):
        for call in use, lambda: step(IDS, TARGETS):
            call()
            assert address(variable) == start


def test_a_model_that_shares_moved_layers_leaves_reads_whole_and_survives_an_error():
    layer = layers.Dense(1, kernel_initializer="ones")
    outer = keras.Sequential([keras.Input((1,)), layer, layers.Dense(1, kernel_initializer="ones")])
    kernel = tfl.keras_variables(layer)[0]
    before = kernel.value, layer.kernel.value

    def batches():
        yield from [(np.ones((2, 1)),)] * 3
        yield (np.ones((2, 5)),)

    with pytest.raises(ValueError, match="incompatible"):
        outer.predict(batches(), verbose=0)
    assert before == (1, 1) and outer.predict_on_batch(np.full((1, 1), 3.0)) == 3


def test_a_callback_reads_and_writes_the_variables_between_batches():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    bias, seen = tfl.keras_variables(model)[1], []
    add = tfl.function(lambda: bias.assign_add(jnp.ones(1)))

    def between(batch, logs):
        seen.append(bias.item())
        add()

    model.compile(keras.optimizers.SGD(0.25), "mse")  # each step halves the bias
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=between)
    model.fit(np.zeros((3, 1)), np.zeros(3), batch_size=1, verbose=0, callbacks=[callback])
    assert (seen, bias.item()) == ([0, 0.5, 0.75], 1.75)


def test_ctrl_c_in_fit_leaves_a_whole_step(request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))

    def loss(targets, outputs):
        if interrupts:
            signal.raise_signal(interrupts.pop())
        return outputs

    model, interrupts = keras.Sequential([keras.Input((1,)), layers.Dense(1)]), []
    bias, batch = tfl.keras_variables(model)[1], (np.zeros((2, 1)), np.zeros(2))
    model.compile(keras.optimizers.SGD(1.0), loss)
    model.evaluate(*batch, verbose=0)  # builds it, so that only the step calls the loss again
    model.optimizer.build(model.trainable_variables)
    interrupts.append(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        model.fit(*batch, verbose=0)
    assert (bias.item(), model.optimizer.iterations.numpy()) == (-1, 1)


def test_a_compiled_function_may_build_a_layer_and_collect_its_losses():
    layer = layers.Dense(
        1, kernel_initializer="ones", kernel_regularizer="l2", activity_regularizer="l1"
    )
    losses = tfl.function(lambda x: (layer(x), sorted_losses())[1])

    def sorted_losses():
        return jnp.sort(jnp.array(layer.losses))

    assert_close(losses(jnp.full((1, 2), 3.0)), np.array([0.02, 0.06]))
    assert layer.kernel.numpy().tolist() == [[1], [1]]


@pytest.mark.parametrize("on_replicas", [False, True])
def test_a_compiled_function_never_reads_stale_weights(on_replicas):
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, kernel_initializer="ones")])
    strategy = tfl.distribute.MirroredStrategy(Mesh(jax.devices("cpu")[:2], "replicas"))
    x, traces, seen = np.ones((2, 1), np.float32), [], []

    def call(x):
        traces.append(None)
        return model(x)

    compiled = functools.partial(strategy.run, call) if on_replicas else tfl.function(call)
    for change in (
        lambda: None,
        lambda: model.layers[0].kernel.assign([[2.0]]),
        lambda: tfl.keras_variables(model)[0].assign([[3.0]]),
        lambda: model.layers[0].kernel.assign([[4.0]]),
    ):
        change()
        seen += [compiled(x).mean() for _ in range(2)]
    assert (seen, len(traces)) == ([1, 1, 2, 2, 3, 3, 4, 4], 3)


def test_no_class_of_keras_is_changed():
    """In a new process, since this one may have changed them already."""
    program = """
import sys, keras, numpy as np
def members():
    modules = [x for name, x in list(sys.modules.items()) if name.startswith("keras.src")]
    classes = {x for m in modules for x in vars(m).values() if type(x) is type}
    own = [x for x in classes if x.__module__.startswith("keras.")]
    return {(x, name): member for x in own for name, member in vars(x).items()}
before = members()
assert (keras.Variable.__mro__[0], "_direct_assign") in before

import tensorflow_lite_py as tfl
model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(9, 1)])
model.compile("sgd", "mse")
model.train_step = tfl.row_sparse(model.train_step, lazy=True)
tfl.keras_variables(model)
tfl.function(lambda ids: model(ids))(np.arange(2))
model.fit(np.arange(2), np.ones(2), verbose=0)
changed = [k for k, x in members().items() if x is not before.get(k) and callable(x)]
assert not changed, changed
"""
    subprocess.run([sys.executable, "-c", program], check=True)
