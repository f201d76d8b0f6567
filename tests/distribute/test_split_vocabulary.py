"""A vocabulary that is split over devices gives each key the row that one device gives it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import tensorflow_lite_py as tfl
from benchmarks import vocabulary_traffic
from benchmarks.traffic import exchanged_bytes, mesh_of
from tests.distribute.two_processes import run_in_two_processes
from tests.support import MIB, assert_close, normal
from tests.test_stored_state import unpickled

KINDS = AxisType.Explicit, AxisType.Auto


def put(x, mesh, *spec):
    return jax.device_put(x, NamedSharding(mesh, jax.P(*spec)))


def split_state(state, mesh, axes):
    return jax.tree.map(lambda x: put(x, mesh, *[None, axes][2 - x.ndim :]), state)


def batches(rows, devices, count):
    """Uniform, Zipf, a single key, none, and keys whose first homes are all on one device."""
    rng, many = np.random.default_rng(0), np.arange(40 * count)
    homes = np.asarray(tfl.hash_ids(tfl.id_keys(many), rows, seed=0x766F6361))
    on_one_shard = many[homes >= rows - rows // devices]
    for _ in range(2):
        yield from (rng.integers(-1, 4 * rows, count), rng.zipf(1.2, count), np.full(count, 7))
        yield from (np.full(count, -1), rng.choice(on_one_shard, count))


@pytest.mark.parametrize(
    ("kind", "devices", "rows", "min_count", "shape"),
    [
        (AxisType.Explicit, 4, 300, 2, (256,)),  # buckets straddle the devices
        (AxisType.Auto, 2, 256, 1, (3, 64)),
        (AxisType.Auto, 4, 44, 1, (21,)),  # a bucket spans three, and the batch does not divide
    ],
)
def test_a_step_equals_one_devices_under_any_skew(kind, devices, rows, min_count, shape):
    vocabulary, mesh = tfl.Vocabulary(rows, min_count=min_count), mesh_of(devices, kind)
    step = jax.jit(partial(vocabulary_traffic.admit, vocabulary))
    whole = vocabulary.init(), vocabulary_traffic.start(rows, jax.random.key(0))
    split = vocabulary.init(mesh), jax.tree.map(lambda x: put(x, mesh, *"i"[: x.ndim]), whole[1])
    spec = [*[None] * (len(shape) - 1), "i"] if shape[-1] % devices == 0 else []
    for turn, ids in enumerate(batches(rows, devices, np.prod(shape))):
        keys, key = tfl.id_keys(ids.reshape(shape)), jax.random.key(turn)
        *whole, expected = step(*whole, keys, key)
        *split, found = step(*split, put(keys, mesh, *spec), key)
        assert_close((split[0], found), (whole[0], expected), 0, 0)
    assert_close(split[1], whole[1])
    assert split[0].table.keys.addressable_data(0).shape == (2, rows // devices)
    assert vocabulary.occupied(split[0]).mean() > 0.8 / min_count**2


def test_a_device_exchanges_only_its_share_and_copies_no_shard():
    def cost(devices, kind):
        vocabulary, mesh = tfl.Vocabulary(10**8), mesh_of(devices, kind)
        program = vocabulary_traffic.compiled(vocabulary_traffic.train, vocabulary, mesh)
        assert program.memory_analysis().temp_size_in_bytes < 32 * MIB  # a shard's stamps take 48
        assert "all-gather" not in program.as_text()
        return exchanged_bytes(program)

    assert cost(8, AxisType.Auto) < 1.2 * cost(4, AxisType.Explicit)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_vocabulary_moves_between_device_counts_and_grows(kind, tmp_path):
    def start(height):
        return tfl.distribute.shard_table(lambda: jnp.zeros((height, 2)), mesh)

    (vocabulary, state, rows), keys = unpickled("vocabulary_v2.pickle"), tfl.id_keys(np.arange(90))
    for step, devices in enumerate([2, 8, 3]):
        tfl.save_checkpoint(tmp_path, step, state, incremental=step > 0)
        state = tfl.restore_checkpoint(tmp_path, vocabulary.init(mesh := mesh_of(devices, kind)))
    assert vocabulary.lookup(state, keys).tolist() == rows.tolist()
    table = tfl.distribute.shard_table(normal(0, 96, 2), mesh)
    taller, grown, new = vocabulary.grow(state, table, 150, start)
    assert grown.table.keys.addressable_data(0).shape == (2, 50)
    assert_close(np.asarray(new)[taller.lookup(grown, keys)], np.asarray(table)[rows], 0, 0)
    for call in lambda: vocabulary.grow(state, table, 151, start), lambda: taller.init(mesh_of(4)):
        with pytest.raises(ValueError, match="padded_rows"):
            call()


@pytest.mark.parametrize(
    ("kind", "axes"), [(AxisType.Explicit, ("b", "a")), (AxisType.Auto, "b"), (AxisType.Auto, None)]
)
def test_the_state_may_be_split_over_some_axes_or_none(kind, axes):
    vocabulary, mesh = tfl.Vocabulary(200), jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2)
    keys = tfl.id_keys(np.arange(192))
    expected = vocabulary.update(vocabulary.init(), keys)
    state = split_state(vocabulary.init(), mesh, axes)
    assert_close(result := vocabulary.update(state, put(keys, mesh, "a")), expected, 0, 0)
    assert result[2].table.keys.sharding.is_equivalent_to(state.table.keys.sharding, 2)


@pytest.mark.parametrize("kind", KINDS)
def test_a_reset_takes_any_init_inside_a_lazy_step_or_a_gradient(kind):
    def init(height):
        table = jax.random.normal(jax.random.key(0), (height, 2)).at[0].set(0)
        return tfl.distribute.shard_table(table, mesh) if shards else table

    def step(table, state, stored, ids):
        table = tfl.reset_rows(table, ids, init)
        gradient = jax.grad(lambda x: jnp.sin(tfl.embedding_lookup(x, ids // 2)).sum())(table)
        updates, state = tx.update(gradient, state)
        return table + updates, state, tfl.reset_rows(stored * 2, ids, lambda n: stored[:n])

    def slope(table, ids):
        return jax.grad(lambda x: jnp.square(tfl.reset_rows(x, ids, init)).sum())(table)

    tx, mesh, table, ids = optax.adam(0.1), mesh_of(4, kind), normal(0, 400, 2), np.arange(12) * 7
    results = []
    for shards in False, True:
        place = (lambda x: put(x, mesh, "i")) if shards else jnp.asarray
        own, rows = place(table), place(ids)
        stepped = jax.jit(tfl.row_sparse(step, lazy=True))(own, tx.init(own), own, rows)
        results.append((stepped, jax.jit(slope)(own, rows)))
    assert_close(*results)


def test_two_processes_fill_and_grow_one_vocabulary(tmp_path):
    program = """
import jax.numpy as jnp, numpy as np, tensorflow_lite_py as tfl

mesh, small = jax.make_mesh((2,), ("i",)), tfl.Vocabulary(100)
keys, whole = tfl.id_keys(np.arange(80)), jax.NamedSharding(mesh, jax.P())
was, _, state = small.update(small.init(mesh), keys)
assert jax.device_put(was, whole).tolist() == small.update(small.init(), keys)[0].tolist()
start = lambda n: tfl.distribute.shard_table(lambda: jnp.arange(n), mesh)
large, state, table = small.grow(state, start(100), 200, start)
moved = tfl.embedding_lookup(table, large.lookup(state, keys))
assert (moved == was).all()
"""
    run_in_two_processes(program, tmp_path, 1)
