"""A jaxpr as one flat list of nodes, with the calls that could hide a fusion opened."""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.core import Atom, ShapedArray
from jax.extend.core import JaxprEqn, Literal, primitives

from ..._jaxprs import AnyJaxpr, avals_of, bind, walk
from ..primitives._kernel import Kernel
from ._launch import launch_p, with_operands
from ._slotwise import COPIES, ELEMENTWISE

Computed = MutableMapping["Edge", jax.Array]


@dataclass(frozen=True, eq=False)
class Edge:
    """A value of the graph. Compared by identity."""

    aval: ShapedArray
    known: Any = None  # what it is, unless a node makes it
    is_literal: bool = False

    def read(self, arrays: Computed) -> jax.Array:
        return arrays.get(self, self.known)


class Node(NamedTuple):
    eqn: JaxprEqn
    inputs: list[Edge]
    outputs: list[Edge]

    def run(self, arrays: Computed) -> None:
        results = bind(self.eqn, [value.read(arrays) for value in self.inputs])
        arrays.update(zip(self.outputs, results, strict=True))


def flatten(jaxpr: AnyJaxpr, inputs: Sequence[Edge] = ()) -> tuple[list[Node], list[Edge]]:
    """The nodes and the results of a jaxpr."""
    nodes: list[Node] = []

    def lift(atom: Atom, known: jax.Array) -> Edge:
        (aval,) = avals_of([atom])
        return Edge(aval, known, isinstance(atom, Literal) and not aval.shape)

    def step(eqn: JaxprEqn, inputs: list[Edge]) -> list[Edge]:
        if eqn.primitive is launch_p:
            jobs = with_operands(eqn.params["jobs"], inputs)
            return [value for job, own in jobs for value in walk(job, own, step, lift)]
        if _is_worth_opening(eqn):
            return walk(eqn.params["jaxpr"], inputs, step, lift)
        nodes.append(Node(eqn, inputs, list(map(Edge, avals_of(eqn.outvars)))))
        return nodes[-1].outputs

    return nodes, walk(jaxpr, inputs, step, lift)


def _is_worth_opening(eqn: JaxprEqn) -> bool:
    """Whether it is a `jit` that holds a kernel, or only arithmetic, as `jnp.where` does."""
    if eqn.primitive is not primitives.jit_p:
        return False
    shardings = *eqn.params["in_shardings"], *eqn.params["out_shardings"]
    if any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings):
        return False
    inner = eqn.params["jaxpr"].eqns
    arithmetic = *ELEMENTWISE, *COPIES, lax.reduce_sum_p
    return any(isinstance(e.primitive, Kernel) for e in inner) or all(
        e.primitive in arithmetic or _is_scalar(e) or _is_worth_opening(e) for e in inner
    )


def _is_scalar(eqn: JaxprEqn) -> bool:
    return all(getattr(var.aval, "shape", None) == () for var in (*eqn.invars, *eqn.outvars))
