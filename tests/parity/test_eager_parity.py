"""Eager mode agrees with live TensorFlow, and differs where the differences page says so."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import tensorflow_lite_py as tfl

X = np.array([[0.5, -1.0], [1.5, 0.25], [-2.0, 1.0]], np.float32)
THEIRS = SimpleNamespace(
    lib=tf, array=tf.constant, tanh=tf.tanh, stop=tf.stop_gradient, lookup=tf.nn.embedding_lookup
)
OURS = SimpleNamespace(
    lib=tfl,
    array=jnp.asarray,
    tanh=jnp.tanh,
    stop=jax.lax.stop_gradient,
    lookup=tfl.embedding_lookup,
)


def sparse_and_dense(on):
    looked_up, mixed, sliced = (on.lib.Variable(X) for _ in range(3))
    with on.lib.GradientTape() as tape:
        y = on.lookup(looked_up, [2, 0, 2]) * on.lookup(mixed, [1, 1, 0]) * mixed * sliced[1]
    return tape.gradient(y, [looked_up, mixed, sliced], output_gradients=on.array(X))


def unconnected(on):
    v, frozen, stopped = on.lib.Variable(X), on.lib.Variable(X, trainable=False), on.lib.Variable(X)
    with on.lib.GradientTape(persistent=True) as tape:
        with tape.stop_recording():
            constant = v * v
        y = constant * v * frozen * on.stop(stopped)
    sources = [v, frozen, stopped]
    return tape.gradient(y, sources) + tape.gradient(y, sources, unconnected_gradients="zero")


def assigned_meanwhile(on):
    v = on.lib.Variable(X)
    with on.lib.GradientTape() as tape:
        y = v * v
        v.assign_add(y)
        z = y * v
    v.scatter_add(on.lib.IndexedSlices(on.array(X), on.array([1, 1, 0]), (3, 2)))
    return [*tape.gradient([y, z], [v, y]), v]


def second_order_and_jacobian(on):
    x = on.array(X)
    with on.lib.GradientTape() as outer:
        outer.watch(x)
        with on.lib.GradientTape() as inner:
            inner.watch(x)
            y = on.tanh(x) * x[0]
        slope = inner.gradient(y, x)
    return [slope, outer.jacobian(slope, x)]


def made_on_the_first_call(on):
    made = []

    @on.lib.function
    def accumulate(x):
        if not made:
            made.append(on.lib.Variable(2 * x))
        return made[0].assign_add(x)

    return [accumulate(on.array(X)), accumulate(on.array(3 * X)), *made]


def row_writes(on):
    rows = on.lib.IndexedSlices(on.array(X[::-1] * 3), on.array([2, 0, 2]), (3, 2))
    written = [
        getattr(on.lib.Variable(X), f"scatter_{how}")(rows)
        for how in ("update", "sub", "min", "max", "mul", "div")
    ]
    places = on.lib.Variable(X).scatter_nd_update([[2, 1], [0, 0]], [7.0, 8.0])
    whole = on.lib.Variable([7, -7], dtype="int32")
    whole.scatter_div(on.lib.IndexedSlices(on.array([2, 2]), on.array([0, 1]), (2,)))
    return [v.read_value() for v in (*written, places, whole)]


def watching_by_hand(on):
    first, unwatched, last = (on.lib.Variable(X * scale) for scale in (1, 2, 3))
    with on.lib.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch([last, first])
        y = first.sparse_read([2, 0, 2]) * unwatched * last
    return [*tape.watched_variables(), *tape.gradient(y, [first, unwatched, last])]


def reset_midway(on):
    v, forgotten = on.lib.Variable(X), on.lib.Variable(2 * X)
    with on.lib.GradientTape() as tape:
        y = v * forgotten
        tape.reset()
        y = y * v
    return [*tape.watched_variables(), *tape.gradient(y, [v, forgotten])]


def jacobians_by_example(on):
    x, unused = on.array(X), on.array(2 * X)
    with on.lib.GradientTape(persistent=True) as tape:
        tape.watch([x, unused])
        y = on.tanh(x[:, :, None] * x[:, None, :])
    return [tape.batch_jacobian(y, x), tape.batch_jacobian(y, unused)]


@pytest.mark.parametrize(
    "program",
    [
        sparse_and_dense,
        unconnected,
        assigned_meanwhile,
        second_order_and_jacobian,
        made_on_the_first_call,
        row_writes,
        watching_by_hand,
        reset_midway,
        jacobians_by_example,
    ],
)
def test_one_program_gives_the_same_results(program):
    for ours, theirs in zip(program(OURS), program(THEIRS), strict=True):
        assert (ours is None) == (theirs is None)
        if isinstance(ours, tfl.IndexedSlices):
            assert isinstance(theirs, tf.IndexedSlices)
            ours = ours.to_dense()
        if ours is not None:
            np.testing.assert_allclose(ours, tf.convert_to_tensor(theirs), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("shape", [(3000,), (40, 60), (3, 3, 16, 32)])
def test_the_default_initializer_has_tensorflows_range(shape):
    theirs = tf.compat.v1.glorot_uniform_initializer(seed=0)(shape)
    with tfl.VariableStore():
        ours = tfl.get_variable("v", shape=shape)
    np.testing.assert_allclose(np.abs(ours).max(), np.abs(theirs).max(), rtol=0.01)


def test_a_scopes_dtype_and_a_shape_by_position():
    def made(lib):
        with lib.variable_scope("a", dtype="float16"), lib.variable_scope("b"):
            variables = [
                lib.get_variable("inherits", [2, 3]),
                lib.get_variable("own", [2], "int32"),
                lib.get_variable("array", initializer=X),
            ]
        return [(v.shape, np.asarray(v).dtype) for v in variables]

    with tfl.VariableStore():
        assert made(tfl) == made(tf.compat.v1)


def test_nested_tapes_each_apply_a_custom_rule():
    ours = jax.custom_vjp(lambda x: x)
    ours.defvjp(lambda x: (x, None), lambda _, g: (3 * g,))
    theirs = tf.custom_gradient(lambda x: (tf.identity(x), lambda g: 3 * g))

    def derivatives(library, tripled_slope):
        x = library.Variable(2.0)
        with library.GradientTape() as outer:
            with library.GradientTape() as inner:
                y = tripled_slope(x * 1) ** 3
            slope = inner.gradient(y, x)
        return float(slope), float(outer.gradient(slope, x))

    assert derivatives(tfl, ours) == derivatives(tf, theirs)


def test_complex_gradients_follow_tensorflow():
    def gradients(on):
        z = on.lib.Variable(np.complex64([1 + 2j, -0.5j]))
        with on.lib.GradientTape(persistent=True) as tape:
            cubes = z * z * z
            sizes = abs(cubes)
        weights = on.array(np.complex64([2 - 1j, 1j]))
        return tape.gradient(sizes, z), tape.gradient(cubes, z), tape.gradient(cubes, z, weights)

    np.testing.assert_allclose(gradients(OURS), gradients(THEIRS), rtol=1e-5)


def test_the_documented_differences():
    def slopes_at_zero(lib, maximum):
        x = lib.Variable(0.0)
        with lib.GradientTape(persistent=True) as tape:
            results = abs(x * 1), maximum(x, 0.0)
        return [float(tape.gradient(y, x)) for y in results]

    assert slopes_at_zero(tf, tf.maximum) == [0, 1]
    assert slopes_at_zero(tfl, jnp.maximum) == [1, 0.5]

    with tfl.VariableStore():
        made = [lib.get_variable("zero", initializer=0) for lib in (tf.compat.v1, tfl)]
    assert [np.asarray(v).dtype for v in made] == [np.int32, np.float32]

    def clipped(on):
        return on.lib.clip_by_value(on.lib.IndexedSlices(on.array([5.0]), [1], (2,)), 1.0, 2.0)

    assert tf.convert_to_tensor(clipped(THEIRS)).numpy().tolist() == [0, 2]
    with pytest.raises(ValueError, match="0"):
        clipped(OURS)

    bag = tf.ragged.constant([[0, 1]])
    np.testing.assert_allclose(tf.nn.embedding_lookup_sparse(X, bag, None)[0], X[:2].mean(0))
    np.testing.assert_allclose(tfl.embedding_bag(X, [[0, 1]])[0], X[:2].sum(0))
