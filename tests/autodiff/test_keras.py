"""Keras's `fit`, with the model's `train_step` wrapped."""

import copy
import functools
import inspect
import pickle
import warnings
from pathlib import Path

import jax
import keras
import numpy as np
import pytest

import tensorflow_lite_py as tfl
from tests.support import MIB, assert_close, assert_lazy

IDS, TARGETS = np.array([1, 7, 7, 4]), np.array([0.5, -1.0, 2.0, 1.0], np.float32)
EXPORTED = {
    name: optimizer
    for name, optimizer in vars(keras.optimizers).items()
    if inspect.isclass(optimizer) and keras.optimizers.Optimizer in optimizer.__mro__[1:]
}
OPTIMIZERS = EXPORTED | {
    "LossScaleOptimizer": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()),
    "MultiOptimizer": lambda: keras.optimizers.MultiOptimizer(
        keras.optimizers.OptimizerMap(
            keras.optimizers.SGD(), {".*items.*": keras.optimizers.Adam()}
        )
    ),
    "everything": lambda: keras.optimizers.SGD(
        0.1, 0.9, nesterov=True, weight_decay=0.1, global_clipnorm=0.5
    ),
}
NEEDS_WHOLE_TABLE = {"Adafactor", "Lamb"}


def compiled(optimizer, rows=40, embedding=(), **options):
    keras.utils.set_random_seed(0)
    items = keras.layers.Embedding(rows, 3, name="items", **dict(embedding))
    model = keras.Sequential(
        [keras.Input((), dtype="int32"), items, keras.layers.Dense(1)], name="m"
    )
    model.compile(optimizer, "mse", **options)
    model.optimizer.build(model.trainable_variables)
    return model


def state_of(model):
    lists = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    return tuple([x.numpy() for x in own] for own in (*lists, model.metrics_variables))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_is_lazy(name):
    model = compiled(OPTIMIZERS[name]())
    plain, lazy = jax.jit(model.train_step), tfl.row_sparse(model.train_step, lazy=True)
    before = plain(state_of(model), (IDS + 1, TARGETS))[1]
    arguments = before, (IDS, TARGETS)
    (logs, after), (expected_logs, expected) = jax.jit(lazy)(*arguments), plain(*arguments)
    (table,) = tfl.explain(lazy, *arguments).tables
    assert_close(logs, expected_logs)
    assert table.sparse == (name not in NEEDS_WHOLE_TABLE)
    assert_lazy(after, expected, before, IDS)
    if not table.sparse:
        assert f"Keras's {name}." in table.source and "needs the whole table" in table.remedy


def test_the_sweep_finds_the_exports():
    assert {"Adam", "AdamW", "Ftrl", "Lion", "Muon", "Nadam"} < EXPORTED.keys()


@pytest.mark.parametrize(("name", "steps_per_execution"), [("Adagrad", 1), ("SGD", 2)])
def test_fit_is_unchanged(name, steps_per_execution):
    optimizers = (EXPORTED[name](0.1, global_clipnorm=1.0) for _ in range(2))
    models = [compiled(x, steps_per_execution=steps_per_execution) for x in optimizers]
    models[0].train_step = tfl.row_sparse(models[0].train_step, strict=True)
    runs = [x.fit(IDS, TARGETS, batch_size=2, epochs=2, shuffle=False, verbose=0) for x in models]
    assert_close(runs[0].history, runs[1].history)
    assert_close(*map(state_of, models))


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_fit_with_lazy_adam_leaves_the_first_batchs_rows_alone_and_can_be_saved(
    steps_per_execution, tmp_path
):
    model, plain = compiled("adam", steps_per_execution=steps_per_execution), compiled("adam")
    model.make_train_function()  # as an earlier `fit` does
    model.train_step = tfl.row_sparse(model.train_step, lazy=True, strict=True)
    model.fit(IDS, TARGETS, batch_size=2, shuffle=False, verbose=0)
    plain.train_on_batch(IDS[:2], TARGETS[:2])
    before = state_of(plain)[:3]
    plain.train_on_batch(IDS[2:], TARGETS[2:])
    after, expected = state_of(model)[:3], state_of(plain)[:3]
    assert_close(after[0][0][1], before[0][0][1])
    assert not np.allclose(expected[0][0][1], before[0][0][1])
    assert_close(after[0][0][IDS[2:]], expected[0][0][IDS[2:]])
    with pytest.warns(UserWarning, match="lazy train_step"):
        model.save(tmp_path / "model.keras")
    assert_close(state_of(keras.saving.load_model(tmp_path / "model.keras"))[:3], after, 0, 0)


@pytest.mark.parametrize("constraint", ["non_neg", "max_norm", keras.constraints.UnitNorm(1)])
def test_decay_and_constraints_are_the_optimizers(constraint):
    optimizer = keras.optimizers.AdamW(0.1, weight_decay=0.5)
    model = compiled(optimizer, embedding={"embeddings_constraint": constraint})
    arguments = state_of(model), (IDS, TARGETS)
    lazy = tfl.row_sparse(model.train_step, lazy=True, strict=constraint != "max_norm")
    plain = jax.jit(model.train_step)(*arguments)[1]
    assert_lazy(jax.jit(lazy)(*arguments)[1], plain, arguments[0], IDS)


def test_an_average_of_the_weights_follows_every_row():
    model = compiled(keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.5))
    step = jax.jit(tfl.row_sparse(model.train_step, lazy=True))
    (place,) = (
        i for i, x in enumerate(model.optimizer.variables) if "embeddings_average" in x.path
    )
    first = step(state_of(model), (IDS + 20, TARGETS))[1]
    second = step(first, (IDS + 10, TARGETS))[1]
    third = step(second, (IDS, TARGETS))[1]
    assert np.flatnonzero((third[0][0] != second[0][0]).any(1)).tolist() == [1, 4, 7]
    assert_close(third[2][place], (second[2][place] + third[0][0]) / 2)


def test_what_cannot_be_lazy_is_refused():
    model, name = compiled("adam"), "gradient_accumulation_steps"
    wrapped_earlier = tfl.row_sparse(model.train_step, lazy=True)
    model.compile(keras.optimizers.Adam(**{name: 2}), "mse")
    model.optimizer.build(model.trainable_variables)
    with pytest.raises(ValueError, match=name):
        tfl.row_sparse(model.train_step, lazy=True)
    with pytest.raises(ValueError, match=name):
        wrapped_earlier(state_of(model), (IDS, TARGETS))


@pytest.mark.parametrize(
    ("optimizer", "embedding", "source", "remedy"),
    [
        ("adam", {}, "Keras's Adam.", "lazy=True"),
        ("sgd", {"embeddings_regularizer": "l2"}, "Keras's L2.__call__", "weight_decay"),
    ],
)
def test_explain_uses_keras_names(optimizer, embedding, source, remedy):
    model = compiled(optimizer, embedding=embedding)
    (table,) = tfl.explain(model.train_step, state_of(model), (IDS, TARGETS)).tables
    assert table.path == "m/items/embeddings" and source in table.source and remedy in table.remedy


def test_it_costs_its_rows():
    model = compiled("adamw", rows=10**6)
    step = jax.jit(tfl.row_sparse(model.train_step, lazy=True), donate_argnums=0)
    memory = step.lower(state_of(model), (IDS, TARGETS)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < MIB


class Fussy(keras.layers.Layer):
    """Raises as it is traced for a batch of one."""

    def call(self, x):
        return tfl.embedding_lookup(x, np.array([0.5])) if x.shape[0] == 1 else x


def fussy(**options):
    model = keras.Sequential([keras.Input((), dtype="int32"), compiled("adam"), Fussy()])
    model.compile("adam", "mse", metrics=["mae"], **options)
    model.train_step = tfl.row_sparse(model.train_step, lazy=True)
    return model


@pytest.mark.parametrize("use_ema", [False, True])
def test_a_refusal_in_the_first_step_changes_nothing_and_fit_can_be_called_again(use_ema):
    model, twin = (compiled(keras.optimizers.Adam(use_ema=use_ema)) for _ in range(2))
    before, plain = state_of(model)[:3], model.train_step
    model.train_step = tfl.row_sparse(plain, strict=True)
    with pytest.raises(ValueError, match="does not stay row-sparse"):
        model.fit(IDS, TARGETS, verbose=0)
    assert_close(state_of(model)[:3], before, 0, 0)
    model.train_step = tfl.row_sparse(plain)
    for each in model, twin:
        each.fit(IDS, TARGETS, batch_size=2, shuffle=False, verbose=0)
    assert_close(state_of(model), state_of(twin))


@pytest.mark.parametrize(
    ("epochs", "steps_per_execution"),
    [([[2, 1]], 1), ([[2], [1]], 1), ([[2, 2, 2, 2, 1]], 3)],
    ids=["a later batch", "a later epoch", "among batches that run together"],
)
def test_an_error_later_in_fit_keeps_the_steps_taken(epochs, steps_per_execution):
    class Batches(keras.utils.PyDataset):
        sizes = epochs[0]

        def __len__(self):
            return len(self.sizes)

        def __getitem__(self, i):
            return IDS[: self.sizes[i]], TARGETS[: self.sizes[i]]

    class Recorder(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            batches.sizes = epochs[epoch]
            self.model.optimizer.learning_rate = 0.1 / (1 + epoch)

        def on_train_batch_begin(self, batch, logs):
            seen.append(state_of(self.model))

    model, batches, seen = fussy(steps_per_execution=steps_per_execution), Batches(), []
    with pytest.raises(TypeError, match="integer"):
        model.fit(batches, epochs=len(epochs), shuffle=False, verbose=0, callbacks=[Recorder()])
    assert len(seen) == 2 and not np.array_equal(seen[0][0][0], seen[1][0][0])
    assert_close(state_of(model), seen[-1], 0, 0)


@pytest.mark.parametrize("moved", [False, True], ids=["Keras's variables", "keras_variables"])
def test_an_error_in_any_run_keeps_the_state(moved):
    class Raising(keras.callbacks.Callback):
        def on_test_batch_end(self, batch, logs):
            tfl.row_sparse(None)

        on_predict_batch_end = on_test_batch_end

    model, options = fussy(), {"batch_size": 2, "verbose": 0}
    if moved:
        tfl.keras_variables(model)
    model.train_on_batch(IDS[:2], TARGETS[:2])
    model.set_weights([x + 1 for x in model.get_weights()])  # so that Keras's last state is stale
    before = state_of(model)[:3]
    for run in (
        lambda: model.train_on_batch(IDS[:1], TARGETS[:1]),
        lambda: model.fit(IDS[:1], TARGETS[:1], **options),
        lambda: model.test_on_batch(IDS[:1], TARGETS[:1]),
        lambda: model.predict_on_batch(IDS[:1]),
        lambda: model.evaluate(IDS[:3], TARGETS[:3], **options),
        lambda: model.predict(IDS[:3], **options),
        lambda: model.evaluate(IDS, TARGETS, callbacks=[Raising()], **options),
        lambda: model.predict(IDS, callbacks=[Raising()], **options),
    ):
        with pytest.raises(TypeError, match=r"integer|callable"):
            run()
        assert_close(state_of(model)[:3], before, 0, 0)


@pytest.mark.parametrize("lazy", [False, True], ids=["refused", "accepted"])
def test_a_step_that_is_wrapped_in_the_models_class(lazy):
    class Wrapped(keras.Sequential):
        def train_step(self, state, data):
            return tfl.row_sparse(super().train_step, strict=True, lazy=lazy)(state, data)

    model = Wrapped([compiled("adam")])
    model.compile("adam", "mse")
    before = model.get_weights()
    if lazy:
        model.fit(IDS, TARGETS, batch_size=2, verbose=0)
        assert model.optimizer.iterations.numpy() == 2
    else:
        with pytest.raises(ValueError, match="does not stay row-sparse"):
            model.fit(IDS, TARGETS, verbose=0)
        assert_close(model.get_weights(), before, 0, 0)


def test_a_refusal_of_a_step_that_names_no_model_keeps_the_weights():
    model = compiled("adam")
    before, plain = state_of(model), model.train_step
    model.train_step = tfl.row_sparse(lambda state, data: plain(state, data), strict=True)
    with pytest.raises(ValueError, match="does not stay row-sparse"):
        model.fit(IDS, TARGETS, verbose=0)
    assert_close(state_of(model), before, 0, 0)


def assert_trains_lazily(model):
    """Row 1 has momentum."""
    before = model.get_weights()[0]
    model.train_on_batch(IDS[2:], TARGETS[2:])
    assert np.flatnonzero((model.get_weights()[0] != before).any(1)).tolist() == [4, 7]


@pytest.fixture(scope="module")
def lazy_model():
    model = compiled("adam")
    model.train_step = tfl.row_sparse(model.train_step, lazy=True, strict=True)
    tfl.keras_variables(model)
    model.train_on_batch(IDS[:2], TARGETS[:2])
    return model


@pytest.mark.filterwarnings("error:.*lazy train_step")
@pytest.mark.parametrize(
    "copied",
    [copy.copy, lambda x: pickle.loads(pickle.dumps(copy.deepcopy([x])[0]))],
    ids=["copy", "a pickle of a deep copy"],
)
def test_a_copy_is_lazy_and_trains_its_own_weights(copied, lazy_model):
    before = state_of(lazy_model)
    assert_trains_lazily(copied(lazy_model))
    assert_close(state_of(lazy_model), before, 0, 0)


def test_a_stored_pickle_is_still_lazy():
    """Of a model like `lazy_model`."""
    stored = Path(__file__).parents[1] / "stored/keras_v1.pickle"
    assert_trains_lazily(pickle.loads(stored.read_bytes()))


def test_what_drops_a_lazy_step_says_so(tmp_path):
    inner, ids = compiled("adam"), keras.Input((), dtype="int32")
    functional = keras.Model(ids, inner(ids))
    functional.compile("adam", "mse")
    functional.optimizer.build(functional.trainable_variables)
    for model in functional, inner:
        drops = (
            keras.models.clone_model,
            lambda x: x.save(tmp_path / "model.keras"),
            lambda x: x.save(tmp_path / "model.h5"),
            lambda x: x.from_config(x.get_config()),
        )
        model.train_step = tfl.row_sparse(model.train_step)
        tfl.row_sparse(model.train_step, lazy=True)  # not given to the model
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*lazy train_step")
            drops[0](model)
        step = tfl.row_sparse(model.train_step, lazy=True)
        model.train_step = functools.wraps(step)(lambda *args, step=step: step(*args))
        for drop in *drops, copy.deepcopy:
            with pytest.warns(UserWarning, match=r"lazy train_step.*row_sparse\(model.train_step"):
                drop(model)
