import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tensorflow_lite_py as tfl

START = {"bias": np.ones(2, np.float32), "table": np.arange(12, dtype=np.float32).reshape(6, 2)}


def gradients(step):
    rows = jnp.array([[1.0, -2.0], [0.5, 3.0], [2.0, 1.0]]) * (step + 1)
    return {"bias": rows[0], "table": tfl.IndexedSlices(rows, jnp.array([step, 4, 4]), (6, 2))}


def trained(tx, compiler=lambda f: f):
    variables, optimizer = {k: tfl.Variable(x, name=k) for k, x in START.items()}, tfl.Optimizer(tx)
    apply = compiler(lambda g: optimizer.apply_gradients((g[k], v) for k, v in variables.items()))
    for step in range(3):
        apply(gradients(step))
    return variables


STOCK = {
    "sgd": optax.sgd(optax.linear_schedule(0.5, 0.1, 3)),
    "adamw": optax.adamw(0.1, weight_decay=0.1),
    "clipped adagrad": optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(0.1)),
    "by name": optax.partition({0: optax.sgd(0.1), 1: optax.rmsprop(0.1)}, {"bias": 0, "table": 1}),
    "accumulating": optax.MultiSteps(optax.sgd(0.1), 2),
}


@pytest.mark.parametrize(
    ("name", "compiler"), [*((name, lambda f: f) for name in STOCK), ("adamw", tfl.function)]
)
def test_stock_transforms_match_optax_on_dense_gradients(name, compiler):
    tx, params = STOCK[name], START
    state, update = tx.init(params), jax.jit(tx.update)
    for step in range(3):
        dense = gradients(step) | {"table": gradients(step)["table"].to_dense()}
        updates, state = update(dense, state, params)
        params = optax.apply_updates(params, updates)
    for key, variable in trained(tx, compiler).items():
        np.testing.assert_allclose(variable, params[key], rtol=1e-5, atol=1e-6)


def test_lazy_stays_lazy_or_raises():
    lazy = tfl.optimizers.lazy(optax.adamw(0.1, weight_decay=0.5))
    for tx in lazy, optax.chain(optax.clip(1.0), lazy):
        moved = (trained(tx)["table"] != START["table"]).all(1)
        assert moved.tolist() == [True, True, True, False, True, False]
    with pytest.raises(ValueError, match="whole chain inside lazy"):
        trained(optax.chain(optax.add_decayed_weights(0.1), lazy))


@pytest.mark.parametrize(
    ("tx", "moved"),
    [
        (optax.MultiSteps(optax.sgd(1.0, momentum=0.5), 2), 0.5 + 0.75),
        (optax.chain(optax.apply_every(2), optax.scale(-1)), 2),
    ],
)
def test_a_skipped_variable_gets_the_gradients_that_were_held_back(tx, moved):
    early, late, never = variables = [tfl.Variable(0.0) for _ in range(3)]
    optimizer = tfl.Optimizer(tx)
    for given in [(1.0, None, None), (None, 1.0, None)] * 2:
        optimizer.apply_gradients(zip(given, variables, strict=True))
    assert (early, late, never) == (-moved, -moved, 0)


def test_labels_may_be_the_names_of_variables():
    a, b = tfl.Variable(0.0, name="a"), tfl.Variable(0.0, name="b")
    rising = optax.sgd(lambda step: 1.0 + step, momentum=0.5)
    optimizer = tfl.Optimizer(optax.partition({"a": rising, "b": rising}, {"a": "b", "b": "a"}))
    for _ in range(2):
        optimizer.apply_gradients([(None, a), (1.0, b)])
    assert (a, b) == (0, -(1 * 1 + 2 * 1.5))


def test_a_hand_written_transform_can_skip_a_variable_or_says_why_not():
    def counting(init):
        count = lambda updates, state, _: (updates, jax.tree.map(lambda n: n + 1, state))  # noqa: E731
        return tfl.Optimizer(optax.GradientTransformation(init, count))

    pairs = [(None, tfl.Variable(0.0, name="a")), (1.0, tfl.Variable(0.0, name="b"))]
    by_key = counting(lambda params: {key: 0 * x for key, x in params.items()})
    by_key.apply_gradients(pairs)
    assert by_key.state == {"a": 0, "b": 1}
    with pytest.raises(ValueError, match="zero gradients"):
        counting(jax.tree.leaves).apply_gradients(pairs)


def test_a_copy_of_a_built_optimizer_trains_the_copied_variables():
    v, optimizer = tfl.Variable(0.0), tfl.Optimizer(optax.sgd(1.0, momentum=0.5))
    optimizer.apply_gradients([(1.0, v)])
    twin, twin_optimizer = copy.deepcopy((v, optimizer))
    twin_optimizer.apply_gradients([(1.0, twin)])
    assert (v, twin, optimizer.variables[0]) == (-1, -2.5, 1)


def test_a_variable_with_no_gradient_keeps_its_value_and_its_state():
    a, b, count = tfl.Variable(0.0), tfl.Variable(0.0), tfl.Variable(0)
    optimizer = tfl.Optimizer(optax.sgd(1.0, momentum=0.5))
    optimizer.apply_gradients([(1.0, a), (4.0, b), (None, count)])
    optimizer.apply_gradients([(None, b), (1.0, a)])
    assert (a, b) == (-2.5, -4)
    optimizer.apply_gradients([(0.0, b)])
    assert (a, b) == (-2.5, -6)
    assert [v.name for v in optimizer.variables] == ["0/trace/variable", "0/trace/variable_1"]


def test_learning_rates_can_be_assigned():
    v, rate = tfl.Variable(0.0), tfl.Variable(1.0, trainable=False)
    scheduled = tfl.Optimizer(optax.sgd(lambda _: rate.value))
    injected = tfl.Optimizer(optax.inject_hyperparams(optax.sgd)(learning_rate=10.0))
    for _ in range(2):
        scheduled.apply_gradients([(1.0, v)]), injected.apply_gradients([(1.0, v)])
        rate.assign(2.0), injected.state.hyperparams["learning_rate"].assign(20.0)
    assert v == -33


def test_extra_arguments_reach_the_transform_and_dtypes_are_kept():
    v = tfl.Variable(jnp.bfloat16(2))
    tfl.Optimizer(optax.polyak_sgd()).apply_gradients([(jnp.float32(4), v)], value=4.0)
    assert (v.value.dtype, v) == (jnp.bfloat16, 1)


def test_bad_input_changes_nothing():
    a, b, one = tfl.Variable([1.0], name="a"), tfl.Variable([1.0], name="b"), jnp.ones(1)
    optimizer = tfl.Optimizer(optax.adam(0.1))
    optimizer.build([a])
    for pairs, error, message in [
        ([(one, a), (one, b)], ValueError, "built without Variable 'b'"),
        ([(one, a), (one, a)], ValueError, "'a' twice"),
        ([(None, a)], ValueError, "Every gradient is None"),
        ([(jnp.ones(2), a)], ValueError, r"shape \(1,\)"),
        ([(a, one)], TypeError, "in that order"),
        ([one], TypeError, "zip"),
        ([(1.0, tfl.Variable(1))], TypeError, "floats"),
    ]:
        with pytest.raises(error, match=message):
            optimizer.apply_gradients(pairs)
    assert (a, optimizer.state[0].count) == (1, 0)
    with pytest.raises(TypeError, match="optax transform"):
        tfl.Optimizer(optax.adam)


@pytest.mark.parametrize(
    ("tx", "attempts"),
    [
        (tfl.optimizers.sparse_adagrad(0.1), ["whole"]),
        (tfl.optimizers.lazy(optax.adam(0.1)), ["whole"]),
        (optax.sgd(0.1), ["refused", "whole"]),  # it has to see the IndexedSlices to refuse it
    ],
)
def test_a_compiled_step_traces_the_update_once(tx, attempts):
    seen, printed = [], []

    def update(*arguments):
        seen.append("refused")
        jax.debug.callback(lambda: printed.append(1))
        result = tx.update(*arguments)
        seen[-1] = "whole"
        return result

    trained(optax.GradientTransformation(tx.init, update), tfl.function)
    jax.effects_barrier()
    assert (seen, len(printed)) == (attempts, 3)


@pytest.mark.parametrize("compiler", [lambda f: f, tfl.function], ids=["eager", "compiled"])
def test_a_constraint_follows_each_step_that_has_a_gradient(compiler):
    at_most_five = functools.partial(jnp.minimum, 5)
    table, idle = (tfl.Variable(START["table"], constraint=at_most_five) for _ in range(2))
    optimizer, gradient = tfl.Optimizer(optax.sgd(1.0)), gradients(0)["table"]
    compiler(lambda: optimizer.apply_gradients([(gradient, table), (None, idle)]))()
    np.testing.assert_array_equal(table, np.minimum(START["table"] - gradient.to_dense(), 5))
    np.testing.assert_array_equal(idle, START["table"])


def test_a_constraint_that_changes_the_shape_changes_nothing():
    free, bad = tfl.Variable(START["bias"]), tfl.Variable(START["bias"], constraint=jnp.sum)
    with pytest.raises(ValueError, match="constraint's result has shape"):
        tfl.Optimizer(optax.sgd(1.0)).apply_gradients((jnp.ones(2), v) for v in (free, bad))
    assert free.tolist() == bad.tolist() == [1, 1]
