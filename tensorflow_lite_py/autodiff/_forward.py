"""The forward half of `grad`, with the model's lookups as kernels."""

import functools
from collections.abc import Callable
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
    """`jax.vjp`. The pass lets the lookups of tables that may be split share one exchange."""
    vjp, given = (
        functools.partial(jax.vjp, function, inputs, has_aux=has_aux),
        jax.tree.leaves(inputs),
    )
    if not is_compiling():
        return vjp()
    outer, is_input = core.find_top_trace(()), set(map(id, given)).__contains__

    def aside(inner: Any, op: core.Primitive, operands: Any, params: Any) -> PyTree:
        """What follows from no input runs outside, such as a split of a key that is kept."""
        tracers = [x for x in operands if isinstance(x, jax.core.Tracer)]
        stays = any(is_input(id(x)) or x._trace is inner or isinstance(x, jax.Ref) for x in tracers)
        return (inner if stays or not tracers else outer).process_primitive(op, operands, params)

    def gathers(staging: Any, op: core.Primitive, operands: Any, params: Any) -> PyTree:
        """Hands the pass each op that gathers rows of an input."""
        if op in (lax.gather_p, core.primitives.jit_p) and any(map(is_input, map(id, operands))):
            with core.set_current_trace(staging):
                traced = trace(functools.partial(op.bind, **params), *operands)
                if any(map(row_access, nested_equations(traced.jaxpr))):
                    return _rewritten(traced)
        return staging.process_primitive(op, operands, params)

    def through(process: Callable[..., PyTree]) -> PyTree:
        with core.set_current_trace(_StandIn(core.find_top_trace(()), process)):
            return vjp()

    if any(row_axes(x) or automatic_mesh(x) for x in map(jax.typeof, given)):
        return _rewritten(trace(lambda: through(aside)))
    return through(gathers) if type(outer).__name__ == "DynamicJaxprTrace" else vjp()


def _rewritten(traced: Any) -> PyTree:
    return traced.rebuild(rewrite(traced.jaxpr, traced.inputs, for_speed=True))


class _StandIn:
    """A trace, with another way to process a primitive."""

    def __init__(self, staging: Any, process: Callable[..., PyTree]) -> None:
        self._staging, self.process_primitive = staging, functools.partial(process, staging)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._staging, name)
