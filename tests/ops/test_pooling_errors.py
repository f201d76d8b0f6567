import jax
import numpy as np
import pytest

import tensorflow_lite_py as tfl

X = np.zeros((1, 6, 8, 2), np.float32)
BY_KEY = {"deterministic": False}


@pytest.mark.parametrize("pool", [tfl.fractional_avg_pool, tfl.fractional_max_pool])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"pooling_ratio": 0.9}, ValueError, "between 1 and x's height, 6, got 0.9"),
        ({"pooling_ratio": (2, 8.5)}, ValueError, r"x's width, 8, got \(2, 8.5\)"),
        ({"pooling_ratio": np.nan}, ValueError, "pooling_ratio .* got nan"),
        ({"pooling_ratio": np.inf}, ValueError, "pooling_ratio .* got inf"),
        ({"pooling_ratio": (2, 2, 2, 1)}, ValueError, "1 for the batch and the channels"),
        ({"pooling_ratio": (1, 2, 2, 2)}, ValueError, "1 for the batch and the channels"),
        ({"pooling_ratio": (1, 2, 2, 1), "data_format": "NCHW"}, ValueError, "channels of NCHW"),
        ({"pooling_ratio": (1, 2, 2)}, ValueError, r"four numbers, got \(1, 2, 2\)"),
        ({"pooling_ratio": "2"}, TypeError, "pooling_ratio must hold real numbers, got '2'"),
        ({"pooling_ratio": None}, TypeError, "pooling_ratio must hold real numbers, got None"),
        ({"x": X[0]}, ValueError, r"rank 4 \(NHWC\), got shape \(6, 8, 2\)"),
        ({"x": X[:, :0]}, ValueError, "x has a height of 0"),
        ({"x": X > 0}, TypeError, "x must hold real floats or integers, got bool"),
        ({"x": X + 1j}, TypeError, "got complex64"),
        ({"x": np.full(X.shape, 2**40)}, ValueError, "x holds 1099511627776.*jax_enable_x64"),
        ({"data_format": "HWCN"}, ValueError, "data_format .* got 'HWCN'"),
        ({"overlapping": "no"}, TypeError, "overlapping must be True or False.* got 'no'"),
        ({"seed": 1.5}, TypeError, "seed must be an integer.* got 1.5"),
        (BY_KEY, ValueError, "neither key nor deterministic=True"),
        ({"key": np.uint32([0, 1])}, ValueError, "both key and deterministic=True"),
        (BY_KEY | {"seed": 3}, ValueError, "seed=3 and seed2=0 need deterministic=True"),
        (BY_KEY | {"seed2": 3, "key": np.uint32([0, 1])}, ValueError, "need deterministic=True"),
        (BY_KEY | {"key": 7}, TypeError, "key must be a JAX random key, got 7"),
        (BY_KEY | {"key": np.zeros(2)}, TypeError, "key .* got an array of float64"),
        (BY_KEY | {"key": np.zeros((3, 2), np.uint32)}, ValueError, "single key.*jax.vmap"),
    ],
)
def test_bad_arguments(pool, changes, error, message):
    with jax.enable_x64(False), pytest.raises(error, match=message):
        pool(**{"x": X, "pooling_ratio": 1.5, "deterministic": True} | changes)


@pytest.mark.parametrize("name", ["pooling_ratio", "seed", "pseudo_random"])
def test_traced_options(name):
    def pool(value):
        return tfl.fractional_avg_pool(X, **{"pooling_ratio": 2, name: value}, deterministic=True)

    with pytest.raises(TypeError, match=f"{name} .*traced"):
        jax.jit(pool)(1)


def test_cells_too_large_for_an_exact_integer_mean():
    x = jax.ShapeDtypeStruct((1, 2**15, 2**15, 1), np.int32)
    with pytest.raises(ValueError, match="too many to average in int32"):
        jax.eval_shape(lambda x: tfl.fractional_avg_pool(x, 2**15, deterministic=True), x)


def test_raw_uint32_keys_are_accepted():
    result = jax.eval_shape(lambda k: tfl.fractional_avg_pool(X, 2, key=k), np.uint32([0, 1]))
    assert result.output.shape == (1, 3, 4, 2)
