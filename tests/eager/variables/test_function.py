import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import tensorflow_lite_py as tfl


def test_it_sees_assignments_and_traces_once_for_each_shape():
    scale, total, traces = tfl.Variable(2.0), tfl.Variable(0.0), []

    @tfl.function
    def add(x, offset, *, negate=False):
        traces.append(x.shape)
        return {
            "total": total.assign_add((-1 if negate else 1) * scale * x.sum() + offset),
            "n": "x",
        }

    first = add(jnp.ones(2), 1.0)
    scale.assign(10.0)
    assert (first, add(np.ones(2, np.float32), 2.0)) == (
        {"total": 5, "n": "x"},
        {"total": 27, "n": "x"},
    )
    add(jnp.ones(3), 0.0), add(jnp.ones(3), 0.0, negate=True), add(jnp.ones(2), 0.0)
    assert (total, traces) == (47, [(2,), (3,), (3,)])


def test_reads_and_writes_keep_their_order():
    a, b = tfl.Variable(1.0), tfl.Variable(2.0)
    times_a = jax.jit(lambda x: x * a)

    @tfl.function
    def swap():
        before, old = times_a(1.0), a.value
        a.assign(b), b.assign(old)
        return before, times_a(1.0)

    assert (swap(), swap(), swap()) == ((1, 2), (2, 1), (1, 2))


def test_buffers_are_donated_but_earlier_results_survive():
    v, twin, constant = (tfl.Variable(jnp.ones(1000)) for _ in range(3))
    step = tfl.function(lambda x: (v.assign_add(x), twin.assign(v), constant))
    address = v._cell.array.unsafe_buffer_pointer()
    results = [step(jnp.ones(1000)) for _ in range(2)]
    assert v._cell.array.unsafe_buffer_pointer() == address
    constant.scatter_add(tfl.IndexedSlices(jnp.ones(1), [0], (1000,)))
    results.append(step(read := v.value))
    assert [[x[0] for x in result] for result in results] == [[2, 2, 1], [3, 3, 1], [6, 6, 2]]
    assert (read[0], twin[0]) == (3, 6)


def test_variables_as_arguments_are_written_through():
    a, b = tfl.Variable(1), tfl.Variable(10)
    add = tfl.function(lambda target, source: target.assign_add(source))
    add(a, b), add(b, a), add(a, a)
    assert (a, b) == (22, 21)


class Layer:
    weight = None

    @tfl.function
    def __call__(self, x):
        if self.weight is None:
            self.weight = tfl.Variable(2 * x)
            self.calls = tfl.Variable(0)
            self.copy = tfl.Variable(self.weight + 1)
        self.calls.assign_add(1)
        return self.weight.assign_add(x) + self.copy


def test_each_object_may_make_variables_on_its_first_call():
    first, second = Layer(), Layer()
    assert [first(1.0), first(1.0), second(10.0)] == [3 + 3, 4 + 3, 30 + 21]
    assert (first.calls, second.calls) == (2, 1)
    layer, weight = weakref.ref(second), weakref.ref(second.weight)
    del second
    gc.collect()
    assert layer() is None
    gc.collect()
    assert weight() is None


def test_later_creation_is_refused():
    with pytest.raises(ValueError, match="only on its first call"):
        tfl.function(lambda: tfl.Variable(1.0) + 1)()
    with tfl.VariableStore() as store:
        get = tfl.function(lambda name: tfl.get_variable(name, shape=()) + 1)
        get("first")
        with pytest.raises(ValueError, match="made second again"):
            get("second")
    assert list(store.variables) == ["first"]


def test_a_tracing_error_changes_nothing():
    v, optimizer = tfl.Variable([1.0]), tfl.Optimizer(optax.sgd(1.0, momentum=0.5))

    @tfl.function
    def step(x):
        v.assign_add([1.0])
        optimizer.apply_gradients([(jnp.ones(1), v)])
        return x @ jnp.ones(2)

    with pytest.raises(TypeError, match="dot_general"):
        step(jnp.ones(3))
    assert v.tolist() == [1]
    step(jnp.ones(2)), step(jnp.ones(2))
    assert v.tolist() == [1 + 1 - 1 + 1 - 1.5]


def test_a_compile_error_changes_nothing():
    v = tfl.Variable([1.0])
    missing = jax.ffi.ffi_call("no_such_kernel", jax.ShapeDtypeStruct((1,), jnp.float32))
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_kernel"):
        tfl.function(lambda: v.assign_add(missing(v.value)))()
    assert v.tolist() == [1]


def failing_step(a, b, donate):
    def check(x):
        if x < 0:
            raise ValueError("negative")
        return x

    def step(x):
        a.assign_add(jnp.ones(4))
        b.assign_add(jnp.full(4, jax.pure_callback(check, jax.ShapeDtypeStruct((), x.dtype), x)))
        return b.sum()

    step = tfl.function(step, donate=donate)
    with pytest.raises(Exception, match="negative"):
        step(jnp.float32(-1)).block_until_ready()
    return step


def test_after_a_failure_at_run_time_a_value_is_whole_or_loud():
    a, b = tfl.Variable(jnp.zeros(4)), tfl.Variable(jnp.zeros(4))
    step = failing_step(a, b, donate=True)
    for v in a, b:
        try:
            outcome = v.tolist()
        except RuntimeError as error:
            outcome = "Assign to it" in str(error) or "negative" in str(error)
        assert outcome in (True, [0] * 4, [1] * 4)
        v.assign(jnp.ones(4))
    assert step(jnp.float32(2)) == 12


def test_without_donation_a_failure_keeps_the_old_values():
    a, b = tfl.Variable(jnp.zeros(4)), tfl.Variable(jnp.zeros(4))
    failing_step(a, b, donate=False)
    assert a.tolist() == b.tolist() == [0] * 4


@pytest.mark.parametrize(
    "nest",
    [
        lambda f: lax.cond(True, f, f, 1.0),
        lambda f: lax.map(f, jnp.ones(2)),
        lambda f: jax.jit(f)(1.0),
        lambda f: jax.vmap(f)(jnp.ones(2)),
    ],
)
def test_a_write_that_jax_would_drop_is_refused(nest):
    v = tfl.Variable(0.0)
    with pytest.raises(TypeError, match="would be lost"):
        tfl.function(lambda: nest(lambda x: v.assign_add(x).value))()
    assert v == 0


def test_a_custom_rule_cannot_see_an_old_value():
    v = tfl.Variable(2.0)
    scaled = jax.custom_jvp(lambda x: x * v)
    scaled.defjvps(lambda t, *_: t)
    assert tfl.function(lambda: (scaled(3.0), v.assign(5.0).value, scaled(3.0)))() == (6, 5, 15)


@pytest.mark.parametrize("compiler", [lambda f: f, tfl.function])
def test_a_gradient_does_not_flow_through_an_assignment(compiler):
    v, u = tfl.Variable(2.0), tfl.Variable(3.0)
    with tfl.GradientTape() as tape:
        y = compiler(lambda: v * 7 + v.assign(u * u) ** 2)()
    assert tape.gradient(y, [v, u], unconnected_gradients="zero") == [7 + 2 * 9, 0]


def test_it_composes_with_tapes_transformations_and_itself():
    v, calls = tfl.Variable(3.0), tfl.Variable(0)

    @tfl.function
    def f(x):
        calls.assign_add(1)
        return x * v * v

    with tfl.GradientTape() as tape:
        y = f(f(1.0))
    assert tape.gradient(y, v) == 4 * 27
    assert (jax.grad(f)(1.0), jax.vmap(f)(jnp.ones(1)), tfl.function(lambda: f(f(1.0)))()) == (
        9,
        9,
        81,
    )
    assert calls == 6


@pytest.mark.parametrize(
    "tx",
    [
        tfl.optimizers.sparse_adagrad(0.1),
        optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(0.1)),
        tfl.optimizers.lazy(optax.adam(0.1)),
    ],
    ids=["sparse_adagrad", "stock", "lazy"],
)
def test_a_compiled_step_holds_no_table_sized_temporary(tx):
    tables = [tfl.Variable(jnp.ones((50_000, 8))) for _ in range(2)]
    optimizer = tfl.Optimizer(tx)

    @tfl.function
    def step(ids):
        with tfl.GradientTape() as tape:
            scores = tables[0][ids] * jnp.take(tables[1], ids, axis=0)
            loss = jnp.sum(jnp.tanh(scores) + tfl.embedding_lookup(tables[1], ids + 1))
        optimizer.apply_gradients(zip(tape.gradient(loss, tables), tables, strict=True))
        return loss

    memory = step.lower(jnp.arange(16)).compile().memory_analysis()
    table_bytes = 50_000 * 8 * 4
    assert memory.temp_size_in_bytes < table_bytes / 10
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < table_bytes / 10
