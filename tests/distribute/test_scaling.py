"""Whole programs on both kinds of axes: one device's results, at a cost that stays flat."""

import json
import re
import subprocess
import sys
from functools import cache, partial
from operator import neg
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl
from benchmarks.traffic import PROGRAMS, QUICK_TO_COMPILE, collectives, mesh_of, skews
from tests.support import MIB, assert_close, needs_library, normal

ROWS, WIDTH = 2**14 + 4, 4  # which 8 devices cannot share evenly
BATCHES = skews(ROWS, devices=4, batch=512)
KINDS = AxisType.Explicit, AxisType.Auto
jit = partial(jax.jit, compiler_options=QUICK_TO_COMPILE)


def trained(name, place_table=jnp.asarray, place_ids=jnp.asarray):
    """The compiled step, and the result after each batch."""
    (step, tx), results = PROGRAMS[name], {}
    tables = [place_table(0.3 * normal(seed, ROWS, WIDTH)) for seed in range(2)]
    state = tables, tx.init(tables)
    compiled = jit(step).lower(*state, place_ids(BATCHES["uniform"])).compile()
    for skew, ids in BATCHES.items():
        results[skew] = state = compiled(*state, place_ids(ids))
    return compiled, results


@cache
def on_one_device(name):
    return trained(name)[1]


def putting(mesh, spec):
    return partial(jax.device_put, device=NamedSharding(mesh, spec))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", [x for x in PROGRAMS if x not in ("the main step", "lazy Adam")])
def test_a_program_gives_one_devices_weights_under_any_skew(name, kind):
    split = putting(mesh_of(4, kind), P("i"))
    compiled, results = trained(name, split, split)
    assert_close(results, on_one_device(name), 1e-5, 1e-5)
    assert "all-gather" not in compiled.as_text()


@pytest.mark.parametrize(
    ("shape", "table", "batch"),
    [
        pytest.param((2, 2), P(), P(("data", "model")), id="a whole table"),
        pytest.param((2, 2), P(None, "model"), P("data"), id="split by columns"),
        pytest.param((2, 2), P("model", "data"), P("data"), id="split both ways"),
        pytest.param((2, 2), P("data"), P("model"), id="on the first axis"),
        pytest.param((2, 4), P("model"), P("data"), id="too few rows for all axes"),
        pytest.param((2, 2), P(("model", "data")), P(), id="a whole batch"),
        pytest.param((2, 2), P(), P(), id="nothing split"),
    ],
)
def test_automatic_axes_serve_any_layout_and_move_no_table(shape, table, batch):
    mesh = Mesh(np.reshape(jax.devices("cpu")[: np.prod(shape)], shape), ("data", "model"))
    compiled, results = trained("table[ids]", putting(mesh, table), putting(mesh, batch))
    assert_close(results, on_one_device("table[ids]"), 1e-5, 1e-5)
    for x in jax.tree.leaves(results):
        assert x.sharding.is_equivalent_to(NamedSharding(mesh, table), 2)

    step, tx = PROGRAMS["table[ids]"]
    tall = [jax.ShapeDtypeStruct((ROWS + 2**20, WIDTH), "float32", sharding=x.sharding)] * 2
    state = jax.tree.map(lambda _: tall[0], jax.eval_shape(tx.init, tall))
    taller = jit(step).lower(tall, state, putting(mesh, batch)(BATCHES["Zipf"])).compile()
    assert collectives(taller) == collectives(compiled)
    assert bool(collectives(compiled)) == (table != batch)


@needs_library
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(), (8,), (8, 3), (8, 2, 3)])
def test_a_whole_table_is_read_natively_where_the_ids_are(shape, kind):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu")[:4])
    table, ids = normal(0, 50, WIDTH), np.random.default_rng(0).integers(0, 50, shape)
    whole, split = putting(mesh, P()), putting(mesh, P("data"))
    given = whole(table), (split if shape else whole)(ids), split(np.ones(6))

    def read(table, ids, other):
        bags = tfl.embedding_bag(table, ids, combiner="sum") if len(shape) > 1 else None
        return tfl.embedding_lookup(table, ids), bags, 2 * other

    compiled, rows = jit(read).lower(*given).compile(), np.asarray(table)[ids]
    assert_close(compiled(*given)[:2], (rows, rows.sum(-2) if len(shape) > 1 else None))
    assert not collectives(compiled)
    assert not shape or " gather(" not in compiled.as_text()


ON_64_DEVICES = """
import json, jax
jax.config.update("jax_num_cpu_devices", 64)
from benchmarks.traffic import *

steps = [lowered({name!r}, 10**9, mesh_of(count, {kind})) for count in (4, 64)]
print(json.dumps([exchanged_bytes(step.compile(QUICK_TO_COMPILE)) for step in steps]))
"""


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["the main step", "table[ids]", "lazy Adam", "jagged bags"])
def test_a_device_of_64_exchanges_little_more_than_one_of_4(name, kind):
    command = [sys.executable, "-c", ON_64_DEVICES.format(name=name, kind=kind)]
    few, many = json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))
    assert 0 < many <= 1.5 * few
    assert many <= 32 * MIB or name == "jagged bags"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("combiner", ["sqrtn", "max"])
def test_jagged_bags_and_their_gradients(combiner, kind):
    def loss(table, weights, ids, segments):
        weights = None if combiner == "max" else weights
        bags = tfl.embedding_bag(
            table, ids, weights, combiner=combiner, segment_ids=segments, num_segments=8
        )
        return jnp.sin(bags).sum(), bags

    rng, function = np.random.default_rng(0), jit(jax.grad(loss, (0, 1), has_aux=True))
    given = normal(0, 64, 2), normal(1, 32), rng.integers(0, 64, 32), rng.integers(-1, 10, 32)
    split = list(map(putting(mesh_of(4, kind), P("i")), given))
    compiled = function.lower(*split).compile()
    assert_close(compiled(*split), function(*given), 1e-5, 1e-5)
    assert not gathers_rows(compiled)


def gathers_rows(compiled):
    return re.search(r"f32\[\d+,2\]\S* all-gather", compiled.as_text())


def sine(table, ids):
    return jnp.sin(tfl.embedding_lookup(table, ids)).sum()


@pytest.mark.parametrize("kind", KINDS)
def test_a_sum_of_split_gradients_stays_split(kind):
    def step(grad, table, ids):
        total = grad(sine)(table, ids) - 2 * grad(sine)(table, ids[:, 0] // 2)
        return table + total, total

    given = normal(0, ROWS, 2), BATCHES["Zipf"][:12]
    split = list(map(putting(mesh_of(2, kind), P("i")), given))
    table, total = jit(partial(step, tfl.grad))(*split)
    assert_close((table, total.to_dense()), jit(partial(step, jax.grad))(*given), 1e-5, 1e-5)
    assert total.indices.tolist() == [*given[1].ravel(), *given[1][:, 0] // 2]
    assert not gathers_rows(jit(lambda *x: step(tfl.grad, *x)[0]).lower(*split).compile())


def summed_in_a_carry(table, ids, split):
    def add(total, ids):
        return total + tfl.grad(sine)(table, ids), None

    return table + jax.lax.scan(add, jnp.zeros_like(table), ids.T)[0]


def scaled_then_written(table, ids, split):
    return table + jnp.tanh(jax.grad(sine)(table, ids)).at[ids].add(1, out_sharding=split)


def written_then_read(table, ids, split):
    table -= jax.grad(sine)(table, ids)
    return table, table.at[ids[:, 0]].get(out_sharding=split)


@pytest.mark.parametrize("step", [summed_in_a_carry, scaled_then_written, written_then_read])
def test_rows_stay_sparse_through_an_out_sharding(step):
    mesh, given = mesh_of(2, AxisType.Explicit), (normal(0, ROWS, 2), BATCHES["Zipf"][:8])
    split = list(map(putting(mesh, P("i")), given))
    sparse = tfl.row_sparse(partial(step, split=split[0].sharding), strict=True)
    compiled = jit(sparse, donate_argnums=0).lower(*split).compile()
    assert_close(compiled(*split), jit(partial(step, split=None))(*given), 1e-5, 1e-5)
    assert compiled.memory_analysis().temp_size_in_bytes < ROWS * 2 * 4 / 4


@pytest.mark.parametrize("table_split", [P(), P("model")])
def test_vmap_over_an_explicitly_split_batch(table_split):
    def step(grad, tx, table, ids):
        return optax.apply_updates(table, tx.update(grad(sine)(table, ids), tx.init(table))[0])

    def each(*parts):
        return jit(jax.vmap(partial(step, *parts), (None, 0)))

    mesh = Mesh(
        np.reshape(jax.devices("cpu")[:4], (2, 2)), ("data", "model"), (AxisType.Explicit,) * 2
    )
    table, ids = normal(0, 64, 2), np.array([[63, 1, 1], [0, 63, 32]])
    split = putting(mesh, table_split)(table), putting(mesh, P("data"))(ids)
    actual = each(tfl.grad, tfl.optimizers.sparse_adagrad(0.1))(*split)
    assert_close(actual, each(jax.grad, optax.adagrad(0.1))(table, ids), 1e-5, 1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_of_a_scan_keeps_the_order_of_one_device(kind):
    def loss(table, batches):
        def one(ids):
            first, second = (tfl.embedding_lookup(table, x) for x in (ids[:, 0], ids.T))
            return jnp.sin(first * second).sum()

        return jax.lax.map(one, batches).sum()

    mesh, gradient = mesh_of(2, kind), jit(tfl.grad(loss))
    table, batches = normal(0, ROWS, 2), BATCHES["Zipf"][:8].reshape(2, 4, 3)
    split = gradient(putting(mesh, P("i"))(table), putting(mesh, P(None, "i"))(batches))
    whole = gradient(table, batches)
    assert_close((split.indices, split.values), (whole.indices, whole.values))


@pytest.mark.parametrize("kind", KINDS)
def test_a_gradient_that_left_a_jit_split_serves_in_a_cond(kind):
    def loss(table, ids):
        return jnp.sin(
            tfl.embedding_lookup(table, ids[:, 0]) * tfl.embedding_lookup(table, ids.T)
        ).sum()

    def update(table, gradient):
        for change in partial(tfl.clip_by_norm, clip_norm=1.0), tfl.IndexedSlices.coalesce, neg:
            gradient = jax.lax.cond(table.sum() < np.inf, change, lambda x: x, gradient)
        return optax.apply_updates(table, tx.update(gradient, tx.init(table))[0])

    def results(table, ids):
        gradient = jit(tfl.grad(loss))(table, ids)
        return gradient.indices, gradient.values, jit(update)(table, gradient)

    tx = optax.apply_if_finite(tfl.optimizers.sparse_adagrad(0.1), 1)
    given = normal(0, ROWS, 2), BATCHES["Zipf"][:16]
    assert_close(results(*map(putting(mesh_of(2, kind), P("i")), given)), results(*given))


@pytest.mark.parametrize("kind", KINDS)
def test_a_loss_may_keep_a_key_that_it_split(kind):
    def step(grad, table, ids, key):
        def loss(table):
            nonlocal key
            key, own = jax.random.split(key)
            return tfl.embedding_lookup(table, ids).sum() * jax.random.normal(own)

        return table + grad(loss)(table), jax.random.key_data(key)

    given, key = (normal(0, 64, 2), np.array([63, 1])), jax.random.key(0)
    split = map(putting(mesh_of(2, kind), P("i")), given)
    assert_close(jit(partial(step, tfl.grad))(*split, key), step(jax.grad, *given, key))


def assert_exchanges_rows(compiled):
    assert "all-to-all" in compiled.as_text()
    assert max(collectives(compiled)) < ROWS * WIDTH  # the bytes of a quarter of the table


def test_flax_with_partitioning():
    start = nn.with_partitioning(nn.initializers.normal(1.0), ("model", None))
    model = nn.Sequential([nn.Embed(ROWS, WIDTH, embedding_init=start), nn.Dense(1)])
    tx, ids = optax.adagrad(0.1), BATCHES["Zipf"][:64]

    def init():
        params = model.init(jax.random.key(0), ids)
        return params, tx.init(params)

    def step(params, state, ids):
        gradients = jax.grad(lambda params: jnp.sin(model.apply(params, ids)).sum())(params)
        updates, state = tx.update(gradients, state)
        return optax.apply_updates(params, updates), state

    expected = jit(step)(*init(), ids)
    mesh = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("data", "model"))
    with jax.set_mesh(mesh):
        state = jax.jit(init, out_shardings=nn.get_sharding(jax.eval_shape(init), mesh))()
        arguments = *state, jax.device_put(ids, P("data"))
        compiled = jit(tfl.row_sparse(step, strict=True)).lower(*arguments).compile()
        actual = compiled(*arguments)
    assert_close(jax.tree.leaves(actual), jax.tree.leaves(expected))
    assert_exchanges_rows(compiled)


def test_keras_model_parallel():
    ids, targets = BATCHES["Zipf"][:64, 0], normal(0, 64)

    def fitted(wrap):
        keras.utils.set_random_seed(0)
        items = keras.layers.Embedding(ROWS, WIDTH, name="items")
        model = keras.Sequential([keras.Input((), dtype="int32"), items, keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adagrad(0.1), "mse")
        model.train_step = wrap(model.train_step)
        model.fit(ids, targets, batch_size=32, shuffle=False, verbose=0)
        return model

    expected = fitted(lambda step: step).get_weights()
    mesh = keras.distribution.DeviceMesh((2, 2), ("batch", "model"), jax.devices("cpu")[:4])
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*items/embeddings"] = "model", None
    with keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
        model = fitted(partial(tfl.row_sparse, strict=True))
        assert model.weights[0].value.sharding.spec[0] == "model"
        lists = model.trainable_variables, model.non_trainable_variables
        lists += model.optimizer.variables, model.metrics_variables
        state = tuple([x.value for x in own] for own in lists)
        batch = putting(mesh.backend_mesh, P("batch"))((ids, targets))
        assert_exchanges_rows(jit(model.train_step).lower(state, batch).compile())
    assert_close(model.get_weights(), expected)


def test_vmap_of_a_clip_over_an_explicitly_split_batch():
    rows = putting(mesh_of(2, AxisType.Explicit), P("i"))(np.float32([[6, 8], [0, 1]]))
    clipped, _ = jit(jax.vmap(partial(tfl.clip_by_global_norm, clip_norm=5.0)))(rows)
    assert_close(clipped, np.float32([[3, 4], [0, 1]]))
