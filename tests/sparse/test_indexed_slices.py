import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import checkify

import tensorflow_lite_py as tfl
from tests.support import MIB, assert_close, normal, numpy_dense, struct, temporaries

VALUES, INDICES, SHAPE = np.arange(8.0).reshape(4, 2), [1, 7, 7, 4], (9, 2)
DENSE = numpy_dense(VALUES, INDICES, SHAPE)


@pytest.fixture
def slices():
    return tfl.IndexedSlices(VALUES, INDICES, SHAPE)


@given(
    st.sampled_from([(0, 5), (1, 1), (40, 30), (300, 200), (300, 100_000)]),
    st.sampled_from([2, 50, 10**6]),
    st.integers(0, 2**31),
)
def test_coalesce_keeps_the_array_and_lists_each_row_once(sizes, spread, seed):
    slots, height = sizes
    rng = np.random.default_rng(seed)
    ids = height - rng.integers(0, min(spread, height + 1), slots)  # includes padding
    values = rng.integers(-9, 9, (slots, 2)).astype(np.float32)
    merged = tfl.IndexedSlices(values, ids, (height, 2)).coalesce()
    expected = numpy_dense(values, ids, (height, 2))
    found, rows = np.asarray(merged.indices), np.asarray(merged.values)
    assert rows.shape == values.shape
    assert found[found < height].tolist() == list(dict.fromkeys(ids[ids < height]))
    np.testing.assert_array_equal(rows[found < height], expected[found[found < height]])
    assert not rows[found == height].any()
    np.testing.assert_array_equal(merged.to_dense(), expected)


def test_merging_needs_no_memory_that_follows_the_table():
    def coalesce(values, ids):
        return tfl.IndexedSlices(values, ids, (10**9, 4)).coalesce()

    assert temporaries(coalesce, struct(8192, 4), struct(8192, dtype=jnp.int32)) < MIB


def test_arithmetic(slices):
    dense = normal(0, *SHAPE)
    assert_close(dense + slices, dense + DENSE)
    assert_close(slices + dense, dense + DENSE)
    assert_close(np.asarray(dense) + slices, dense + DENSE)
    assert_close(dense - slices, dense - DENSE)
    assert_close(slices - dense, DENSE - dense)
    assert_close(slices + 1.0, DENSE + 1)
    for result, factor in [
        (slices + slices, 2),
        (sum([slices] * 3), 3),
        (slices - 3 * slices, -2),
        (jnp.float32(2) * slices, 2),
        (np.float32(2) * slices, 2),
        (-slices / 4, -0.25),
    ]:
        assert isinstance(result, tfl.IndexedSlices)
        assert_close(result, factor * DENSE)


def test_padding_leaves_every_bit_of_the_table():
    table = jnp.array([1.0, -0.0])
    result = table + tfl.IndexedSlices([5.0, jnp.nan], [0, 2], (2,))
    assert np.asarray(result).tobytes() == np.float32([6.0, -0.0]).tobytes()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_floats_are_summed_in_float32(dtype):
    slices = tfl.IndexedSlices(jnp.ones(4096, dtype), jnp.ones(4096, int), (2,))
    for dense in slices.to_dense(), slices.coalesce().to_dense(), jnp.zeros(2, dtype) + slices:
        assert dense.dtype == dtype
        assert dense.tolist() == [0, 4096]


def test_crosses_jit_scan_vmap_and_pickle(slices):
    assert_close(jax.jit(lambda s: 2 * s)(slices), 2 * DENSE)
    assert_close(pickle.loads(pickle.dumps(slices)), DENSE)
    last, stacked = jax.lax.scan(lambda s, x: (x * s, s), slices, jnp.array([2.0, 3.0]))
    assert_close(last, 6 * DENSE)
    assert_close(stacked, np.stack([DENSE, 2 * DENSE]))
    assert_close(stacked.coalesce(), np.stack([DENSE, 2 * DENSE]))
    assert_close(stacked + stacked, np.stack([2 * DENSE, 4 * DENSE]))
    assert_close(jax.vmap(tfl.global_norm)(stacked), np.linalg.norm(DENSE) * np.array([1, 2]))
    assert_close(tfl.global_norm(stacked), np.linalg.norm(DENSE) * 5**0.5)


def test_to_dense_is_differentiable():
    weights = normal(0, *SHAPE)

    def loss(values):
        return (tfl.IndexedSlices(values, INDICES, SHAPE).coalesce().to_dense() * weights).sum()

    assert_close(jax.grad(loss)(jnp.asarray(VALUES)), weights[np.array(INDICES)])


def test_traced_ids_out_of_range_are_skipped_and_reported():
    def add(ids):
        slices = tfl.IndexedSlices(jnp.ones(3), ids, (4,))
        return jnp.zeros(4) + slices, slices.coalesce().to_dense()

    checked = jax.jit(checkify.checkify(add, checkify.index_checks))
    for ids, wrong in [([1, -1, 5], True), ([1, 4, 4], False)]:
        error, results = checked(jnp.array(ids))
        assert [result.tolist() for result in results] == [[0, 1, 0, 0]] * 2
        assert (error.get() is not None) == wrong


def test_wide_ids_do_not_wrap(x64):
    to_dense = jax.jit(lambda ids: tfl.IndexedSlices(jnp.ones(2), ids, (3,)).to_dense())
    assert to_dense(jnp.array([2**32 + 1, 2])).tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1.0], [-1], (3,)), ValueError, "indices holds -1"),
        (([1.0], [4], (3,)), ValueError, "indices holds 4"),
        (([1.0], np.array([2**32]), (3,)), ValueError, "does not fit int32"),
        (([1.0], [0.0], (3,)), TypeError, "indices must hold integers"),
        (([[1.0]], [[0]], (3,)), ValueError, "indices must be a vector"),
        (([1.0, 2.0], [0], (3,)), ValueError, "one row for each index"),
        (([1.0], [0], ()), ValueError, "dense_shape"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        tfl.IndexedSlices(*arguments)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda s: jax.tree.map(lambda x: x * 2, s),
        lambda s: jax.tree.map(jnp.add, s, jnp.ones(SHAPE)),
        lambda s: eqx.filter(s, eqx.is_inexact_array).to_dense(),
        lambda s: jax.vmap(lambda x: jax.lax.pmean(x * s, "i"), axis_name="i")(jnp.ones(2)),
        lambda s: s * jnp.ones(2),
        np.asarray,
    ],
)
def test_misuse_names_the_remedy(slices, misuse):
    with pytest.raises((TypeError, ValueError), match=r"tfl\.optimizers\.sparse"):
        misuse(slices)


def test_zeros_like_touches_no_row(slices):
    assert optax.tree.zeros_like(slices).indices.tolist() == [9] * 4
