"""The CPU's form is used for running, and the plain form for everything else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tensorflow_lite_py._tuned import tuned
from tests.support import assert_close, needs_cpu, struct

X, IDS = jnp.array([1.0, 2.0, 3.0]), jnp.array([2, 2])


@jax.jit
def twice_or_cosine(x, ids):
    """The two forms differ on purpose, so that each test can tell which one it met."""
    return tuned(lambda x, ids: 2 * x[ids], lambda x, ids: jnp.cos(x[ids + 9]), x, ids)


@needs_cpu
def test_the_cpu_runs_its_own_form_unseen_by_checkify():
    error, result = checkify.checkify(twice_or_cosine, checkify.index_checks)(X, IDS)
    assert_close(result, np.cos([3.0, 3.0]))
    assert error.get() is None


@pytest.mark.parametrize(("platform", "is_tuned"), [("cpu", True), ("cuda", False), ("tpu", False)])
def test_each_platform_lowers_its_form(platform, is_tuned):
    exported = jax.export.export(twice_or_cosine, platforms=[platform])(struct(3), IDS)
    assert ("stablehlo.cosine" in exported.mlir_module()) == is_tuned


def test_derivatives_are_the_plain_forms():
    def function(x):
        return twice_or_cosine(x, IDS)

    assert jax.jvp(function, [X], [X])[1].tolist() == [6, 6]
    assert jax.grad(lambda x: function(x).sum())(X).tolist() == [0, 0, 4]
    assert jax.linear_transpose(function, X)(jnp.ones(2))[0].tolist() == [0, 0, 4]


def test_batches_and_disabled_jit_run_the_plain_form():
    assert jax.vmap(twice_or_cosine, (None, 1))(X, IDS[:, None]).tolist() == [[6, 6]]
    with jax.disable_jit():
        assert twice_or_cosine(X, IDS).tolist() == [6, 6]


def test_meshes_run_the_plain_form():
    explicit = jax.make_mesh((1,), ("i",))
    by_shards = jax.shard_map(twice_or_cosine, mesh=explicit, in_specs=P(), out_specs=P())
    assert jax.jit(by_shards)(X, IDS).tolist() == [6, 6]
    assert twice_or_cosine(*jax.device_put((X, IDS), NamedSharding(explicit, P()))).tolist() == [
        6,
        6,
    ]
    two = NamedSharding(Mesh(jax.devices("cpu")[:2], "i"), P())
    unseen_in_types = jax.jit(twice_or_cosine, in_shardings=two)
    assert unseen_in_types(np.asarray(X), np.asarray(IDS)).tolist() == [6, 6]


def test_settings_scoped_inside_jit_reach_both_forms():
    def add_tiny(x):
        return x + jnp.float32(1) * 2**-40 - x

    @jax.jit
    def function(x):
        with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
            return tuned(add_tiny, add_tiny, x.astype(jnp.float64)).astype(jnp.float32)

    with jax.numpy_dtype_promotion("strict"):
        assert function(X).tolist() == [2**-40] * 3
