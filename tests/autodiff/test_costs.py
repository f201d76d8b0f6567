"""What wrapped steps cost, as far as their compiled programs show it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import sparse

import tensorflow_lite_py as tfl
from tensorflow_lite_py._jaxprs import nested_equations
from tests.optax_catalog import CATALOG, update
from tests.support import assert_close, needs_cpu, normal, struct, temporaries

HEIGHT, WIDTH = 50_000, 16
TABLE, IDS = struct(HEIGHT, WIDTH), jnp.array([3, 0, 3, 41, -2, 17, 10**6, 8])
ROWS = TABLE.size // 8  # bytes, a 32nd of the table's: plenty for the batch's rows
ADAMW, ADAGRAD = optax.adamw(0.1), optax.adagrad(0.1)


def gradient(table, ids, read=lambda table, ids: table[ids]):
    return jax.grad(lambda table: jnp.sin(read(table, ids) + 1).sum())(table)


def step_of(tx, grad=gradient, finish=lambda table, updates, ids: (table + updates, ())):
    def step(table, state, ids):
        updates, state = update(tx, {"table": grad(table, ids)}, state, {"table": table})
        table, logged = finish(table, updates["table"], ids)
        return table, state, logged

    return step


def arguments_for(tx):
    return TABLE, jax.eval_shape(tx.init, {"table": TABLE}), IDS


def as_matrix(ids, height):
    return sparse.BCOO((jnp.cos(ids), jnp.stack([jnp.arange(8) // 4, ids], 1)), shape=(2, height))


def batched_matrix(ids, height):
    return sparse.BCOO((jnp.cos(ids).reshape(2, 4), ids.reshape(2, 4, 1)), shape=(2, height))


def clipped_one_by_one(table, ids):
    each = jax.vmap(gradient, (None, 0))(table, ids.reshape(4, -1))
    return jnp.tensordot(jnp.minimum(1, 1 / jax.vmap(optax.tree.norm)(each)), each, 1)


READS = {
    "fixed rows": lambda t, i: t[i].sum() * t[5] + t[1:9:4, 1:].sum(),
    "one-hot": lambda t, i: jax.nn.one_hot(i.reshape(2, 4), len(t)) @ t,
    "one-hot by hand": lambda t, i: t.T @ (jnp.arange(len(t))[:, None] == i).astype(t.dtype),
    "one-hot in 16 bits": lambda t, i: jnp.dot(
        jax.nn.one_hot(i, len(t), dtype=jnp.float16), t.astype(jnp.float16)
    ).astype(t.dtype),
    "one-hot from NumPy": lambda t, i: (i[:, None] == np.arange(len(t))).astype(t.dtype) @ t,
    "sparse matrix": lambda t, i: as_matrix(i, len(t)) @ t,
    "batched sparse matrix": lambda t, i: batched_matrix(i, len(t)) @ t,
    "window": lambda t, i: lax.dynamic_slice_in_dim(t, i[6], 3),
    "windows": jax.vmap(lambda t, i: lax.dynamic_slice_in_dim(t, i, 3), (None, 0)),
    "padding row": lambda t, i: t.at[0].set(0)[i],
}
GRADIENTS = {name: lambda t, i, read=read: gradient(t, i, read) for name, read in READS.items()} | {
    "erased": lambda t, i: gradient(t, i).at[0].set(0),
    "mapped": lambda t, i: lax.map(lambda i: gradient(t, i), i.reshape(4, -1)).mean(0),
    "clipped one by one": clipped_one_by_one,
}


def test_a_sparse_matrix_with_narrow_indices():
    matrix = sparse.BCOO((jnp.ones(2), jnp.array([[0, 255], [1, 3]], jnp.uint8)), shape=(2, 256))
    table = normal(0, 256, 2)
    assert_close(tfl.row_sparse(lambda table: matrix @ table)(table), table[jnp.array([255, 3])])


@pytest.mark.parametrize("name", GRADIENTS)
def test_lookups_by_other_names_cost_their_rows(name):
    step, table = step_of(ADAGRAD, GRADIENTS[name]), normal(0, 200, WIDTH)
    arguments = table, ADAGRAD.init({"table": table}), IDS
    wrapped = tfl.row_sparse(step, strict=True)
    tolerance = 2e-3 if "16" in name else 1e-5
    assert_close(jax.jit(wrapped)(*arguments), jax.jit(step)(*arguments), tolerance, tolerance)
    lazy = tfl.row_sparse(step_of(ADAMW, GRADIENTS[name]), lazy=True, strict=True)
    assert temporaries(lazy, *arguments_for(ADAMW), donate=(0, 1)) < ROWS


FINISHES = {
    "update's norm": lambda t, u, i: (t + u, optax.tree.norm(u)),
    "norm of the change": lambda t, u, i: (new := t + u, jnp.linalg.norm(new - t)),
    "renormalised rows": lambda t, u, i: ((new := t + u).at[i].set(jnp.tanh(new[i])), ()),
    "other rows": lambda t, u, i: (t + u + jax.ops.segment_sum(t[i], i // 2, len(t)), ()),
    "padding row": lambda t, u, i: ((t + u).at[0].set(0), ()),
}


@needs_cpu
@pytest.mark.parametrize("name", FINISHES)
def test_what_reads_only_some_rows_keeps_a_lazy_step_sparse(name):
    step = tfl.row_sparse(step_of(ADAMW, finish=FINISHES[name]), lazy=True, strict=True)
    assert temporaries(step, *arguments_for(ADAMW), donate=(0, 1)) < ROWS


MASKS = "masked", "freeze", "selective_transform"
INSIDE_OTHERS = [f"scale_by_{name}" for name in CATALOG]


@needs_cpu
@pytest.mark.parametrize("name", [x for x in CATALOG if x not in (*MASKS, *INSIDE_OTHERS)])
def test_no_optimizer_needs_more_memory_when_wrapped(name):
    step, arguments = step_of(tx := CATALOG[name]()), arguments_for(CATALOG[name]())
    limit = temporaries(step, *arguments, donate=(0, 1)) + 4 * ROWS
    assert temporaries(tfl.row_sparse(step), *arguments, donate=(0, 1)) <= limit
    try:
        assert temporaries(tfl.row_sparse(step, lazy=True), *arguments, donate=(0, 1)) <= limit
    except ValueError as refusal:
        assert "lazy=True" in str(refusal), tx


@pytest.mark.parametrize(
    "step",
    [
        (optax.MultiSteps(optax.sgd(0.1), 2),),
        (optax.adam(0.1), gradient, FINISHES["renormalised rows"]),
    ],
)
def test_a_table_that_stays_dense_gets_the_plain_program(step):
    arguments, step = arguments_for(step[0]), step_of(*step)
    plain, wrapped = (jax.jit(x).lower(*arguments).as_text() for x in (step, tfl.row_sparse(step)))
    assert wrapped == plain


@pytest.mark.parametrize(("tx", "lazy"), [(ADAGRAD, False), (ADAMW, True)])
def test_a_python_loop_makes_a_program_that_is_linear_in_its_steps(tx, lazy):
    def size(steps):
        def run(table, state, ids):
            for offset in range(steps):
                table, state, _ = step_of(tx)(table, state, ids + offset)
            return table, state

        jaxpr = jax.make_jaxpr(tfl.row_sparse(run, lazy=lazy))(*arguments_for(tx))
        return sum(
            x.aval.size
            for eqn in nested_equations(jaxpr)
            for x in eqn.outvars
            if x.aval.size < HEIGHT
        )

    two, four, eight = map(size, (2, 4, 8))
    assert eight - four == pytest.approx(2 * (four - two), 0.05)
