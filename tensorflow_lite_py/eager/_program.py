"""Turns code that reads and writes Variables into a pure function of their values."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from tensorflow_lite_py._arrays import PyTree
from tensorflow_lite_py._jaxprs import bind, opened, split_arrays
from tensorflow_lite_py.autodiff._row_sparse import row_sparse
from tensorflow_lite_py.eager._custom_rules import check_jaxpr
from tensorflow_lite_py.eager._frame import Frame
from tensorflow_lite_py.eager._tracing import StandIn
from tensorflow_lite_py.eager._variable import Variable, writing


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """The jaxpr's outputs are the result's arrays, then the writes, then any initial values."""

    jaxpr: Any
    constants: Sequence[Any]
    reads: list[Variable]
    writes: list[Variable]
    uninitialised: list[Variable]
    rebuild: Callable[[Sequence[Any]], PyTree]

    @property
    def captured(self) -> list[jax.Array]:
        """The arrays that the function closes over."""
        return [x for x in self.constants if _is_captured(x)]

    def run(
        self, values: Sequence[Any], captured: Sequence[Any], arguments: Sequence[Any]
    ) -> tuple[list[Any], list[Any]]:
        """From what `reads` store, to the result's arrays and what `writes` are to store."""

        def evaluate(values: Any, captured: Any, arguments: Any) -> list[Any]:
            return jax.core.eval_jaxpr(self.jaxpr, self._filled(values, captured), *arguments)

        outputs = row_sparse(evaluate)(values, captured, arguments)
        first_write = len(outputs) - len(self.writes)
        return outputs[:first_write], outputs[first_write:]

    def initialise(self, arguments: Sequence[Any]) -> None:
        """Gives new Variables their values, running only the equations that those need."""
        jaxpr, variables = self.jaxpr, self.uninitialised
        wanted = jaxpr.outvars[len(jaxpr.outvars) - len(variables) :]
        needed, equations = set(map(id, wanted)), []
        for eqn in reversed(jaxpr.eqns):
            if any(id(var) in needed for var in eqn.outvars):
                needed.update(map(id, eqn.invars))
                equations.append(eqn)
        with writing(variables, arguments):
            constants = self._filled([v._read(raw=True) for v in self.reads], self.captured)
            inputs = [*jaxpr.constvars, *jaxpr.invars]
            env = dict(zip(inputs, [*constants, *arguments], strict=True))

            def read(atom: Any) -> Any:
                return atom.val if isinstance(atom, core.Literal) else env[atom]

            for eqn in reversed(equations):
                env.update(zip(eqn.outvars, bind(eqn, *map(read, eqn.invars)), strict=True))
            for variable, atom in zip(variables, wanted, strict=True):
                variable._commit(jax.numpy.array(read(atom), variable.dtype))
                variable._stored_type = jax.typeof(variable._stored())

    def _filled(self, values: Sequence[Any], captured: Sequence[Any]) -> list[Any]:
        stored, supply = dict(zip(self.reads, values, strict=True)), iter(captured)
        return [
            stored[x.variable] if isinstance(x, StandIn) else next(supply) if _is_captured(x) else x
            for x in self.constants
        ]


def stage(function: Callable[..., PyTree], arguments: Sequence[Any], frame: Frame) -> Program:
    """Traces `function(*arguments)` once. It finds its Variables as it goes."""
    found = []

    def traced(*arguments: Any) -> list[Any]:
        with frame.entered():
            arrays, rebuild = split_arrays(function(*arguments))
            found.append((list(frame.written), list(frame.initial), rebuild))
            return [*arrays, *frame.written.values(), *frame.initial.values()]

    jaxpr, constants = opened(jax.make_jaxpr(traced)(*arguments))
    if frame.differentiated:
        check_jaxpr(jaxpr)
    stand_ins = [x for x in constants if isinstance(x, StandIn)]
    for stand_in in stand_ins:
        if frame.entries.get(stand_in.variable) is not stand_in:
            stand_in.full_lower()  # it slipped past the frame, so might mean a value written since
    reads = list(dict.fromkeys(x.variable for x in stand_ins))
    return Program(jaxpr, constants, reads, *found[0])


def _is_captured(constant: Any) -> bool:
    return isinstance(constant, jax.Array) and not isinstance(constant, StandIn)
