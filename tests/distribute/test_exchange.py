"""On a mesh, rows go only to the devices that need them, and skew changes no result."""

import pickle
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl
from benchmarks.traffic import QUICK_TO_COMPILE, collectives, row_exchanges
from tensorflow_lite_py import optimizers
from tests.distribute.two_processes import run_in_two_processes
from tests.recommender_step import make_step
from tests.support import assert_close, normal

ROWS, TAGS, BATCH, PADDING = 2**16, 30, 1024, -1
PARAMS = {
    "users": 0.3 * normal(0, ROWS, 4),
    "items": 0.3 * normal(1, ROWS, 4),
    "bias": 0.3 * normal(2, ROWS),
    "tags": 0.3 * normal(3, TAGS, 4),  # which stays whole on every device
}
STOCK = optax.chain(optax.clip_by_global_norm(3.0), optax.adagrad(0.1))
OURS = optax.chain(optimizers.clip_by_global_norm(3.0), optimizers.sparse_adagrad(0.1))
MOMENTUM = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.01, 0.9))
ROUTES = {
    "grad": (tfl.value_and_grad, OURS, lambda step: step),
    "rowwise": (tfl.value_and_grad, optimizers.sparse_adagrad(0.1, rowwise=True), lambda x: x),
    "sparse": (tfl.value_and_grad, optimizers.sparse(STOCK), lambda step: step),
    "lazy": (tfl.value_and_grad, optimizers.lazy(optax.lamb(0.01, eps=1e-3)), lambda step: step),
    "row_sparse": (jax.value_and_grad, STOCK, partial(tfl.row_sparse, strict=True)),
    "lazy=True": (jax.value_and_grad, MOMENTUM, partial(tfl.row_sparse, lazy=True, strict=True)),
}


def batches():
    rng, shape = np.random.default_rng(0), (3, BATCH)
    uniform = rng.integers(0, ROWS, shape)
    return {
        "uniform": uniform,
        "Zipf": rng.zipf(1.1, shape) % ROWS * 7919 % ROWS,
        "one row": np.where(np.indices(shape)[1] % 32, PADDING, ROWS - 1),
        "one shard": rng.integers(0, 1500, shape),
        "one table on one shard": np.concatenate([uniform[:1] % 3000, uniform[1:]]),
        "a device with only padding": np.where(np.arange(BATCH) < BATCH // 2, PADDING, uniform),
    }


BATCHES = {name: ids.astype(np.int32) for name, ids in batches().items()}


def loss(params, batch):
    look_up = partial(tfl.embedding_lookup, padding_id=PADDING)
    user = look_up(params["users"], batch[0]) + look_up(params["tags"], batch[0] % TAGS)
    pair, weights = look_up(params["items"], batch[1:]), jnp.cos(batch.T.astype(float))
    bag = tfl.embedding_bag(params["items"], batch.T, weights, padding_id=PADDING)
    shared = look_up(params["items"], jnp.array([3, ROWS - 1, 3])).sum(0)
    scores = (user * (pair[1] - pair[0] + bag + shared)).sum(-1)
    return jax.nn.softplus(scores + look_up(params["bias"], batch[1])).sum() / 32


def mesh_of(*shape, kind=AxisType.Explicit):
    names = ("data", "rows")[-len(shape) :]
    devices = jax.devices("cpu")[: np.prod(shape)]
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=devices)


def put(x, mesh, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def placed(params, mesh, axes):
    return {k: put(x, mesh) if k == "tags" else put(x, mesh, axes) for k, x in params.items()}


def trained(route, params, place=lambda ids: ids):
    """The result after each batch."""
    grad, tx, wrap = ROUTES[route]
    step = jax.jit(wrap(make_step(grad, tx, loss)), compiler_options=QUICK_TO_COMPILE)
    state, results = tx.init(params), {}
    for name, ids in BATCHES.items():
        results[name] = params, state, _ = step(params, state, place(ids))
    return results


@cache
def on_one_device(route):
    return trained(route, PARAMS)


@pytest.mark.parametrize(
    ("route", "kind", "shape", "table_axes", "batch_axes"),
    [
        *((route, "Explicit", (4,), "rows", "rows") for route in ("rowwise", "sparse", "lazy")),
        *(("grad", "Explicit", (count,), "rows", "rows") for count in (1, 8)),
        ("row_sparse", "Explicit", (2, 4), ("data", "rows"), "data"),
        ("grad", "Explicit", (2, 2), "rows", "data"),
        ("lazy", "Auto", (4,), "rows", "rows"),
        ("row_sparse", "Auto", (2, 4), "rows", "data"),
        ("grad", "Auto", (2,), "rows", "rows"),
        ("row_sparse", "Auto", (1, 2), "rows", "rows"),
        ("lazy", "Auto", (2,), None, "rows"),
        ("rowwise", "Explicit", (2,), "rows", "rows"),
    ],
)
def test_any_skew_gives_one_devices_weights(route, kind, shape, table_axes, batch_axes):
    mesh = mesh_of(*shape, kind=AxisType[kind])
    params = placed(PARAMS, mesh, table_axes)
    results = trained(route, params, lambda ids: put(ids, mesh, None, batch_axes))
    assert_close(results, on_one_device(route), 1e-5, 1e-5)
    for name, table in results["uniform"][0].items():
        assert table.sharding.is_equivalent_to(params[name].sharding, table.ndim)


IN_PROCESSES = """
import pickle
from jax.experimental.multihost_utils import process_allgather
from tests.distribute.test_exchange import *

mesh = mesh_of(2)
params = placed(jax.device_get(PARAMS), mesh, "rows")
for route in {routes}:
    results = trained(route, params, lambda ids: put(ids, mesh, None, "rows"))
    with open(f"{{route}}.{{rank}}", "wb") as file:
        pickle.dump(process_allgather(results, tiled=True), file)

import os
if os.path.exists("/proc/self/wchan"):
    policies = [os.sched_getscheduler(int(thread)) for thread in os.listdir("/proc/self/task")]
    assert os.SCHED_BATCH in policies and os.sched_getscheduler(0) == os.SCHED_OTHER
"""


def test_two_processes_give_one_devices_weights(tmp_path):
    routes = ["grad", "lazy=True"]
    run_in_two_processes(IN_PROCESSES.format(routes=routes), tmp_path, devices_each=1)
    for route in routes:
        results = pickle.loads((tmp_path / f"{route}.1").read_bytes())
        assert_close(results, on_one_device(route), 1e-5, 1e-5)


def test_only_skew_takes_more_rounds():
    batches = [BATCHES[name].T % ROWS for name in ("uniform", "Zipf", "one row", "one shard")]
    batches.append(tfl.distribute.interleave_ids(batches[-1], ROWS))
    *even, skewed, interleaved = row_exchanges(ROWS, mesh_of(4), batches)
    assert even == [2, 2, 2] and skewed > 2 and interleaved == 2  # to read, and to update


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_pair_takes_no_rounds_and_stores_no_sums(kind):
    def bags(table, ids):
        return jnp.sin(tfl.embedding_bag(table, ids)).sum()

    mesh, tx, rng = mesh_of(2, kind=kind), optax.adagrad(0.1), np.random.default_rng(0)
    table, ids = normal(0, ROWS, 64), rng.integers(0, ROWS, (256, 32), np.int32)
    step, split = make_step(jax.value_and_grad, tx, bags), put(table, mesh, "rows")
    arguments = split, tx.init(split), put(ids, mesh, "rows")
    compiled = jax.jit(tfl.row_sparse(step), donate_argnums=(0, 1)).lower(*arguments).compile()
    assert " while(" not in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < ids.size * 64 * 4 / 2
    assert_close(compiled(*arguments), step(table, tx.init(table), ids), 1e-4, 1e-4)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_values_and_indices_are_whole_and_in_the_order_of_one_device(kind):
    def read(params, batch):
        gradients = tfl.grad(loss)(params, batch)
        items = gradients["items"]
        updates = OURS.update(gradients, OURS.init(params))[0]
        by_hand = jnp.zeros((ROWS, 4)).at[items.indices].add(items.values)
        clipped = tfl.clip_by_global_norm(gradients, 1.0)
        return gradients, items.coalesce(), items.values[5], by_hand, updates, clipped

    def leaves(*arguments):
        return jax.tree.leaves(jax.jit(read, compiler_options=QUICK_TO_COMPILE)(*arguments))

    mesh, ids = mesh_of(4, kind=kind), BATCHES["Zipf"]
    split = leaves(placed(PARAMS, mesh, "rows"), put(ids, mesh, None, "rows"))
    assert_close(split, leaves(PARAMS, ids), 1e-5, 1e-5)


def small_loss(table, ids):
    return jnp.sin(tfl.embedding_lookup(table, ids)).sum()


def lazily(update, gradient, table):
    return optimizers.lazy(optax.stateless(update)).update(gradient, optax.EmptyState(), table)[0]


USES = {
    "whole results": lambda g, table, ids: (g.to_dense(), jnp.ones(g.shape) + g),
    "only its norm": lambda g, table, ids: tfl.global_norm(g),
    "a second gradient": lambda g, table, ids: tfl.grad(
        lambda x: small_loss(x - tfl.grad(small_loss)(x, ids), ids)
    )(table),
    "vmap": lambda g, table, ids: jax.vmap(lambda c: table + tfl.clip_by_norm(g * c, 1.0))(
        jnp.array([0.01, 1e30])
    ),
    "vdot": lambda g, table, ids: lazily(lambda x, _: x / jnp.vdot(x, x), g, table),
}


@pytest.mark.parametrize("use", USES)
def test_a_split_gradient_serves_as_any_other(use):
    @jax.jit
    def run(table, ids):
        return USES[use](tfl.grad(small_loss)(table, ids), table, ids)

    mesh, table, ids = mesh_of(2), normal(0, 1024, 2), np.array([1023, 3, 3, 600])
    assert_close(run(put(table, mesh, "rows"), put(ids, mesh, "rows")), run(table, ids))


def test_a_lookup_exports_for_any_batch():
    mesh, table, ids = mesh_of(2), normal(0, 1024, 2), np.array([1023, 3, 3, 600], np.int32)
    arguments = put(table, mesh, "rows"), put(ids, mesh, "rows")
    any_ids = jax.ShapeDtypeStruct(
        jax.export.symbolic_shape("2*b"), jnp.int32, sharding=arguments[1].sharding
    )
    exported = jax.export.export(jax.jit(tfl.embedding_lookup))(arguments[0], any_ids)
    assert_close(exported.call(*arguments), np.asarray(table)[ids])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int32])
def test_lookups_read_what_one_device_reads(dtype):
    def read(table, ids):
        rows = tfl.embedding_lookup(table, ids, padding_id=PADDING)
        return rows, tfl.embedding_lookup(table, ids.T[None])

    mesh, table = mesh_of(2, 4), (9 * normal(0, 64, 2, 3)).astype(dtype)
    ids = np.array([[0, 63, 63, PADDING, 64, 65], [-2, 2**31 - 1, 8, 7, 7, 7]], np.int32)
    rows = jax.jit(read)(tfl.distribute.shard_table(table, mesh), put(ids, mesh, "data"))
    jax.tree.map(
        np.testing.assert_array_equal,
        *jax.tree.map(lambda x: np.array(x, float), (rows, jax.jit(read)(table, ids))),
    )
    assert rows[0].sharding.spec[0] == "data"


@pytest.mark.parametrize("route", ["grad", "row_sparse"])
def test_tables_share_their_exchanges(route):
    def compiled(count):
        def many_tables(tables, ids):
            return jnp.sin(sum(map(tfl.embedding_lookup, tables, ids))).sum()

        def only_state(*arguments):  # apply_updates has an idle loop for each table
            params, state, _ = make_step(grad, tx, many_tables)(*arguments)
            return state if route == "grad" else (params, state)

        tables = [tfl.distribute.shard_table(PARAMS["users"], mesh)] * count
        ids = [put(BATCHES["uniform"][0], mesh, "rows")] * count
        return (
            jax.jit(wrap(only_state)).lower(tables, tx.init(tables), ids).compile(QUICK_TO_COMPILE)
        )

    (grad, tx, wrap), mesh = ROUTES[route], mesh_of(4)
    assert len(collectives(compiled(3))) == len(collectives(compiled(1)))
