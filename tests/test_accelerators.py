"""Every public op lowers for GPUs and TPUs, with no call back to the host."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest

import tensorflow_lite_py as tfl
from tensorflow_lite_py import metrics, optimizers
from tests.recommender_step import make_step
from tests.support import assert_close, densify, integers, normal, struct

PLATFORMS = "cpu", "cuda", "tpu"
TABLE, ROWS, IDS = struct(10**5, 8), struct(512, 8), struct(512, dtype=jnp.int32)


def slices(rows, ids):
    return tfl.IndexedSlices(rows, ids, TABLE.shape)


def with_gradient(op):
    return jax.value_and_grad(lambda x, *rest: op(x, *rest).sum())


def pooled(pool):
    return with_gradient(
        lambda x: pool(x.reshape(2, 16, 16, 8), 1.44, key=jax.random.key(0)).output
    )


def trained(grad, tx, wrap=lambda step: step, dtype=jnp.float32):
    def step(table, rows, ids):
        params = dict.fromkeys(["users", "items"], table.astype(dtype))
        return wrap(make_step(grad, tx))(params, tx.init(params), (ids, ids + 1, ids + 2))

    return step


def measured(metric):
    return lambda t, r, i: metric(i.reshape(8, 64), i.reshape(8, 64) + 1, r[:8, 0])


def replicas_sum(t, r, i):
    mesh = jax.sharding.AbstractMesh((2,), ("i",), (jax.sharding.AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())
    def total(r, i):
        return tfl.distribute.all_reduce((r, slices(r, i)), tfl.distribute.Reduction.SUM, "i")

    return total(r, i)


def updated(tx, copies=1):
    return lambda t, r, i: tx.update(slices(r.repeat(copies, 0), i.repeat(copies)), tx.init(t))


CLIPPED = optax.chain(optimizers.clip_by_global_norm(1.0), optimizers.sparse_adagrad(0.1))
STOCK = optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(0.1))
OPS = {
    "coalesce": lambda t, r, i: t + slices(r, i).coalesce(),
    "embedding_lookup": lambda t, r, i: with_gradient(
        lambda t: tfl.embedding_lookup(t, i, max_norm=1)
    )(t),
    "embedding_bag": lambda t, r, i: with_gradient(
        lambda t: tfl.embedding_bag(t, i[None], padding_id=0)
    )(t),
    "clip_by_value": lambda t, r, i: with_gradient(tfl.clip_by_value)(r, -1, 1),
    "clip_by_value_gradient": lambda t, r, i: tfl.clip_by_value_gradient(t, -1, 1, slices(r, i)),
    "clip_by_norm": lambda t, r, i: with_gradient(tfl.clip_by_norm)(r, 1.0),
    "clip_by_average_norm": lambda t, r, i: tfl.clip_by_average_norm(slices(r, i), 1),
    "global_norm": lambda t, r, i: tfl.global_norm([t, slices(r, i)]),
    "fractional_avg_pool": lambda t, r, i: pooled(tfl.fractional_avg_pool)(r),
    "fractional_max_pool": lambda t, r, i: pooled(tfl.fractional_max_pool)(r),
    "sparse_apply_adagrad": lambda t, r, i: tfl.sparse_apply_adagrad(t, t, 0.1, r, i),
    "a large batch's Adagrad": updated(optimizers.sparse_adagrad(0.1), copies=20),
    "row-wise Adagrad": updated(optimizers.sparse_adagrad(0.1, rowwise=True)),
    "the clips as transforms": updated(
        optax.chain(
            optimizers.clip_by_value(-1, 1),
            optimizers.clip_by_norm(1),
            optimizers.clip_by_average_norm(1),
        )
    ),
    "a sampled loss": lambda t, r, i: with_gradient(
        lambda t: tfl.losses.nce_loss(
            t, None, i, r, tfl.sampling.log_uniform(jax.random.key(0), i, 2, len(t))
        )
    )(t),
    "all_reduce": replicas_sum,
    "GroupedPrecision": measured(metrics.GroupedPrecision()),
    "GroupedRecall": measured(metrics.GroupedRecall()),
    "top_k": lambda t, r, i: tfl.top_k(r, t, 10, exclude=i),
    "quantized": lambda t, r, i: tfl.top_k(
        tfl.embedding_lookup(q := tfl.quantize_table(t, 4), i), q, 3, allowed=t[:, 0] > 0
    ),
    "NDCG": measured(metrics.NDCG()),
    "AUC": lambda t, r, i: metrics.AUC()(r[:, 0], i),
    "PrecisionAtK": lambda t, r, i: metrics.PrecisionAtK(3)(r, i, exclude=i),
    "RecallAtK": lambda t, r, i: metrics.RecallAtK(3)(r, i),
    "the main step": trained(tfl.value_and_grad, CLIPPED),
    "the main step in bfloat16": trained(tfl.value_and_grad, CLIPPED, dtype=jnp.bfloat16),
    "row_sparse": trained(jax.value_and_grad, STOCK, tfl.row_sparse),
    "sparse": trained(tfl.value_and_grad, optimizers.sparse(STOCK)),
    "lazy": trained(tfl.value_and_grad, optimizers.lazy(optax.adam(0.1))),
}


def host_calls(function, *platforms):
    exported = jax.export.export(jax.jit(function), platforms=platforms)(TABLE, ROWS, IDS)
    return re.findall(
        r"@\w*callback|stablehlo\.(?:send|recv|infeed|outfeed)", exported.mlir_module()
    )


@pytest.mark.parametrize("name", OPS)
def test_lowers_for_all_platforms_at_once_with_no_host_callback(name):
    assert host_calls(lambda *arrays: densify(OPS[name](*arrays)), *PLATFORMS) == []


@pytest.mark.parametrize("name", ["embedding_lookup", "embedding_bag", "row_sparse", "lazy"])
def test_an_export_for_all_platforms_runs_on_this_one(name):
    arrays = normal(0, *TABLE.shape), normal(1, *ROWS.shape), integers(2, 99, *IDS.shape)
    function = jax.jit(lambda *arrays: jax.tree.leaves(OPS[name](*arrays)))
    exported = jax.export.export(function, platforms=PLATFORMS)(*arrays)
    with jax.disable_jit():
        expected = function(*arrays)
    assert_close(exported.call(*arrays), expected, rtol=1e-4, atol=1e-4)


def test_a_host_callback_would_be_noticed():
    with pytest.raises((ValueError, NotImplementedError), match=r"callback|lowering platform"):
        host_calls(lambda t, r, i: jax.pure_callback(abs, ROWS, r), "cuda")
