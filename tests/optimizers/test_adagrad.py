import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import checkify

import tensorflow_lite_py as tfl
from tensorflow_lite_py.optimizers import sparse, sparse_adagrad
from tests.recommender_step import make_step, random_tables, train, triples
from tests.support import (
    BFLOAT16,
    MIB,
    assert_close,
    import_nnx,
    is_sparse,
    needs_cpu,
    numpy_dense,
    struct,
    temporaries,
)

SCHEDULE = optax.linear_schedule(0.2, 0.01, 100)
OURS = optax.chain(tfl.optimizers.clip_by_global_norm(3.0), sparse_adagrad(0.1))
STOCK = optax.chain(optax.clip_by_global_norm(3.0), optax.adagrad(0.1))
MIXED = sparse(optax.chain(optax.clip_by_global_norm(3.0), sparse_adagrad(0.1)))
LABELS = {"users": "a", "items": "b"}


@pytest.mark.parametrize(
    ("ours", "dense"),
    [
        (sparse_adagrad(0.1), optax.adagrad(0.1)),
        (sparse_adagrad(SCHEDULE, 0.0, 1e-3), optax.adagrad(SCHEDULE, 0.0, 1e-3)),
        (OURS, STOCK),
        (MIXED, STOCK),
        (optax.inject_hyperparams(sparse_adagrad)(SCHEDULE), optax.adagrad(SCHEDULE)),
        (optax.apply_if_finite(OURS, 1), STOCK),
        (
            optax.partition({"a": sparse_adagrad(0.1), "b": optax.set_to_zero()}, LABELS),
            optax.partition({"a": optax.adagrad(0.1), "b": optax.set_to_zero()}, LABELS),
        ),
        (sparse(optax.MultiSteps(sparse_adagrad(0.1), 3)), optax.MultiSteps(optax.adagrad(0.1), 3)),
    ],
)
def test_200_steps_with_many_duplicates_match_dense_optax(ours, dense):
    batches = triples(200, 128, 40)
    expected = train(jax.value_and_grad, dense, random_tables(50), batches)
    assert_close(train(tfl.value_and_grad, ours, random_tables(50), batches), expected, 0, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", BFLOAT16])
@pytest.mark.parametrize(
    "tx",
    [
        OURS,
        MIXED,
        sparse(STOCK),
        sparse_adagrad(0.1, rowwise=True),
        pytest.param(optax.apply_if_finite(OURS, 1), marks=needs_cpu),  # see tests/h100
        pytest.param(sparse(optax.apply_if_finite(STOCK, 1)), marks=needs_cpu),
        tfl.optimizers.lazy(optax.adam(0.1)),
    ],
)
def test_the_main_step_makes_no_table_sized_buffer(tx, dtype):
    params = dict.fromkeys(LABELS, struct(10**6, 64, dtype=dtype))
    arguments = params, jax.eval_shape(tx.init, params), struct(3, 4096, dtype=jnp.int32)
    assert temporaries(make_step(tfl.value_and_grad, tx), *arguments, donate=(0, 1)) < 32 * MIB


def test_a_linear_loss_does_not_make_xla_copy_the_table():
    def loss(params, ids):
        return (params["users"][ids[0]] * params["items"][ids[1]]).sum()

    tx, params = sparse_adagrad(0.1), dict.fromkeys(LABELS, struct(10**6, 64))
    arguments = params, jax.eval_shape(tx.init, params), struct(2, 64, dtype=jnp.int32)
    assert temporaries(make_step(tfl.value_and_grad, tx, loss), *arguments, donate=(0, 1)) < MIB


def test_a_valid_step_compiles_once_and_passes_checkify():
    step = jax.jit(checkify.checkify(make_step(tfl.value_and_grad, OURS), checkify.index_checks))
    params = random_tables(5000)
    state = OURS.init(params)
    for batch in triples(3, 100, 20):
        error, (params, state, _) = step(params, state, batch)
        assert error.get() is None
    assert step._cache_size() == 1


@given(st.integers(0, 2**31), st.booleans(), st.booleans())
def test_one_step_matches_numpy(seed, rowwise, update_slots):
    rng = np.random.default_rng(seed)
    values, ids = rng.normal(size=(9, 2, 2)).astype(np.float32), rng.integers(0, 6, 9)
    dense = numpy_dense(values, ids, (5, 2, 2))
    squares = (dense**2).mean((1, 2), keepdims=True) if rowwise else dense**2
    sums = 0.3 + update_slots * squares
    tx = sparse_adagrad(0.5, 0.3, 0.01, rowwise=rowwise, update_slots=update_slots)
    gradients = [tfl.IndexedSlices(values, ids, (5, 2, 2)), np.float32(dense), None]
    updates, state = tx.update(gradients, tx.init([np.float32(dense)] * 2 + [None]))
    assert is_sparse(updates[0])
    assert_close(updates, [-0.5 * dense / np.sqrt(sums + 0.01)] * 2 + [None])
    assert_close(state.sum_of_squares, [sums.squeeze()] * 2 + [None])


@pytest.mark.parametrize(("dtype", "start"), [(jnp.bfloat16, 256), (jnp.float16, 2048)])
def test_accumulators_of_narrow_tables_keep_growing(dtype, start):
    tx = sparse_adagrad(1.0, start)
    gradient = tfl.IndexedSlices(jnp.array([1, 300], dtype), [0, 1], (2,))
    updates, state = tx.update(gradient, tx.init(jnp.zeros(2, dtype)))
    assert state.sum_of_squares.tolist() == [start + 1, start + 90_000]
    assert updates.dtype == dtype
    assert_close(updates, -np.array([1, 300]) / np.sqrt(state.sum_of_squares), 1e-2)


@pytest.mark.parametrize("rowwise", [False, True])
def test_complex_rows_stay_sparse(rowwise):
    tx, gradient = (
        sparse_adagrad(1.0, 0.0, 0.0, rowwise=rowwise),
        tfl.IndexedSlices([3, 4j], [1, 1], (9,)),
    )
    updates, state = tx.update(gradient, tx.init(jnp.zeros(9, jnp.complex64)))
    assert updates.indices.tolist() == [1, 9]
    assert_close((updates.values[0], state.sum_of_squares[:2]), (-0.6 - 0.8j, np.array([0, 25])))


def test_zero_and_complex_gradients():
    tx = sparse_adagrad(1.0, 0.0, 0.0)
    gradient = tfl.IndexedSlices(jnp.array([0, 3 + 4j]), [0, 1], (2,))
    updates, state = tx.update(gradient, tx.init(jnp.zeros(2, jnp.complex64)))
    assert_close((updates, state.sum_of_squares), (np.array([0, -0.6 - 0.8j]), np.array([0, 25])))


def test_flax_train_state():
    model, ids = nn.Sequential([nn.Embed(20, 4), nn.Dense(2)]), jnp.array([3, 3, 8])
    params = model.init(jax.random.key(0), ids)

    def trained(grad, tx):
        state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
        gradient = grad(lambda p: (model.apply(p, ids) ** 2).sum())
        step = jax.jit(lambda state: state.apply_gradients(grads=gradient(state.params)))
        return step(step(state)).params

    assert_close(trained(tfl.grad, OURS), trained(jax.grad, STOCK))


@pytest.mark.parametrize("tx", [OURS, MIXED, tfl.optimizers.lazy(STOCK)])
def test_nnx_optimizer(tx):
    nnx = import_nnx()

    def trained(grad, tx):
        model = nnx.Sequential(
            nnx.Embed(20, 4, rngs=nnx.Rngs(0)), nnx.Linear(4, 2, rngs=nnx.Rngs(1))
        )
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            gradients = grad(lambda model: (model(jnp.array([3, 3, 8])) ** 2).sum())(model)
            kinds.append(any(map(is_sparse, jax.tree.leaves(gradients, is_leaf=is_sparse))))
            optimizer.update(model, gradients)

        step(model, optimizer)
        step(model, optimizer)
        return jax.tree.leaves(model)

    kinds = []
    assert_close(trained(tfl.grad, tx), trained(jax.grad, STOCK))
    assert (kinds[0], kinds[-1]) == (True, False)


@pytest.mark.parametrize(
    ("name", "limits", "expected"),
    [
        ("clip_by_value", (-1, 2), [2, 2]),
        ("clip_by_norm", (3.5,), [3.5, 3.5]),
        ("clip_by_average_norm", (3,), [6, 3]),
        ("clip_by_global_norm", (5,), [1.4, 4.8]),
    ],
)
def test_clip_transforms(name, limits, expected):
    gradients = [tfl.IndexedSlices([3.0, 4.0], [1, 1], (2,)), jnp.array([24.0])]
    factory = getattr(tfl.optimizers, name)
    for tx in factory(*limits), optax.inject_hyperparams(factory)(*map(float, limits)):
        updates, _ = jax.jit(tx.update)(gradients, tx.init([jnp.zeros(2), jnp.zeros(1)]))
        assert_close(updates, [np.array([0, expected[0]]), np.array(expected[1:])])
    with pytest.raises(ValueError, match="clip_"):
        factory(*(-limit for limit in limits))


def test_bad_arguments():
    with pytest.raises(ValueError, match="initial_accumulator_value"):
        sparse_adagrad(0.1, -1)
    with pytest.raises(TypeError, match="must hold floats"):
        sparse_adagrad(0.1).init(jnp.arange(3))
    with pytest.raises(ValueError, match=r"gradient\['t'\] has shape \(4,\)"):
        OURS.update({"t": tfl.IndexedSlices([1.0], [0], (4,))}, OURS.init({"t": jnp.zeros(3)}))


def test_a_batch_of_tables():
    tables, tx = jnp.ones((2, 3)), sparse_adagrad(1.0, 0.0, 0.0)
    gradients = jax.vmap(tfl.grad(lambda table, i: table[i]))(tables, jnp.array([2, 0]))
    assert_close(tx.update(gradients, tx.init(tables))[0], -np.array([[0, 0, 1], [1, 0, 0]]))
