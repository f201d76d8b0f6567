"""The fractional pools against live TensorFlow."""

import collections

import jax
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import tensorflow_lite_py as tfl
from tensorflow_lite_py.ops._pooling import _cell_counts
from tensorflow_lite_py.ops._pooling_boundaries import seeded_boundaries

POOLS = {
    "avg": (tfl.fractional_avg_pool, tf.raw_ops.FractionalAvgPool),
    "max": (tfl.fractional_max_pool, tf.raw_ops.FractionalMaxPool),
}


@pytest.fixture
def quick_compilation(case):
    """Skips LLVM's optimizations, which take most of the time, on all but the first shapes."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", case >= 2)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def random_options(rng):
    bits = int(rng.choice([4, 31, 63]))
    seed, seed2 = (int(seed) or 1 for seed in rng.integers(-(2**bits), 2**bits, 2))
    pseudo_random = bool(rng.integers(2))
    return {"deterministic": True, "seed": seed, "seed2": seed2, "pseudo_random": pseudo_random}


def random_ratio(rng, size):
    """Mostly gentle. Round numbers are where float32 division decides the size."""
    limits = [min(length, rng.choice([2, 2, 4, length])) for length in size]
    return [1, *(round(rng.uniform(1, limit), rng.choice([1, 6])) for limit in limits), 1]


def test_boundaries_on_many_shapes():
    """Checks the host's share of the work by itself, since each new shape would compile a pool."""
    rng = np.random.default_rng(0)
    for case in range(1500):
        size = tuple(rng.integers(1, 200, 2).tolist())
        ratio, options = random_ratio(rng, size), random_options(rng)
        raw_op = POOLS["avg" if case % 2 else "max"][1]
        _, *expected = raw_op(value=tf.zeros((1, *size, 1)), pooling_ratio=ratio, **options)
        counts = _cell_counts(ratio, size, "NHWC")
        actual = seeded_boundaries(
            options["seed"], options["seed2"], size, counts, options["pseudo_random"]
        )
        for ours, theirs in zip(actual, expected, strict=True):
            assert_array_equal(ours, theirs, err_msg=f"{size} {ratio} {options}")


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize("case", range(12))
def test_outputs_and_gradients(kind, case, quick_compilation):
    """Fifteen draws of seeds, mode and data share the compilation for each shape."""
    pool, raw_op = POOLS[kind]
    rng = np.random.default_rng([case, kind == "max"])
    size = rng.integers(2, 60, 2).tolist()
    # TensorFlow's max gradient refuses inputs with few elements, hence three channels or more.
    shape, ratio = (rng.integers(1, 4), *size, rng.integers(3, 6)), random_ratio(rng, size)
    for draw in range(15):
        options = random_options(rng) | {"pooling_ratio": ratio, "overlapping": case % 2 == 1}
        x = rng.standard_normal(shape, np.float32).round(0 if draw % 2 else 6)  # ties, or none
        with tf.GradientTape() as tape:
            tape.watch(value := tf.constant(x))
            expected = raw_op(value=value, **options)
        dy = rng.standard_normal(expected.output.shape, np.float32)

        def output(x, options=options):
            y, *boundaries = pool(x, **options)
            return y, boundaries

        y, pullback, (rows, cols) = jax.vjp(output, x, has_aux=True)
        assert_array_equal(rows, expected.row_pooling_sequence)
        assert_array_equal(cols, expected.col_pooling_sequence)
        assert_allclose(y, expected.output, rtol=1e-5, atol=1e-5)
        expected_dx = tape.gradient(expected.output, value, tf.constant(dy))
        assert_allclose(pullback(dy)[0], expected_dx, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("kind", POOLS)
@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64])
def test_other_dtypes(kind, dtype, x64):
    pool, raw_op = POOLS[kind]
    rng = np.random.default_rng(0)
    x = rng.uniform(-1000, 1000, (2, 13, 11, 3)).astype(dtype)
    options = random_options(rng) | {"pooling_ratio": [1, 2.5, 1.3, 1], "overlapping": True}
    actual, expected = pool(x, **options).output, raw_op(value=x, **options).output
    assert actual.dtype == dtype
    assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize("global_seed", [None, 11, 2**31 + 4])
@pytest.mark.parametrize("seed", [5, -7, 2**40])
def test_documented_recipe_for_the_tf_nn_wrappers(global_seed, seed):
    x = np.zeros((1, 40, 30, 1), np.float32)
    tf.random.set_seed(global_seed)
    try:
        expected = tf.nn.fractional_max_pool(x, [1, 1.44, 1.44, 1], seed=seed)
    finally:
        tf.random.set_seed(None)
    first = 87654321 if global_seed is None else global_seed
    actual = tfl.fractional_max_pool(
        x, 1.44, deterministic=True, seed=first % (2**31 - 1), seed2=seed % (2**31 - 1)
    )
    assert_array_equal(actual.row_pooling_sequence, expected.row_pooling_sequence)
    assert_array_equal(actual.col_pooling_sequence, expected.col_pooling_sequence)


@pytest.mark.parametrize("pseudo_random", [False, True])
def test_keys_and_tensorflow_draw_from_one_distribution(pseudo_random):
    x, draws = np.zeros((1, 11, 9, 1), np.float32), 2000
    options = {"pooling_ratio": [1, 2.2, 1.7, 1], "pseudo_random": pseudo_random}
    ours = jax.jit(jax.vmap(lambda key: tfl.fractional_avg_pool(x, key=key, **options)[1:]))(
        jax.random.split(jax.random.key(0), draws)
    )
    theirs = [
        tf.raw_ops.FractionalAvgPool(value=x, deterministic=True, seed=seed + 1, **options)[1:]
        for seed in range(draws)
    ]
    for axis in range(2):
        our_counts = collections.Counter(map(tuple, ours[axis].tolist()))
        their_counts = collections.Counter(tuple(pair[axis].numpy().tolist()) for pair in theirs)
        assert our_counts.keys() == their_counts.keys()
        for cuts, times in their_counts.items():
            assert abs(our_counts[cuts] - times) < 4 * (our_counts[cuts] + times) ** 0.5
