"""Checks that many tests share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorflow_lite_py as tfl
from tensorflow_lite_py.kernels import backend_for

MIB = 2**20

needs_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="checks the CPU's own code")
needs_library = pytest.mark.skipif(
    not backend_for().describe().startswith("native"), reason="checks the C++ library"
)
needs_bfloat16_writes = pytest.mark.skipif(
    backend_for().writes_whole_table(jnp.bfloat16), reason="this XLA cannot write bfloat16 in place"
)
BFLOAT16 = pytest.param("bfloat16", marks=needs_bfloat16_writes)


def import_nnx():
    """Flax's NNX may lag behind the newest JAX. tests/autodiff/test_steps.py never skips it."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def is_sparse(leaf):
    return isinstance(leaf, tfl.IndexedSlices)


def densify(tree):
    return jax.tree.map(lambda x: x.to_dense() if is_sparse(x) else x, tree, is_leaf=is_sparse)


def numpy_dense(values, indices, shape):
    """What an IndexedSlices stands for, worked out in float64 NumPy."""
    dense = np.zeros((shape[0] + 1, *shape[1:]))
    np.add.at(dense, np.asarray(indices), np.asarray(values, np.float64))
    return dense[:-1]


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    actual, expected = densify(actual), densify(expected)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if hasattr(a, "dtype") and jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, e = jax.random.key_data(a), jax.random.key_data(e)
        assert np.shape(a) == np.shape(e)
        wide = np.complex128 if np.iscomplexobj(e) else np.float64
        np.testing.assert_allclose(np.asarray(a, wide), np.asarray(e, wide), rtol, atol)


def assert_lazy(actual, plain, old, rows, rtol=1e-5, atol=1e-6):
    """The tallest arrays are `plain` in those rows, and hold the bits of `old` elsewhere."""
    leaves = [jax.tree.leaves(x) for x in (actual, plain, old)]
    height = max(len(x) for x in leaves[2] if x.ndim)
    others = np.setdiff1d(np.arange(height), rows)
    for new, expected, before in zip(*leaves, strict=True):
        if new.shape[:1] == (height,):
            new, expected, before = map(np.asarray, (new, expected, before))
            assert new[others].tobytes() == before[others].tobytes()
            new, expected = new[np.asarray(rows)], expected[np.asarray(rows)]
        assert_close(new, expected, rtol, atol)


def normal(seed, *shape, dtype=np.float32):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(dtype))


def integers(seed, high, *shape):
    return jnp.asarray(np.random.default_rng(seed).integers(0, high, shape, np.int32))


def struct(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def temporaries(function, *args, donate=()):
    """Bytes of scratch memory in the compiled program."""
    compiled = jax.jit(function, donate_argnums=donate).lower(*args).compile()
    return compiled.memory_analysis().temp_size_in_bytes
