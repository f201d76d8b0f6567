import dataclasses
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl
from tests.autodiff.test_grad import flax_embed
from tests.autodiff.test_row_sparse import on_two_devices
from tests.recommender_step import make_step, pairwise_loss
from tests.support import needs_cpu, needs_library, struct

PARAMS = {"items": struct(10**6, 8), "users": struct(10**6, 8)}
BATCH = struct(3, 4096, dtype=jnp.int32)
ADAGRAD = optax.adagrad(0.1)


def setup(tx, loss=pairwise_loss, grad=jax.value_and_grad, params=PARAMS):
    return make_step(grad, tx, loss), params, jax.eval_shape(tx.init, params), BATCH


def test_the_table_of_a_sparse_step():
    step, *arguments = setup(ADAGRAD)
    assert str(tfl.explain(tfl.row_sparse(step), *arguments)).splitlines()[:-2] == [
        "table            rows touched        cost",
        "params['items']  8,192 of 1,000,000  sparse",
        "params['users']  4,096 of 1,000,000  sparse",
    ]


def tied(params, batch):
    items = params["items"].astype(jnp.bfloat16)
    logits = flax_embed(params["users"], batch[0], jnp.bfloat16) @ items.T
    return (logits.sum() + items[batch[1]].sum()).astype(jnp.float32)


def regularised(params, batch):
    penalty = jnp.square(params["items"]).sum()
    return pairwise_loss(params, batch) + penalty


def on_items(tx):
    return optax.partition({"a": tx, "b": ADAGRAD}, {"items": "a", "users": "b"})


@pytest.mark.parametrize(
    ("arguments", "source", "remedy"),
    [
        (setup(ADAGRAD, tied), "logits = flax_embed(", "tied output layer"),
        (setup(ADAGRAD, regularised), "penalty = jnp.square(", "the looked-up rows"),
        (setup(on_items(optax.adam(0.1))), "optax's scale_by_adam", "tfl.optimizers.lazy"),
        (setup(on_items(optax.sgd(0.1, 0.9))), "tx.update(gradients", "tfl.optimizers.lazy"),
        (setup(on_items(optax.add_decayed_weights(0.1))), "add_decayed_weights", "weight decay"),
        (setup(on_items(optax.MultiSteps(ADAGRAD, 2))), "MultiSteps", "in a lax.scan"),
    ],
)
def test_dense_tables_get_a_line_and_a_remedy(arguments, source, remedy):
    report = tfl.explain(*arguments)
    items, users = report.tables
    assert (items.sparse, users.sparse) == (False, True)
    assert source in items.source
    assert "tests" in items.source
    assert remedy in items.remedy
    with pytest.raises(ValueError, match="does not stay row-sparse") as raised:
        jax.eval_shape(tfl.row_sparse(arguments[0], strict=True), *arguments[1:])
    assert str(dataclasses.replace(report, unwrapped=False)) in str(raised.value)


def test_a_returned_gradient_is_dense():
    report = tfl.explain(jax.grad(pairwise_loss), PARAMS, BATCH)
    assert [table.sparse for table in report.tables] == [False, False]
    assert "apply it inside the step" in str(report)


@pytest.mark.parametrize(
    "tx", [tfl.optimizers.lazy(optax.adam(0.1)), tfl.optimizers.sparse_adagrad(0.1)]
)
def test_a_step_that_uses_indexed_slices(tx):
    report = tfl.explain(*setup(tx, grad=tfl.value_and_grad))
    assert [(table.rows_touched, table.sparse) for table in report.tables] == [
        (8192, True),
        (4096, True),
    ]


@pytest.mark.parametrize("wrap", [lambda step: step, tfl.row_sparse])
@pytest.mark.parametrize("height", [100, 4096, 5000])
def test_indexed_slices_keep_a_small_table_sparse(height, wrap):
    tx, params = tfl.optimizers.sparse_adagrad(0.1), dict.fromkeys(PARAMS, struct(height, 8))
    step, *arguments = setup(tx, grad=tfl.value_and_grad, params=params)
    tables = tfl.explain(wrap(step), *arguments).tables
    assert [(table.sparse, table.small) for table in tables] == [(True, False)] * 2


def test_small_tables_are_dense_but_not_an_error():
    step, *arguments = setup(ADAGRAD, params=PARAMS | {"users": struct(5000, 8)})
    report = tfl.explain(step, *arguments)
    assert [(table.sparse, table.small) for table in report.tables] == [
        (True, False),
        (False, True),
    ]
    jax.eval_shape(tfl.row_sparse(step, strict=True), *arguments)


def test_missing_donation_is_named():
    step, *arguments = setup(ADAGRAD)

    def copied(*donate):
        return tfl.explain(jax.jit(tfl.row_sparse(step), donate_argnums=donate), *arguments).copied

    assert copied(0, 1) == ()
    assert copied(1) == ("params['items']", "params['users']")
    assert copied(0) == ("state[0].sum_of_squares['items']", "state[0].sum_of_squares['users']")
    assert "donate_argnums" in str(tfl.explain(jax.jit(step), *arguments))


def test_no_lookups():
    assert "looks up no rows" in str(tfl.explain(jnp.sum, struct(3)))


@pytest.mark.parametrize(
    "read",
    [
        lambda table, ids: jnp.concatenate([jnp.zeros((1, 8)), table])[ids],
        lambda table, ids: table[:, :4][ids],
        on_two_devices(lambda table, ids: table[ids], (P(), P())),
    ],
)
def test_lookups_that_cannot_stay_sparse_are_not_overlooked(read):
    arguments = setup(ADAGRAD, lambda params, batch: jnp.sin(read(params["items"], batch)).sum())
    assert [(t.path, t.sparse) for t in tfl.explain(*arguments).tables] == [
        ("params['items']", False)
    ]


@pytest.mark.parametrize("name", ["take_rows", "tfl_take_rows", "lazy", "transpose"])
def test_the_name_of_a_function_decides_nothing(name):
    read = lambda table, ids: table[ids]  # noqa: E731
    read.__name__ = name
    step = lambda t, ids: 0.9 * t - jax.grad(lambda t: jax.jit(read)(t, ids).sum())(t)  # noqa: E731
    (table,) = tfl.explain(step, jnp.ones((1000, 4)), jnp.arange(3)).tables
    assert (table.rows_touched, table.sparse) == (3, False)


def in_a_scan(params, batch):
    def add(total, part):
        return total + pairwise_loss(params, part), None

    return jax.lax.scan(add, 0.0, batch.reshape(3, 8, -1).swapaxes(0, 1))[0]


@pytest.mark.parametrize("loss", [in_a_scan, jax.checkpoint(pairwise_loss)])
@pytest.mark.parametrize("height", [20_000, 10**6])
@pytest.mark.parametrize("wrapped", [True, False])
def test_the_report_is_of_the_program_that_runs(loss, height, wrapped, monkeypatch):
    """Only `row_sparse` makes a small table's gradient whole."""
    monkeypatch.setattr(tfl.kernels.backend_for(), "price_of_a_row", lambda _: 4)
    route = (
        (ADAGRAD, loss)
        if wrapped
        else (tfl.optimizers.sparse_adagrad(0.1), loss, tfl.value_and_grad)
    )
    step, *arguments = setup(
        *route, params=PARAMS | {"items": struct(height, 64), "users": struct(10**6, 64)}
    )
    items, users = tfl.explain(step, *arguments).tables
    small = wrapped and height == 20_000
    assert (items.rows_touched, items.sparse, items.small) == (8192, not small, small)
    assert (users.rows_touched, users.sparse) == (4096, True)


@pytest.mark.parametrize(
    ("tx", "source"),
    [
        (optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1)), "scale_by_adam"),
        (optax.MultiSteps(ADAGRAD, 2), "MultiSteps"),
    ],
)
def test_the_blame_is_on_the_op_that_needs_every_row(tx, source):
    assert [source in table.source for table in tfl.explain(*setup(tx)).tables] == [True, True]


def row_gradient(table, ids):
    return jax.grad(lambda table: (table[ids] ** 2).sum())(table)


@pytest.mark.parametrize(
    ("finish", "sparse"),
    [
        (lambda t, g, u: jax.lax.map(jnp.sin, t - g), False),
        (lambda t, g, u: (t - g, jax.lax.reduce(t, 0.0, jnp.hypot, (1,))), False),
        (lambda t, g, u: (t - g, jnp.sort(g, 0)), False),
        (lambda t, g, u: t - g * jnp.ones(len(t)).at[0].set(0)[:, None], True),
        (lambda t, g, u: (t + u, t - g, u * 2)[1:], True),
    ],
)
def test_only_work_on_a_table_counts_against_it(finish, sparse):
    def step(table, other, ids, keys):
        drawn = jax.random.normal(keys[ids[0]]), jax.random.key_data(keys)
        return finish(table, row_gradient(table, ids), other), drawn

    keys = jax.random.split(jax.random.key(0), 50)
    report = tfl.explain(step, struct(1000, 4), struct(1000, 4), jnp.arange(4), keys)
    assert [(table.path, table.sparse) for table in report.tables] == [("table", sparse)]


def test_it_says_when_the_step_is_not_wrapped():
    def make_step(grad):
        return lambda table, ids: table - grad(lambda table: table[ids].sum())(table)

    plain, arguments = make_step(jax.grad), (jnp.ones((1000, 4)), jnp.array([1, 7]))
    for step in plain, jax.jit(plain):
        assert "use tfl.row_sparse(step)" in str(tfl.explain(step, *arguments))
    wrapped = tfl.row_sparse(plain)
    for step in wrapped, jax.jit(wrapped), lambda *x: wrapped(*x), make_step(tfl.grad):
        assert not tfl.explain(step, *arguments).unwrapped


def adam_step(table, state, ids):
    updates, state = optax.adam(0.1).update(row_gradient(table, ids), state)
    return table + updates, state


TABLE = struct(10**5, 4)
ADAM = TABLE, jax.eval_shape(optax.adam(0.1).init, TABLE), jnp.arange(4)


def test_an_average_is_blamed_and_not_the_optimizer_before_it():
    def step(table, state, ids, average):
        table, state = adam_step(table, state, ids)
        average = optax.incremental_update(table, average, 0.1)
        return table, state, average

    (table,) = tfl.explain(tfl.row_sparse(step, lazy=True), *ADAM, TABLE).tables
    assert table.lazy and not table.sparse
    assert "incremental_update" in table.source and "adam" not in table.source


def test_work_outside_the_wrapper_is_no_part_of_the_step():
    def outer(*arguments):
        table, state = tfl.row_sparse(adam_step, lazy=True)(*arguments)
        return table, state, jnp.linalg.norm(table)

    assert [table.sparse for table in tfl.explain(outer, *ADAM).tables] == [True]


@needs_library
def test_a_tall_table_stays_sparse_until_there_is_an_id_for_each_row():
    def step(table, ids):
        return table - jax.grad(lambda table: jnp.square(table[ids]).sum())(table)

    def is_sparse(height, count):
        return tfl.explain(step, jnp.zeros((height, 2)), jnp.zeros(count, int)).tables[0].sparse

    assert is_sparse(20_000, 19_000) and not is_sparse(20_000, 21_000)
    assert not is_sparse(2000, 1900)


def test_a_direct_write_is_sparse():
    step = jax.jit(tfl.row_sparse(lambda q, s, a: q.at[s, a].add(1 - q[s, a])), donate_argnums=0)
    report = tfl.explain(step, TABLE, jnp.array([4]), jnp.array([2]))
    assert [table.sparse for table in report.tables] == [True] and not report.copied


def test_inputs_and_masks_are_no_tables():
    def step(table, x, mask, ids):
        def loss(table):
            bags = tfl.embedding_bag(table, ids, segment_ids=ids, num_segments=len(x))
            return (bags * x).sum() + (x - x.mean(0))[ids].sum()

        table = jnp.where(mask, 0, table)
        return table - jax.grad(loss)(table), ids.at[0].set(0), mask

    jitted = jax.jit(tfl.row_sparse(step), donate_argnums=0)
    report = tfl.explain(
        jitted, TABLE, struct(4096, 4), struct(10**5, 4, dtype=bool), jnp.arange(9)
    )
    assert [table.path for table in report.tables] == ["table"] and not report.copied


@needs_cpu
@pytest.mark.parametrize(
    ("log", "is_copied"),
    [
        (lambda old, new: (jnp.linalg.norm(old), old[:, 0].argmax()), False),
        (lambda old, new: jnp.linalg.norm(new - old), False),
        (lambda old, new: (new[:7], old[new[0].argsort()]), True),
        (lambda old, new: jax.lax.cond(old[0, 0] > 0, jnp.sum, jnp.max, old), False),
        (lambda old, new: old / 2, True),
        (lambda old, new: jnp.vdot(old, new), True),
    ],
)
def test_a_read_of_the_old_table_comes_first_or_its_copy_is_reported(log, is_copied):
    def step(table, state, ids):
        new, state = adam_step(table, state, ids)
        return new, state, log(table, new)

    jitted = jax.jit(tfl.row_sparse(step, lazy=True), donate_argnums=(0, 1))
    program, report = jitted.lower(*ADAM).compile().as_text(), tfl.explain(jitted, *ADAM)
    # The newest XLA does without one of these copies.
    copies = bool(re.search(r"f32\[100000,4\]\S* copy\(", program))
    assert copies == is_copied or (is_copied and jax.__version_info__ >= (0, 12, 2))
    assert report.copied == report.reread == ("table",) * is_copied
    assert ("copied whole" in str(report)) == is_copied
