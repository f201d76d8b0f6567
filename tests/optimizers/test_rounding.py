import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import tensorflow_lite_py as tfl
from tensorflow_lite_py.optimizers import lazy, sparse_adagrad, stochastic_rounding
from tests.recommender_step import make_step
from tests.support import MIB, assert_close, needs_bfloat16_writes, normal, struct, temporaries

NARROW = [jnp.bfloat16, jnp.float16]


def moved(weights, step, seed=0, count=0):
    tx = stochastic_rounding(optax.scale(step), seed=seed)
    state = tx.init(weights)._replace(step=jnp.uint32(count))
    updates, _ = tx.update(jnp.ones_like(weights), state, weights)
    return np.asarray(optax.apply_updates(weights, updates), np.float64)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize(
    ("start", "step"), [(1, 1e-4), (1, -1e-4), (-3, 4e-4), (0, 1e-7), (0.5, 0.1), (-1024, 0.1)]
)
def test_a_weight_goes_to_a_neighbour_and_is_right_on_average(dtype, start, step):
    values = moved(jnp.full((500, 200), start, dtype), step)
    below, above = np.unique(values)
    assert below < start + step < above == np.nextafter(dtype(below), dtype(np.inf))
    assert abs(values.mean() - (start + step)) < 4 * values.std() / values.size**0.5


def test_the_fused_draws_are_murmur_hashes_so_a_stored_state_goes_on_alike():
    def mixed(x):
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    table, ids = jnp.ones((5000, 20), jnp.bfloat16), [4999, 0, 77]
    tx = stochastic_rounding(optax.scale(0.3 * 2**-7), seed=5)
    gradient = tfl.IndexedSlices(table[:3], ids, table.shape)
    updates, _ = jax.jit(tx.update)(gradient, tx.init(table)._replace(step=jnp.uint32(9)), table)
    rows = [mixed((i * 0x9E3779B1 + mixed(mixed(mixed(5) + 9))) % 2**32) for i in ids]
    draws = np.array([[mixed((x + j * 0x9E3779B1) % 2**32) for j in range(20)] for x in rows])
    np.testing.assert_array_equal(updates.values.astype(float), (draws / 2**32 < 0.3) * 2**-7)


def test_draws_follow_from_the_seed_the_step_and_the_place_alone():
    weights = jnp.ones((300, 300), jnp.bfloat16)
    first = moved(weights, 2**-8)  # half-way to the next number
    assert (first == moved(weights, 2**-8)).all()
    others = [moved(weights, 2**-8, **x) for x in ({"seed": 1}, {"seed": 2**32}, {"count": 1})]
    for other in *others, first.T, np.roll(first, 1, 0), np.roll(first, 1, 1):
        assert abs((first == other).mean() - 0.5) < 0.01


@pytest.mark.parametrize("dtype", NARROW)
def test_small_adagrad_steps_add_up(dtype):
    def trained(tx, table):
        def step(carry, _):
            gradient = tfl.IndexedSlices(jnp.ones((1, 256), table.dtype), [2], table.shape)
            updates, state = tx.update(gradient, carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        return np.asarray(lax.scan(step, (table, tx.init(table)), length=1000)[0][0], np.float64)

    table, tx = jnp.ones((4, 256), dtype), sparse_adagrad(1e-4, 100.0)
    expected = 1 - np.sum(1e-4 / np.sqrt(100 + np.arange(1, 1001)))
    assert (trained(tx, table) == 1).all()
    rounded = trained(stochastic_rounding(tx), table)
    assert abs(rounded[2].mean() - expected) < (1 - expected) / 5
    assert (rounded[[0, 1, 3]] == 1).all()


def loss(params, ids):
    return (tfl.embedding_lookup(params["table"], ids).astype(jnp.float32) * params["w"]).sum()


@pytest.mark.parametrize("dtype", NARROW)
def test_every_route_gives_the_same_bits(dtype):
    params, ids = (
        {"table": normal(0, 64, 4).astype(dtype), "w": jnp.arange(4.0)},
        np.array([3, 3, 9]),
    )
    tx = stochastic_rounding(optax.sgd(2**-12), seed=5)
    plain = make_step(jax.value_and_grad, tx, loss)
    expected = jax.jit(plain)(params, tx.init(params), ids)[0]
    assert (expected["table"] != params["table"]).any() and expected["table"].dtype == dtype
    mesh = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu")[:4])
    split = params | {"table": tfl.distribute.shard_table(params["table"], mesh)}
    by_grad = make_step(tfl.value_and_grad, tx, loss)
    for step in tfl.row_sparse(plain, strict=True), by_grad:
        assert_close(jax.jit(step)(params, tx.init(params), ids)[0], expected, 0, 0)
    with jax.set_mesh(mesh):
        split["w"] = np.asarray(split["w"])
        assert_close(jax.jit(by_grad)(split, tx.init(split), ids)[0], expected, 0, 0)
    gradients = tfl.grad(loss)(params, ids)
    variables, optimizer = (
        {k: tfl.Variable(x, name=k) for k, x in params.items()},
        tfl.Optimizer(tx),
    )
    optimizer.apply_gradients((gradients[k], v) for k, v in variables.items())
    assert_close(variables["table"].value, expected["table"], 0, 0)


@needs_bfloat16_writes
@pytest.mark.parametrize(
    ("tx", "wrapped"),
    [
        (stochastic_rounding(sparse_adagrad(0.1)), False),
        (stochastic_rounding(lazy(optax.adamw(0.1))), False),
        (lazy(stochastic_rounding(optax.adamw(0.1))), False),
        (stochastic_rounding(optax.adagrad(0.1)), True),
    ],
)
def test_it_costs_the_touched_rows_and_has_float32_state(tx, wrapped):
    params = dict.fromkeys(["users", "items"], struct(10**6, 8, dtype=jnp.bfloat16))
    state = jax.eval_shape(tx.init, params)
    assert {x.dtype for x in jax.tree.leaves(state) if x.ndim} == {np.dtype("float32")}
    step = make_step(jax.value_and_grad if wrapped else tfl.value_and_grad, tx)
    step = tfl.row_sparse(step, strict=True) if wrapped else step
    assert temporaries(step, params, state, struct(3, 64, dtype=jnp.int32), donate=(0, 1)) < MIB


def test_what_is_not_a_small_step_passes_through():
    tx = stochastic_rounding(optax.identity())
    params = {"narrow": jnp.ones(4, jnp.float16), "wide": jnp.ones(()), "frozen": jnp.ones(2)}
    gradients = {
        "narrow": jnp.array([np.nan, -np.inf, 1e6, -0.0]),
        "wide": jnp.float32(1e-9),
        "frozen": None,
    }
    updates, _ = tx.update(gradients, tx.init(params), params)
    assert str(updates["narrow"].tolist()) == "[nan, -inf, inf, -0.0]"
    assert (updates["wide"], updates["frozen"]) == (gradients["wide"], None)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(gradients, tx.init(params))
