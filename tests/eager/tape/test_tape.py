import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl

X = np.array([[0.5, -1.0, 2.0], [1.5, 0.25, -0.75], [-2.0, 1.0, 0.125]], np.float32)
IDS = np.array([2, 0, 2], np.int32)


def dense(gradient):
    if gradient is None:
        return np.zeros_like(X)
    return gradient.to_dense() if isinstance(gradient, tfl.IndexedSlices) else gradient


def close(got, expected):
    np.testing.assert_allclose(dense(got), expected, rtol=1e-4, atol=1e-5)


def taped(f, *sources):
    with tfl.GradientTape() as tape:
        tape.watch(sources)
        target = f(*sources)
    return tape.gradient(target, sources)


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-3 * g,))


def recur(h, x):
    return jnp.tanh(h + x), h


OPS = [
    lambda a, b: a * b,
    lambda a, b: a - b.T,
    lambda a, b: jnp.tanh(a @ b),
    lambda a, b: jnp.where(a > 0.3, a, b),
    lambda a, b: jax.nn.relu(a) + jax.nn.softmax(b),
    lambda a, b: a[IDS],
    lambda a, b: jnp.take(a, IDS[::-1], axis=0) * b[1],
    lambda a, b: tfl.embedding_lookup(a, IDS, padding_id=0),
    lambda a, b: tfl.clip_by_value(a, -0.6, 0.6) + tfl.clip_by_norm(b, 1.0),
    lambda a, b: lax.stop_gradient(a),
    lambda a, b: reversed_gradient(a),
    lambda a, b: jnp.asarray(a),
    lambda a, b: jnp.stack(jnp.unstack(a)[::-1]),
    lambda a, b: a.at[0].set(b[1]),
    lambda a, b: lax.scan(recur, a[0], jnp.asarray(b))[1],
    lambda a, b: lax.cond(a.sum() > 0.01, jnp.sin, jnp.cos, b),
    lambda a, b: jax.vmap(jnp.dot, (0, None))(a, b),
    lambda a, b: jnp.sin(a) if b[0, 0] > 0.3 else a,
]
PROGRAMS = st.lists(
    st.tuples(st.integers(0, len(OPS) - 1), st.integers(0, 9), st.integers(0, 9)), max_size=7
)


def run(program, *values):
    values = list(values)
    for op, i, j in program:
        values.append(OPS[op](values[-1 - i % len(values)], values[j % len(values)]))
    return jnp.sum(values[-1] * X) + jnp.sum(values[len(values) // 2])


@given(PROGRAMS)
def test_random_programs_agree_with_jax_grad(program):
    expected = jax.grad(lambda a, b: run(program, a, b), (0, 1))(jnp.asarray(X), jnp.asarray(X.T))
    got = taped(lambda a, b: run(program, a, b), tfl.Variable(X), jnp.asarray(X.T))
    for pair in zip(got, expected, strict=True):
        close(*pair)


def test_every_op_agrees_eagerly_and_compiled():
    program = [(op, 0, op) for op in range(len(OPS)) if op != 9]
    for compiler, steps in [(lambda f: f, program), (tfl.function, program[:-1])]:

        def f(a, b, steps=steps):
            return run(steps, a, b)

        expected = jax.grad(f, (0, 1))(jnp.asarray(X), jnp.asarray(X.T))
        got = compiler(lambda a, b, f=f: taped(f, a, b))(tfl.Variable(X), jnp.asarray(X.T))
        for pair in zip(got, expected, strict=True):
            close(*pair)


@jax.custom_jvp
def doubled_slope(x):
    return x * 1


doubled_slope.defjvp(lambda primals, tangents: (doubled_slope(*primals), 2 * tangents[0]))


def closed_custom_jvp(x):
    f = jax.custom_jvp(lambda y: y * x)
    f.defjvp(lambda primals, tangents: (primals[0] * x, tangents[0] * x))
    return f


def over_two_devices(f):
    return jax.shard_map(
        f, mesh=Mesh(jax.devices("cpu")[:2], "i"), in_specs=P("i"), out_specs=P("i")
    )


# Each is 3·x² for a scalar x, which JAX likes to fold into a jaxpr.
CLOSURES = {
    "jit": lambda x: jax.jit(lambda: 3 * x * x)(),
    "jit in jit": lambda x: jax.jit(lambda y: jax.jit(lambda: 3 * x)() * y)(x),
    "jit that returns it": lambda x: 3 * x * jax.jit(lambda: x)(),
    "scan": lambda x: lax.scan(lambda c, _: (c * x, None), 3.0, length=2)[0],
    "fori_loop": lambda x: lax.fori_loop(0, 3, lambda _, c: c + x * x, 0.0),
    "cond": lambda x: lax.cond(x > 0, lambda: 3 * x * x, lambda: x * 1),
    "checkpoint": lambda x: jax.checkpoint(lambda y: y * x * x)(3.0),
    "vmap": lambda x: jax.vmap(lambda y: y * x * x)(jnp.ones(3)).sum(),
    "grad": lambda x: jax.grad(lambda y: y**3 * x * x)(1.0),
    "custom_jvp": lambda x: closed_custom_jvp(x)(jnp.array(3.0)) * x,
    "shard_map": lambda x: over_two_devices(lambda y: y * x * x)(jnp.array([1.0, 2.0])).sum(),
    "tfl.function": lambda x: tfl.function(lambda y: y * x * x)(3.0),
    "list": lambda x: jnp.array([x, 3.0, x]).prod(),
    "full": lambda x: jnp.full(3, x).sum() * x,
    "device_put": lambda x: 3 * jax.device_put(x, jax.devices("cpu")[1]) ** 2,
}


@pytest.mark.parametrize("make", [jnp.float32, tfl.Variable], ids=["array", "Variable"])
@pytest.mark.parametrize("name", CLOSURES)
def test_closed_over_values_keep_their_gradient(name, make):
    assert taped(CLOSURES[name], make(2.0)) == (12,)


@pytest.mark.parametrize("name", sorted(CLOSURES.keys() - {"custom_jvp", "device_put"}))
def test_closed_over_values_keep_their_gradient_when_compiled(name):
    def slopes(v, x):
        return taped(lambda v, x: CLOSURES[name](v) + CLOSURES[name](x), v, x)

    assert tfl.function(slopes)(tfl.Variable(2.0), jnp.float32(3)) == (12, 18)


def test_a_variable_is_found_under_any_depth_of_closures():
    v = tfl.Variable(2.0)
    inner = jax.jit(lambda c: c * v)
    body = lambda c, _: (inner(c), None)  # noqa: E731
    for value in 2.0, 5.0:
        v.assign(value)
        assert taped(lambda _: lax.scan(body, jnp.float32(1), length=2)[0], v) == (2 * value,)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: lax.map(jax.jit(lambda y: y * x), jnp.ones(2)), "Pass the array as an argument"),
        (lambda x: closed_custom_jvp(x)(x), "Pass it as an argument"),
        (lambda x: jax.new_ref(x)[...], "jax.Ref"),
        (lambda x: jax.ref.set(jax.new_ref(jnp.zeros(())), (), x), "jax.Ref"),
        (lambda x: jnp.full_like(jax.device_put(jnp.ones(2), jax.devices()[0]), x), "zeros_like"),
    ],
)
def test_what_a_tape_cannot_follow_raises(f, message):
    with pytest.raises(TypeError, match=message):
        taped(f, jnp.float32(2))


@pytest.mark.parametrize("make", [jnp.float32, tfl.Variable], ids=["array", "Variable"])
def test_a_custom_rule_never_drops_the_gradient_of_what_it_closes_over(make):
    def recursive(x, v):
        f = jax.custom_vjp(lambda y: y * v)
        f.defvjp(lambda y: (f(y), None), lambda _, g: (g,))
        return f(x)

    for run, f in [
        (taped, lambda x, v: closed_custom_jvp(v)(x)),
        (taped, recursive),
        (taped, lambda x, v: lax.map(closed_custom_jvp(v), x[None])),
        (taped, lambda x, v: tfl.function(closed_custom_jvp(v))(x)),
        (tfl.function(taped), recursive),
        (tfl.function(taped), lambda x, v: recursive(jnp.ones(()), v)),
    ]:
        with pytest.raises((TypeError, ValueError), match="Pass it as an argument"):
            run(f, jnp.float32(1), make(2.0))


@pytest.mark.parametrize(
    "f",
    [
        lambda x, s: tfl.clip_by_value(x, -s, s),
        lambda x, s: tfl.clip_by_norm(x, s) + tfl.clip_by_average_norm(x, s / 9),
        lambda x, s: tfl.clip_by_global_norm([x], s)[0][0] * tfl.global_norm([x, s]),
        lambda x, s: tfl.embedding_lookup(x, IDS, max_norm=s),
        lambda x, s: tfl.embedding_bag(X, np.tile(IDS, (3, 1)), x, combiner="sqrtn") * s,
        lambda x, s: s * tfl.fractional_max_pool(x[None, ..., None], 1.4, deterministic=True)[0],
        lambda x, s: tfl.IndexedSlices(x, IDS, (3, 3)).coalesce().to_dense() * s,
        lambda x, s: jnp.pad(x, 1, constant_values=s) * jnp.linspace(0, s, 5) + 2**s,
        lambda x, s: jax.vmap(lambda row: jax.nn.relu(reversed_gradient(row) * s))(x),
    ],
)
def test_gradients_reach_every_argument_of_an_op(f):
    def loss(x, s):
        return jnp.sum(f(x, s) ** 2)

    expected = jax.jit(jax.grad(loss, (0, 1)))(X, 1.2)
    for pair in zip(taped(loss, tfl.Variable(X), tfl.Variable(1.2)), expected, strict=True):
        close(*pair)


@pytest.mark.parametrize(
    "identity", [lax.stop_gradient, jax.jit(lambda x: x), reversed_gradient, jax.device_put]
)
def test_an_output_that_is_also_an_input(identity):
    def f(x):
        return jnp.sum(identity(x) * 5 + x * x)

    close(*taped(f, jnp.asarray(X)), jax.grad(f)(jnp.asarray(X)))


def test_equal_values_are_told_apart():
    x = jnp.float32(3)
    u, v = tfl.Variable(x).assign(x), tfl.Variable(x).assign(x)
    earlier = v.value
    with tfl.GradientTape() as tape:
        tape.watch(x)
        first, second = v.value, v.value
        y = 2 * x + 3 * u + 5 * first + 7 * second + 11 * earlier
    assert tape.gradient(y, [x, u, first, v]) == [2, 3, 5, 12]


def test_the_gradient_uses_the_value_that_was_read():
    v = tfl.Variable([2.0])
    with tfl.GradientTape() as tape:
        y = v * v
        v.scatter_add(tfl.IndexedSlices(jnp.ones(1), [0], (1,)))
        y += v * v * v
        v.assign(y)
        y += v
    v.assign([100.0])
    assert tape.gradient(y, v) == 2 * 2 + 3 * 3**2 + 1


def count_up(x):
    return lax.while_loop(lambda c: c < 10, lambda c: c * 2, x)


def on_host(x):
    return jax.pure_callback(np.square, jax.ShapeDtypeStruct((), jnp.float32), x)


@pytest.mark.parametrize(("f", "value"), [(count_up, 12), (on_host, 9)])
def test_what_cannot_be_differentiated_matters_only_on_the_path(f, value):
    assert taped(lambda x: lax.stop_gradient(f(x)) * x, jnp.float32(3)) == (value,)
    assert taped(lambda x: (f(x), 2 * x)[1], jnp.float32(3)) == (2,)
    with pytest.raises(ValueError, match=r"while_loop|stop_gradient"):
        taped(f, jnp.float32(3))


def test_an_unused_output_does_not_spoil_the_gradient():
    both = jax.jit(lambda x: (2 * x, jnp.sqrt(x)))
    assert taped(lambda x: both(x)[0], jnp.float32(0)) == (2,)


def test_callbacks_run_once():
    calls = []

    @jax.jit
    def noisy(x):
        jax.debug.callback(calls.append, x)
        return x * x

    assert taped(noisy, jnp.float32(3)) == (6,)
    jax.effects_barrier()
    assert calls == [3]


def test_only_what_the_gradient_needs_stays_alive():
    v = tfl.Variable(X)
    with tfl.GradientTape() as tape:
        added = v + 1
        factor = added + 1
        y = factor * factor
        dead_end = jnp.sin(y + 1)
    added, factor, dead_end = map(weakref.ref, (added, factor, dead_end))
    assert added() is None and dead_end() is None and factor() is not None
    close(tape.gradient(y, v), 2 * (X + 2))
    assert factor() is None


def test_a_dropped_tape_frees_its_record_without_the_collector():
    v = tfl.Variable(X)
    taped(lambda v: jnp.square(v + 1), v)
    gc.disable()
    try:
        with tfl.GradientTape(persistent=True) as tape:
            y = jnp.square(held := v + 1)
        held = weakref.ref(held)
        del tape
        assert held() is None and y.shape == X.shape
    finally:
        gc.enable()


def test_a_long_chain_needs_no_recursion():
    def chain(x):
        for _ in range(3000):
            x = -x
        return x

    assert taped(chain, jnp.float32(1)) == (1,)


def test_jax_is_as_it_was_after_an_exception():
    before, v = jax.extend.core.get_opaque_trace_state(), tfl.Variable(X)
    with pytest.raises(TypeError), tfl.GradientTape(), tfl.GradientTape() as inner:  # noqa: SIM117
        with inner.stop_recording():
            v @ jnp.ones(5)
    assert jax.extend.core.get_opaque_trace_state() == before


def test_tapes_are_per_thread():
    v = tfl.Variable(3.0)
    with ThreadPoolExecutor(1) as pool, tfl.GradientTape() as tape:
        elsewhere = pool.submit(lambda: (v * v, *taped(lambda v: v**3, v))).result()
        y = elsewhere[0] * v
    assert (tape.gradient(y, v), elsewhere[1]) == (9, 27)


@pytest.mark.parametrize(
    "lookup",
    [
        lambda t: t[IDS],
        lambda t: jnp.take(t, IDS, axis=0),
        lambda t: tfl.embedding_lookup(t, IDS, padding_id=0, max_norm=1.0),
        lambda t: tfl.embedding_bag(t, IDS[None], X[:1], combiner="sqrtn"),
        lambda t: t[IDS] * t[IDS[::-1]],
        lambda t: t.astype(jnp.bfloat16)[IDS].astype(jnp.float32),
        lambda t: lax.map(lambda i: t[i], jnp.asarray(IDS)),
    ],
)
def test_row_lookups_give_indexed_slices(lookup):
    def f(table):
        return jnp.sum(lookup(table) ** 2)

    for compiler in (lambda f: f), tfl.function:
        (gradient,) = compiler(taped)(f, tfl.Variable(X))
        assert isinstance(gradient, tfl.IndexedSlices)
        close(gradient, jax.grad(f)(jnp.asarray(X)))


@pytest.mark.parametrize("f", [lambda t: t[0], lambda t: t[1:2], lambda t: t[IDS] + t])
def test_other_reads_give_dense_gradients(f):
    (gradient,) = taped(f, tfl.Variable(X))
    assert isinstance(gradient, jax.Array)
    close(gradient, jax.grad(lambda t: f(t).sum())(jnp.asarray(X)))


def test_pytrees_weights_and_unconnected_sources():
    a, b, frozen = tfl.Variable([1.0, 2.0]), tfl.Variable(1.0), tfl.Variable(5.0, trainable=False)
    with tfl.GradientTape(persistent=True) as tape:
        square = a * a * frozen
        target = {"square": square, "total": jax.jit(lambda x, _: x.sum())(square, b)}
    sources = {"a": a, "rest": (b, frozen), "square": square}
    got = tape.gradient(target, sources, {"square": [1.0, 10.0], "total": None})
    assert (got["a"].tolist(), got["square"].tolist()) == ([20, 220], [2, 11])
    assert got["rest"] == (None, None)
    assert tape.gradient(square, b, unconnected_gradients="zero").tolist() == 0
    assert tape.gradient(a, a).tolist() == [1, 1]
    assert tape.gradient(jnp.ones(2), a) is None


def test_stop_recording():
    v = tfl.Variable(3.0)
    with tfl.GradientTape() as outer, tfl.GradientTape() as tape:
        read = v.value
        with tape.stop_recording():
            constant = v * read * reversed_gradient(read)
        y = constant * v
    assert tape.gradient(y, v) == 27
    assert outer.gradient(y, v) == (3 - 3) * 27


@pytest.mark.parametrize("compiler", [lambda f: f, tfl.function])
def test_nested_tapes_give_higher_derivatives(compiler):
    def f(t):
        return jnp.sum(jnp.tanh(doubled_slope(t[IDS]) @ t) ** 2) + jnp.sum(t[IDS] ** 3)

    def penalty(t):
        return jnp.sum(dense(taped(f, t)[0]) ** 2)

    expected = jax.grad(lambda t: jnp.sum(jax.grad(f)(t) ** 2))(jnp.asarray(X))
    close(*compiler(taped)(penalty, tfl.Variable(X)), expected)


def test_a_tape_does_not_pretend_to_differentiate_its_own_gradient():
    v = tfl.Variable(3.0)
    with tfl.GradientTape(persistent=True) as tape:
        y = v**3
        slope = tape.gradient(y, v)
        z, scaled = y + slope, y * lax.stop_gradient(slope)
    assert tape.gradient(scaled, v) == 27 * 27
    with pytest.raises(ValueError, match="second tape"):
        tape.gradient(z, v)


def test_tapes_inside_jax_transformations():
    def slope(x):
        return taped(lambda x: jnp.sum(lax.stop_gradient(x) * x**3), x)[0]

    x = jnp.asarray(X)
    close(jax.jit(slope)(x), 3 * X**3)
    close(jax.vmap(slope)(x), 3 * X**3)
    close(lax.map(slope, x), 3 * X**3)
    close(jax.grad(lambda x: slope(x).sum())(x), 6 * X**2)
    close(jax.jit(lambda: slope(x))(), 3 * X**3)


def test_a_tape_inside_a_scan_inside_a_function_watches_variables():
    v = tfl.Variable(2.0)

    def slope(x):
        constant = v.value
        return taped(lambda v: x * v * constant, v)[0]

    slopes = tfl.function(lambda xs: lax.map(slope, xs))
    assert slopes(jnp.array([1.0, 3.0])).tolist() == [2, 6]


def test_jacobian():
    def f(t, scale):
        return jax.nn.relu(t[IDS[:2]]) * scale

    t, scale, unused = tfl.Variable(X), tfl.Variable(2.0), tfl.Variable([1.0])
    with tfl.GradientTape(persistent=True) as tape:
        y = f(t, scale)
    got = tape.jacobian(y, [t, scale, unused])
    for pair in zip(got[:2], jax.jacrev(f, (0, 1))(jnp.asarray(X), 2.0), strict=True):
        close(*pair)
    assert got[2] is None
    assert tape.jacobian(y, unused, "zero").shape == (2, 3, 1)


class Tower(nn.Module):
    @nn.compact
    def __call__(self, ids):
        return nn.Dense(2)(nn.relu(nn.Embed(3, 3)(ids)))


def test_flax_and_equinox_calls():
    key = jax.random.key(0)
    params = jax.jit(Tower().init)(key, IDS), eqx.nn.Linear(2, 2, key=key)

    def loss(params):
        return jnp.sum(jax.vmap(params[1])(Tower().apply(params[0], IDS)) ** 2)

    (got,) = taped(loss, jax.tree.map(tfl.Variable, params))
    assert isinstance(got[0]["params"]["Embed_0"]["embedding"], tfl.IndexedSlices)
    jax.tree.map(lambda e, g: close(g, e), jax.jit(jax.grad(loss))(params), got)


def test_misuse_is_explained():
    v, x = tfl.Variable(1.0), jnp.ones(2)
    with tfl.GradientTape() as tape:
        y = v * x
        with pytest.raises(RuntimeError, match="already recording"):
            tape.__enter__()
    for call, error, message in [
        (lambda: tape.watch(X), TypeError, "jnp.asarray"),
        (lambda: tape.watch(jnp.arange(2)), TypeError, "floats"),
        (lambda: tape.gradient(y, [v, x]), ValueError, r"sources\[1\].*tape\.watch"),
        (lambda: tape.gradient(1.0, v), TypeError, "target must be a JAX array"),
        (lambda: tape.gradient(y, v, jnp.ones(3)), ValueError, r"shape, \(2,\)"),
        (lambda: tape.gradient([y, y], v, [x]), ValueError, "must match target"),
        (lambda: tape.gradient(y, v, None, "zeros"), ValueError, "'none' or 'zero'"),
        (lambda: tape.stop_recording().__enter__(), RuntimeError, "inside its block"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert tape.gradient(y, v) == 2
    with pytest.raises(RuntimeError, match="persistent=True"):
        tape.gradient(y, v)


def test_watched_variables_outlast_the_gradient_and_keep_nothing_alive():
    kept, dropped = tfl.Variable(X), tfl.Variable(X)
    with tfl.GradientTape() as tape:
        y = dropped * kept
    gone = weakref.ref(dropped)
    del dropped
    tape.gradient(y, kept)
    assert gone() is None
    assert [v is kept for v in tape.watched_variables()] == [True]


def test_a_tape_that_watches_by_hand_leaves_the_next_one_watching():
    v = tfl.Variable(X)
    for watches in False, True:
        with tfl.GradientTape(watch_accessed_variables=watches) as tape:
            y = v * v
        assert (tape.gradient(y, v) is not None) == watches
        del tape


def test_batch_jacobian_refuses_examples_that_affect_each_other():
    def by_example(function, x):
        with tfl.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return tape.batch_jacobian(y, x)

    x, centred = jnp.asarray(X), lambda x: x - x.mean(0)
    close(tfl.function(by_example)(jax.nn.softmax, x), jax.vmap(jax.jacobian(jax.nn.softmax))(x))
    slope = jax.grad(lambda x: by_example(lambda x: centred(x) ** 2, x).sum())
    with pytest.raises(ValueError, match="affect each other"):
        by_example(centred, x)
    for i, j in itertools.permutations(range(5), 2):
        with pytest.raises(ValueError, match="affect each other"):
            by_example(lambda x, i=i, j=j: x.at[i].add(x[j]), jnp.ones((5, 1)))
    assert jnp.isnan(tfl.function(by_example)(centred, x)).all()
    assert jnp.isnan(tfl.function(slope)(x)).all()
    with jax.set_mesh(jax.make_mesh((3,), ("i",))):
        close(by_example(jnp.square, jax.device_put(x, P("i"))), 2 * X[:, None] * np.eye(3))
    with pytest.raises(ValueError, match="same batch axis"):
        by_example(lambda x: x[1:], x)
