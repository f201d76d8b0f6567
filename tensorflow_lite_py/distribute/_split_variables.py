"""Runs a replica's program beside Variables that are split over the replicas.

The program is traced as if each replica held those tables whole. The equations that use one, or
its summed gradient, are run outside `shard_map`, on the arrays of all replicas. So rows travel as
they do in any jitted step. An equation that would need a whole table on one replica is refused.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NoReturn

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params, primitives
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from .. import kernels
from .._arrays import Arrays, vary_over
from .._jaxprs import avals_of, bind, has_label, live_equations, walk
from .._primitives import CALLS, CUSTOM_CALLS, RELABELS, all_gather_invariant_p
from ..eager.variables._staging import Staged
from ._replicas import FOR_HOMES, is_local, is_split


@dataclass(eq=False)
class _Value:
    array: Any = None  # None until the replicas have run its equation
    differs: bool = False  # between replicas, so that the array has a leading axis over them
    is_split: bool = False
    table: str = ""  # the label of the Variable, if it has a row for each of that one's


def run_with_split_variables(
    program: Staged, replica: ClosedJaxpr, stored: Arrays, shares: Arrays, mesh: Mesh
) -> tuple[Arrays, Arrays]:
    """The results and the writes of all replicas. `replica` is the trace of `program.run`."""
    runner = _Runner(mesh.abstract_mesh.update(axis_types=(AxisType.Auto,)))
    first_write = len(replica.out_avals) - len(program.writes)
    stacked = [True] * first_write + list(map(is_local, program.writes))
    split = [False] * first_write + list(map(is_split, program.writes))
    places = [NamedSharding(mesh, runner.spec(a or b)) for a, b in zip(stacked, split, strict=True)]

    @kernels.fuse
    def run(stored: Arrays, captured: Arrays, shares: Arrays) -> Arrays:
        pairs = zip(program.reads, stored, strict=True)
        inputs = [
            _Value(x, False, True, v.label) if is_split(v) else _Value(x, is_local(v))
            for v, x in pairs
        ]
        inputs += map(_Value, captured)
        for batch in shares:
            shape = batch.shape and (mesh.size, len(batch) // mesh.size, *batch.shape[1:])
            inputs.append(_Value(batch.reshape(shape), batch.ndim > 0))
        values, results = runner.walk(replica, inputs), []
        runner.flush()
        for x, is_stacked, stays_split, place in zip(values, stacked, split, places, strict=True):
            if x.table and not stays_split:
                _refuse(x, "a result or another Variable")
            array = jax.lax.broadcast(x.array, [mesh.size] * (is_stacked and not x.differs))
            results.append(jax.lax.with_sharding_constraint(array, place.update(mesh=runner.mesh)))
        if runner.inlined:
            return _without_derivative(runner.inlined, results, stored, captured, shares)
        return results

    on_any_axes = jax.sharding.auto_axes(run, out_sharding=places) if mesh.explicit_axes else run
    results = on_any_axes(stored, program.captured, shares)
    return results[:first_write], results[first_write:]


@dataclass
class _Runner:
    mesh: AbstractMesh
    waiting: list[tuple[JaxprEqn, list[_Value], list[_Value]]] = field(default_factory=list)
    inlined: str = ""  # a table for which a function has lost its own derivative

    def spec(self, is_split: bool) -> jax.P:
        return jax.P(*self.mesh.axis_names[:is_split])

    def walk(self, jaxpr: ClosedJaxpr, inputs: Sequence[_Value]) -> list[_Value]:
        live = live_equations(jaxpr, [True] * len(jaxpr.out_avals))
        return walk(jaxpr, inputs, self._step, _constant, equations=live)

    def flush(self) -> None:
        """Runs the waiting equations on each replica."""
        waiting, self.waiting = self.waiting, []
        given = [*{x: 0 for _, xs, _ in waiting for x in xs if isinstance(x.array, jax.Array)}]
        made = [x for _, _, results in waiting for x in results]

        @kernels.fuse
        def on_replica(arrays: Arrays) -> Arrays:
            own = {x: a[0] if x.differs else a for x, a in zip(given, arrays, strict=True)}
            for eqn, operands, results in waiting:
                axes = (x.manual_axis_type.varying for x in avals_of(eqn.invars))
                typed = map(vary_over, (own.get(x, x.array) for x in operands), axes)
                own.update(zip(results, bind(eqn, list(typed)), strict=True))
            return [own[x][None] if x.differs else own[x] for x in made]

        inputs, outputs = ([self.spec(x.differs) for x in values] for values in (given, made))
        mapped = jax.shard_map(on_replica, mesh=self.mesh, in_specs=(inputs,), out_specs=outputs)
        for x, array in zip(made, mapped([x.array for x in given]) if made else (), strict=True):
            x.array = array

    def _step(self, eqn: JaxprEqn, operands: list[_Value]) -> Sequence[_Value]:
        op, params = eqn.primitive, eqn.params
        table = next((x for x in operands if x.table), None)
        if op is all_gather_invariant_p and has_label((eqn,), FOR_HOMES):
            return [_Value(jax.lax.collapse(self._arrays(operands)[0], 0, 2), is_split=True)]
        if any(x.is_split for x in operands):
            if op is kernels.launch_p:
                jobs = kernels.with_operands(params["jobs"], operands)
                return [x for job, own in jobs for x in self.walk(job, own)]
            if op in (primitives.jit_p, *CALLS, *CUSTOM_CALLS):
                self.inlined = table.table if table and op in CUSTOM_CALLS else self.inlined
                return self.walk(params.get("jaxpr") or params["call_jaxpr"], operands)
            if table and op in RELABELS:
                return operands
            is_read = op in kernels.READS and table is operands[0]
            is_own = any(x.differs for x in operands) or any(jaxprs_in_params(params))
            if is_read or not (is_own or op in RELABELS or eqn.effects):
                return self._for_all(eqn, operands, None if is_read else table)
            if table:
                _refuse(table, op.name)
        made = [_Value(differs=bool(x.manual_axis_type.varying)) for x in avals_of(eqn.outvars)]
        self.waiting.append((eqn, operands, made))
        return made

    def _for_all(self, eqn: JaxprEqn, operands: list[_Value], table: _Value | None) -> list[_Value]:
        params = eqn.params | {key: None for key in eqn.params if key.endswith("sharding")}
        if place := params.get("place"):
            params["place"] = replace(place, mesh=self.mesh)
        op, differs = eqn.primitive, any(x.differs for x in operands)
        made = op.bind(*self._arrays(operands), **op.get_bind_params(params))
        label, height = (table.table, len(table.array)) if table else ("", 0)
        return [
            _Value(x, differs, x.ndim > 0 and not differs, label if height in x.shape else "")
            for x in (made if op.multiple_results else [made])
        ]

    def _arrays(self, values: Sequence[_Value]) -> Arrays:
        if any(x.array is None for x in values):
            self.flush()
        return [x.array for x in values]


def _constant(atom: Any, x: Any) -> _Value:
    """NumPy's copy forgets the mesh that it was traced on."""
    return _Value(x if isinstance(x, jax.Array) else np.array(x, atom.aval.dtype))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_derivative(label: str, outputs: Arrays, *inputs: Arrays) -> Arrays:
    return outputs


@_without_derivative.defjvp
def _refuse_derivative(label: str, *_: object) -> NoReturn:
    raise ValueError(
        f"strategy.run cannot be differentiated where {label}, which is split over devices, goes "
        "through a custom_jvp or custom_vjp function. Take the gradient inside run instead."
    )


def _refuse(value: _Value, use: str) -> NoReturn:
    raise ValueError(
        f"strategy.run would gather all of {value.table}, which is split over devices, on each "
        f"replica, for {use}. Only look its rows up and update them, outside any loop or cond, or "
        "use it in a tfl.function, without run."
    )
