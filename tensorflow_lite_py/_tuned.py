"""Gives a function a faster form on the CPU, without changing what it means.

The fastest CPU code uses loops of unknown length, which cannot be differentiated or batched well,
and drops padding as out of range, which `checkify` would report. So it is put in only at lowering.
Derivatives, `vmap` and other platforms use the plain function, and `checkify` sees neither.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

tuned_p = core.Primitive("tuned_for_cpu")
tuned_p.multiple_results = True


def tuned(
    plain: Callable[..., Any], on_cpu: Callable[..., Any], *arrays: Any, tables: int = 0
) -> Any:
    """`plain(*arrays)`, compiled as `on_cpu(*arrays)` for one CPU device. Call it under `jit`.

    The first `tables` arrays may be whole tables, which the row-sparsity pass needs to know.
    """
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    if any(mesh.size > 1 or mesh.explicit_axes or mesh.manual_axes for mesh in meshes):
        return plain(*arrays)
    jaxpr, results = jax.make_jaxpr(plain, return_shape=True)(*arrays)
    # Traced now, under the caller's settings, and kept where walkers of jaxprs do not look.
    on_cpu = core.jaxpr_as_fun(jax.make_jaxpr(on_cpu)(*arrays))
    outputs = tuned_p.bind(
        *arrays, jaxpr=jaxpr, on_cpu=on_cpu, tables=tables, x64=jax.enable_x64.value
    )
    return jax.tree.unflatten(jax.tree.structure(results), outputs)


def _plain(*arrays: Any, jaxpr: Any, **_: Any) -> list[Any]:
    return core.jaxpr_as_fun(jaxpr)(*arrays)


def _lower(context: Any, *operands: Any, for_cpu: bool, **params: Any) -> Any:
    # jit's own shardings show only here. Split over devices, a loop would talk on every turn.
    is_split = getattr(context.module_context.axis_context, "num_devices", 1) > 1
    function = params["on_cpu"] if for_cpu and not is_split else partial(_plain, **params)
    with jax.enable_x64(params["x64"]):
        return mlir.lower_fun(function)(context, *operands)


def _plain_of(positions: Sequence[int], arrays: Sequence[Any], jaxpr: Any) -> Callable[..., Any]:
    """The plain function of the arguments at `positions`, with the others held."""

    def function(*chosen: Any) -> list[Any]:
        given = dict(zip(positions, chosen, strict=True))
        return _plain(*(given.get(i, x) for i, x in enumerate(arrays)), jaxpr=jaxpr)

    return function


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    function = _plain_of(moving, primals, params["jaxpr"])
    _, slopes = jax.jvp(function, [primals[i] for i in moving], [tangents[i] for i in moving])
    return tuned_p.bind(*primals, **params), slopes


def _transpose(cotangents: Sequence[Any], *arrays: Any, jaxpr: Any, **_: Any) -> list[Any]:
    linear = [i for i, x in enumerate(arrays) if ad.is_undefined_primal(x)]
    function = _plain_of(linear, arrays, jaxpr)
    transposed = jax.linear_transpose(function, *(arrays[i].aval for i in linear))
    found = dict(zip(linear, transposed(list(map(ad.instantiate_zeros, cotangents))), strict=True))
    return [found.get(i) for i in range(len(arrays))]


def _batch(arrays: Sequence[Any], axes: Sequence[Any], jaxpr: Any, **_: Any) -> tuple[Any, Any]:
    outputs = jax.vmap(core.jaxpr_as_fun(jaxpr), tuple(axes))(*arrays)
    return outputs, [0] * len(outputs)


tuned_p.def_impl(_plain)
tuned_p.def_abstract_eval(lambda *_, jaxpr, **__: jaxpr.out_avals)
ad.primitive_jvps[tuned_p] = _jvp
ad.primitive_transposes[tuned_p] = _transpose
batching.primitive_batchers[tuned_p] = _batch
mlir.register_lowering(tuned_p, partial(_lower, for_cpu=False))
mlir.register_lowering(tuned_p, partial(_lower, for_cpu=True), platform="cpu")
