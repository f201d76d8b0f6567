import copy
import functools
import operator
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tensorflow_lite_py as tfl

X = np.array([[1.0, 2.0], [3.0, 5.0]], np.float32)


def address(variable):
    """Of the buffer. Reading `.value` would itself make the next update copy."""
    return variable._cell.array.unsafe_buffer_pointer()


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "pow", "mod", "matmul", "lt", "eq"]
)
def test_operators_work_from_both_sides(name):
    op, v = getattr(operator, name), tfl.Variable(X)
    for other in X.T, jnp.asarray(X.T), tfl.Variable(X.T):
        for got, expected in (op(v, other), op(X, X.T)), (op(other, v), op(X.T, X)):
            assert isinstance(got, jax.Array)
            np.testing.assert_allclose(got, expected, rtol=1e-6)


@pytest.mark.parametrize(
    "use",
    [
        lambda xp, x: xp.tanh(x),
        lambda xp, x: xp.sum(x, axis=0),
        lambda xp, x: xp.concatenate([x, x]),
        lambda xp, x: xp.einsum("ij,jk", x, x),
        lambda xp, x: xp.where(x > 2, x, -x),
        lambda xp, x: xp.asarray(x).T + x.T.reshape(2, 2),
        lambda xp, x: xp.zeros_like(x) + len(x) + x.ndim + x.size,
        lambda xp, x: xp.stack(list(x)),
        lambda xp, x: x[1, ::-1] + x[xp.array([1, 1])] + x[x > 4],
    ],
)
def test_it_serves_as_an_array(use):
    for xp in jnp, np:
        np.testing.assert_allclose(use(xp, tfl.Variable(X)), use(np, X), rtol=1e-6)


def test_scalars_convert_and_print():
    step = tfl.Variable(3, name="step")
    assert (int(step), float(step), [0, 1, 2, 7][step], f"{step:03d}") == (3, 3.0, 7, "003")
    assert repr(step) == "<Variable 'step', int32[]: 3>"
    assert not step.trainable
    assert tfl.Variable(jnp.arange(5.0))[step] == 3


def test_assignments():
    v = tfl.Variable(X)
    v.assign(2 * X).assign_add(X).assign_sub([[1, 1], [1, 1]])
    v.scatter_add(tfl.IndexedSlices(X, [1, 1], (2, 2)))
    v.assign_sub(tfl.IndexedSlices(X[:1], [0], (2, 2)))
    np.testing.assert_array_equal(v, 3 * X - 1 + np.stack([-X[0], X.sum(0)]))
    assert tfl.Variable(jnp.bfloat16(1)).assign_add(0.5).value.dtype == jnp.bfloat16
    key = tfl.Variable(jax.random.key(0))
    assert key.assign(jax.random.key(1)).value == jax.random.key(1)


@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        (
            lambda v: v.assign(X[0]),
            ValueError,
            r"shape \(2,\), but Variable 'w' has shape \(2, 2\)",
        ),
        (lambda v: v.assign_add(1.0), ValueError, "broadcast"),
        (
            lambda v: v.assign(X.astype(np.float16)),
            TypeError,
            "float16, but Variable 'w' is float32",
        ),
        (lambda v: v.assign_sub(jnp.ones((2, 2), int)), TypeError, "astype"),
        (lambda v: v.assign("ones"), TypeError, "array or numbers"),
        (lambda v: v.assign(tfl.IndexedSlices(X, [0, 1], (2, 2))), TypeError, "scatter_add"),
        (lambda v: v.scatter_add(X), TypeError, "IndexedSlices"),
        (lambda v: v.scatter_add(tfl.IndexedSlices(X, [0, 1], (3, 2))), ValueError, "shape"),
        (lambda v: operator.iadd(v, X), TypeError, "assign_add"),
        (lambda v: operator.setitem(v, 0, X[0]), TypeError, "scatter_update"),
        (lambda v: jax.jit(lambda x: v.assign(x))(X), TypeError, "would be lost"),
        (lambda v: jax.jit(lambda: v.assign(X))(), TypeError, "would be lost"),
        (lambda v: jax.vmap(lambda x: v.assign_add(x))(X[None]), TypeError, "would be lost"),
        (lambda v: jax.jit(lambda v: v.assign(2 * X))(v), AttributeError, "assign"),
        (lambda v: tfl.sparse_apply_adagrad(v, X, 1.0, X, [0, 1]), TypeError, "another Variable"),
        (
            lambda v: tfl.sparse_apply_adagrad(v, tfl.Variable(X), 1.0, X, [0, 2]),
            ValueError,
            "outside",
        ),
    ],
)
def test_a_bad_write_raises_and_changes_nothing(write, error, message):
    v = tfl.Variable(X, name="w")
    with pytest.raises(error, match=message):
        write(v)
    np.testing.assert_array_equal(v, X)


def test_dtype_converts_the_initial_value_unless_it_would_be_truncated():
    for value, dtype in (3, jnp.float32), (X, jnp.bfloat16), (lambda: X, "int8"), ([1.0], bool):
        v = tfl.Variable(value, dtype=dtype)
        assert v.dtype == v.read_value().dtype == jnp.dtype(dtype)
        np.testing.assert_array_equal(v, value() if callable(value) else value)
    for value, dtype in (1.5, jnp.int32), (X * 100, jnp.int8), (1j, jnp.float32):
        with pytest.raises(TypeError, match="cannot hold"):
            tfl.Variable(value, dtype=dtype)


def test_a_copy_keeps_its_constraint():
    v = tfl.Variable(X, constraint=abs)
    assert copy.copy(v).constraint is pickle.loads(pickle.dumps(v)).constraint is abs
    limit = tfl.Variable(1.0)
    bounded = tfl.Variable(X, constraint=functools.partial(jnp.minimum, limit))
    limit, bounded = copy.deepcopy((limit, bounded))
    limit.assign(3.0)
    assert bounded.constraint(X).max() == 3
    with pytest.raises(TypeError, match="function of the value"):
        tfl.Variable(X, constraint="non_neg")


def test_numbers_are_not_rounded_or_truncated():
    with pytest.raises(TypeError, match="int32"):
        tfl.Variable(1).assign(1.5)
    with pytest.raises(ValueError, match="does not fit"):
        tfl.Variable(np.array([2**40]))


@pytest.mark.parametrize(
    "read",
    [lambda v: v.value, np.asarray, jnp.asarray, lambda v: v[...], lambda v: v.reshape(2, 2)],
)
def test_a_whole_read_survives_later_updates(read):
    v = tfl.Variable(X)
    before = read(v)
    v.scatter_add(tfl.IndexedSlices(X, [0, 1], (2, 2)))
    np.testing.assert_array_equal(before, X)
    np.testing.assert_array_equal(v, 2 * X)


def test_it_shares_memory_with_nothing_it_was_given():
    host, device = np.zeros(1024, np.float32), jnp.zeros(1024)
    variables = [tfl.Variable(host), tfl.Variable(device)]
    variables += [tfl.Variable(device).assign(x) for x in (host, device, variables[0])]
    variables += [copy.deepcopy(variables[0]), pickle.loads(pickle.dumps(variables[0]))]
    host += 5
    for v in variables:
        v.scatter_add(tfl.IndexedSlices(jnp.ones(1), [0], (1024,)))
    assert [v.sum().item() for v in variables] == [1] * 7
    assert device.sum() == 0


def test_a_sparse_step_works_in_place():
    table, accum = tfl.Variable(jnp.ones((1000, 8))), tfl.Variable(jnp.ones((1000, 8)))
    optimizer, ids = tfl.Optimizer(optax.adagrad(0.1)), jnp.array([3, 5, 3])
    optimizer.build([table])
    tables = [table, accum, *optimizer.variables]
    start = list(map(address, tables))
    for _ in range(2):
        with tfl.GradientTape(persistent=True) as tape:
            rows = table[ids] + tfl.embedding_lookup(table, ids) * tfl.embedding_bag(table, ids)
        gradient = tape.gradient(rows, table)
        for update in [
            lambda g: optimizer.apply_gradients([(g, table)]),
            table.scatter_add,
            lambda g: tfl.sparse_apply_adagrad(table, accum, 0.1, g.values, g.indices),
        ]:
            update(gradient)
            assert list(map(address, tables)) == start
        np.testing.assert_array_equal(tape.gradient(rows, table).values, gradient.values)


def test_sparse_apply_adagrad_updates_variables():
    var, accum = tfl.Variable(jnp.zeros(2)), tfl.Variable(jnp.zeros(2))
    result = tfl.sparse_apply_adagrad(var, accum, tfl.Variable(1.0), [3.0, 4.0], [1, 1])
    assert result[0] is var and result[1] is accum
    np.testing.assert_allclose(var, [0, -3 / 3 - 4 / 5], rtol=1e-6)
    tfl.function(lambda g: tfl.sparse_apply_adagrad(var, accum, 1.0, g, [0]))(jnp.array([2.0]))
    assert (accum.tolist(), var[0]) == ([4, 25], -1)


def test_threads_lose_no_update():
    var, accum, count = (
        tfl.Variable(jnp.zeros((4, 8))),
        tfl.Variable(jnp.zeros((4, 8))),
        tfl.Variable(0),
    )
    ones, ids = jnp.ones((1, 8)), jnp.array([2])
    compiled = tfl.function(lambda: count.assign_add(1))

    def work(_):
        for _ in range(50):
            tfl.sparse_apply_adagrad(var, accum, 1.0, ones, ids, use_locking=True)
            count.assign_add(1), compiled()
            assert np.ptp(np.asarray(accum)[2]) == np.ptp(tfl.embedding_lookup(var, ids)) == 0

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert (accum[2].tolist(), count) == ([200] * 8, 400)
    np.testing.assert_allclose(var[2], -np.sum(np.arange(1, 201) ** -0.5), rtol=1e-5)


@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        lambda f: jax.jit(jax.vmap(f)),
        lambda f: lambda x: jax.lax.map(f, x),
        lambda f: lambda x: jax.lax.cond(True, f, f, x),
    ],
)
def test_a_cached_closure_is_fresh_or_refused(transform):
    v = tfl.Variable(2.0, name="scale")
    scaled, x = transform(lambda x: x * v), jnp.ones(2)
    compiled = tfl.function(scaled)
    for scale in 2.0, 3.0:
        v.assign(scale)
        with tfl.GradientTape() as tape:
            y = scaled(x)
        assert y.tolist() == compiled(x).tolist() == [scale, scale]
        assert tape.gradient(y, v) == 2
        with pytest.raises(TypeError, match=r"closes over Variable 'scale'.*tfl\.function"):
            scaled(x)


def test_arguments_and_uncached_closures_are_always_fresh():
    v, double = tfl.Variable(1.0), jax.jit(lambda v: 2 * v)
    for value in 1.0, 5.0:
        v.assign(value)
        assert double(v) == jax.grad(jnp.square)(v) == 2 * value
        assert jax.grad(lambda x: x * v)(1.0) == jax.vmap(lambda x: x * v)(jnp.ones(1)) == value


def test_a_variable_stays_on_its_device():
    device = jax.devices("cpu")[3]
    v = tfl.Variable(jax.device_put(X, device))
    assert v.assign(2 * X).value.devices() == {device}
    assert not tfl.Variable(X).value.committed


def test_float64(x64):
    v = tfl.Variable(1.0).assign_add(2.0**-40)
    with tfl.GradientTape() as tape:
        y = v * v
    assert tape.gradient(y, v).item() == 2 + 2.0**-39


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(
    "hold",
    [None, lambda x: x, jax.device_put, np.asarray, lambda x: x.addressable_data(0), tfl.Variable],
    ids=["dropped", "itself", "device_put", "NumPy", "a shard", "assigned"],
)
def test_a_large_table_is_copied_only_while_a_read_is_held(hold, replicas):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:replicas], "replicas")
    with tfl.distribute.MirroredStrategy(mesh).scope():
        table = tfl.Variable(jnp.zeros((2**23, 1)))
        held = hold(table.value) if hold else table.value.sum()
    if hold is tfl.Variable:
        table.assign(held.assign(table.value).value)
    first = lambda: table._cell.array.addressable_data(0).unsafe_buffer_pointer()  # noqa: E731
    before = first()
    table.scatter_add(tfl.IndexedSlices(jnp.ones((1, 1)), [0], table.shape))
    assert (held.sum(), table[0], first() == before) == (0, 1, hold is None)


def test_a_compiled_lookup_under_a_tape_and_a_tree_structure_copy_nothing():
    table, optimizer = tfl.Variable(jnp.ones((1000, 2))), tfl.Optimizer(optax.sgd(1.0))
    model, before = tfl.function(lambda ids: jnp.square(table[ids]).sum()), address(table)
    with tfl.GradientTape(persistent=True) as tape:
        loss = model(jnp.array([3]))
    assert jax.tree.structure([table]).num_leaves == 1
    optimizer.apply_gradients([(tape.gradient(loss, table), table)])
    assert address(table) == before and table[3].tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("model", "slope"), [(lambda v, x: v @ x, X.sum(0)), (lambda v, x: v.value, None)]
)
def test_a_value_that_a_compiled_model_leaves_with_a_tape_survives_an_update(model, slope):
    v, x = tfl.Variable(X), jnp.ones(2)
    with tfl.GradientTape() as tape:
        tape.watch(x)
        y = tfl.function(model)(v, x)
    v.scatter_add(tfl.IndexedSlices(jnp.ones((1, 2)), [0], X.shape))
    np.testing.assert_array_equal(y, model(jnp.asarray(X), x) if slope is not None else X)
    np.testing.assert_equal(np.asarray(tape.gradient(y, x)), slope)


@pytest.mark.parametrize("ids", [np.array([2**32 + 3]), np.uint64(2**32 + 3), np.array([-(2**32)])])
def test_ids_that_do_not_fit_32_bits_are_refused_at_every_door(ids):
    table, strategy = tfl.Variable(jnp.arange(8.0)), tfl.distribute.MirroredStrategy()
    for use, name in [
        (lambda: table[ids], "The index"),
        (lambda: table[int(ids.sum()), ...], "The index"),
        (lambda: tfl.function(lambda batch: table[batch["ids"]])({"ids": ids}), r"\[0\]\['ids'\]"),
        (lambda: strategy.run(lambda ids: table[ids], np.tile(ids, 8)), "args"),
        (tfl.function(lambda: strategy.run(lambda ids: table[ids], np.tile(ids, 8))), "args"),
        (lambda: tfl.row_sparse(lambda t, ids: t[ids])(table, ids=ids), "kwargs"),
        (lambda: tfl.Variable([ids]), "initial value"),
    ]:
        with pytest.raises(ValueError, match=f"{name}.* does not fit"):
            use()


def test_a_complex_variable_descends():
    v, optimizer = tfl.Variable(np.complex64([1 + 2j, 3j])), tfl.Optimizer(optax.sgd(0.25))
    for read in lambda: v.value, lambda: v[jnp.arange(2)]:
        with tfl.GradientTape() as tape:
            loss = (abs(read()) ** 2).sum()
        optimizer.apply_gradients([(tape.gradient(loss, v), v)])
    np.testing.assert_allclose(v, [0.25 + 0.5j, 0.75j], 1e-6)
    assert tfl.grad(lambda z: abs(z) ** 2)(jnp.array(1j)) == -2j


@pytest.mark.parametrize("dtype", [None, jnp.float32, jnp.int32])
def test_a_mask_is_never_dropped(dtype):
    masked = np.ma.masked_equal([1, 2], 2)
    with pytest.raises(TypeError, match="masked entries"):
        tfl.Variable(masked, dtype=dtype)
    with pytest.raises(TypeError, match="masked entries"):
        tfl.Variable(masked.data, dtype=dtype).assign(masked)
