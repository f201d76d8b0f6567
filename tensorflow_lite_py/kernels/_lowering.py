"""Lowers each kernel: by an exchange if it spans a mesh, and else on its platform's back end."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from .._arrays import Arrays
from . import backends
from .mesh._routes import run_on_mesh
from .primitives._kernel import KERNELS, Kernel, settings_for
from .primitives._rows import WRITES
from .primitives._sharding import replicated


def register_kernels() -> None:
    # One rule serves all platforms: JAX cannot export an uncached primitive that has several.
    for kernel in KERNELS:
        mlir.register_lowering(kernel, partial(_lower, kernel), cacheable=False)


def _lower(kernel: Kernel, rule: Any, *operands: ir.Value, **params: Any) -> Sequence[ir.Value]:
    def form(*arrays: jax.Array) -> Arrays:
        context = backends.Context(
            platforms=rule.platforms or rule.module_context.platforms,
            module=rule.module_context.module,
            partitioned=_is_partitioned(rule.module_context.axis_context),
            exported=rule.module_context.lowering_parameters.for_export,
            operands=dict(zip(map(id, arrays), operands, strict=True)),
        )
        if context.partitioned:
            backends.backend_for().prepare_collectives()
        if context.partitioned and (exchanged := run_on_mesh(kernel, context, arrays, params)):
            return exchanged
        if context.partitioned and kernel in WRITES:  # or XLA may add up a table from each device
            arrays = arrays[0], *map(replicated, arrays[1:])
        return backends.run(kernel, context, *arrays, **params)

    with settings_for(rule.avals_in):
        return mlir.lower_fun(form)(rule, *operands)


def _is_partitioned(axes: Any) -> bool:
    if not hasattr(axes, "manual_axes"):  # outside shard_map
        return axes.num_devices > 1
    return any(size > 1 and name not in axes.manual_axes for name, size in axes.mesh.shape.items())
