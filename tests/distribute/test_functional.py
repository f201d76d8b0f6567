"""all_reduce and sharded tables give the single-device result, and exchange only rows."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl
from benchmarks.traffic import QUICK_TO_COMPILE, exchanged_bytes
from tensorflow_lite_py import optimizers
from tensorflow_lite_py.distribute import (
    Reduction,
    all_reduce,
    interleave_ids,
    padded_rows,
    shard_table,
)
from tests.recommender_step import make_step, pairwise_loss, random_tables, train, triples
from tests.support import assert_close, is_sparse, numpy_dense

OURS = optax.chain(optimizers.clip_by_global_norm(3.0), optimizers.sparse_adagrad(0.1))
STOCK = optax.chain(optax.clip_by_global_norm(3.0), optax.adagrad(0.1))
ROUTES = {
    "grad": (tfl.value_and_grad, OURS, lambda step: step),
    "rowwise": (
        tfl.value_and_grad,
        optimizers.sparse_adagrad(0.1, rowwise=True),
        lambda step: step,
    ),
    "lazy": (tfl.value_and_grad, optimizers.lazy(optax.adam(0.01)), lambda step: step),
    "row_sparse": (jax.value_and_grad, STOCK, partial(tfl.row_sparse, strict=True)),
}
BATCHES = triples(4, 48, 20) * 19  # few distinct ids, so replicas share them, on every shard


def mesh_of(count, kind=AxisType.Auto):
    return jax.make_mesh((count,), ("i",), (kind,), devices=jax.devices("cpu")[:count])


def loss(params, batch):
    user = tfl.embedding_lookup(params["users"], batch[0], max_norm=1.0)
    items = tfl.embedding_bag(params["items"], batch[1:].T, combiner="mean", padding_id=19)
    return jax.nn.softplus((user * items).sum(-1)).sum()


@pytest.mark.parametrize(
    ("route", "count"),
    [("grad", 1), ("rowwise", 2), ("lazy", 8)],
)
def test_sharded_tables_train_like_whole_ones(route, count):
    (grad, tx, wrap), mesh = ROUTES[route], mesh_of(count)
    step = jax.jit(wrap(make_step(grad, tx, loss)), compiler_options=QUICK_TO_COMPILE)
    whole = random_tables(400)
    sharded = {name: shard_table(table, mesh) for name, table in whole.items()}
    one, many = (whole, tx.init(whole)), (sharded, tx.init(sharded))
    for batch in BATCHES:
        for leaf in jax.tree.leaves(many):
            assert leaf.ndim == 0 or len(leaf.addressable_shards[0].data) == 400 // count
        one = step(*one, batch)[:2]
        many = step(*many, jax.device_put(batch, NamedSharding(mesh, P(None, "i"))))[:2]
    assert_close(many, one, 1e-5, 1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("route", ["grad", "lazy", "row_sparse"])
def test_traffic_and_temporaries_do_not_follow_the_table(route, kind):
    (grad, tx, wrap), mesh = ROUTES[route], mesh_of(4, kind)

    def placed(x, *spec):
        return jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=NamedSharding(mesh, P(*spec[: x.ndim]))
        )

    def compiled(rows):
        params = dict.fromkeys(["users", "items"], jax.ShapeDtypeStruct((rows, 8), jnp.float32))
        state = jax.tree.map(lambda x: placed(x, "i"), (params, jax.eval_shape(tx.init, params)))
        step = jax.jit(wrap(make_step(grad, tx, loss)), donate_argnums=(0, 1))
        return step.lower(*state, placed(BATCHES[0], None, "i")).compile(QUICK_TO_COMPILE)

    small, large = compiled(100_000), compiled(10_000_000)
    assert 0 < exchanged_bytes(small) == exchanged_bytes(large) < 50_000
    assert large.memory_analysis().temp_size_in_bytes < 100_000


@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("reduce_by_hand", [False, True])
def test_mirrored_tables_in_shard_map(count, reduce_by_hand):
    def summed_over_replicas(loss):
        @jax.shard_map(mesh=mesh_of(count), in_specs=(P(), P(None, "i")), out_specs=P())
        def value_and_grad(params, batch):
            if reduce_by_hand:
                params = jax.lax.pcast(params, "i", to="varying")
            value, gradients = tfl.value_and_grad(loss, sparse=True)(params, batch)
            if reduce_by_hand:
                gradients = all_reduce(gradients, Reduction.SUM, "i")
            return all_reduce(value, Reduction.SUM, "i"), gradients

        return value_and_grad

    params = jax.device_get(random_tables(400))
    trained = train(summed_over_replicas, OURS, params, BATCHES)
    assert_close(trained, train(jax.value_and_grad, STOCK, params, BATCHES), 1e-5, 1e-5)
    huge = dict.fromkeys(params, jax.ShapeDtypeStruct((10**7, 8), jnp.float32))
    compiled = jax.jit(summed_over_replicas(pairwise_loss)).lower(huge, BATCHES[0]).compile()
    assert exchanged_bytes(compiled) < 6000


def test_row_sparse_inside_shard_map():
    def total_loss(params, batch):
        return jax.lax.psum(pairwise_loss(params, batch), "i")

    step = tfl.row_sparse(make_step(jax.value_and_grad, STOCK, total_loss), strict=True)
    mapped = jax.shard_map(step, mesh=mesh_of(4), in_specs=(P(), P(), P(None, "i")), out_specs=P())
    params = random_tables(400)
    arguments = jax.device_get((params, STOCK.init(params), BATCHES[0]))
    assert_close(jax.jit(mapped)(*arguments), make_step(jax.value_and_grad, STOCK)(*arguments))


@pytest.mark.parametrize("reduction", Reduction)
def test_all_reduce(reduction):
    values, ids = np.arange(8.0, dtype=np.float32), np.array([1, 1, 2, 4, 0, 1, 2, 2], np.int32)

    @jax.shard_map(mesh=mesh_of(4), in_specs=P("i"), out_specs=P())
    def reduce(values, ids):
        tree = values.astype(jnp.bfloat16), tfl.IndexedSlices(values, ids, (4,)), None
        return all_reduce(tree, reduction, "i")

    combine = {
        "SUM": partial(np.sum, axis=0),
        "MEAN": partial(np.mean, axis=0),
        "FIRST": lambda x: x[0],
    }
    each = (
        values.reshape(4, 2),
        np.stack([numpy_dense(values[i : i + 2], ids[i : i + 2], (4,)) for i in range(0, 8, 2)]),
    )
    result = jax.jit(reduce)(values, ids)
    assert (result[0].dtype, is_sparse(result[1])) == (jnp.bfloat16, True)
    assert_close(result, (*map(combine[reduction.name], each), None))


@pytest.mark.parametrize("count", [1, 8])
def test_metrics_on_many_devices(count):
    metric, rng = tfl.metrics.PrecisionAtK(2), np.random.default_rng(0)
    scores, targets = rng.random((16, 6), np.float32), rng.integers(0, 6, (16, 2), np.int32)
    expected = np.mean(
        [np.isin(np.argsort(-s)[:2], t) for s, t in zip(scores, targets, strict=True)]
    )

    @jax.shard_map(mesh=mesh_of(count), in_specs=P("i"), out_specs=P())
    def count_hits(scores, targets):
        return all_reduce(metric.update(metric.init(), scores, targets), Reduction.SUM, "i")

    assert_close(metric.compute(jax.jit(count_hits)(scores, targets)), expected)
    mesh = mesh_of(count, AxisType.Explicit)
    assert_close(
        metric(shard_table(scores, mesh), shard_table(targets, mesh), exclude=-np.ones(16, int)),
        expected,
    )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_table_is_initialised_shard_by_shard(kind):
    def init(rows):
        return shard_table(lambda: jax.random.normal(key, (rows, 8)), mesh_of(8, kind))

    key = jax.random.key(0)
    assert_close(init(16), jax.random.normal(key, (16, 8)))
    with jax.set_mesh(mesh_of(8, kind)):
        memory = jax.jit(lambda: init(10**7)).lower().compile().memory_analysis()
    assert memory.output_size_in_bytes == 10**7 * 8 * 4 // 8
    assert memory.temp_size_in_bytes < 10**7 * 8 * 4 // 2


@pytest.mark.parametrize("made", [False, True], ids=["array", "function"])
def test_a_table_is_sharded_whole_or_refused(made):
    def sharded(table):
        return np.asarray(shard_table((lambda: table) if made else table, mesh_of(2)))

    assert sharded(np.array([1, 0.1])).tolist() == [1, np.float32(0.1)]
    for table in np.array([1, 2**40 + 5]), np.uint64([1, 2**32]):
        with pytest.raises(ValueError, match="does not fit"):
            sharded(table)
        with jax.enable_x64(True):
            assert sharded(table).tolist() == table.tolist()
    for table in np.array([-1, 2**31 - 1]), np.array([0.5, np.nan]), np.arange(8, dtype=">u4")[::2]:
        np.testing.assert_array_equal(sharded(table), table)
    with pytest.raises(TypeError, match="masked"):
        sharded(np.ma.masked_equal([1, 2], 2))


def test_a_reduction_cuts_no_integer():
    def total(_):
        return tfl.distribute.all_reduce({"id": np.array(2**40 + 5)}, "sum", "i")

    with pytest.raises(ValueError, match=r"tree\['id'\] holds 1099511627781"):
        jax.vmap(total, axis_name="i")(jnp.zeros(2))


def test_bad_arguments():
    assert [padded_rows(rows, mesh_of(4)) for rows in (0, 1, 4, 10)] == [0, 4, 4, 12]
    with pytest.raises(ValueError, match=r"padded_rows\(10, mesh\) = 12"):
        shard_table(np.zeros((10, 2)), mesh_of(4))
    with pytest.raises(TypeError, match=r"Reduction\.SUM"):
        all_reduce(1.0, "total", "i")
    with pytest.raises(TypeError, match=r"mean of tree\['n'\]"):
        all_reduce({"n": 1}, Reduction.MEAN, "i")


@pytest.mark.parametrize("rows", [1, 2, 6, 1000, 46_341, 10**6 + 3])
def test_interleaving_keeps_ids_apart_and_shares_out_the_first(rows):
    moved = np.asarray(interleave_ids(np.arange(-2, rows + 2), rows))
    np.testing.assert_array_equal(np.sort(moved), np.arange(-2, rows + 2))
    assert [*moved[:2], *moved[-2:]] == [-2, -1, rows, rows + 1]
    for shards in (x for x in (3, 8, 64, 1024) if 100 * x <= rows):
        assert np.bincount(moved[2 : 2 + 10 * shards] * shards // rows).max() <= 12


def test_interleaving_is_a_stored_format():
    """By hand: the low bits read backwards, times the size of a block, plus the high bits."""
    assert interleave_ids(np.array([1, 127], np.int8), 1000).tolist() == [32 * 15, 63 * 15 + 1]
    assert interleave_ids([1, 8194], 10**6).tolist() == [4096 * 122, 2048 * 122 + 1]
    assert interleave_ids([2**30 + 1], 2**31 - 2).tolist() == [2**19 * 2047 + 1024]


def test_all_reduce_of_rows_under_vmap():
    def total(i):
        return all_reduce(tfl.IndexedSlices(jnp.ones(1), i[None], (3,)), Reduction.SUM, "v")

    assert jax.vmap(total, axis_name="v")(jnp.array([2, 2])).to_dense().tolist() == [[0, 0, 2]] * 2


def test_a_table_split_by_columns():
    whole, columns = random_tables(400), NamedSharding(mesh_of(4, AxisType.Explicit), P(None, "i"))
    step = jax.jit(tfl.row_sparse(make_step(jax.value_and_grad, STOCK, loss)))
    split = jax.device_put(whole, columns)
    assert_close(
        step(split, STOCK.init(split), BATCHES[0]), step(whole, STOCK.init(whole), BATCHES[0])
    )
