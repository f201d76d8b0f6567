from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tensorflow_lite_py as tfl
from tensorflow_lite_py.optimizers import lazy
from tests.optax_catalog import CATALOG
from tests.support import assert_close, assert_lazy, integers, normal, numpy_dense

# The two tables have one shape, so that state cannot be matched to them by shape.
PARAMS = {"a": normal(0, 9, 3), "b": normal(1, 9, 3), "w": normal(2, 9)}
TRANSFORMS = {
    "adam": optax.adam(0.1),
    "adamw": optax.adamw(0.1, weight_decay=0.1),
    "momentum": optax.sgd(0.1, 0.9),
    "rmsprop": optax.rmsprop(0.1, momentum=0.5),
    "lion": optax.lion(0.1),
    "chain": optax.chain(
        optax.add_decayed_weights(0.5),
        optax.scale_by_adam(),
        optax.clip_by_global_norm(0.5),
        optax.scale_by_schedule(optax.linear_schedule(-1, -0.1, 3)),
    ),
    "partition": optax.partition(
        {"x": optax.adam(0.1), "y": optax.sgd(0.1, 0.9)}, {"a": "x", "b": "y", "w": "x"}
    ),
    "inject_hyperparams": optax.inject_hyperparams(optax.adam)(0.1),
    "rowwise adagrad": tfl.optimizers.sparse_adagrad(0.1, rowwise=True),
}


def reference_step(tx, params, state, gradients, touched):
    """Runs `tx` on the whole tables, and puts the other rows back with NumPy."""

    def put(path, old, new):
        rows = next((touched[key.key] for key in path if getattr(key, "key", None) in touched), ...)
        old = np.array(old)
        old[rows] = np.asarray(new)[rows]
        return old

    updates, new_state = tx.update(gradients, state, params)
    return jax.tree.map_with_path(
        put, (params, state), (optax.apply_updates(params, updates), new_state)
    )


@pytest.mark.parametrize("name", TRANSFORMS)
def test_equals_the_transform_on_the_touched_rows_and_keeps_the_rest(name):
    tx = TRANSFORMS[name]

    @jax.jit
    def step(params, state, gradients):
        updates, state = lazy(tx).update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    trained = PARAMS, lazy(tx).init(PARAMS)
    for seed, ids in enumerate(np.array([[8, 8, 1, 3, 3], [1, 2, 2, 5, 9], [0, 8, 3, 0, 9]])):
        rows = {"a": ids, "b": np.where(ids == 9, 9, 8 - ids)}
        values, w = normal(seed, 5, 3), normal(seed, 9)
        sparse = {key: tfl.IndexedSlices(values, rows[key], (9, 3)) for key in rows}
        dense = {key: np.float32(numpy_dense(values, rows[key], (9, 3))) for key in rows}
        touched = {key: np.unique(rows[key][rows[key] < 9]) for key in rows}
        expected = reference_step(tx, *trained, dense | {"w": w}, touched)
        before, trained = trained, step(*trained, sparse | {"w": w})
        assert_close(trained, expected, 1e-4)
        untouched = np.setdiff1d(np.arange(9), ids)
        for (path, old), new in zip(
            jax.tree.leaves_with_path(before), jax.tree.leaves(trained), strict=True
        ):
            if "['a']" in jax.tree_util.keystr(path):
                assert np.asarray(old)[untouched].tobytes() == np.asarray(new)[untouched].tobytes()


def test_dense_gradients_get_the_plain_transform():
    tx = optax.adam(0.1)
    assert_close(lazy(tx).update(PARAMS, tx.init(PARAMS)), tx.update(PARAMS, tx.init(PARAMS)))


def test_padding_ids_take_no_step():
    table, tx = PARAMS["a"], lazy(optax.adamw(0.1, weight_decay=1.0))
    gradient = tfl.grad(lambda t: tfl.embedding_bag(t, [[-1, -1]], padding_id=-1).sum())(table)
    updates, _ = tx.update(gradient, tx.init(table), table)
    np.testing.assert_array_equal(table + updates, table)


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("factored adafactor", "FactoredState"),
        ("sm3", "ScaleBySM3State"),
        ("lbfgs", "ScaleByLBFGSState"),
        ("flatten", "ScaleByRssState"),
        ("MultiSteps", "MultiStepsState"),
        ("apply_every", "ApplyEvery"),
    ],
)
def test_state_that_is_not_by_rows_is_refused_by_name(name, state):
    tx, params = lazy(CATALOG[name]()), {"table": PARAMS["a"], "w": jnp.ones(3)}
    gradients = params | {"table": tfl.IndexedSlices(normal(0, 9, 3), integers(0, 9, 9), (9, 3))}
    with pytest.raises(ValueError, match=state):
        tx.update(gradients, tx.init(params), params)


@pytest.mark.parametrize("tx", [optax.adamw(0.1, weight_decay=0.5), tfl.optimizers.ftrl(0.1)])
@pytest.mark.parametrize("around", [lambda tx: tx, lambda tx: optax.apply_if_finite(tx, 2)])
def test_under_row_sparse_it_is_lazy_with_jax_grad_too(tx, around):
    def step(tx, table, ids):
        gradient = jax.grad(lambda t: jnp.sin(t[ids]).sum())(table)
        return table + tx.update(gradient, tx.init(table), table)[0]

    table, ids = PARAMS["a"], jnp.array([1, 6])
    new = jax.jit(tfl.row_sparse(partial(step, around(lazy(tx)))))(table, ids)
    assert_lazy(new, step(tx, table, ids), table, ids)


def test_under_row_sparse_a_gradient_that_is_made_dense_first_is_refused():
    tx = optax.chain(optax.add_decayed_weights(0.1), lazy(optax.adam(0.1)))

    def step(table, ids):
        return table + tx.update(jax.grad(lambda t: t[ids].sum())(table), tx.init(table), table)[0]

    with pytest.raises(ValueError, match="dense by the time it reaches lazy"):
        tfl.row_sparse(step)(PARAMS["a"], jnp.array([1]))


def test_the_sign_of_a_zero_means_nothing():
    bias, tx = jnp.ones(3), optax.adamw(0.1, weight_decay=0.5)
    arguments = jnp.array([-1, -0.0, -1]), tx.init(bias), bias
    assert_close(lazy(tx).update(*arguments), tx.update(*arguments))
