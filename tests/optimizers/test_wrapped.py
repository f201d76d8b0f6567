"""`lazy` and `sparse` are the same optimizers whatever wrappers stand around or inside them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorflow_lite_py as tfl
from tensorflow_lite_py.optimizers import lazy, sparse
from tests.support import assert_close, densify, normal, numpy_dense, struct, temporaries

HEIGHT = 40
PARAMS = {"table": normal(0, HEIGHT, 2), "w": normal(1, 3)}
BATCHES = [[3, 3, 7], [7, 39, HEIGHT], [0, 1, 1]]


def gradients(step):
    slices = tfl.IndexedSlices(normal(step, 3, 2), BATCHES[step], (HEIGHT, 2))
    return {"table": slices, "w": normal(step, 3)}


def trained(tx, steps=3):
    @jax.jit
    def step(params, state, gradients):
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    params, state = PARAMS, tx.init(PARAMS)
    for number in range(steps):
        params, state = step(params, state, gradients(number))
    return params


def by_hand(inner):
    """Lazy on dense gradients: the untouched rows are put back. It suits elementwise transforms."""

    def update(updates, state, params, *, touched):
        def keep(new, old):
            return jnp.where(touched[:, None], new, old) if new.shape == (HEIGHT, 2) else new

        updates, new = inner.update(updates, state, params)
        return jax.tree.map(lambda x: keep(x, 0), updates), jax.tree.map(keep, new, state)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def expected(tx, steps=3):
    params, state = PARAMS, tx.init(PARAMS)
    update = jax.jit(optax.with_extra_args_support(tx).update)
    for number in range(steps):
        touched = np.isin(np.arange(HEIGHT), BATCHES[number])
        updates, state = update(densify(gradients(number)), state, params, touched=touched)
        params = optax.apply_updates(params, updates)
    return params


def labels(rule):
    return lambda tree: jax.tree.map(rule, tree)


is_large = labels(lambda x: x.size > 50)
CORES = {
    "adamw": lambda: optax.adamw(0.1, weight_decay=0.3),
    "momentum": lambda: optax.sgd(0.1, 0.9),
    "adagrad": lambda: optax.adagrad(0.1),
}
WRAPPERS = {
    "after a clip": lambda tx: optax.chain(optax.clip(0.5), tx),
    "before a scale": lambda tx: optax.chain(tx, optax.scale(0.5)),
    "masked by size": lambda tx: optax.masked(tx, is_large),
    "partition by size": lambda tx: optax.partition({True: tx, False: optax.sgd(1.0)}, is_large),
    "partition by height": lambda tx: optax.partition(
        {True: tx, False: optax.adam(1.0)}, labels(lambda x: x.shape[0] == HEIGHT)
    ),
    "named": lambda tx: optax.named_chain(("table", tx)),
    "if finite": lambda tx: optax.apply_if_finite(tx, 3),
    "injected": lambda tx: optax.inject_hyperparams(lambda s: optax.chain(tx, optax.scale(s)))(2.0),
}
stacks = st.lists(st.sampled_from(sorted(WRAPPERS)), max_size=2)


def wrapped(tx, names):
    for name in names:
        tx = WRAPPERS[name](tx)
    return tx


@settings(max_examples=20)
@given(st.sampled_from(sorted(CORES)), stacks, stacks, st.booleans(), st.booleans())
def test_any_wrappers_give_the_right_result_or_raise(core, inside, outside, is_lazy, in_sparse):
    inner = wrapped(CORES[core](), inside)
    tx = wrapped(lazy(inner) if is_lazy else sparse(inner), outside)
    try:
        result = trained(sparse(tx) if in_sparse else tx)
    except (TypeError, ValueError):
        assert outside and not in_sparse  # only a stock wrapper that meets an IndexedSlices may
    else:
        assert_close(result, expected(wrapped(by_hand(inner) if is_lazy else inner, outside)), 1e-4)


@pytest.mark.parametrize("name", ["masked by size", "partition by size", "partition by height"])
def test_masks_and_labels_see_the_real_shapes(name):
    inner = WRAPPERS[name](optax.adam(0.1))
    want = expected(by_hand(inner))
    assert_close(trained(lazy(inner)), want, 1e-4)
    assert_close(
        trained(sparse(WRAPPERS[name](lazy(optax.adam(0.1)))))["table"], want["table"], 1e-4
    )
    with pytest.raises((TypeError, ValueError), match="sparse"):
        trained(WRAPPERS[name](lazy(optax.adam(0.1))))


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.add_decayed_weights(0.1), lazy(optax.adam(0.1))),
        optax.MultiSteps(lazy(optax.adam(0.1)), 2),
    ],
)
def test_a_gradient_that_is_made_dense_before_lazy_raises(tx):
    with pytest.raises(ValueError, match=r"gradient\['table'\] is dense by the time"):
        trained(sparse(tx), steps=1)


def test_state_that_is_not_by_rows_is_refused_only_for_a_sparse_gradient():
    tx, params = sparse(lazy(optax.adafactor(0.1, 3))), PARAMS | {"w": normal(0, 4, 4)}
    given = gradients(0) | {"w": normal(1, 4, 4)}
    assert isinstance(tx.update(given, tx.init(params), params)[0]["table"], tfl.IndexedSlices)
    tx = sparse(lazy(optax.adafactor(0.1, 2)))
    with pytest.raises(ValueError, match=r"FactoredState.v_\w+\['table'\]"):
        tx.update(given, tx.init(params), params)


def branching(updates, _):
    return jax.tree.map(lambda x: x / 2 if abs(x).max() > 0.1 else x, updates)


@pytest.mark.parametrize(
    "inner",
    [
        optax.lamb(0.1),
        optax.adafactor(0.1),
        optax.clip_by_block_rms(0.1),
        optax.chain(optax.scale_by_adam(eps=0.0), optax.clip_by_global_norm(0.1)),
        optax.stateless_with_tree_map(lambda x, p: x * abs(p).min() + p.std() + jnp.vdot(x, p)),
        optax.noisy_sgd(0.1, key=0),
        optax.stateless(branching),
    ],
)
def test_what_needs_a_whole_table_is_computed_whole_and_kept_in_the_touched_rows(inner):
    table, slices, rows = PARAMS["table"], gradients(0)["table"], np.array([3, 7])
    state = inner.update(jnp.cos(table), inner.init(table), table)[1]
    updates, _ = lazy(inner).update(slices, state, table)
    dense = jnp.float32(numpy_dense(slices.values, slices.indices, table.shape))
    want, _ = inner.update(dense, state, table)
    assert_close(updates, jnp.zeros_like(table).at[rows].set(want[rows]), 1e-4)


@pytest.mark.parametrize(
    "tx",
    [
        lazy(optax.noisy_sgd(0.1, key=0)),
        sparse(wrapped(lazy(optax.adam(0.1)), ["after a clip", "partition by size"])),
    ],
)
def test_a_step_needs_no_table_of_memory(tx):
    def step(table, state, ids):
        updates, state = tx.update(tfl.grad(lambda t: t[ids].sum())(table), state, table)
        return optax.apply_updates(table, updates), state

    table = struct(1_000_000, 8)
    arguments = table, jax.eval_shape(tx.init, table), struct(64, dtype=jnp.int32)
    assert temporaries(step, *arguments, donate=(0, 1)) < 100_000


def test_derivatives_through_lazy_are_of_the_lazy_step():
    slices, table = gradients(0)["table"], PARAMS["table"]
    tx = lazy(optax.chain(optax.add_decayed_weights(0.5), tfl.optimizers.clip_by_norm(1e3)))
    slope = jax.grad(lambda t: tx.update(slices, tx.init(t), t)[0].to_dense().sum())(table)
    assert_close(slope, jnp.zeros_like(table).at[np.array([3, 7])].set(0.5))


def sometimes(table, i):
    return jax.lax.cond(i > 2, lambda: jnp.square(table[i]).sum(), lambda: 0.0)


PAIR = jnp.array([4, 6])
LOSSES = {
    "an empty batch": (lambda t: t[jnp.zeros(0, int)].sum(), []),
    "an unread table": (lambda t: 0.0, []),
    "parts of rows": (lambda t: t[PAIR, :1].sum(), [4, 6]),
    "scaled first": (lambda t: (2 * t)[PAIR].sum(), [4, 6]),
    "columns first": (lambda t: t[:, :1][PAIR].sum(), [4, 6]),
    "shifted": (lambda t: t[1:][PAIR].sum(), [5, 7]),
    "a fixed row too": (lambda t: (t[PAIR] * t[9]).sum(), [4, 6, 9]),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("route", ["grad", "tape"])
def test_a_gradient_names_the_rows_that_it_reads_however_they_are_spelled(name, route):
    (loss, rows), tx = LOSSES[name], lazy(optax.adamw(0.1, weight_decay=0.5))
    table, w = variables = [tfl.Variable(PARAMS["table"]), tfl.Variable(PARAMS["w"])]
    if route == "grad":
        found = jax.jit(tfl.grad(lambda p: loss(p[0]) + p[1][:1].sum()))(variables)
        found[0] = sum([found[0] / 2] * 2)
    else:
        with tfl.GradientTape() as tape:
            total = loss(table) + w[:1].sum()
        found = tape.gradient(total, variables)
    if found[0] is not None:
        assert_close(found[0], jax.grad(loss)(PARAMS["table"]))
    tfl.Optimizer(tx).apply_gradients(zip(found, variables, strict=True))
    assert np.flatnonzero((table != PARAMS["table"]).any(1)).tolist() == rows
    assert (w != PARAMS["w"]).all()  # a vector that is read in parts decays where its gradient is 0


def test_a_cond_under_vmap_runs_both_ways_and_so_reads_the_rows_of_both():
    gradient = tfl.grad(lambda t: jax.vmap(sometimes, (None, 0))(t, PAIR - 3).sum())(
        PARAMS["table"]
    )
    assert set(gradient.indices.tolist()) - {HEIGHT} == {1, 3}


def test_dense_zeros_from_arithmetic_get_the_plain_transform():
    tx, zeros = optax.adamw(0.1), jax.tree.map(lambda x: 0 * x, PARAMS)
    arguments = zeros, tx.init(PARAMS), PARAMS
    assert_close(lazy(tx).update(*arguments), tx.update(*arguments), atol=0)


def test_duplicates_that_overflow_float16_are_seen_by_a_finiteness_check():
    table, tx = jnp.ones((8, 1), jnp.float16), optax.apply_if_finite(lazy(optax.sgd(1.0)), 5)
    half = tfl.IndexedSlices(jnp.full((1, 1), 4e4, jnp.float16), [1], table.shape)
    for gradient in [
        tfl.grad(lambda t: (jnp.float32(t[jnp.array([1, 1])]) * 4e4).sum())(table),
        tfl.IndexedSlices(jnp.tile(half.values, (2, 1)), [1, 1], table.shape),
        half + half,
        (half / 2 + half / 2) * 2,
    ]:
        updates, state = tx.update(gradient, tx.init(table), table)
        assert state.notfinite_count == 1
        assert_close(optax.apply_updates(table, updates), table)


def test_sparse_adagrad_takes_extra_arguments():
    tx = tfl.optimizers.sparse_adagrad(0.1)
    assert_close(
        tx.update(gradients(0), tx.init(PARAMS), PARAMS, value=1.0)[0],
        optax.adagrad(0.1).update(densify(gradients(0)), optax.adagrad(0.1).init(PARAMS))[0],
    )
