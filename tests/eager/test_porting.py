"""Habits that come with a TensorFlow training loop: each gives the right answer, or raises."""

import jax
import jax.numpy as jnp
import optax
import pytest

import tensorflow_lite_py as tfl
from tensorflow_lite_py.distribute import MirroredStrategy, Reduction
from tests.support import assert_close

EAGER_AND_COMPILED = pytest.mark.parametrize("wrap", [lambda step: step, tfl.function])

reverse = jax.custom_vjp(lambda x: x)
reverse.defvjp(lambda x: (x, None), lambda _, g: (-g,))
straight_through = jax.custom_jvp(lambda x: jnp.round(x))
straight_through.defjvp(lambda primals, tangents: (jnp.round(*primals), *tangents))


@EAGER_AND_COMPILED
@pytest.mark.parametrize(
    ("f", "slope"), [(reverse, -2), (jax.jit(reverse), -2), (straight_through, 2), (jax.nn.relu, 2)]
)
def test_two_open_tapes_both_keep_custom_rules(wrap, f, slope):
    v = tfl.Variable(1.25)

    def step():
        with tfl.GradientTape() as a, tfl.GradientTape() as b:
            y = f(v * 2)
        return a.gradient(y, v), b.gradient(y, v)

    assert wrap(step)() == (slope, slope)


@EAGER_AND_COMPILED
def test_a_gradient_penalty_through_relu(wrap):
    w, x = tfl.Variable(2.0), jnp.array(3.0)

    def step():
        with tfl.GradientTape() as outer:
            with tfl.GradientTape() as inner:
                inner.watch(x)
                y = jax.nn.relu(w * x) ** 2
            penalty = inner.gradient(y, x) ** 2  # (2 w² x)²
        return outer.gradient(penalty, w)

    assert wrap(step)() == 16 * 2**3 * 3**2


def test_a_recurrence_whose_stacked_outputs_are_unused():
    def final_state(w):
        return jax.lax.scan(lambda h, x: (jnp.tanh(h * x * w),) * 2, jnp.ones(2), jnp.ones((3, 2)))[
            0
        ]

    w = tfl.Variable(0.5)
    with tfl.GradientTape() as tape:
        y = final_state(w.value).sum()
    assert_close(tape.gradient(y, w), jax.grad(lambda w: final_state(w).sum())(0.5))


def test_a_variable_is_its_own_target():
    w = tfl.Variable(2.0)
    with tfl.GradientTape() as tape:
        pass
    assert tape.gradient(w, w) == 1


@EAGER_AND_COMPILED
def test_two_reads_are_two_values(wrap):
    v = tfl.Variable(3.0)

    def step():
        v.assign_add(1.0)
        a, b = v.value, v.value
        with tfl.GradientTape() as tape:
            tape.watch(a)
            y = a * b
        return tape.gradient(y, a)

    assert wrap(step)() == 4


def test_tree_leaves_are_refused_as_sources():
    params = {"w": tfl.Variable(1.0)}
    with tfl.GradientTape() as tape:
        y, sources = params["w"] * 2, jax.tree.leaves(params)
    with pytest.raises(ValueError, match="pass the Variables themselves"):
        tape.gradient(y, sources)


def test_a_learning_rate_in_a_variable():
    rate, w = tfl.Variable(0.5, trainable=False), tfl.Variable(0.0)
    with pytest.raises(TypeError, match="as a schedule"):
        optax.adam(rate)
    optimizer = tfl.Optimizer(optax.sgd(lambda step: rate.value))
    for value in 2.0, 0.25:
        rate.assign(value)
        optimizer.apply_gradients([(1.0, w)])
    assert w == -2.25


def test_a_compiled_backward_rule_that_reads_a_variable_is_refused():
    scale, w = tfl.Variable(3.0, trainable=False), tfl.Variable(2.0)
    scaled = jax.custom_vjp(lambda x: x)
    scaled.defvjp(lambda x: (x, None), lambda _, g: (scale * g,))
    with tfl.GradientTape() as tape:
        y = tfl.function(scaled)(w * 1)
    with pytest.raises(TypeError, match="pass the Variable as an argument"):
        tape.gradient(y, w)


def test_a_restore_never_swaps_the_state_of_unnamed_variables(tmp_path):
    def built(order):
        params, optimizer = {key: tfl.Variable(1.0) for key in "ab"}, tfl.Optimizer(optax.adam(0.1))
        optimizer.build([params[key] for key in order])
        return params, optimizer

    tfl.save_checkpoint(tmp_path, 1, built("ba"))
    tfl.restore_checkpoint(tmp_path, built("ba"))
    with pytest.raises(ValueError, match="saved order"):
        tfl.restore_checkpoint(tmp_path, built("ab"))


def test_results_of_run():
    strategy, x = MirroredStrategy(), jnp.arange(8.0)
    with strategy.scope():
        w, unused = tfl.Variable(2.0), tfl.Variable(1.0)

    def unconnected(x):
        with tfl.GradientTape() as tape:
            y = (w * x).sum()
        return tape.gradient(y, unused, unconnected_gradients="zero")

    with tfl.GradientTape() as tape:
        loss = sum(strategy.run(lambda x: (w * x).sum(), x)) + w
    assert tape.gradient(loss, w) == 29
    assert not strategy.run(unconnected, x).any()
    assert strategy.reduce(Reduction.SUM, strategy.run(len, x)) == 8


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_activations_keep_their_slopes_at_the_corners(dtype):
    unguarded = jax.custom_jvp(jax.nn.relu.fun)
    unguarded.defjvps(lambda slope, *_: slope)
    slopes = {jax.nn.relu: [0, 0, 1, 1, 1], jax.nn.relu6: [0, 0, 1, 0, 0], unguarded: [1] * 5}
    for activation, expected in slopes.items():
        x = tfl.Variable(jnp.array([-1, 0, 1, 6, 7], dtype))
        with tfl.GradientTape() as tape:
            y = activation(x)
        x.assign_sub(2 * x)  # the gradient is that of the value that was read
        assert tape.gradient(y, x).tolist() == expected
