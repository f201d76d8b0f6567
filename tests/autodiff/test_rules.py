"""Rules are keyed by the primitives that JAX really emits. If it renames or replaces one, the
pass would go dense without a word, so that has to fail here."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from tensorflow_lite_py import _primitives, kernels
from tensorflow_lite_py._jaxprs import nested_equations
from tensorflow_lite_py.autodiff.rules import RULES
from tensorflow_lite_py.autodiff.rules._backgrounds import ELEMENTWISE
from tensorflow_lite_py.autodiff.rules._registry import rule_for

MESH = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])


def on_devices(function, **options):
    return jax.shard_map(function, mesh=MESH, in_specs=jax.P(), out_specs=jax.P(), **options)


def varying(x):
    return lax.pcast(x, "x", to="varying")


def with_custom_vjp(x):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))
    return function(x)


# A rule for a primitive that is not elementwise needs a function here that emits it.
EMITTERS = [
    lambda x: (x.sum(), x.max(), x.min(), (x > 0).all(), (x > 0).any()),
    lambda x: (x[None], x.reshape(2, 4), x[None].squeeze(0), jnp.copy(x), lax.stop_gradient(x)),
    lambda x: (jax.device_put(x), checkpoint_name(x, "name"), jax.nn.relu(x), with_custom_vjp(x)),
    lambda x: jax.sharding.reshard(x, jax.NamedSharding(MESH, jax.P("x"))),
    lambda x: lax.with_sharding_constraint(
        x, jax.NamedSharding(jax.sharding.Mesh(MESH.devices, "x"), jax.P())
    ),
    jax.value_and_grad(lambda x: x[jnp.arange(2)].sum() + x[x.argmax()]),
    lambda x: (jax.jit(jnp.sin)(x), jax.checkpoint(jnp.sin)(x), lax.map(jnp.sin, x)),
    lambda x: jax.random.bits(jax.random.key(0), x.shape),
    lambda x: lax.bitcast_convert_type(x, jnp.int32),
    lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.cos, x),
    lambda x: lax.while_loop(lambda x: x[0] > 0, jnp.sin, x),
    on_devices(lambda x: lax.psum(varying(x), "x")),
    on_devices(lambda x: lax.psum(x, "x"), check_vma=False),
    on_devices(lambda x: lax.all_gather(varying(x), "x", to="invarying")),
]


def test_every_rule_is_for_a_primitive_that_jax_emits():
    jaxprs = [jax.make_jaxpr(emit)(jnp.ones(8)) for emit in EMITTERS]
    emitted = {eqn.primitive for jaxpr in jaxprs for eqn in nested_equations(jaxpr)}
    unexported = {x for name, x in vars(_primitives).items() if name.endswith("_p")}
    ours = {primitive for primitive in RULES if isinstance(primitive, kernels.Kernel)}
    internal = _primitives.CALLS  # only some of JAX's transformations leave these behind
    assert (RULES.keys() | unexported) - ELEMENTWISE.keys() - ours - internal - emitted == set()


def test_a_primitive_has_one_rule():
    with pytest.raises(ValueError, match="already have a rule"):
        rule_for(lax.add_p)(lambda *_: None)
