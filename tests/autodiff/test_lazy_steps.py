"""`row_sparse(step, lazy=True)`, against the plain step with its other rows put back."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import tensorflow_lite_py as tfl
from tests.support import (
    BFLOAT16,
    MIB,
    assert_close,
    assert_lazy,
    import_nnx,
    normal,
    struct,
    temporaries,
)

HEIGHT = 24
TABLE, MOMENT, SQUARE = normal(0, HEIGHT, 3), normal(1, HEIGHT, 3), normal(2, HEIGHT, 3) ** 2
IDS = jnp.array([1, 7, 7, 4])


def loss(table, ids):
    return jnp.tanh(table[ids] + 0.3).sum()


gradient = jax.grad(loss)


def optax_step(tx, loss=loss):
    def step(params, state, ids):
        updates, state = tx.update(jax.grad(loss)(params, ids), state, params)
        return optax.apply_updates(params, updates), state

    return step


def warm(tx, params=TABLE):
    """A state that every row has moved, so that the plain step would move them all again."""
    ones = jax.tree.map(jnp.ones_like, params)
    return jax.jit(lambda: tx.update(ones, tx.init(params), params)[1])()


def lazy(step, **options):
    return jax.jit(tfl.row_sparse(step, lazy=True, **options))


def momentum(w, m, ids):
    m = 0.9 * m + gradient(w, ids) + 0.1 * w
    return 0.99 * w - 0.1 * m, m


def adam(w, m, v, ids, b1=0.9, b2=0.99):
    g = gradient(w, ids) + 0.1 * w
    m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g * g
    return w - 0.1 * m / (jnp.sqrt(v) + 1e-3), m, v


def ftrl(w, z, n, ids):
    g = gradient(w, ids)
    z = z + g - (jnp.sqrt(n + g * g) - jnp.sqrt(n)) * w
    return w + (-z / jnp.sqrt(n + g * g) - w), z, n + g * g


def nesterov(x, y, ids):
    new = x - 0.1 * gradient(x, ids)
    return new + 0.9 * (new - y), new


def normalised(w, m, ids):
    w, m = momentum(w, m, ids)
    return w / jnp.linalg.norm(w, axis=1, keepdims=True), m


def bundled(step):
    return lambda state, ids: step(*state, ids)


@pytest.mark.parametrize(
    ("step", "state"),
    [
        *((step, (TABLE, MOMENT)) for step in (momentum, normalised)),
        *((step, (TABLE, MOMENT, SQUARE)) for step in (adam, ftrl)),
        (lambda *a: adam(*a, *(jnp.tanh(a[-1][:2] + 1.0))), (TABLE, MOMENT, SQUARE)),
    ],
)
def test_hand_written_optimizers(step, state):
    assert_lazy(lazy(step, strict=True)(*state, IDS), jax.jit(step)(*state, IDS), state, IDS)


def test_where_the_arithmetic_leaves_doubt_the_layout_has_to_tell():
    step, state = nesterov, (TABLE, MOMENT)
    with pytest.raises(ValueError, match="Take each table and its optimizer's state in one arg"):
        lazy(step)(*state, IDS)
    assert_lazy(lazy(bundled(step))(state, IDS), jax.jit(step)(*state, IDS), state, IDS)


def test_results_may_come_in_any_order_and_under_any_name():
    def step(w, m, v, ids):
        return dict(zip("cab", adam(w, m, v, ids), strict=True)), loss(w, ids), gradient(w, ids)

    arguments = TABLE, MOMENT, SQUARE, IDS
    (state, *rest), (plain, *expected) = lazy(step)(*arguments), jax.jit(step)(*arguments)
    assert_lazy(state, plain, dict(zip("cab", arguments, strict=False)), IDS)
    assert_close(rest, expected)


def test_outside_jit_with_one_array_for_both_moments():
    state = TABLE, SQUARE, SQUARE
    assert_lazy(tfl.row_sparse(adam, lazy=True)(*state, IDS), adam(*state, IDS), state, IDS)


@pytest.mark.parametrize(
    "tx", [optax.adam(0.1), optax.adamw(0.1), optax.inject_hyperparams(optax.adamw)(0.1)]
)
def test_updates_are_not_taken_for_the_new_table(tx):
    def step(params, state, ids):
        return tx.update({"table": gradient(params["table"], ids)}, state, params)

    with pytest.raises(ValueError, match=r"which argument the step's result\[0\]\['table'\]"):
        lazy(step)({"table": TABLE}, tx.init({"table": TABLE}), IDS)


def test_nor_are_they_when_they_come_back_in_its_place():
    tx = optax.adamw(0.1)
    step = bundled(lambda w, state, ids: tx.update(gradient(w, ids), state, w))
    with pytest.raises(ValueError, match=r"as table \+ update"):
        lazy(step)((TABLE, tx.init(TABLE)), IDS)


@pytest.mark.parametrize("order", [(1, 0, 2), (0, 2, 1)])
@pytest.mark.parametrize("betas", [(), (jnp.array(0.9), jnp.array(0.99))])
def test_a_state_that_comes_back_swapped_is_refused(order, betas):
    def step(state, *rest):
        new = adam(*state, *rest)
        return tuple(new[i] for i in order)

    with pytest.raises(ValueError, match="cannot tell which argument"):
        lazy(step)((TABLE, MOMENT, SQUARE), IDS, *betas)


@pytest.mark.parametrize(
    "tx",
    [
        optax.MultiSteps(optax.sgd(0.1), 2),
        optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)), 2),
        optax.chain(optax.adam(0.1), optax.apply_every(2)),
    ],
)
def test_holding_gradients_back_is_refused(tx):
    step = optax_step(tx)
    with pytest.raises(ValueError, match=r"holds gradients back for a later one, in state.*acc"):
        lazy(step)(TABLE, tx.init(TABLE), IDS)

    def epoch(state, batches):
        return lax.scan(lambda state, ids: (step(*state, ids), None), state, batches)[0]

    with pytest.raises(ValueError, match="holds gradients back"):
        lazy(epoch)((TABLE, tx.init(TABLE)), IDS.reshape(2, 2))


@pytest.mark.parametrize(
    "applied_and_cleared",
    [
        lambda w, total, due: (jnp.where(due, w - total, w), jnp.where(due, 0, total)),
        lambda w, total, due: (w - due * total, (1 - due) * total),
        lambda w, total, due: (w - jnp.where(due, 1.0, 0) * total, jnp.where(due, 0, 1.0) * total),
    ],
)
@pytest.mark.parametrize("due", [True, 1.0])
def test_so_is_doing_that_by_hand(applied_and_cleared, due):
    def step(w, total, due, ids):
        return applied_and_cleared(w, total + gradient(w, ids), due)

    with pytest.raises(ValueError, match="for a later one, in total"):
        lazy(step)(TABLE, MOMENT, jnp.array(due), IDS)


def kept(step, state, ids):
    """The step, by the definition of lazy."""
    return tuple(
        old.at[ids].set(new[ids]) for new, old in zip(step(*state, ids), state, strict=True)
    )


def with_inner_sharding(w, m, ids):
    whole = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    return jax.jit(momentum, out_shardings=whole)(w, m, ids)


def noise_like(x):
    return jax.random.normal(jax.random.key(0), x.shape)


AROUND = {
    "average": lambda go, w, m, x: (*(new := go(w, m)), 0.99 * x + 0.01 * new[0]),
    "average by difference": lambda go, w, m, x: (*(new := go(w, m)), x + 0.01 * (new[0] - x)),
    "target": lambda go, w, m, x: (*(new := go(w, m)), optax.periodic_update(new[0], x, 2, 2)),
    "narrow copy": lambda go, w, m, x: (*(new := go(w, m)), new[0].astype(jnp.bfloat16)),
    "pruned": lambda go, w, m, x: ((new := go(w, m))[0] * (x > 0.2), new[1], x),
    "rolled back": lambda go, w, m, x: (
        *lax.cond(x[0, 0] > 0, lambda: go(w, m), lambda: (w, x)),
        x,
    ),
    "dead rows": lambda go, w, m, x: (
        *(
            jnp.where(jnp.linalg.norm(new[0], axis=1, keepdims=True) < 1.5, 0, y)
            for new in [go(w, m)]
            for y in new
        ),
        x,
    ),
    "reset by the state": lambda go, w, m, x: (
        jnp.where((new := go(w, m))[1] < 0, 0, new[0]),
        new[1],
        x,
    ),
    "state cleared": lambda go, w, m, x: (*go(w, jnp.where(x[0, 0] > 0, 0, m)), x),
    "noise": lambda go, w, m, x: ((new := go(w, m))[0] + noise_like(w), new[1], x),
}


@pytest.mark.parametrize("name", AROUND)
@pytest.mark.parametrize("bundle", [bundled, lambda step: step])
def test_all_else_is_done_in_full(name, bundle):
    state = TABLE, MOMENT, SQUARE
    expected = AROUND[name](lambda *x: kept(momentum, x, IDS), *state)
    step = bundle(lambda w, m, x, ids: AROUND[name](lambda *x: momentum(*x, ids), w, m, x))
    assert_close(lazy(step)(*([state] if bundle is bundled else state), IDS), expected)


def test_a_sharding_that_is_declared_inside_changes_nothing():
    state = TABLE, MOMENT
    assert_close(lazy(with_inner_sharding)(*state, IDS), kept(momentum, state, IDS))


@pytest.mark.parametrize("period", [1, 5])
def test_optaxs_lookahead_syncs_every_row(period):
    inner = optax.adam(0.1)
    tx, params = optax.lookahead(inner, period, 0.5), optax.LookaheadParams(TABLE, MOMENT)

    def step(params, state, ids):
        updates, state = tx.update(gradient(params.fast, ids), state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)._replace(fast_state=warm(inner))
    fast = TABLE.at[IDS].set(optax_step(inner)(TABLE, warm(inner), IDS)[0][IDS])
    expected = [(fast + MOMENT) / 2] * 2 if period == 1 else [fast, MOMENT]
    assert_close([*lazy(step)(params, state, IDS)[0]], expected)


def test_a_teacher_that_the_loss_reads_is_an_average_too():
    def step(w, m, teacher, ids):
        m = 0.9 * m + jax.grad(lambda w: jnp.square(w[ids] - teacher[ids]).sum())(w)
        w = 0.99 * w - 0.1 * m
        return w, m, 0.9 * teacher + 0.1 * w

    w, m = kept(lambda w, m, ids: step(w, m, SQUARE, ids)[:2], (TABLE, MOMENT), IDS)
    assert_close(lazy(step)(TABLE, MOMENT, SQUARE, IDS), (w, m, 0.9 * SQUARE + 0.1 * w))


def test_a_narrow_copy_that_the_lookups_read():
    def step(narrow, w, m, ids):
        m = 0.9 * m + gradient(narrow, ids).astype(w.dtype)
        return (w := w - 0.1 * m).astype(narrow.dtype), w, m

    state = TABLE.astype(jnp.bfloat16), TABLE, MOMENT
    new = lazy(bundled(step), strict=True)(state, IDS)
    assert_lazy(new, jax.jit(step)(*state, IDS), state, IDS, 1e-2, 1e-2)


@pytest.mark.parametrize("tx", [optax.adamw(0.1), optax.sgd(0.1, 0.9), optax.lion(0.1)])
def test_a_table_that_is_not_read_stays_still_while_its_average_follows(tx):
    def step(params, state, average, ids):
        params, state = optax_step(tx, lambda p, ids: loss(p["a"], ids))(params, state, ids)
        return params, state, jax.tree.map(lambda a, p: a + 0.5 * (p - a), average, params)

    params, average = {"a": TABLE, "b": MOMENT}, {"a": SQUARE, "b": SQUARE + 1}
    new, _, average = lazy(step)(params, warm(tx, params), average, IDS)
    assert (new["b"] == MOMENT).all() and (new["a"] != TABLE).any(1).sum() == 3
    assert_close(average["b"], (SQUARE + 1 + MOMENT) / 2)


@pytest.mark.parametrize("name", ["madgrad", "cocob", "adopt", "schedule_free_adamw"])
def test_optimizers_from_contrib_whatever_else_is_differentiated(name):
    tx = getattr(optax.contrib, name)(0.1)
    step, state = optax_step(tx), (TABLE, warm(tx))

    def logging(table, state, ids):
        slopes = [gradient(x, ids).sum() for x in jax.tree.leaves(state) if x.ndim]
        return step(table, state, ids), slopes

    assert_lazy(lazy(logging, strict=True)(*state, IDS)[0], jax.jit(step)(*state, IDS), state, IDS)


@pytest.mark.parametrize(
    "pick",
    [lambda q, a: jnp.take_along_axis(q, a[:, None], 1), lambda q, a: q * jax.nn.one_hot(a, 8)],
)
def test_a_layer_whose_outputs_are_picked_from_is_no_table(pick):
    def q_loss(params, actions):
        return jnp.square(pick(TABLE[:4] @ params["w"].T + params["b"], actions)).sum()

    tx, params = optax.adam(0.1), {"w": normal(0, 8, 3), "b": normal(1, 8)}
    step, arguments = optax_step(tx, q_loss), (params, warm(tx, params), IDS)
    assert_close(lazy(step)(*arguments), jax.jit(step)(*arguments))


def test_a_step_that_is_taken_back_before_the_update():
    def sam(w, m, ids):
        ascent = 0.05 * gradient(w, ids)
        w += ascent
        m = 0.9 * m + gradient(w, ids)
        return w - ascent - 0.1 * m, m

    assert_close(lazy(sam)(TABLE, MOMENT, IDS), kept(sam, (TABLE, MOMENT), IDS))


def with_earlier_gradients(w, m, earlier, ids):
    m = 0.9 * m + (earlier + gradient(w, ids))
    return w - m, m


def with_gradients_taken_first(w, m, _, ids):
    for g in [gradient(w, part) for part in ids.reshape(2, 2)]:
        w -= (m := 0.9 * m + g)
    return w, m


def with_decay_between_steps(w, m, _, ids):
    for part in ids.reshape(2, 2):
        w, m = momentum(0.9 * w, m, part)
    return w, m


def with_an_indexed_slices(w, m, ids):
    state = optax.TraceState(m)
    updates, state = tfl.optimizers.sparse(optax.trace(0.9)).update(tfl.grad(loss)(w, ids), state)
    return w - updates, state.trace


def test_a_gradient_from_tfl_grad():
    state = TABLE, MOMENT
    assert_close(
        lazy(with_an_indexed_slices)(*state, IDS), kept(with_an_indexed_slices, state, IDS)
    )


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (with_earlier_gradients, "are added into m"),
        (with_gradients_taken_first, "all taken first"),
        (lambda w, last, _, i: (w - gradient(w, i) + 0.9 * (w - last), w), "the last value of w"),
        (with_decay_between_steps, "may be part of either"),
        (lambda w, m, _, ids: momentum((0.9 * w).at[1].set(0), m, ids), "decayed and then written"),
    ],
)
def test_what_cannot_be_decided_is_refused(step, cause):
    with pytest.raises(ValueError, match=cause):
        lazy(step)(TABLE, MOMENT, SQUARE, IDS)


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (lambda table, ids: jnp.sin(table[ids[0]] @ table.T).sum(), "matrix product"),
        (lambda table, ids: jnp.square(table).sum(), "every row"),
    ],
)
def test_a_table_with_a_dense_gradient_gets_the_plain_step_and_the_others_are_lazy(extra, cause):
    def two_tables(params, ids):
        return loss(params["a"], ids) * loss(params["b"], ids[:2]) + extra(params["b"], ids)

    tx, params = optax.adamw(0.1), {"a": TABLE, "b": MOMENT}
    step, state = optax_step(tx, two_tables), (params, warm(tx, params))
    new, plain = lazy(step)(*state, IDS), jax.jit(step)(*state, IDS)
    of = lambda key, state: (state[0][key], state[1][0].mu[key], state[1][0].nu[key])  # noqa: E731
    assert_lazy(of("a", new), of("a", plain), of("a", state), IDS)
    assert_close(of("b", new), of("b", plain))
    a, b = tfl.explain(lazy(step), *state, IDS).tables
    assert a.sparse and not b.sparse and cause in b.remedy
    with pytest.raises(ValueError, match="dense, with the plain step's result"):
        lazy(step, strict=True)(*state, IDS)


@pytest.mark.parametrize("of_new", [False, True])
def test_a_norm_of_the_table_costs_a_read_and_changes_no_weight(of_new):
    def step(*arguments):
        state = adam(*arguments)
        return state, jnp.linalg.norm(state[0] if of_new else arguments[0])

    state = kept(adam, (TABLE, MOMENT, SQUARE), IDS)
    expected = state, np.linalg.norm(state[0] if of_new else TABLE)
    assert_close(lazy(step)(TABLE, MOMENT, SQUARE, IDS), expected)
    (table,) = tfl.explain(lazy(step), TABLE, MOMENT, SQUARE, IDS).tables
    assert "reduce_sum" in table.source and "jnp.linalg.norm(" in table.source


def test_what_is_no_optimizer_stays_as_it_is():
    def step(w, m, counts, mean, ids):
        counts = 0.5 * counts + jax.ops.segment_sum(w[ids], ids, HEIGHT)
        return momentum(w, m, ids), (counts, 0.5 * (mean + gradient(w, ids + 1)))

    arguments = TABLE, MOMENT, SQUARE, SQUARE + 1, IDS
    new, plain = lazy(step)(*arguments), jax.jit(step)(*arguments)
    assert_lazy(new[0], plain[0], arguments[:2], IDS)
    assert_close(new[1], plain[1])


def test_a_running_mean_of_micro_batches_is_a_gradient():
    def step(w, ids):
        body = lambda mean, ids: (0.5 * mean + gradient(w, ids), None)  # noqa: E731
        return (0.9 * w - lax.scan(body, jnp.zeros_like(w), ids.reshape(2, 2))[0],)

    assert_close(lazy(step)(TABLE, IDS), kept(step, (TABLE,), IDS))


def test_a_gradient_that_leaves_a_shard_map():
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), "i")

    def step(w, m, ids):
        m = 0.9 * m + jax.shard_map(
            gradient, mesh=mesh, in_specs=(jax.P(), jax.P("i")), out_specs=jax.P()
        )(w, ids)
        return w - m, m

    state = np.asarray(TABLE), np.asarray(MOMENT)
    assert_lazy(lazy(step)(*state, np.asarray(IDS)), step(*state, np.asarray(IDS)), state, IDS)


def test_a_slot_outside_every_bag_is_not_read():
    bags = partial(tfl.embedding_bag, num_segments=2)

    def step(w, ids, segments):
        return 0.9 * w - jax.grad(lambda w: bags(w, ids, segment_ids=segments).sum())(w)

    new = lazy(step)(TABLE, IDS, jnp.array([0, 1, 1, 2]))
    assert np.flatnonzero((new != TABLE).any(1)).tolist() == [1, 7]


def test_micro_batches_that_are_summed_in_one_step():
    def step(w, m, ids):
        body = lambda total, ids: (total + gradient(w, ids), None)  # noqa: E731
        m = 0.9 * m + lax.scan(body, jnp.zeros_like(w), ids.reshape(2, 2))[0] / 2
        return w - m, m

    state = TABLE, MOMENT
    assert_lazy(lazy(step, strict=True)(*state, IDS), jax.jit(step)(*state, IDS), state, IDS)


@pytest.mark.parametrize("loop", ["scan", "while", "cond"])
def test_each_turn_of_a_loop_is_a_step(loop):
    batches, step = jnp.stack([IDS, IDS + 3]), bundled(ftrl if loop == "scan" else adam)

    def epoch(state, batches, turns):
        if loop == "while":
            return lax.fori_loop(0, turns, lambda i, state: step(state, batches[i]), state)
        if loop == "scan":
            return lax.scan(lambda state, ids: (step(state, ids), None), state, batches)[0]
        maybe = lambda state, ids: lax.cond(ids[0] >= 0, step, lambda s, _: s, state, ids)  # noqa: E731
        return lax.scan(lambda state, ids: (maybe(state, ids), None), state, batches)[0]

    start = TABLE, MOMENT, SQUARE
    middle = jax.tree.map(lambda new, old: old.at[IDS].set(new[IDS]), step(start, IDS), start)
    end = lazy(epoch, strict=True)(start, batches, jnp.array(2))
    assert_close(
        end,
        jax.tree.map(
            lambda new, old: old.at[IDS + 3].set(new[IDS + 3]), step(middle, IDS + 3), middle
        ),
    )


@pytest.mark.parametrize("poison", [1.0, np.nan])
def test_a_step_that_its_optimizer_may_skip(poison):
    tx = optax.apply_if_finite(optax.adamw(0.1), 3)
    step = optax_step(tx, lambda table, batch: batch[1] * loss(table, batch[0]))
    state, batch = (TABLE, warm(tx)), (IDS, jnp.array(poison))
    assert_lazy(lazy(step, strict=True)(*state, batch), jax.jit(step)(*state, batch), state, IDS)


@pytest.mark.parametrize(
    ("shape", "read", "rows"),
    [
        ((3, 2), lambda t, ids: t[ids % 2], [0, 1]),  # so small that the pass would leave it dense
        ((HEIGHT,), lambda t, ids: t[ids], IDS),
        ((8, 3), lambda t, ids: t[ids, :2], IDS),
        ((HEIGHT, 3), lambda t, ids: jnp.cos(t)[ids], IDS),
        ((HEIGHT, 3), lambda t, ids: t[ids] * (ids != 4)[:, None], IDS),  # a gradient of zero
        ((HEIGHT, 3), lambda t, ids: tfl.embedding_bag(t, ids.reshape(2, 2)), IDS),
        ((HEIGHT, 3), lambda t, ids: lax.cond(ids[0] > 0, lambda: t[ids], lambda: t[-ids]), IDS),
        ((2, 8), lambda t, ids: t[jnp.arange(2)[:, None], ids.reshape(2, 2)], None),
        ((2, 8, 3), lambda t, ids: jax.vmap(jnp.take, (0, 0, None))(t, ids.reshape(2, 2), 0), None),
    ],
)
def test_kinds_of_lookup(shape, read, rows):
    tx, table = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1)), normal(0, *shape)
    step = optax_step(tx, lambda table, ids: jnp.sin(read(table, ids)).sum().astype(float))
    state = table, warm(tx, table)
    results = lazy(step, strict=True)(*state, IDS), jax.jit(step)(*state, IDS), state
    if rows is None:
        results = jax.tree.map(lambda x: x.reshape(16, -1) if x.ndim else x, results)
    assert_lazy(*results, np.array([1, 7, 15, 12] if rows is None else rows))


def test_the_usual_nnx_step():
    nnx = import_nnx()

    def step(model, optimizer, ids):
        optimizer.update(model, nnx.grad(lambda model: jnp.sin(model(ids)).sum())(model))

    def trained(second_step):
        model = nnx.Embed(HEIGHT, 3, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.adamw(0.1), wrt=nnx.Param)
        jitted(model, optimizer, jnp.array([0, 1, 2, 3]))
        second_step(model, optimizer, IDS)
        return jax.tree.leaves((model, optimizer))

    jitted, wrapped = nnx.jit(step), nnx.jit(tfl.row_sparse(step, lazy=True, strict=True))
    assert_lazy(trained(wrapped), trained(jitted), trained(lambda *_: None), IDS)


def test_replicas_that_average_their_gradients():
    def step(w, m, ids):
        m = 0.9 * m + lax.pmean(gradient(w, ids), "replica")
        return w - m, m

    state = TABLE, MOMENT
    each = jax.tree.map(lambda x: jnp.stack([x, x]), state)
    new, plain = (
        jax.tree.map(lambda x: np.asarray(x)[1], jax.pmap(f, "replica")(*each, IDS.reshape(2, 2)))
        for f in (tfl.row_sparse(step, lazy=True), step)
    )
    assert_lazy(new, plain, state, IDS)

    def table_of(mapped):
        return tfl.explain(mapped, *[struct(2, 10**5, 3)] * 2, IDS.reshape(2, 2)).tables[0]

    assert table_of(jax.pmap(tfl.row_sparse(step, lazy=True), "replica")).sparse
    outside = lazy(jax.pmap(step, "replica"))(*each, IDS.reshape(2, 2))
    assert_lazy([np.asarray(x)[1] for x in outside], plain, state, IDS)


def test_strict_refuses_a_step_that_is_only_given_its_gradient():
    with pytest.raises(ValueError, match="both takes the gradient and applies it"):
        lazy(lambda w, g: w - g, strict=True)(TABLE, MOMENT)


def test_sharded_tables():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], "rows")
    state = tuple(tfl.distribute.shard_table(x, mesh) for x in (TABLE, MOMENT, SQUARE))
    new = lazy(adam)(*state, IDS)
    assert_lazy(new, jax.jit(adam)(*state, IDS), state, IDS)
    assert new[0].sharding.is_equivalent_to(state[0].sharding, 2)


def test_its_derivative_is_that_of_the_lazy_step():
    def by_hand(w, m, ids):
        return tuple(old.at[ids].set(new[ids]) for new, old in zip(momentum(w, m, ids), (w, m)))  # noqa: B905

    ids = jnp.array([1, 7, 4])
    wrapped, expected = (
        jax.jit(jax.grad(lambda w, step=step: jnp.sin(step(w, MOMENT, ids)[0]).sum()))(TABLE)
        for step in (tfl.row_sparse(momentum, lazy=True), by_hand)
    )
    assert_close(wrapped, expected)


def test_wrapping_a_wrapped_step_makes_it_lazy():
    state = TABLE, MOMENT
    assert_lazy(lazy(tfl.row_sparse(momentum))(*state, IDS), momentum(*state, IDS), state, IDS)


@pytest.mark.parametrize("dtype", ["float32", BFLOAT16, "float16"])
def test_it_costs_its_rows(dtype):
    tx, table = optax.apply_if_finite(optax.adamw(0.1, eps=1e-4), 3), struct(10**7, 64, dtype=dtype)
    arguments = table, jax.eval_shape(tx.init, table), struct(512, dtype=jnp.int32)
    assert temporaries(tfl.row_sparse(optax_step(tx), lazy=True), *arguments, donate=(0, 1)) < MIB


def test_explain_offers_it_only_where_it_helps():
    def remedy(step, *state):
        return tfl.explain(step, *state, IDS).tables[0].remedy

    assert "lazy=True" in remedy(momentum, TABLE, MOMENT)
    for tx in optax.lamb(0.1), optax.MultiSteps(optax.sgd(0.1), 2):
        assert "lazy=True" not in remedy(optax_step(tx), TABLE, tx.init(TABLE))
    lamb = optax.lamb(0.1)
    assert "needs the whole table" in remedy(lazy(optax_step(lamb)), TABLE, lamb.init(TABLE))
