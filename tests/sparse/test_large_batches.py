"""Batches large enough to be split into blocks, and over threads."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import tensorflow_lite_py as tfl
from tensorflow_lite_py.optimizers import sparse_adagrad
from tests.support import (
    BFLOAT16,
    MIB,
    assert_close,
    integers,
    needs_library,
    normal,
    numpy_dense,
    struct,
    temporaries,
)

HEIGHT, SLOTS = 100_000, 9500  # no whole number of blocks


@pytest.fixture(params=["compiled", "plain"])
def either_form(request):
    """With jit off, every kernel runs its plain form."""
    with jax.disable_jit(request.param == "plain"):
        yield


def skewed_ids(seed, *shape):
    """Popular rows, the last row and padding among them."""
    ranks = np.random.default_rng(seed).zipf(1.2, shape) - 1
    return (HEIGHT - ranks % HEIGHT).astype(np.int32)


@pytest.mark.parametrize(
    ("row", "dtype"), [((), "int32"), ((2, 20), "float32"), ((3,), "bfloat16"), ((2,), "float64")]
)
def test_coalescing_is_exact_for_any_share_of_duplicates(row, dtype, either_form):
    values = np.random.default_rng(0).integers(-1, 2, (SLOTS, *row))
    distinct = np.arange(SLOTS)
    for ids in skewed_ids(0, SLOTS), distinct, distinct * 0, distinct % (SLOTS - 256):
        with jax.enable_x64(dtype == "float64"):
            merged = tfl.IndexedSlices(jnp.asarray(values, dtype), ids, (HEIGHT, *row)).coalesce()
            found, rows = np.asarray(merged.indices), np.asarray(merged.values, np.float64)
        assert found[found < HEIGHT].tolist() == list(dict.fromkeys(ids[ids < HEIGHT]))
        expected = numpy_dense(values, ids, (HEIGHT, *row))[found[found < HEIGHT]]
        np.testing.assert_array_equal(rows[found < HEIGHT], expected)
        assert not rows[found == HEIGHT].any()


def test_an_inf_stays_in_its_row_and_padding_stays_out(either_form):
    ids, values = np.arange(SLOTS) // 2, np.ones(SLOTS, np.float32)
    values[[1, -1]], ids[-1] = (np.inf, np.nan), HEIGHT
    slices = tfl.IndexedSlices(values, ids, (HEIGHT,))
    assert slices.coalesce().values[:4].tolist() == [np.inf, 0, 2, 0]
    assert tfl.global_norm(slices) == np.inf
    np.testing.assert_array_equal(slices.to_dense(), numpy_dense(values, ids, (HEIGHT,)))


@pytest.mark.parametrize(("rowwise", "update_slots"), [(False, True), (True, True), (False, False)])
def test_adagrad_matches_numpy(rowwise, update_slots, either_form):
    ids, values, table = skewed_ids(1, SLOTS), normal(0, SLOTS, 3), normal(1, HEIGHT, 3)
    tx = sparse_adagrad(lambda step: 0.5, rowwise=rowwise, update_slots=update_slots)
    updates, state = tx.update(tfl.IndexedSlices(values, ids, table.shape), tx.init(table))
    gradient = numpy_dense(values, ids, table.shape)
    squares = (gradient**2).mean(1, keepdims=True) if rowwise else gradient**2
    sums = 0.1 + squares * update_slots
    assert_close(state.sum_of_squares.reshape(sums.shape), sums, 1e-4)
    assert_close(table + updates, table - 0.5 * gradient / np.sqrt(sums + 1e-7), 1e-4, 1e-4)


@pytest.mark.parametrize("last", [HEIGHT - 1, HEIGHT - 2])
def test_padding_never_overwrites_the_last_row_of_the_state(last, either_form):
    ids, table = np.array([HEIGHT, last, 3, last, HEIGHT]), jnp.zeros(HEIGHT)
    tx = tfl.optimizers.lazy(optax.trace(0.5))
    gradient = tfl.IndexedSlices(jnp.ones(5), ids, table.shape)
    _, state = tx.update(gradient, optax.TraceState(table + 8))
    expected = np.full(HEIGHT, 8.0)
    expected[[3, last]] = 5, 6
    np.testing.assert_array_equal(state.trace, expected)


def test_a_step_can_be_differentiated_and_batched():
    ids, table = skewed_ids(2, SLOTS), normal(1, HEIGHT, 2)

    def after(adagrad, gradient_of):
        def loss(values, rate):
            tx = adagrad(rate)
            updates, _ = tx.update(gradient_of(values), tx.init(table))
            return jnp.sin(optax.apply_updates(table, updates)[ids[:99] % HEIGHT]).sum()

        slopes, values = jax.grad(loss, (0, 1)), normal(0, 2, SLOTS, 2) / 30
        return jax.jit(slopes)(values[0], 0.1), jax.jit(jax.vmap(slopes, (0, None)))(values, 0.1)

    ours = after(sparse_adagrad, lambda values: tfl.IndexedSlices(values, ids, table.shape))
    dense = after(optax.adagrad, lambda values: (0 * table).at[ids].add(values, mode="drop"))
    assert_close(ours, dense, 1e-3, 1e-4)


@pytest.mark.parametrize("weighted", [False, True])
def test_bags_and_their_gradients_match_plain_jax(weighted):
    table, ids = normal(0, 50, 64), integers(0, 51, 2, 128, 3) - 1
    weights = abs(normal(1, *ids.shape)) if weighted else None

    def plain(table, weights):
        shares = (ids >= 0) * (weights if weighted else 1.0)
        totals = shares.sum(-1, keepdims=True)
        return (table[ids] * shares[..., None]).sum(-2) / jnp.where(totals == 0, 1, totals)

    def ours(table, weights):
        return tfl.embedding_bag(table, ids, weights, combiner="mean", padding_id=-1)

    def with_gradients(grad, bag):
        return bag(table, weights), grad(lambda *x: jnp.sin(bag(*x)).sum(), (0, 1))(table, weights)

    assert_close(with_gradients(tfl.grad, ours), with_gradients(jax.grad, plain), 1e-4, 1e-4)


def test_a_wrong_id_in_a_bag_reads_nan_and_is_reported():
    @tfl.row_sparse
    def bags(ids):
        return tfl.embedding_bag(jnp.ones((9, 64)), ids, padding_id=-1)

    checked, ids = jax.jit(checkify.checkify(bags, checkify.index_checks)), jnp.full((256, 2), -1)
    assert checked(ids)[0].get() is None
    for wrong in -2, 9:
        error, sums = checked(ids.at[3, 1].set(wrong))
        assert "out-of-bounds" in error.get()
        assert np.isnan(sums).any(1).nonzero()[0].tolist() == [3]


def bag_step(loss):
    tx = sparse_adagrad(0.1)

    def step(table, state, ids):
        updates, state = tx.update(tfl.grad(loss)(table, ids), state)
        return optax.apply_updates(table, updates), state

    table = struct(10**6, 64)
    return step, table, jax.eval_shape(tx.init, table), struct(4096, 20, dtype=jnp.int32)


BAG_LOSSES = {
    "one bag": lambda t, ids: jnp.sin(tfl.embedding_bag(t, ids)).sum(),
    "linear": lambda t, ids: tfl.embedding_bag(t, ids).sum(),
    "two bags and a lookup": lambda t, ids: (
        tfl.embedding_bag(t, ids[:, :9]) * tfl.embedding_bag(t, ids[:, 9:19]) * t[ids[:, 19]]
    ).sum(),
}


@needs_library
@pytest.mark.parametrize("wrap", [lambda step: step, tfl.row_sparse])
@pytest.mark.parametrize("loss", BAG_LOSSES)
def test_a_step_holds_its_20_mib_of_rows_once(loss, wrap):
    step, *arguments = bag_step(BAG_LOSSES[loss])
    program = jax.jit(wrap(step), donate_argnums=(0, 1)).lower(*arguments).compile()
    assert program.memory_analysis().temp_size_in_bytes < 30 * MIB
    assert " sort(" not in program.as_text()


@pytest.mark.parametrize(
    ("dtype", "prepare"), [("bfloat16", lambda t: t), ("int8", lambda t: t.astype("float32") / 8)]
)
def test_bags_convert_only_the_rows_that_they_read(dtype, prepare):
    table, ids = struct(10**6, 32, dtype=dtype), struct(1024, 9, dtype=jnp.int32)
    assert temporaries(lambda t, ids: tfl.embedding_bag(prepare(t), ids), table, ids) < 8 * MIB


@pytest.mark.parametrize("dtype", [BFLOAT16, "float16"])
def test_narrow_accumulators_stay_in_place(dtype):
    def step(state, values, ids):
        return sparse_adagrad(0.1).update(tfl.IndexedSlices(values, ids, (10**6, 32)), state)

    state = tfl.optimizers.SparseAdagradState(0, struct(10**6, 32, dtype=dtype))
    arguments = state, struct(SLOTS, 32), struct(SLOTS, dtype=jnp.int32)
    assert temporaries(step, *arguments, donate=0) < 8 * MIB
