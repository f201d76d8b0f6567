"""Each trick that is played on XLA, and the cost of going without it."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest

import tensorflow_lite_py as tfl
from tensorflow_lite_py import kernels
from tests.recommender_step import make_step
from tests.support import needs_cpu, struct, temporaries

HEIGHT = 10**5
OLD_XLA = jax.__version_info__ < (0, 12) and jax.default_backend() == "cpu"


def step_temporaries(loss, ids, dtype="float32", tx=None, wrap=False):
    """As a share of the table."""
    table, tx = struct(HEIGHT, 16, dtype=dtype), tx or tfl.optimizers.sparse_adagrad(0.1)
    step = make_step(jax.value_and_grad if wrap else tfl.value_and_grad, tx, loss)
    arguments = table, jax.eval_shape(tx.init, table), struct(ids, dtype=jnp.int32)
    found = temporaries(tfl.row_sparse(step) if wrap else step, *arguments, donate=(0, 1))
    return found / (table.size * table.dtype.itemsize)


@pytest.mark.parametrize("wrap", [False, True])
def test_a_write_waits_for_a_read_that_it_does_not_need(either_form, wrap):
    def linear(table, ids):
        return tfl.embedding_lookup(table, ids).sum()

    assert step_temporaries(linear, 64, tx=optax.adagrad(0.1) if wrap else None, wrap=wrap) < 0.1


@pytest.mark.parametrize(("wrap", "most"), [(True, 0.75), (False, 3.5)])
def test_long_bags_hold_few_rows_for_each_slot(without_library, wrap, most):
    def loss(table, ids):
        return jnp.sin(tfl.embedding_bag(table, ids)).sum()

    table, ids = struct(10**6, 64), struct(4096, 20, dtype=jnp.int32)
    tx = optax.adagrad(0.1) if wrap else tfl.optimizers.lazy(optax.adamw(0.1))
    step = make_step(jax.value_and_grad if wrap else tfl.value_and_grad, tx, loss)
    step, state = tfl.row_sparse(step) if wrap else step, jax.eval_shape(tx.init, table)
    assert temporaries(step, table, state, ids, donate=(0, 1)) < most * ids.size * 64 * 4


def test_one_id_is_written_in_place(without_library):
    def loss(table, ids):
        return jnp.sin(tfl.embedding_lookup(table, ids)).sum()

    for tx in tfl.optimizers.sparse_adagrad(0.1), tfl.optimizers.lazy(optax.adam(0.1)):
        assert step_temporaries(loss, 1, tx=tx) < 0.1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_step_costs_rows_in_every_dtype_or_explain_says_otherwise(either_form, dtype):
    def loss(table, ids):
        return jnp.sin(table[ids]).sum()

    passes_over_table = OLD_XLA and dtype == "bfloat16" and not either_form
    assert (step_temporaries(loss, 1000, dtype) > 0.5) == passes_over_table
    table, tx = struct(HEIGHT, 16, dtype=dtype), optax.sgd(0.1)
    step = make_step(jax.value_and_grad, tx, loss)
    report = tfl.explain(step, table, jax.eval_shape(tx.init, table), struct(9, dtype=jnp.int32))
    assert report.tables[0].sparse and report.tables[0].slow_writes == passes_over_table
    assert ("passes over the whole table" in str(report)) == passes_over_table


@needs_cpu
def test_a_bfloat16_table_is_never_widened_or_looped_over(without_library):
    table, rows = struct(HEIGHT, 16, dtype="bfloat16"), struct(1000, 16)
    arguments = table, struct(1000, dtype=jnp.int32), rows
    program = jax.jit(lambda *x: kernels.add_rows(*x)).lower(*arguments).compile().as_text()
    assert f"= f32[{HEIGHT},16]" not in program.partition("\nENTRY")[2]
    assert " while(" not in program


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_an_accelerator_never_writes_one_row_twice(platform):
    def add(table, values, ids):
        return table + tfl.IndexedSlices(values, ids, table.shape)

    arguments = struct(HEIGHT, 16), struct(1000, 16), struct(1000, dtype=jnp.int32)
    module = jax.export.export(jax.jit(add), platforms=[platform])(*arguments).mlir_module()
    scatters = re.findall(
        r'"stablehlo.scatter".*?unique_indices = (\w+).*?\n *\}\) : .*?-> (\S+)', module, re.DOTALL
    )
    assert [unique for unique, result in scatters if "x16xf32" in result] == ["true", "true"]


@needs_cpu
def test_a_norm_reads_arrays_of_one_shape_in_one_kernel_of_xlas_own():
    program = jax.jit(tfl.global_norm).lower([struct(256, 256)] * 16).compile().as_text()
    fusions = re.findall(r"fusion\((.*?)\), kind=(\w+)", program.partition("\nENTRY")[2])
    assert [kind for operands, kind in fusions if operands.count("%tree") == 16] == ["kLoop"]
