"""Runs one primitive together with its VJP, both compiled once for each kind of call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad

from tensorflow_lite_py._jaxprs import opened
from tensorflow_lite_py.autodiff._interpreter import Goal
from tensorflow_lite_py.autodiff._reach import Reach, reach_of_outputs
from tensorflow_lite_py.autodiff._rewrite import rewrite
from tensorflow_lite_py.eager._custom_rules import check_custom_rules
from tensorflow_lite_py.eager._tracing import StandIn, captured_by, symbolic_zero
from tensorflow_lite_py.eager._variable import is_differentiable
from tensorflow_lite_py.sparse._indexed_slices import is_sparse

# pullback({output position: cotangent}, wanted) -> a gradient or None for each followed operand
Pullback = Callable[[dict[int, Any], tuple[bool, ...]], Sequence[Any]]
Linearized = tuple[Sequence[Any], Sequence[int], Pullback]  # the outputs; which are floats


@jax.tree_util.register_pytree_node_class
class Gradients(list[Any]):
    """What a pullback returns, if it knows how far each gradient reaches."""

    def __init__(self, gradients: Iterable[Any], reach: tuple[Reach, ...]) -> None:
        super().__init__(gradients)
        self.reach = reach

    def tree_flatten(self) -> tuple[list[Any], tuple[Reach, ...]]:
        return list(self), self.reach

    @classmethod
    def tree_unflatten(cls, reach: tuple[Reach, ...], gradients: Iterable[Any]) -> Gradients:
        return cls(gradients, reach)


class NotDifferentiable(Exception):
    """JAX could not linearize the call, which has not run. The reason is the `__cause__`."""


def linearize_primitive(
    primitive: Any, operands: Sequence[Any], params: dict[str, Any], followed: tuple[bool, ...]
) -> Linearized:
    # Eager indexing turns `x[0]` into a dynamic slice, but a static slice's gradient is dense.
    dense = primitive.name == "dynamic_slice" and not isinstance(operands[-1], jax.Array)
    outputs, residuals, plan = _forward(primitive, tuple(params.items()), followed, dense)(
        *operands
    )
    pool = [*operands, *outputs, *residuals]
    return outputs, plan.floats, functools.partial(plan.backward, [pool[i] for i in plan.needs])


def linearize_call(
    call: Callable[..., Sequence[Any]], operands: Sequence[Any], followed: tuple[bool, ...]
) -> Linearized:
    """Uncompiled, for calls that may branch on values or move them between devices."""
    outputs, floats, vjp = _vjp(call, operands, followed)
    types = {i: jax.typeof(outputs[i]) for i in floats}

    def pullback(cotangents: dict[int, Any], wanted: tuple[bool, ...]) -> Sequence[Any]:
        dense = {i: x.to_dense() if is_sparse(x) else x for i, x in cotangents.items()}
        return vjp(_with_zeros(dense, types))

    return outputs, floats, pullback


def as_list(primitive: Any, params: dict[str, Any]) -> Callable[..., list[Any]]:
    def call(*operands: Any) -> list[Any]:
        result = primitive.bind(*operands, **params)
        return list(result) if primitive.multiple_results else [result]

    return call


@jax.tree_util.register_static
class _Plan:
    """A pullback without its arrays. It leaves `jit` as a static output, so is cached with it."""

    def __init__(self, vjp: Any, pool: list[Any], types: dict[int, Any], dense: bool) -> None:
        leaves, self._structure = jax.tree.flatten(vjp)
        traced = [isinstance(leaf, jax.core.Tracer) for leaf in leaves]
        self._constants = [None if t else x for x, t in zip(leaves, traced, strict=True)]
        self._types, self._dense, self.floats = types, dense, tuple(types)
        # A residual that is an operand or an output is named, not returned: `jit` would copy it.
        positions = {id(x): i for i, x in enumerate(pool)}
        self.needs = []
        for leaf in (x for x, t in zip(leaves, traced, strict=True) if t):
            if id(leaf) not in positions:
                positions[id(leaf)] = len(pool)
                pool.append(leaf)
            self.needs.append(positions[id(leaf)])
        self.backward = jax.jit(self._backward, static_argnums=2, inline=True)

    def _backward(
        self, residuals: list[Any], cotangents: dict[int, Any], wanted: tuple[bool, ...]
    ) -> list[Any]:
        def pull_back(residuals: list[Any], dense: dict[int, Any]) -> list[Any]:
            supply = iter(residuals)
            leaves = [next(supply) if x is None else x for x in self._constants]
            gradients = jax.tree.unflatten(self._structure, leaves)(_with_zeros(dense, self._types))
            return [x for x, keep in zip(gradients, wanted, strict=True) if keep]

        as_dense = {i: self._types[i] if is_sparse(x) else x for i, x in cotangents.items()}
        try:
            jaxpr = jax.make_jaxpr(pull_back)(residuals, as_dense)
        except ValueError:  # JAX 0.10's scan cannot take a symbolic zero for a stacked output

            def with_real_zeros(residuals: list[Any], dense: dict[int, Any]) -> list[Any]:
                zeros = {i: ad.zeros_like_aval(t) for i, t in self._types.items() if i not in dense}
                return pull_back(residuals, zeros | dense)

            jaxpr = jax.make_jaxpr(with_real_zeros)(residuals, as_dense)
        for constant in captured_by({"jaxpr": jaxpr}):
            if isinstance(constant, StandIn):  # a custom backward rule reads a Variable
                constant.full_lower()
        inputs = [*residuals, *(cotangents[i] for i in sorted(cotangents))]
        gradients = rewrite(jaxpr, inputs, Goal.LOOKUPS, [not self._dense] * sum(wanted))
        given = [Reach.NOWHERE] * len(residuals) + [Reach.COTANGENT] * len(cotangents)
        found = (None if zero else x for x, zero in zip(gradients, _zeros(jaxpr), strict=True))
        supply = zip(found, reach_of_outputs(jaxpr, given), strict=True)
        pairs = [next(supply) if keep else (None, Reach.NOWHERE) for keep in wanted]
        return Gradients((x for x, _ in pairs), tuple(reach for _, reach in pairs))


@functools.lru_cache(maxsize=2048)
def _forward(
    primitive: Any, params: tuple[tuple[str, Any], ...], followed: tuple[bool, ...], dense: bool
) -> Callable[..., tuple[list[Any], list[Any], _Plan]]:
    def forward(*operands: Any) -> tuple[list[Any], list[Any], _Plan]:
        call = as_list(primitive, dict(params))
        try:
            check_custom_rules(call, dict(params), operands, followed)
            outputs, floats, vjp = _vjp(call, operands, followed)
        except Exception as error:
            raise NotDifferentiable from error
        pool = [*operands, *outputs]
        plan = _Plan(vjp, pool, {i: jax.typeof(outputs[i]) for i in floats}, dense)
        return outputs, pool[len(operands) + len(outputs) :], plan

    return jax.jit(forward, inline=True)


def _vjp(
    call: Callable[..., Sequence[Any]], operands: Sequence[Any], followed: tuple[bool, ...]
) -> tuple[list[Any], list[int], Any]:
    def of_followed(*primals: Any) -> tuple[dict[int, Any], dict[int, Any]]:
        supply = iter(primals)
        outputs = call(*(next(supply) if f else x for x, f in zip(operands, followed, strict=True)))
        floats = {i: x for i, x in enumerate(outputs) if is_differentiable(jax.typeof(x))}
        return floats, {i: x for i, x in enumerate(outputs) if i not in floats}

    primals = [x for x, f in zip(operands, followed, strict=True) if f]
    floats, vjp, others = jax.vjp(of_followed, *primals, has_aux=True)
    return [x for _, x in sorted((floats | others).items())], list(floats), vjp


def _with_zeros(cotangents: dict[int, Any], types: dict[int, Any]) -> dict[int, Any]:
    return {i: cotangents[i] if i in cotangents else symbolic_zero(t) for i, t in types.items()}


def _zeros(closed: Any) -> list[bool]:
    """Which outputs are the zeros that JAX gives an operand that is not connected."""
    jaxpr = opened(closed)[0]
    zeros: set[int] = set()

    def is_zero(atom: Any) -> bool:
        return not np.any(atom.val) if isinstance(atom, core.Literal) else id(atom) in zeros

    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("broadcast_in_dim", "pvary") and is_zero(eqn.invars[0]):
            zeros.add(id(eqn.outvars[0]))
    return list(map(is_zero, jaxpr.outvars))
