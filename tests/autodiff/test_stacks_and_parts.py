"""Stacked tables and parts of rows under `row_sparse`, and what `explain` says of any lookup."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import tensorflow_lite_py as tfl
from tensorflow_lite_py.kernels.backends.cpu import _library, backend
from tests.autodiff.test_row_sparse import CLIPPED_ADAGRAD, table_of
from tests.recommender_step import make_step
from tests.support import assert_close, is_sparse, temporaries

FIELDS, WIDTH = 3, 4
IDS = jnp.array([[1, 7, 7, 0], [7, -1, 2, 5], [4, 4, 10**7, -(10**7)]])
FIELD = jnp.arange(FIELDS)[:, None]


def filled(at):
    return at.get(mode="fill", fill_value=0.5)


def in_cond(table, ids):
    return jax.vmap(lambda i: lax.cond(i > 3, lambda: table[i], lambda: 2 * table[i // 2]))(ids[0])


@jax.custom_vjp
def custom_take(table, ids):
    return table[ids]


custom_take.defvjp(
    lambda table, ids: (table[ids], (table, ids)),
    lambda saved, cotangent: (jnp.zeros_like(saved[0]).at[saved[1]].add(cotangent), None),
)

STACKED = {
    "vmap": jax.vmap(lambda t, i: t[i]),
    "vmap of take": jax.vmap(lambda t, i: jnp.take(t, i, 0, mode="clip")),
    "vmap of one row": lambda t, i: jax.vmap(lambda t, i: t[i])(t, i[:, 1]),
    "vmap over the last axis": lambda t, i: jax.vmap(lambda t, i: filled(t.at[i]), (0, 1))(t, i.T),
    "vmap of a bag": lambda t, i: jax.vmap(tfl.embedding_bag)(t, i[:, None] % 9),
    "two indices": lambda t, i: t[FIELD, i],
    "two indices, out of range": lambda t, i: filled(t.at[2 * FIELD - 1, i]),
    "clipped": lambda t, i: t.at[2 * FIELD, i].get(mode="clip"),
    "field by field": lambda t, i: sum(t[field, i[field]] for field in range(FIELDS)),
    "reshape": lambda t, i: t.reshape(-1, WIDTH)[i % 9 + FIELD * t.shape[1]],
    "cast and scaled": lambda t, i: (t.astype(jnp.float16) * (1 + FIELD[..., None]))[FIELD, i % 9],
    "take_along_axis": lambda t, i: jnp.take_along_axis(t, i[..., None] % 9, 1),
    "parts of rows": lambda t, i: t[FIELD, i, 1:3],
    "vmap of single numbers": jax.vmap(lambda t, i: filled(t.at[i, i % 6 - 1])),
}
SINGLE = {
    "first columns": lambda t, i: t[i, :2],
    "middle columns": lambda t, i: filled(t.at[i, 1:3]),
    "one column": lambda t, i: t[i, 2],
    "single numbers": lambda t, i: filled(t.at[i, i % 6 - 1]),
    "clipped numbers": lambda t, i: t.at[i, i % 6].get(mode="clip"),
    "columns of a scaled table": lambda t, i: filled((3 * t).at[i, 1:]),
    "parts beside rows": lambda t, i: t[i[0], :2] * t[i[1]][:, 2:],
    "vmap of cond": in_cond,
    "vmap of custom_vjp": lambda t, i: jax.vmap(custom_take, (None, 0))(t, i),
}
STILL_DENSE = {
    "stack: one id for all fields": lambda t, i: t[:, i[0]],
    "stack: a slice first": lambda t, i: t[1][i],
    "columns first": lambda t, i: t[:, :2][i],
    "transposed": lambda t, i: t.T[:, i[0]],
    "flattened": lambda t, i: t.ravel()[i],
}
READS = STACKED | SINGLE | STILL_DENSE


def step_and_arguments(name, rows, tx=CLIPPED_ADAGRAD):
    is_stack = name in STACKED or name.startswith("stack")
    table = table_of(FIELDS, rows, WIDTH) if is_stack else table_of(rows, WIDTH)

    def loss(table, ids):
        return jnp.sin(READS[name](table, ids).astype(jnp.float32)).sum()

    return make_step(jax.value_and_grad, tx, loss), (table, tx.init(table), IDS)


@pytest.mark.parametrize("name", STACKED | SINGLE)
def test_the_results_are_the_plain_steps(name):
    step, arguments = step_and_arguments(name, 200)
    tolerance = 2e-3 if "cast" in name else 1e-5
    wrapped = jax.jit(tfl.row_sparse(step, strict=True))(*arguments)
    assert_close(wrapped, jax.jit(step)(*arguments), tolerance, tolerance)


@pytest.mark.parametrize(
    ("name", "tx"),
    [
        *((name, CLIPPED_ADAGRAD) for name in READS),
        ("vmap", optax.apply_if_finite(optax.adagrad(0.1), 2)),
    ],
)
def test_the_report_agrees_with_the_compiled_program(name, tx):
    step = step_and_arguments(name, 1, tx)[0]
    arguments = jax.eval_shape(lambda: step_and_arguments(name, 10**5, tx)[1])
    (table,) = tfl.explain(step, *arguments).tables
    holds_no_table = temporaries(tfl.row_sparse(step), *arguments, donate=(0, 1)) < 10**5
    assert table.sparse == holds_no_table == (name not in STILL_DENSE)
    assert not table.small
    if name in STACKED and "numbers" not in name:  # which count as rows of one
        assert (table.rows, table.rows_touched) == (FIELDS * 10**5, 3 if "one row" in name else 12)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
def test_a_stack_is_written_in_place_without_the_library_too(dtype, monkeypatch):
    monkeypatch.setattr(backend, "load_library", lambda: _library.Library(None, "plain"))
    step, (table, _, ids) = step_and_arguments(
        "vmap", 10**5, tx := tfl.optimizers.sparse_adagrad(0.1)
    )
    arguments = table.astype(dtype), tx.init(table), ids
    assert temporaries(tfl.row_sparse(step), *arguments, donate=(0, 1)) < 10**5
    assert_close(jax.jit(tfl.row_sparse(step))(*arguments), jax.jit(step)(*arguments), 2e-3, 2e-3)


@pytest.mark.parametrize("name", ["vmap", "reshape", "one column", "vmap of cond"])
def test_a_dense_optimizer_is_blamed(name):
    step, arguments = step_and_arguments(name, 20_000, optax.adam(0.1))
    (table,) = tfl.explain(step, *arguments).tables
    assert "scale_by_adam" in table.source
    assert_close(jax.jit(tfl.row_sparse(step))(*arguments), jax.jit(step)(*arguments), 1e-5, 1e-5)


def test_a_stack_of_biases_beside_a_stack_of_tables():
    def loss(params, ids):
        return (params[0][FIELD, ids].sum(2) * params[1][FIELD, ids]).sum()

    params = table_of(FIELDS, 200, WIDTH), table_of(FIELDS, 200)
    step = make_step(jax.value_and_grad, CLIPPED_ADAGRAD, loss)
    arguments = params, CLIPPED_ADAGRAD.init(params), IDS
    assert [table.sparse for table in tfl.explain(step, *arguments).tables] == [True, True]
    assert_close(jax.jit(tfl.row_sparse(step))(*arguments), jax.jit(step)(*arguments), 1e-5, 1e-5)


def test_activations_that_are_indexed_are_no_tables():
    def loss(table, batch):
        ids, features = batch
        hidden = jnp.tanh(table[ids] + features)
        last, target = (
            jnp.take_along_axis(x, ids[:, :1, None] % 32, 1) for x in (hidden, features)
        )
        last = (last - target)[:, 0]
        return jnp.take_along_axis(jax.nn.log_softmax(last), ids[:, :1] % WIDTH, 1).sum()

    table, batch = table_of(1000, WIDTH), (np.arange(64).reshape(2, 32), table_of(2, 32, WIDTH))
    step = make_step(jax.value_and_grad, CLIPPED_ADAGRAD, loss)
    arguments = table, CLIPPED_ADAGRAD.init(table), batch
    assert [(x.path, x.sparse) for x in tfl.explain(step, *arguments).tables] == [("params", True)]
    assert_close(jax.jit(tfl.row_sparse(step))(*arguments), jax.jit(step)(*arguments), 1e-5, 1e-5)


def test_a_small_matrix_that_is_indexed_is_no_error():
    def step(w, i):
        return w - jax.grad(lambda w: jax.nn.logsumexp(w) - w[i, i].sum() - w[:, i].sum())(w)

    arguments = table_of(50, 50), jnp.array([3, 4])
    assert_close(tfl.row_sparse(step, strict=True)(*arguments), step(*arguments))


@pytest.mark.parametrize(
    "read", [lambda t, i: tfl.embedding_bag(t, i[None]), lambda t, i: t.reshape(len(t), -1)[i]]
)
@pytest.mark.parametrize("flag", [True, False])
def test_an_array_that_is_both_a_table_and_a_stack(read, flag):
    def step(table, flag, i):
        gradients = (jax.grad(lambda t, f=f: f(t, i).sum()) for f in (read, lambda t, i: t[i, i]))
        return table - lax.cond(flag, *gradients, table)

    arguments = table_of(40, 10, WIDTH), flag, jnp.arange(3)
    assert_close(jax.jit(tfl.row_sparse(step))(*arguments), step(*arguments))


@pytest.mark.parametrize("name", ["vmap", "two indices", "reshape"])
def test_an_indexed_slices_cannot_name_the_rows_of_a_stack(name):
    table = step_and_arguments(name, 200)[1][0]
    assert not is_sparse(tfl.grad(lambda table: READS[name](table, IDS).sum())(table))


@pytest.mark.parametrize(
    ("shape", "part"), [((3, 50, 2), 1), ((9, 50, 2), 1), ((9, 50), 1), ((500, 2), slice(2, 12))]
)
def test_a_lookup_in_a_slice_is_lazy_in_the_rows_looked_up(shape, part):
    tx, table, ids = optax.adamw(0.1, weight_decay=0.5), table_of(*shape), np.array([4, 7, 4])
    step = make_step(jax.value_and_grad, tx, lambda t, ids: jnp.sin(t[part][ids]).sum())
    expected, arguments = np.array(table), (table, tx.init(table), ids)
    expected[part][ids] = jax.jit(step)(*arguments)[0][part][ids]
    assert_close(jax.jit(tfl.row_sparse(step, lazy=True))(*arguments)[0], expected)


@pytest.mark.parametrize(
    ("shape", "read", "tx", "lazy"),
    [
        ((9, 10**5, 8), lambda t, i: t[3][i], CLIPPED_ADAGRAD, False),
        ((10**5, 8), lambda t, i: t[1:][i], CLIPPED_ADAGRAD, False),
        ((10**5, 8), lambda t, i: t[i], optax.contrib.muon(0.1), True),
    ],
)
def test_work_on_a_slice_or_a_transpose_of_a_table_is_reported(shape, read, tx, lazy):
    step = make_step(jax.value_and_grad, tx, lambda t, ids: jnp.sin(read(t, ids)).sum())
    table = jax.ShapeDtypeStruct(shape, jnp.float32)
    with pytest.raises(ValueError, match="does not stay row-sparse"):
        wrapped = tfl.row_sparse(step, strict=True, lazy=lazy)
        jax.eval_shape(wrapped, table, jax.eval_shape(tx.init, table), IDS)
