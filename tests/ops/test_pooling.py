"""Values and derivatives of the fractional pools, against loops over the cells in NumPy."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import tensorflow_lite_py as tfl

avg_pool = functools.partial(tfl.fractional_avg_pool, deterministic=True, seed=1, seed2=2)
max_pool = functools.partial(tfl.fractional_max_pool, deterministic=True, seed=1, seed2=2)
both_pools = pytest.mark.parametrize("pool", [avg_pool, max_pool], ids=["avg", "max"])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def image(rows, dtype=np.float32):
    return np.atleast_2d(np.array(rows, dtype))[None, :, :, None]


def cells(rows, cols, overlapping):
    spans = (
        [slice(a, b + overlapping) for a, b in itertools.pairwise(np.asarray(cuts).tolist())]
        for cuts in (rows, cols)
    )
    for (i, down), (j, across) in itertools.product(*map(enumerate, spans)):
        yield np.s_[:, i, j], np.s_[:, down, across]


def reference(pool, x, rows, cols, overlapping, dy=0.0, dx=0.0):
    """The output, the VJP of `dy` and the JVP of `dx`, in float64."""
    x = np.asarray(x, np.float64)
    y = np.zeros((len(x), len(rows) - 1, len(cols) - 1, x.shape[3]))
    dy, dx = np.broadcast_to(dy, y.shape), np.broadcast_to(dx, x.shape)
    vjp, jvp = np.zeros_like(x), np.zeros_like(y)
    for cell, window in cells(rows, cols, overlapping):
        flat = x[window].reshape(len(x), -1, x.shape[3])
        if pool is avg_pool:
            y[cell], weights = flat.mean(1), np.full(flat.shape, 1 / flat.shape[1])
        else:
            y[cell] = flat.max(1)
            weights = np.arange(flat.shape[1])[:, None] == flat.argmax(1, keepdims=True)
        weights = weights.reshape(x[window].shape)
        vjp[window] += np.where(weights, weights * dy[cell][:, None, None], 0)
        jvp[cell] = (weights * dx[window]).sum((1, 2))
    return y, vjp, jvp


def run(pool, x, ratio, dy=1.0, **options):
    """The pool's result and its VJP, from one compilation."""

    def both(x, dy):
        def output(x):
            result = pool(x, ratio, **options)
            return result.output, result

        y, pullback, result = jax.vjp(output, x, has_aux=True)
        return result, pullback(jnp.broadcast_to(dy, y.shape).astype(y.dtype))[0]

    return jax.jit(both)(x, dy)


@both_pools
@pytest.mark.parametrize(
    ("height", "width", "ratio", "overlapping"),
    [
        (10, 7, (1.5, 1.4), False),
        (10, 7, (1.5, 1.4), True),
        (20, 35, (6.5, 11), True),  # loops
        (67, 140, (30, 70), True),  # an axis at a time
        (3, 1500, (1, 750), False),  # nested loops
    ],
)
def test_output_and_gradient(pool, height, width, ratio, overlapping):
    x = normal(2, height, width, 3).round()  # many ties
    dy = normal(2, int(height / ratio[0]), int(width / ratio[1]), 3, seed=1)
    (y, rows, cols), dx = run(pool, x, ratio, dy, overlapping=overlapping)
    expected_y, expected_dx, _ = reference(pool, x, rows, cols, overlapping, dy)
    assert_allclose(y, expected_y, atol=1e-6)
    assert_allclose(dx, expected_dx, atol=1e-6)


@both_pools
def test_channels_first(pool):
    x = normal(2, 3, 10, 7)
    (y, rows, cols), dx = run(pool, x, (1, 1, 1.5, 2.2), data_format="NCHW")
    expected_y, expected_dx, _ = reference(pool, x.transpose(0, 2, 3, 1), rows, cols, False, 1.0)
    assert y.shape == (2, 3, 6, 3)
    assert_allclose(y, expected_y.transpose(0, 3, 1, 2), atol=1e-6)
    assert_allclose(dx, expected_dx.transpose(0, 3, 1, 2), atol=1e-6)


@both_pools
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float64])
def test_floats_keep_their_dtype_and_round_once(pool, dtype):
    x = (3e4 + 1e3 * normal(1, 2, 9, 2).astype(np.float64)).astype(dtype)  # float16 sums overflow
    with jax.enable_x64(dtype == jnp.float64):
        (y, rows, cols), dx = run(pool, x, (2, 2.2))
    expected_y, expected_dx, _ = reference(pool, x, rows, cols, False, 1.0)
    assert y.dtype == dx.dtype == dtype
    assert rows.dtype == cols.dtype == np.int32
    for actual, expected in (y, expected_y), (dx, expected_dx):
        assert_allclose(np.float64(actual), np.float64(expected.astype(dtype)), rtol=1e-15)


@pytest.mark.parametrize(
    ("dtype", "width", "ratio"),
    [
        (np.int32, 7, 2.2),
        (np.int32, 100_000, 50_000),
        (np.int64, 7, 2.2),
        (np.uint32, 7, 2.2),
        (np.uint8, 7, 2.2),
        (np.int16, 7, 2.2),
    ],
)
def test_integers_truncate_toward_zero_and_never_wrap(dtype, width, ratio):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (5, 2, width, 4), dtype)
    x[0], x[1], x[2] = limits.max, limits.min, x[2] >> (limits.bits - 3)
    with jax.enable_x64(dtype == np.int64):
        mean, rows, cols = avg_pool(x, (2, ratio), overlapping=True)
        largest = max_pool(x, (2, ratio), overlapping=True).output
    assert mean.dtype == largest.dtype == dtype
    for cell, window in cells(rows, cols, True):
        total, area = x[window].astype(object).sum((1, 2)), x[window][0, :, :, 0].size
        assert np.asarray(mean)[cell].tolist() == (np.sign(total) * (abs(total) // area)).tolist()
        assert_array_equal(np.asarray(largest)[cell], x[window].max((1, 2)))


def test_images_that_get_huge_pages_pool_as_their_halves_do():
    def pooled(x):
        y, pullback = jax.vjp(lambda x: tfl.fractional_max_pool(x, 1.2, key=key).output, x)
        return y, *pullback(y)

    key, x = jax.random.key(0), np.random.default_rng(0).random((2, 160, 160, 128), np.float32)
    for whole, *halves in zip(pooled(x), pooled(x[:1]), pooled(x[1:]), strict=True):
        assert np.array_equal(whole, np.concatenate(halves))


def test_ratio_one():
    x = image([1, 2, 9, 3])
    assert_array_equal(avg_pool(x, 1).output, x)
    assert_array_equal(avg_pool(x, 1, overlapping=True).output, image([1.5, 5.5, 6, 3]))


def test_max_gradient_at_ratio_one_of_a_single_channel():
    x, dy = normal(1, 28, 28, 1), normal(1, 28, 28, 1, seed=1)
    result, dx = run(max_pool, x, 1, dy)
    assert_array_equal(result.output, x)
    assert_array_equal(dx, dy)


@pytest.mark.parametrize("size", [2, 3, 7, 41])
def test_average_of_huge_values_is_finite(size):
    largest = np.finfo(np.float32).max
    x = np.broadcast_to(np.float32([3e38, largest, -largest, 1e-30]), (1, size, size, 4))
    # Under jit the boundaries are constants, which invites XLA to rearrange the arithmetic.
    y = jax.jit(lambda x: avg_pool(x, size).output)(x)
    assert_allclose(y, x[:, :1, :1], rtol=1e-6)


def test_long_sums_stay_accurate():
    y = avg_pool(np.full((1, 1, 100_000, 1), 0.1, np.float32), (1, 100_000)).output
    assert_allclose(y, 0.1, rtol=2e-6)


def test_max_propagates_nan_and_minus_infinity():
    nan, inf = np.nan, np.inf
    x = image([1, nan, nan, 1, nan, nan, -inf, -inf, inf, nan, 2, 2])
    result, dx = run(max_pool, x, (1, 2))
    assert_array_equal(result.output, image([nan, nan, nan, -inf, nan, 2]))
    assert_array_equal(dx, image([0, 1, 1, 0, 1, 0, 1, 0, 0, 1, 1, 0]))


@both_pools
@pytest.mark.parametrize(("size", "ratio"), [(8, 1.5), (50, 16)])
def test_inf_and_nan_stay_in_their_cells(pool, size, ratio):
    count = int(size / ratio)
    x, dy = normal(8, size, size, 3), normal(8, count, count, 3)
    for values in x, dy:
        for index, place in enumerate(np.linspace(0, values.shape[1] - 1, 8, dtype=int)):
            values[index, place, -1 - place] = np.nan, np.inf, -np.inf
    (y, rows, cols), dx = run(pool, x, ratio, dy, overlapping=True)
    with np.errstate(invalid="ignore"):
        expected_y, expected_dx, _ = reference(pool, x, rows, cols, True, dy)
    assert_allclose(y, expected_y, atol=1e-6)
    assert_allclose(dx, expected_dx, atol=1e-6)


@both_pools
@pytest.mark.parametrize("shape", [(0, 6, 6, 2), (2, 6, 6, 0)])
def test_empty_batch_or_channels(pool, shape):
    (y, rows, _), dx = run(pool, np.zeros(shape, np.float32), 2)
    assert (y.shape, dx.shape) == ((shape[0], 3, 3, shape[3]), shape)
    assert rows.tolist() == [0, 2, 4, 6]


@both_pools
def test_forward_mode_and_second_derivatives(pool):
    x, v = normal(1, 5, 7, 2), normal(1, 5, 7, 2, seed=1)

    def forward(x):
        return pool(x, (2.5, 1.4), overlapping=True).output

    gradient = jax.grad(lambda x: (jax.checkpoint(forward)(x) ** 3).sum() / 6)

    @jax.jit
    def derivatives(x, v):
        over_forward = jax.grad(
            lambda x: jax.jvp(lambda x: (forward(x) ** 3).sum() / 6, [x], [v])[1]
        )
        over_reverse = jax.grad(lambda x: jnp.vdot(gradient(x), v))
        products = jax.jvp(gradient, [x], [v])[1], over_reverse(x), over_forward(x)
        return pool(x, (2.5, 1.4))[1:], jax.jvp(forward, [x], [v])[1], products

    (rows, cols), tangent, hessian_products = derivatives(x, v)
    y, _, expected_tangent = reference(pool, x, rows, cols, True, dx=v)
    _, expected_product, _ = reference(pool, x, rows, cols, True, dy=y * expected_tangent)
    assert_allclose(tangent, expected_tangent, atol=1e-6)
    for product in hessian_products:
        assert_allclose(product, expected_product, atol=1e-5)


def with_key(pool):
    """(x, key) -> the gradient of half the squared output, and the pool's result."""

    def loss(x, key):
        result = pool.func(x, 1.6, key=key)
        return (result.output**2).sum() / 2, result

    return jax.grad(loss, has_aux=True)


def assert_matches(pool, x, dx, result):
    y, rows, cols = result
    expected_y = reference(pool, x, rows, cols, False)[0]
    assert_allclose(y, expected_y, atol=1e-6)
    assert_allclose(dx, reference(pool, x, rows, cols, False, expected_y)[1], atol=1e-6)


@both_pools
@pytest.mark.parametrize("transform", ["vmap", "scan"])
def test_each_image_gets_its_own_regions(pool, transform):
    x, keys = normal(3, 1, 16, 13, 2), jax.random.split(jax.random.key(0), 3)
    if transform == "vmap":
        mapped = jax.jit(jax.vmap(with_key(pool)))(x, keys)
    else:
        mapped = jax.lax.map(lambda pair: with_key(pool)(*pair), (x, keys))
    dx, result = jax.device_get(mapped)
    assert len(np.unique(result.row_pooling_sequence, axis=0)) == 3
    for i in range(3):
        assert_matches(pool, x[i], dx[i], [part[i] for part in result])


@both_pools
def test_shard_map_with_a_key_per_device_sums_a_shared_input_gradient(pool):
    mesh = jax.make_mesh((2,), ("device",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    x, keys = normal(1, 16, 13, 2), jax.random.split(jax.random.key(0), 2)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("device")), out_specs=(P(), P("device")))
    def step(x, keys):
        dx, result = with_key(pool)(x, keys[0])
        return dx, [part[None] for part in result]

    dx, results = jax.device_get(step(x, keys))
    expected_dx = 0
    for y, rows, cols in zip(*results, strict=True):
        expected_y, share, _ = reference(pool, x, rows, cols, False, y)
        assert_allclose(y, expected_y, atol=1e-6)
        expected_dx += share
    assert_allclose(dx, expected_dx, atol=1e-6)


@both_pools
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_batch_and_channels_need_no_communication(pool, axis_type):
    mesh = jax.make_mesh((2, 2), ("n", "c"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])
    x = jax.device_put(normal(2, 16, 13, 2), NamedSharding(mesh, P("n", None, None, "c")))
    with jax.set_mesh(mesh):
        key = jax.random.key(0)
        compiled = jax.jit(with_key(pool)).lower(x, key).compile()
        assert_matches(pool, x, *jax.device_get(compiled(x, key)))
    assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", compiled.as_text())


@both_pools
def test_lowers_for_accelerators_with_gathers_alone(pool):
    exported = jax.export.export(jax.jit(with_key(pool)), platforms=["cuda", "tpu"])
    text = exported(normal(2, 16, 13, 2), jax.random.key(0)).mlir_module()
    assert "callback" not in text
    scatters = re.findall(r'"stablehlo\.scatter".*?\}\) : .*?-> tensor<(\w+)>', text, re.DOTALL)
    assert set(scatters) == {"16xi32", "13xi32"}  # these only mark where the cells start


@both_pools
@pytest.mark.parametrize("ratio", [30, 3000])
def test_large_ratios_do_not_unroll(pool, ratio):
    gradient = jax.value_and_grad(lambda x: pool(x, ratio, overlapping=True).output.sum())
    text = jax.jit(gradient).lower(jax.ShapeDtypeStruct((1, 3000, 3000, 1), np.float32)).as_text()
    assert 0 < text.count('"stablehlo.gather"') < 80


@both_pools
def test_forward_and_backward_store_almost_nothing(pool):
    def step(x, dy):
        y, pullback = jax.vjp(lambda x: pool(x, 1.44, overlapping=True).output, x)
        return y, y + 1, pullback(dy)  # a second consumer tempts XLA to store every gather

    x, dy = (jax.ShapeDtypeStruct((16, n, n, 64), np.float32) for n in (64, 44))
    with jax.default_device(jax.devices("cpu")[0]):
        memory = jax.jit(step).lower(x, dy).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * x.size / 3
