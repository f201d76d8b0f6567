"""JAX's primitives that have no public name, and groups of primitives that several layers need.

tests/autodiff/test_rules.py traces a program for each, so a rename in JAX fails there.
"""

from jax import lax
from jax.extend.core import Primitive, primitives
from jax.interpreters import ad, partial_eval


def _unexported(name: str) -> Primitive:
    """Found in JAX's tables of rules. If it is gone, a primitive that nothing matches."""
    known = *ad.primitive_jvps, *ad.primitive_transposes, *partial_eval.dce_rules
    return next((primitive for primitive in known if primitive.name == name), Primitive(name))


all_gather_invariant_p = _unexported("all_gather_invariant")
psum_invariant_p = _unexported("psum_invariant")
pvary_p = _unexported("pvary")
reshard_p = _unexported("reshard")
shard_map_p = _unexported("shard_map")

ADDS = lax.add_p, primitives.add_jaxvals_p  # the second adds cotangents
PSUMS = lax.psum_p, psum_invariant_p
CALLS = {primitives.closed_call_p, _unexported("eval_jaxpr")}  # one and the same in JAX 0.12
CUSTOM_CALLS = primitives.custom_jvp_call_p, primitives.custom_vjp_call_p
# These change where or how an array is held, but none of its elements.
RELABELS = (
    *(lax.copy_p, lax.device_put_p, lax.sharding_constraint_p),
    *(primitives.name_p, pvary_p, reshard_p),
)
