"""Sweeps everything that optax exports over each route for a sparse gradient."""

import jax
import jax.numpy as jnp
import optax
import pytest

import tensorflow_lite_py as tfl
from tests.optax_catalog import CATALOG, update
from tests.support import assert_close, assert_lazy, densify, is_sparse, normal

PARAMS = {"table": normal(0, 24, 3), "w": normal(1, 3)}
BATCHES = jnp.array([[1, 7, 7, 4], [7, 2, 23, 23], [1, 1, 1, 0]])
STAYS_SPARSE = {
    "adagrad",
    "apply_if_finite",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "conditionally_mask",
    "conditionally_transform",
    "freeze",
    "identity",
    "inject_hyperparams",
    "masked",
    "partition",
    "polyak_sgd",
    "scale",
    "scale_by_rss",
    "scale_by_schedule",
    "set_to_zero",
    "sgd",
    "sgd with a schedule",
    "sign_sgd",
    "zero_nans",
}
HOLDS_BACK = {"MultiSteps", "apply_every", "skip_large_updates"}
HAS_NO_ROWS = {"lbfgs", "scale_by_lbfgs", "flatten"}
NEEDS_WHOLE_TABLE = {
    *("adafactor", "factored adafactor", "scale_by_param_block_norm", "scale_by_param_block_rms"),
    *("fromage", "lamb", "lars", "scale_by_trust_ratio", "adaptive_grad_clip"),
    *("sm3", "scale_by_sm3", "scale_by_distance_over_gradients"),
}


def loss(params, ids):
    return jnp.tanh(params["table"][ids] * params["w"] + 0.3).sum()


def make_step(tx, grad, kinds):
    def step(params, state, ids):
        updates, state = update(tx, grad(loss)(params, ids), state, params)
        kinds.append(is_sparse(updates["table"]))
        return optax.apply_updates(params, updates), state

    return step


def train(step, trained):
    for ids in BATCHES:
        trained = step(*trained, ids)
    return trained


@pytest.mark.parametrize("name", CATALOG)
def test_every_route_gives_the_dense_result_or_names_the_remedy(name):
    tx = CATALOG[name]()
    start, kinds = (PARAMS, jax.jit(tx.init)(PARAMS)), []
    plain = make_step(tx, jax.grad, [])
    expected = train(jitted := jax.jit(plain), start)
    assert_close(train(jax.jit(tfl.row_sparse(plain)), start), expected, 1e-4, 1e-5)
    explicit = make_step(tfl.optimizers.sparse(tx), tfl.grad, kinds)
    assert_close(train(jax.jit(explicit), start), expected, 1e-4, 1e-5)
    assert all(kinds) or name not in STAYS_SPARSE
    try:
        bare = train(jax.jit(make_step(tx, tfl.grad, [])), start)
    except (TypeError, ValueError) as error:
        assert "tfl.optimizers.sparse" in str(error)
    else:
        assert_close(bare, expected, 1e-4, 1e-5)
    check_lazy_step(name, plain, expected, jitted(*expected, BATCHES[0]))


def check_lazy_step(name, step, before, plain):
    lazy, ids = tfl.row_sparse(step, lazy=True), BATCHES[0]
    if name in HOLDS_BACK | HAS_NO_ROWS:
        with pytest.raises(ValueError, match="gradients back" if name in HOLDS_BACK else "by rows"):
            lazy(*before, ids)
        return
    after = jax.jit(lazy)(*before, ids)
    assert_lazy(after, plain, before, ids, 1e-4, 1e-5)
    table = tfl.explain(lazy, *before, ids).tables[0]
    assert (table.path, table.sparse) == ("params['table']", name not in NEEDS_WHOLE_TABLE)


def test_the_catalog_finds_optaxs_exports():
    assert {"adam", "adamw", "lion", "nadam", "sm3", "add_noise", "scale_by_adam"} < CATALOG.keys()
    assert len(CATALOG) > 70


def test_a_skipped_step_and_a_zeroed_nan():
    gradient = {
        "table": tfl.IndexedSlices([[1.0] * 3, [jnp.nan] * 3], [2, 2], (24, 3)),
        "w": jnp.ones(3),
    }
    for tx in CATALOG["apply_if_finite"](), optax.zero_nans():
        result = tfl.optimizers.sparse(tx).update(gradient, tx.init(PARAMS), PARAMS)
        assert_close(result, tx.update(densify(gradient), tx.init(PARAMS), PARAMS))


def test_differentiating_through_the_update_keeps_custom_rules():
    """On its bound, `clip_by_value`'s rule gives 1 where the ops inside it would give 0.5."""
    tx = tfl.optimizers.sparse(tfl.optimizers.clip_by_value(-1.0, 1.0))

    def total(values):
        return (
            tx.update(tfl.IndexedSlices(values, [0, 3, 3], (5,)), tx.init(None))[0].to_dense().sum()
        )

    assert jax.grad(total)(jnp.array([1.0, 0.75, 0.75])).tolist() == [1, 0, 0]


def lookahead_step(wrap_tx, grad):
    tx = wrap_tx(optax.lookahead(optax.adagrad(0.1), 1, 0.5))

    def step(params, ids):
        params = optax.LookaheadParams.init_synced(params)
        updates, state = tx.update(grad(loss)(params.fast, ids), tx.init(params), params)
        return optax.apply_updates(params, updates), state

    return step


def line_search_step(wrap_tx, grad):
    tx = wrap_tx(optax.lbfgs())

    def step(params, ids):
        gradients, value_fn = grad(loss)(params, ids), lambda params: loss(params, ids)
        extra = {"value": value_fn(params), "grad": gradients, "value_fn": value_fn}
        return optax.apply_updates(
            params, tx.update(gradients, tx.init(params), params, **extra)[0]
        )

    return step


@pytest.mark.parametrize("step_of", [lookahead_step, line_search_step])
def test_optimizers_with_their_own_calling_conventions(step_of):
    plain = step_of(lambda tx: tx, jax.grad)
    expected = jax.jit(plain)(PARAMS, BATCHES[0])
    for step in tfl.row_sparse(plain), step_of(tfl.optimizers.sparse, tfl.grad):
        assert_close(jax.jit(step)(PARAMS, BATCHES[0]), expected, 1e-4, 1e-5)
