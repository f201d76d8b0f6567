import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorflow_lite_py as tfl
from tests.support import MIB, assert_close, struct, temporaries


def numpy_adagrad(var, accum, lr, grad, indices, update_slots, epsilon):
    var, accum = var.astype(float), accum.astype(float)
    for row, index in zip(grad, indices, strict=True):
        accum[index] += update_slots * row**2
        var[index] -= lr * row / (np.sqrt(accum[index]) + (epsilon or 0))
    return var, accum


@given(st.integers(0, 2**31), st.sampled_from([1, 70]), st.booleans(), st.sampled_from([None, 0.1]))
def test_matches_a_numpy_loop(seed, count, update_slots, epsilon):
    rng = np.random.default_rng(seed)
    var, grad = np.float32(rng.normal(size=(7, 3))), np.float32(rng.normal(size=(count, 3)))
    arguments = var, abs(var) + 0.1, 0.3, grad, rng.integers(0, 7, count)
    result = tfl.sparse_apply_adagrad(*arguments, update_slots=update_slots, epsilon=epsilon)
    assert_close(result, numpy_adagrad(*arguments, update_slots, epsilon), atol=1e-5)


@pytest.mark.parametrize(
    ("grad", "dtype", "options", "step", "accum"),
    [
        ([3, 4], "float32", {}, 1.8, 25),
        ([4, 3], "float32", {}, 1.6, 25),
        ([], "float32", {}, 0, 0),
        ([0], "float32", {}, 0, 0),
        ([1e-30], "float32", {}, 1, 0),
        ([3], "float32", {"update_slots": False}, 0, 0),
        ([3e19], "float32", {}, 1, np.finfo("float32").max),
        ([300], "float16", {}, 1, np.finfo("float16").max),
        ([1e-4], "float16", {"epsilon": 1e-7}, 0.999, 0),
        ([3j], "complex64", {}, 1j, 9),
    ],
)
def test_edges(grad, dtype, options, step, accum):
    zero, indices = jnp.zeros(1, dtype), [0] * len(grad)
    result = tfl.sparse_apply_adagrad(zero, zero, 1.0, jnp.array(grad, dtype), indices, **options)
    assert [x.dtype for x in result] == [dtype] * 2
    assert_close(result, (np.array([-step]), np.array([accum], dtype)), 1e-3, 0)


@pytest.mark.parametrize(("dtype", "start"), [(jnp.bfloat16, 256), (jnp.float16, 2048)])
def test_narrow_accumulators(dtype, start):
    var, grad = jnp.zeros(1, dtype), jnp.ones(8, dtype)
    assert tfl.sparse_apply_adagrad(var, var + start, 1, grad, [0] * 8)[1] == start + 8
    assert tfl.sparse_apply_adagrad(var, jnp.float32([start]), 1, grad[:1], [0])[1] == start + 1


def test_no_duplicate_is_lost():
    zeros, count = jnp.zeros((2, 64)), 20_000
    var, accum = tfl.sparse_apply_adagrad(zeros, zeros, 1, jnp.ones((count, 64)), [1] * count)
    assert (accum[1] == count).all()
    assert_close(var[1], np.full(64, -(np.arange(1, count + 1) ** -0.5).sum()), 1e-4)


def test_traced_ids_out_of_range_are_skipped():
    apply = jax.jit(tfl.sparse_apply_adagrad)
    var, accum = apply(jnp.zeros(3), jnp.zeros(3), 1, jnp.ones(3), jnp.array([-1, 3, 1]))
    assert (var.tolist(), accum.tolist()) == ([0, -1, 0], [0, 1, 0])


@pytest.mark.parametrize("update_slots", [True, False])
def test_updates_in_place(update_slots):
    def apply(*arguments):
        return tfl.sparse_apply_adagrad(*arguments, update_slots=update_slots)

    table, ids = struct(10**6, 64), struct(4096, dtype=jnp.int32)
    assert temporaries(apply, table, table, 0.1, struct(4096, 64), ids, donate=(0, 1)) < 16 * MIB


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": [-1]}, ValueError, "indices holds -1"),
        ({"indices": [3]}, ValueError, "indices holds 3"),
        ({"indices": [[0]]}, ValueError, "indices must be a vector"),
        ({"indices": [0, 1]}, ValueError, "one row for each index"),
        ({"lr": [1.0]}, ValueError, "lr must be a scalar"),
        ({"var": np.zeros(3, int)}, TypeError, "var must hold floats"),
        ({"accum": np.zeros(2)}, ValueError, "one shape"),
        ({"epsilon": -1}, ValueError, "epsilon"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {"var": np.zeros(3), "accum": np.zeros(3), "lr": 1.0, "grad": [1.0], "indices": [0]}
    with pytest.raises(error, match=message):
        tfl.sparse_apply_adagrad(**good | change)
