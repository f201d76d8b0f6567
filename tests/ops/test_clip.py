import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import tensorflow_lite_py as tfl
from tests.support import assert_close, is_sparse, normal, numpy_dense

INF, NAN = np.inf, np.nan
SEEDS = st.integers(0, 2**31)


def by_global_norm(x, limit):
    return tfl.clip_by_global_norm([x], limit)[0][0]


def by_average_norm(x, limit):
    return tfl.clip_by_average_norm(x, limit / np.prod(x.shape, dtype=np.float32))


NORM_CLIPS = pytest.mark.parametrize("clip", [tfl.clip_by_norm, by_global_norm, by_average_norm])


def numpy_by_norm(x, limit, axes=None):
    x = np.asarray(x, np.float64)
    norm = np.sqrt((x * x).sum(axes, keepdims=True))
    return x * np.where(norm > limit, limit / np.where(norm == 0, 1, norm), 1)


def random_slices(seed):
    rng = np.random.default_rng(seed)
    values, ids = rng.normal(size=(8, 3)).astype(np.float32), rng.integers(0, 7, 8)
    return tfl.IndexedSlices(values, ids, (6, 3)), numpy_dense(values, ids, (6, 3))


@NORM_CLIPS
@given(SEEDS, st.integers(-34, 37), st.integers(-34, 37))
def test_norm_clips_match_float64_over_the_whole_range(clip, seed, size, limit):
    x = np.float32(np.random.default_rng(seed).uniform(0.5, 9, (2, 2)) * 10.0**size)
    limit = np.float32(10.0**limit)
    assert_close(clip(x, limit), numpy_by_norm(x, limit), 1e-6, 0)
    assert_close(tfl.global_norm(x), np.linalg.norm(x.astype(float)), 1e-6, 0)


@given(SEEDS, st.sampled_from([None, (0,), (1,), (-1, 0), ()]), st.floats(0, 4))
def test_sparse_and_dense_norm_clips_match_numpy(seed, axes, limit):
    slices, dense = random_slices(seed)
    for x in slices, np.float32(dense):
        clipped = tfl.clip_by_norm(x, limit, axes)
        assert is_sparse(clipped) == is_sparse(x)
        assert_close(clipped, numpy_by_norm(dense, limit, axes))
        assert_close(tfl.clip_by_average_norm(x, limit / 18), numpy_by_norm(dense, limit))
        (first, second), norm = tfl.clip_by_global_norm((x, np.float32(dense)), limit)
        assert_close(norm, np.linalg.norm(dense) * 2**0.5)
        assert_close((first, second), tuple(numpy_by_norm([dense, dense], limit)))


@pytest.mark.parametrize("shape", [(6, 1), (6,)])
def test_one_limit_per_row(shape):
    (slices, dense), limits = random_slices(0), np.array([0, 0.1, 1, INF, 2, 0.5])
    for x in slices, np.float32(dense):
        clipped = tfl.clip_by_norm(x, limits.reshape(shape), axes=[1])
        assert_close(clipped, numpy_by_norm(dense, limits[:, None], 1))


@NORM_CLIPS
@pytest.mark.parametrize(
    ("x", "dtype", "limit", "expected"),
    [
        ([3, 4], "float32", 0, [0, 0]),
        ([0, 0], "float32", 0, [0, 0]),
        ([3, 4], "float32", INF, [3, 4]),
        ([INF, 1], "float32", 1, [NAN, NAN]),
        ([NAN, 1], "float32", 1, [NAN, NAN]),
        ([3e19, 4e19], "float32", 1, [0.6, 0.8]),
        ([3e38, 3e38], "float32", 1, [0.5**0.5] * 2),
        ([3e-30, 4e-30], "float32", 1e-30, [6e-31, 8e-31]),
        ([1e30, 1e-20], "float32", 1e20, [1e20, 1e-30]),
        ([3j, 4], "complex64", 1, [0.6j, 0.8]),
        ([300, 400], "float16", 1, [0.6, 0.8]),
        ([30, 40], "float16", 5000, [30, 40]),
        ([300, 400], "bfloat16", 1, [0.6, 0.8]),
    ],
)
def test_norm_clip_edges(clip, x, dtype, limit, expected):
    clipped = clip(jnp.array(x, dtype), limit)
    assert clipped.dtype == dtype
    assert_close(clipped, np.array(expected), 4 * float(jnp.finfo(dtype).eps), 0)


@NORM_CLIPS
def test_float64_range(clip, x64):
    assert_close(
        clip(jnp.array([3e300, 4e300]), np.float64(5e-300)), np.array([3e-300, 4e-300]), 1e-14, 0
    )
    assert_close(
        clip(jnp.array([3e-300, 4e-300]), np.float64(1e-300)), np.array([6e-301, 8e-301]), 1e-14, 0
    )


@NORM_CLIPS
def test_input_under_the_limit_keeps_its_bits(clip):
    x = np.append(normal(0, 1000), np.float32([1e-42, -0.0]))
    assert np.asarray(clip(x, 41.0)).tobytes() == x.tobytes()


@NORM_CLIPS
@pytest.mark.parametrize(
    ("x", "limit", "expected"),
    [
        ([0.0, 0.0], 1, [1, 1]),
        ([0.0, 0.0], 0, [0, 0]),
        ([3.0, 4.0], INF, [1, 1]),
        ([3.0, 4.0], 5, [0.16, -0.12]),
        ([3e18, 4e18], 5e-3, [0.16e-21, -0.12e-21]),
        ([3e-30, 4e-30], 5e-31, [0.016, -0.012]),
    ],
)
def test_norm_clip_gradient_edges(clip, x, limit, expected):
    gradient = jax.grad(lambda x: clip(x, limit).sum())(jnp.array(x))
    assert_close(gradient, np.array(expected), 1e-5, 0)


def test_norm_derivatives_match_finite_differences(x64):
    @jax.jit
    def clips(x, limit):
        return tfl.clip_by_norm(x, limit, 1), tfl.clip_by_global_norm([x, x[0]], limit)

    for limit in 0.7, 30.0:
        check_grads(clips, (normal(0, 2, 3, dtype=float), limit), order=2)


def test_global_norm_of_any_tree():
    tree = {"half": jnp.float16([256]), "none": None, "list": [jnp.bfloat16([192]), np.zeros(0)]}
    clipped, norm = tfl.clip_by_global_norm(tree, 160)
    assert (norm.dtype, norm, clipped["none"]) == (jnp.float32, 320, None)
    assert (clipped["half"].dtype, clipped["list"][0].dtype) == (jnp.float16, jnp.bfloat16)
    assert (clipped["half"].item(), clipped["list"][0].item()) == (128, 96)
    assert tfl.clip_by_global_norm([], 1) == ([], 0)
    assert tfl.global_norm(tfl.IndexedSlices([3.0, 4.0], [1, 1], (2,))) == 7
    assert jax.grad(tfl.global_norm)(jnp.zeros(2)).tolist() == [0, 0]
    assert tfl.global_norm(jnp.array([INF, 1])) == INF
    assert np.isnan(tfl.clip_by_global_norm([jnp.array(INF), jnp.array(1.0)], 1)[0]).all()
    assert tfl.clip_by_norm(np.zeros((0, 2)), 1).shape == (0, 2)
    assert tfl.clip_by_average_norm(np.zeros(0), 1).shape == (0,)


@pytest.mark.parametrize(("use_norm", "factor"), [(10.0, 0.1), (0, 1), (INF, NAN), (NAN, NAN)])
def test_use_norm(use_norm, factor):
    assert_close(tfl.clip_by_global_norm(jnp.ones(1), 1, use_norm), (np.array([factor]), use_norm))


def test_traced_negative_limits_give_nan():
    assert np.isnan(jax.jit(tfl.clip_by_norm)(jnp.ones(2), -1.0)).all()
    assert np.isnan(jax.jit(tfl.clip_by_global_norm)(jnp.ones(2), 1.0, -1.0)[0]).all()


@given(SEEDS, st.sampled_from([(), (3,), (6, 1), (6, 3)]))
def test_value_clip_and_its_gradient_match_numpy(seed, shape):
    rng = np.random.default_rng(seed)
    low, high = np.float32(-rng.random(shape)), np.float32(rng.random(shape))
    (x_slices, x), (g_slices, g) = random_slices(seed), random_slices(seed + 1)

    def summed(selected):
        axes = {(): None, (3,): 0, (6, 1): 1, (6, 3): ()}[shape]
        return np.where(selected, g, 0).sum(axes).reshape(shape)

    expected = np.where((x < low) | (x > high), 0, g), summed(x < low), summed(x > high)
    for operand in x_slices, np.float32(x):
        assert_close(tfl.clip_by_value(operand, low, high), np.clip(x, low, high))
        for gradient in g_slices, np.float32(g):
            assert_close(tfl.clip_by_value_gradient(operand, low, high, gradient), expected)
    assert_close(jax.vjp(tfl.clip_by_value, np.float32(x), low, high)[1](np.float32(g)), expected)


@pytest.mark.parametrize(
    ("inputs", "value", "gradients"),
    [
        ((1.0, 1.0, 2.0), 1, (1, 0, 0)),
        ((2.0, 1.0, 2.0), 2, (1, 0, 0)),
        ((1.0, 1.0, 1.0), 1, (1, 0, 0)),
        ((1.5, 2.0, 1.0), 2, (0, 1, 0)),
        ((3.0, 2.0, 1.0), 2, (0, 1, 0)),
        ((NAN, 0.0, 1.0), NAN, (1, 0, 0)),
        ((0.5, NAN, 1.0), NAN, (0, 1, 0)),
        ((0.5, 0.0, NAN), NAN, (0, 0, 1)),
    ],
)
def test_value_clip_edges(inputs, value, gradients):
    assert_close(
        jax.jit(jax.value_and_grad(tfl.clip_by_value, (0, 1, 2)))(*inputs), (value, gradients)
    )


def test_value_clip_second_derivative():
    second = jax.vmap(jax.grad(jax.grad(lambda x: tfl.clip_by_value(x, 0, 1) ** 3)))
    assert second(jnp.array([0.5, 2.0])).tolist() == [3, 0]


def test_value_clip_dtypes():
    assert tfl.clip_by_value(np.uint8([0, 7, 255]), -1, 300).tolist() == [0, 7, 255]
    assert jax.jit(tfl.clip_by_value)(np.uint8([0, 255]), -1, 300).tolist() == [0, 255]
    assert tfl.clip_by_value(np.int32([-5, 9]), -INF, 3.0).tolist() == [-5, 3]
    assert tfl.clip_by_value(np.int32([-5, 9]), -(2**70), 2**40).tolist() == [-5, 9]
    assert tfl.clip_by_value(np.float16([7]), -1e9, 1e9).dtype == jnp.float16
    x = jnp.ones(100_000, jnp.float16)
    assert tfl.clip_by_value_gradient(x, -1, jnp.float32(0), x)[2] == 100_000
    assert tfl.clip_by_value_gradient(jnp.zeros(0), 0, 1, jnp.zeros(0))[1:] == (0, 0)


def test_value_clip_merges_duplicates_first():
    slices = tfl.IndexedSlices([0.75, 0.75], [0, 0], (2,))
    assert tfl.clip_by_value(slices, -1, 1).to_dense().tolist() == [1, 0]
    assert np.isnan(jax.jit(tfl.clip_by_value)(slices, 0.5, 1.0).to_dense()[0])


def test_gradients_inside_shard_map():
    def loss(x, limit):
        return (tfl.clip_by_value(x, -limit, limit) * tfl.clip_by_norm(x, limit, 1)).sum()

    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    specs = P("i"), P()
    mapped = jax.shard_map(jax.grad(loss, (0, 1)), mesh=mesh, in_specs=specs, out_specs=specs)
    x = np.asarray(normal(0, 4, 3))
    assert_close(jax.jit(mapped)(x, 0.8), jax.grad(loss, (0, 1))(x, 0.8))


X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tfl.clip_by_value(X, 2, 1), ValueError, "2 > 1"),
        (lambda: tfl.clip_by_value(X, None, 1), TypeError, "clip_value_min is None"),
        (lambda: tfl.clip_by_value(X[0], 0, X), ValueError, "does not broadcast"),
        (lambda: tfl.clip_by_value(np.int32([1]), 0, 1.5), TypeError, "must be whole"),
        (lambda: tfl.clip_by_value(1j * X, 0, 1), TypeError, "complex"),
        (lambda: tfl.clip_by_value(random_slices(0)[0], 1, 2), ValueError, "<= 0 <="),
        (lambda: tfl.clip_by_value_gradient(X, 0, 1, X[0]), ValueError, "output_gradient"),
        (lambda: tfl.clip_by_norm(X, -1), ValueError, "clip_norm must be 0 or more, got -1"),
        (lambda: tfl.clip_by_norm(X, NAN), ValueError, "clip_norm"),
        (lambda: tfl.clip_by_norm(X, np.ones(2)), ValueError, "one limit for each norm"),
        (lambda: tfl.clip_by_norm(X, 1, 2), ValueError, "axes"),
        (lambda: tfl.clip_by_norm(np.int32([1]), 1), TypeError, "x must hold floats"),
        (lambda: tfl.clip_by_average_norm(X, -1), ValueError, "clip_norm"),
        (lambda: tfl.clip_by_global_norm(X, -1), ValueError, "clip_norm"),
        (lambda: tfl.clip_by_global_norm(X, 1, -1.0), ValueError, "use_norm"),
        (lambda: tfl.global_norm({"step": np.int32(1)}), TypeError, r"tree\['step'\]"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_the_norm_of_many_leaves_of_one_shape_covers_the_range(size):
    leaves = [size * np.asarray(normal(i, 7 if i % 10 else 3 + i, 5)) for i in range(40)]
    expected = np.linalg.norm(np.concatenate(leaves).astype(np.float64))
    np.testing.assert_allclose(tfl.global_norm(leaves), expected, rtol=1e-5)
    leaves[25][0, 0] = np.nan
    assert np.isnan(tfl.global_norm(leaves))
