"""A jaxpr as one flat list of nodes, with the calls that could hide a fusion opened."""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import primitives

from tensorflow_lite_py._jaxprs import Equation, bind, is_literal, opened
from tensorflow_lite_py.kernels._launch import launch_p, with_operands
from tensorflow_lite_py.kernels._primitive import Kernel
from tensorflow_lite_py.kernels._slotwise import COPIES, ELEMENTWISE

Arrays = MutableMapping["Value", Any]


@dataclass(frozen=True, eq=False)
class Value:
    aval: Any
    known: Any = None  # what it is, unless a node makes it
    is_literal: bool = False

    def read(self, arrays: Arrays) -> Any:
        return arrays.get(self, self.known)


class Node(NamedTuple):
    eqn: Equation
    inputs: list[Value]
    outputs: list[Value]

    def run(self, arrays: Arrays) -> None:
        results = bind(self.eqn, *(value.read(arrays) for value in self.inputs))
        arrays.update(zip(self.outputs, results, strict=True))


def flatten(jaxpr: Any) -> tuple[list[Node], list[Value]]:
    """The nodes and the results of a jaxpr that takes no arguments."""
    nodes: list[Node] = []

    def walk(closed: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr, constants = opened(closed)
        env = {var: Value(var.aval, x) for var, x in zip(jaxpr.constvars, constants, strict=True)}
        env.update(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> Value:
            return (
                Value(atom.aval, atom.val, not atom.aval.shape) if is_literal(atom) else env[atom]
            )

        for eqn in jaxpr.eqns:
            inputs = list(map(read, eqn.invars))
            if eqn.primitive is launch_p:
                jobs = with_operands(eqn.params["jobs"], inputs)
                outputs = [value for job, own in jobs for value in walk(job, own)]
            elif _is_worth_opening(eqn):
                outputs = walk(eqn.params["jaxpr"], inputs)
            else:
                outputs = [Value(var.aval) for var in eqn.outvars]
                nodes.append(Node(eqn, inputs, outputs))
            env.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    return nodes, walk(jaxpr, ())


def _is_worth_opening(eqn: Equation) -> bool:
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


def _is_scalar(eqn: Equation) -> bool:
    return all(getattr(var.aval, "shape", None) == () for var in (*eqn.invars, *eqn.outvars))
