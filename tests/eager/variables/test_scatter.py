"""Row writes give what a NumPy loop over the slots gives, and cost their rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

import tensorflow_lite_py as tfl
from tensorflow_lite_py.distribute import MirroredStrategy, shard_table
from tests.support import MIB, assert_close, needs_cpu

ONE_SLOT = {
    "scatter_update": lambda old, new: new,
    "scatter_sub": np.subtract,
    "scatter_min": np.minimum,
    "scatter_max": np.maximum,
    "scatter_mul": np.multiply,
    "scatter_div": np.divide,
}
RANDOM = np.random.default_rng(0)
START = RANDOM.normal(size=(40, 3)).astype(np.float32)
IDS = np.array([39, *RANDOM.integers(0, 30, 98), 40], np.int32)  # the last row, and padding
ROWS = (RANDOM.uniform(0.5, 2, (100, 3)) * RANDOM.choice([-1, 1], (100, 3))).astype(np.float32)


def by_loop(method, start, ids, rows):
    table = np.array(start, np.float64)
    for index, row in zip(ids, np.asarray(rows, np.float64), strict=True):
        if 0 <= index < len(table):
            table[index] = ONE_SLOT[method](table[index], row)
    return table


def write(v, method, ids, rows):
    return getattr(v, method)(tfl.IndexedSlices(rows, ids, v.shape))


@pytest.mark.parametrize("method", ONE_SLOT)
def test_duplicates_apply_in_turn(method):
    v = tfl.Variable(START)
    before = v.value
    assert write(v, method, IDS, ROWS) is v
    assert_close(v.value, once := by_loop(method, START, IDS, ROWS), atol=1e-5)
    wrong = np.where(IDS < 2, IDS * 50 - 1, IDS)  # -1 and 49
    tfl.function(write)(v, method, wrong, ROWS[::-1])
    assert_close(v.value, by_loop(method, once, wrong, ROWS[::-1]), atol=1e-5)
    np.testing.assert_array_equal(before, START)
    assert_close(write(tfl.Variable(START), method, IDS[:0], ROWS[:0]).value, START)


def test_integers_and_booleans():
    signed = tfl.Variable([-7, 2**30])
    assert write(signed, "scatter_div", [0, 1, 1], [2, 2**20, 2**20]).tolist() == [-3, 0]
    small = tfl.Variable([200, 9], dtype=jnp.uint8)
    assert write(small, "scatter_max", [0, 1], np.uint8([100, 255])).tolist() == [200, 255]
    assert write(small, "scatter_sub", [1], np.uint8([5])).tolist() == [200, 250]
    assert write(tfl.Variable([True, True]), "scatter_update", [1], [False]).tolist() == [1, 0]


def test_no_product_of_duplicates_overflows_on_the_way():
    assert_close(write(tfl.Variable([1e30]), "scatter_div", [0, 0], [1e20] * 2)[0], 1e-10, atol=0)
    assert_close(write(tfl.Variable([1e-30]), "scatter_mul", [0, 0], [1e20] * 2)[0], 1e10)


def test_float16_duplicates_whose_sum_would_overflow():
    v, rows = tfl.Variable([1, 2], dtype=jnp.float16), np.float16([40_000, 50_016])
    with pytest.raises(TypeError, match="from float32 rows"):
        write(v, "scatter_max", [0, 0], rows)
    assert write(v, "scatter_max", [0, 0], np.float32(rows)).tolist() == [50_016, 2]
    assert write(v, "scatter_update", [1, 1], rows[::-1]).tolist() == [50_016, 40_000]


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_scatter_nd_update(depth):
    expected = RANDOM.normal(size=(3, 4, 2)).astype(np.float32)
    places = RANDOM.integers(0, expected.shape[:depth], (2, 7, depth))
    updates = RANDOM.normal(size=(2, 7, *expected.shape[depth:])).astype(np.float32)
    v = tfl.Variable(expected).scatter_nd_update(places, updates)
    for slot in np.ndindex(2, 7):
        expected[tuple(places[slot])] = updates[slot]
    np.testing.assert_array_equal(v, expected)


def test_a_traced_place_out_of_range_never_lands_in_a_neighbour():
    v = tfl.Variable(jnp.zeros((2, 2)))
    tfl.function(v.scatter_nd_update)(np.array([[0, 2], [1, -1], [2, 0], [1, 1]]), jnp.ones(4))
    assert v.tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda v: v.scatter_sub(ROWS), r"IndexedSlices\(rows, ids, \(40, 3\)\)"),
        (lambda v: v.scatter_min(tfl.IndexedSlices(ROWS[:1], [0], (9, 3))), "has shape"),
        (lambda v: write(v, "scatter_update", [0], [[1, 2, 3]]), "is int32"),
        (lambda v: write(v, "scatter_div", [0], [[1.0, 0.0, 1.0]]), "holds a 0"),
        (lambda v: v.scatter_nd_update([0, 1], 1.0), r"ids\[:, None\]"),
        (lambda v: v.scatter_nd_update([[0, 1, 2]], [1.0]), "depth from 1"),
        (lambda v: v.scatter_nd_update([[0, 3]], [1.0]), r"indices\[..., 1\] holds 3"),
        (lambda v: v.scatter_nd_update([[0]], [1.0]), r"shape \(1, 3\)"),
        (lambda v: v.scatter_nd_update([[0, 0]], np.int32([1])), "is int32"),
        (lambda v: v.sparse_read([-1]), "outside"),
    ],
)
def test_bad_input_changes_nothing(call, message):
    v = tfl.Variable(START)
    with pytest.raises((TypeError, ValueError), match=message):
        call(v)
    np.testing.assert_array_equal(v, START)


@needs_cpu
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_write_costs_its_rows(dtype):
    v, rows = tfl.Variable(jnp.ones((1_000_000, 3), dtype)), ROWS.astype(dtype)

    def writes(ids):
        for method in ONE_SLOT:
            write(v, method, ids, rows)
        v.scatter_nd_update(jnp.stack([ids, ids % 3], 1), rows[:, 0])

    memory = tfl.function(writes).lower(IDS).compile().memory_analysis()
    assert memory.temp_size_in_bytes < MIB / 8
    address = v._cell.array.unsafe_buffer_pointer()
    write(v, "scatter_update", IDS, rows).sparse_read(IDS)
    assert write(v, "scatter_update", IDS, rows)._cell.array.unsafe_buffer_pointer() == address


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_split_table_stays_split(axis_type):
    mesh = Mesh(jax.devices("cpu")[:2], "replicas", axis_types=(axis_type,))
    v = tfl.Variable(shard_table(START, mesh))
    expected = by_loop("scatter_max", START, IDS, ROWS)
    assert_close(write(v, "scatter_max", IDS, ROWS).value, expected)
    expected[21, 1] = 7
    assert_close(v.scatter_nd_update([[21, 1]], [7]).value, expected)
    MirroredStrategy(mesh).run(lambda: write(v, "scatter_update", IDS, ROWS).name)
    assert_close(v.value, by_loop("scatter_update", expected, IDS, ROWS))
    assert v.value.addressable_shards[0].data.shape == (20, 3)


def test_on_replicas():
    strategy = MirroredStrategy(Mesh(jax.devices("cpu")[:2], "replicas"))

    def after_run(scope, method):
        with scope:
            v = tfl.Variable([8.0, 8.0])
        strategy.run(lambda *x: write(v, method, *x).name, np.arange(2), np.float32([2, 4]))
        return v.tolist()

    assert after_run(strategy.scope("sum"), "scatter_sub") == [6, 4]
    assert after_run(strategy.scope("first"), "scatter_div") == [4, 8]
    assert after_run(strategy.replica_local_scope("mean"), "scatter_div") == [6, 5]
    with pytest.raises(ValueError, match=r"Reduction\.FIRST"):
        after_run(strategy.scope("mean"), "scatter_update")
    with pytest.raises(ValueError, match="different values"):
        after_run(strategy.scope(), "scatter_min")
