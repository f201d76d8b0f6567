"""The forward half of `grad`, with the model's lookups as kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core

from .._arrays import PyTree, is_compiling
from .._jaxprs import nested_equations, trace
from ..kernels import automatic_mesh, row_axes
from ._rewrite import rewrite
from .rules._indexing import row_access


def forward(function: Callable[[PyTree], PyTree], inputs: PyTree, has_aux: bool) -> PyTree:
    """`jax.vjp`. The pass lets the lookups of tables that are split share one exchange."""
    vjp = functools.partial(jax.vjp, function, inputs, has_aux=has_aux)
    if not is_compiling():
        return vjp()
    if any(row_axes(x) or automatic_mesh(x) for x in map(jax.typeof, jax.tree.leaves(inputs))):
        return _rewritten(trace(vjp))
    if type(staging := core.find_top_trace(())).__name__ != "DynamicJaxprTrace":
        return vjp()
    with core.set_current_trace(_Gathers(staging, jax.tree.leaves(inputs))):
        return vjp()


def _rewritten(traced: Any) -> PyTree:
    return traced.rebuild(rewrite(traced.jaxpr, traced.inputs, for_speed=True))


class _Gathers:
    """Stands in for `jit`'s trace, and hands the pass each op that gathers rows of an input.

    Tracing the whole function aside would refuse one that `jax.grad` takes, such as one that
    splits a key and keeps the new one for later.
    """

    def __init__(self, staging: Any, inputs: Sequence[jax.Array]) -> None:
        self._staging, self._inputs = staging, set(map(id, inputs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._staging, name)

    def process_primitive(self, op: core.Primitive, operands: Any, params: Any, /) -> PyTree:
        may_gather = op in (lax.gather_p, core.primitives.jit_p)
        if may_gather and not self._inputs.isdisjoint(map(id, operands)):
            with core.set_current_trace(self._staging):
                traced = trace(functools.partial(op.bind, **params), *operands)
                if any(map(row_access, nested_equations(traced.jaxpr))):
                    return _rewritten(traced)
        return self._staging.process_primitive(op, operands, params)
