"""Runs one primitive together with its VJP, both compiled once for each kind of call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, cast

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad

from ..._arrays import ArrayFunction, Arrays, PyTree, is_inexact
from ..._splices import splice, splice_tree
from ...autodiff._pullback import pull_back as run_pullback
from ...autodiff._reach import UNCONNECTED
from ...sparse._indexed_slices import Gradient, is_sparse
from ...sparse._quantized import QuantizedGradientError
from ..variables._custom_rules import check_custom_rules
from ..variables._tracing import Params, Placeholder, captured_by

Flags = tuple[bool, ...]
Types = dict[int, ShapedArray]  # of the outputs that are floats, by position


@jax.tree_util.register_dataclass
@dataclass
class Gradients:
    """For each followed operand: its gradient, or None, and whether ids chose its rows."""

    values: Sequence[Gradient | None]
    by_ids: Flags = field(metadata={"static": True})


# Takes cotangents by their outputs' positions, and which of the gradients are wanted.
Pullback = Callable[[dict[int, Gradient], Flags], Gradients]
Linearized = tuple[Arrays, Sequence[int], Pullback]  # the outputs, and which are floats

# By custom rule: those that are known not to branch. Uncompiled, each takes as long as twenty ops.
COMPILED_VJPS: dict[object, Callable[..., Arrays]] = {
    cast(Any, f).jvp: jax.jit(lambda x, dense, f=f: jax.vjp(f, x)[1](dense[0]))
    for f in (jax.nn.relu, jax.nn.relu6)
}


class NotDifferentiable(Exception):
    """JAX could not linearize the call, which has not run. The reason is the `__cause__`."""


def linearize_primitive(
    primitive: Primitive, operands: Arrays, params: Params, followed: Flags
) -> Linearized:
    # Eager indexing turns `x[0]` into a dynamic slice.
    fixed = primitive is lax.dynamic_slice_p and not isinstance(operands[-1], jax.Array)
    forward = _forward(primitive, tuple(params.items()), followed, fixed)
    outputs, residuals, plan = forward(*operands)
    pool = [*operands, *outputs, *residuals]
    return outputs, plan.floats, functools.partial(plan.backward, [pool[i] for i in plan.needs])


def linearize_call(call: ArrayFunction, operands: Arrays, followed: Flags) -> Linearized:
    """Uncompiled, for calls that may branch on values or move them between devices."""
    outputs, types, vjp = _vjp(call, operands, followed)
    return outputs, list(types), dense_pullback(lambda dense: vjp(_with_zeros(dense, types)))


def dense_pullback(vjp: Callable[..., Arrays], *residuals: object) -> Pullback:
    def pullback(cotangents: dict[int, Gradient], wanted: Flags) -> Gradients:
        dense = {i: x.to_dense() if is_sparse(x) else x for i, x in cotangents.items()}
        return Gradients(vjp(*residuals, dense), (False,) * len(wanted))

    return pullback


def as_list(primitive: Primitive, params: Params) -> ArrayFunction:
    def call(*operands: jax.Array) -> Arrays:
        result = primitive.bind(*operands, **params)
        return list(result) if primitive.multiple_results else [result]

    return call


@jax.tree_util.register_static
class _Plan:
    """A pullback without its arrays. It leaves `jit` as a static output, so is cached with it."""

    def __init__(self, vjp: PyTree, pool: list[jax.Array], types: Types, fixed: bool) -> None:
        residuals, self._vjp_of = splice_tree(vjp, lambda x: isinstance(x, jax.core.Tracer))
        self._types, self._fixed, self.floats = types, fixed, tuple(types)
        # A residual that is an operand or an output is named, not returned: `jit` would copy it.
        positions = {id(x): i for i, x in enumerate(pool)}
        for residual in residuals:
            if positions.setdefault(id(residual), len(pool)) == len(pool):
                pool.append(residual)
        self.needs = [positions[id(residual)] for residual in residuals]
        self.backward = jax.jit(self._backward, static_argnums=2, inline=True)

    def _backward(
        self, residuals: Arrays, cotangents: dict[int, Gradient], wanted: Flags
    ) -> Gradients:
        def pull_back(residuals: Arrays, dense: dict[int, jax.Array]) -> Arrays:
            return list(compress(self._vjp_of(residuals)(_with_zeros(dense, self._types)), wanted))

        def with_real_zeros(residuals: Arrays, dense: dict[int, jax.Array]) -> Arrays:
            zeros = {i: ad.zeros_like_aval(t) for i, t in self._types.items() if i not in dense}
            return pull_back(residuals, zeros | dense)

        as_dense = {i: self._types[i] if is_sparse(x) else x for i, x in cotangents.items()}
        try:
            jaxpr = jax.make_jaxpr(pull_back)(residuals, as_dense)
        except ValueError:  # JAX 0.10's scan cannot take a symbolic zero for a stacked output
            jaxpr = jax.make_jaxpr(with_real_zeros)(residuals, as_dense)
        for constant in captured_by({"jaxpr": jaxpr}):
            if isinstance(constant, Placeholder):  # a custom backward rule reads a Variable
                constant.refuse()
        inputs = [*residuals, *(cotangents[i] for i in sorted(cotangents))]
        found = [
            (None if reach is UNCONNECTED else x, reach.fixed is None and not self._fixed)
            for x, reach in run_pullback(jaxpr, inputs, lambda _, reach: reach is not UNCONNECTED)
        ]
        _, in_place = splice([(None, False)] * len(wanted), wanted)
        return Gradients(*zip(*in_place(found), strict=True))


@functools.lru_cache(maxsize=2048)
def _forward(
    primitive: Primitive, params: tuple[tuple[str, Any], ...], followed: Flags, fixed: bool
) -> Callable[..., tuple[Arrays, Arrays, _Plan]]:
    def forward(*operands: jax.Array) -> tuple[Arrays, Arrays, _Plan]:
        call = as_list(primitive, dict(params))
        try:
            check_custom_rules(call, dict(params), operands, followed)
            outputs, types, vjp = _vjp(call, operands, followed)
        except QuantizedGradientError:
            raise
        except Exception as error:
            raise NotDifferentiable from error
        plan = _Plan(vjp, pool := [*operands, *outputs], types, fixed)
        return outputs, pool[len(operands) + len(outputs) :], plan

    return jax.jit(forward, inline=True)


def _vjp(call: ArrayFunction, operands: Arrays, followed: Flags) -> tuple[Arrays, Types, PyTree]:
    primals, replace = splice(operands, followed)

    def of_followed(*primals: jax.Array) -> tuple[dict[int, jax.Array], dict[int, jax.Array]]:
        outputs = call(*replace(primals))
        floats = {i: x for i, x in enumerate(outputs) if is_inexact(jax.typeof(x))}
        return floats, {i: x for i, x in enumerate(outputs) if i not in floats}

    floats, vjp, others = jax.vjp(of_followed, *primals, has_aux=True)
    outputs = [x for _, x in sorted((floats | others).items())]
    return outputs, {i: jax.typeof(x) for i, x in floats.items()}, vjp


def _with_zeros(cotangents: PyTree, types: Types) -> PyTree:
    """Symbolic ones, which a pullback skips. An array of zeros would turn an inf into a NaN."""
    zeros = {i: ad.Zero(t.to_tangent_aval()) for i, t in types.items() if i not in cotangents}
    return zeros | cotangents
