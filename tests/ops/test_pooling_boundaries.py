"""Output sizes, seeded boundaries, and the distribution of boundaries drawn from keys."""

import collections
import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorflow_lite_py as tfl
from tensorflow_lite_py.ops._pooling_boundaries import seeded_boundaries

both_modes = pytest.mark.parametrize("pseudo_random", [False, True], ids=["random", "pseudo"])


def draw(height, width, ratio, pseudo_random, draws):
    def boundaries(key):
        x = jax.numpy.zeros((0, height, width, 1))
        return tfl.fractional_max_pool(x, ratio, key=key, pseudo_random=pseudo_random)[1:]

    return jax.device_get(jax.jit(jax.vmap(boundaries))(jax.random.split(jax.random.key(0), draws)))


def assert_valid(boundaries, length, count):
    assert boundaries.shape[-1] == count + 1
    assert (boundaries[..., 0] == 0).all() and (boundaries[..., -1] == length).all()
    assert np.isin(np.diff(boundaries), [length // count, length // count + 1]).all()


@pytest.mark.parametrize(
    ("length", "ratio", "count"), [(18, 1.2, 14), (30, 1.2, 24), (33, 1.1, 30)]
)
def test_sizes_come_from_float32_division(length, ratio, count):
    x = jax.ShapeDtypeStruct((1, length, length, 2), np.float32)
    for form in ratio, [ratio], (ratio, ratio), np.array([1, ratio, ratio, 1]):
        for pool in tfl.fractional_avg_pool, tfl.fractional_max_pool:
            result = jax.eval_shape(lambda x, f=form, p=pool: p(x, f, deterministic=True), x)
            assert result.output.shape == (1, count, count, 2)


@pytest.mark.parametrize(
    ("size", "ratio", "seeds", "pseudo_random", "rows", "cols"),
    [
        ((10, 7), (1.5, 1.4), (1, 2), False, [0, 1, 3, 4, 6, 8, 10], [0, 1, 2, 4, 5, 7]),
        ((10, 7), (1.5, 1.4), (1, 2), True, [0, 2, 3, 5, 7, 8, 10], [0, 1, 3, 4, 6, 7]),
        (
            (13, 11),
            (2.5, 1.3),
            (-3, 2**40 + 5),
            False,
            [0, 3, 6, 8, 10, 13],
            [0, 2, 3, 4, 5, 7, 8, 9, 11],
        ),
    ],
)
def test_boundaries_recorded_from_tensorflow(size, ratio, seeds, pseudo_random, rows, cols):
    result = tfl.fractional_avg_pool(
        np.zeros((0, *size, 1)),
        ratio,
        pseudo_random=pseudo_random,
        deterministic=True,
        seed=seeds[0],
        seed2=seeds[1],
    )
    assert result.row_pooling_sequence.tolist() == rows
    assert result.col_pooling_sequence.tolist() == cols


def test_zero_seeds_follow_the_recipe():
    # Philox's first block under zero seeds is 6627e8d5 e169c58d bc57ac4c 9b00dbd8. Modulo 4, 3
    # and 2 its words are 1, 2 and 0, which shuffle the widths 2 1 1 1 to 1 1 1 2.
    result = tfl.fractional_avg_pool(np.zeros((0, 5, 5, 1)), 1.25, deterministic=True)
    assert result.row_pooling_sequence.tolist() == [0, 1, 2, 3, 5]


@given(st.integers(1, 3000), st.floats(0, 1), st.integers(), st.integers(), st.booleans())
def test_seeded_boundaries_are_valid(length, fraction, seed, seed2, pseudo_random):
    count = max(1, int(length * fraction))
    (boundaries,) = seeded_boundaries(seed, seed2, (length,), (count,), pseudo_random)
    assert_valid(boundaries, length, count)


@both_modes
def test_long_axes_stay_valid_without_x64(pseudo_random):
    rows, cols = draw(100_000, 99_991, (1.0001, 1.44), pseudo_random, 3)
    assert_valid(rows, 100_000, 99_990)
    assert_valid(cols, 99_991, 69_438)


def chances(length, count, pseudo_random):
    """The chance of each sequence under TensorFlow's recipe."""
    k = length // count
    if pseudo_random:
        a = length / count
        top = min((k + 2) / a - 1, (length + 1 - k) / a - (count - 1))
        u = top * (np.arange(5000)[:, None] + 0.5) / 5000
        inner = np.ceil(a * (np.arange(1, count) + u)).astype(int) - 1
        sequences = [(0, *row, length) for row in inner.tolist()]
    else:
        widths = [k + (i < length % count) for i in range(count)]
        sequences = [(0, *itertools.accumulate(order)) for order in itertools.permutations(widths)]
    return {cuts: times / len(sequences) for cuts, times in collections.Counter(sequences).items()}


@both_modes
def test_keys_give_tensorflows_distribution_independently_on_each_axis(pseudo_random):
    draws = 20_000
    rows, cols = draw(11, 9, (2.2, 1.7), pseudo_random, draws)
    seen = collections.Counter(
        zip(map(tuple, rows.tolist()), map(tuple, cols.tolist()), strict=True)
    )
    expected = {
        (row, col): draws * p * q
        for row, p in chances(11, 5, pseudo_random).items()
        for col, q in chances(9, 5, pseudo_random).items()
    }
    assert seen.keys() == expected.keys()
    for pair, times in expected.items():
        assert abs(seen[pair] - times) < 4 * times**0.5


@pytest.mark.parametrize("option", ["key", "seed"])
def test_new_regions_do_not_recompile(option, caplog):
    x, keys = np.zeros((1, 41, 1, 1), np.float32), list(jax.random.split(jax.random.key(0), 3))
    choices = [
        {"key": key} if option == "key" else {"deterministic": True, "seed": seed}
        for seed, key in enumerate(keys)
    ]
    with jax.log_compiles():
        results = [tfl.fractional_max_pool(x, (1.5, 1), **choice) for choice in choices]
    assert caplog.text.count("Compiling jit(_pool") == 1
    assert len({tuple(result.row_pooling_sequence.tolist()) for result in results}) == 3
