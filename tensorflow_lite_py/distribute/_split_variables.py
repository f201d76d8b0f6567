"""Runs a replica's program on its own rows of the Variables that are split over the replicas.

The program is traced as if each replica held those tables whole. Here each op on one is done on the
shards instead, and an op that would need all of it in one place is refused.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, primitives

from .. import kernels
from .._arrays import Arrays, vary_alike, vary_over
from .._jaxprs import bind, in_aval, live_equations, out_aval, trace, walk
from .._primitives import CALLS, CUSTOM_CALLS, RELABELS
from ..autodiff.rules._backgrounds import ELEMENTWISE
from ..eager.variables._staging import Staged
from ._replicas import is_split, whole_type


@dataclass(frozen=True)
class Shard:
    """This replica's rows of a table. `label` names the Variable that it follows from."""

    rows: jax.Array
    label: str


Value = Shard | jax.Array


def run_with_split_variables(
    program: Staged, stored: Arrays, shares: Arrays, axis: str
) -> tuple[Arrays, Arrays]:
    """`program.run`, where a split Variable's array is this replica's rows of it."""
    cells = list(zip(program.reads, stored, strict=True))
    as_whole = [whole_type(cell) if is_split(cell) else x for cell, x in cells]
    traced = trace(program.run, as_whole, program.captured, shares)

    @kernels.fuse
    def run() -> tuple[Arrays, Arrays]:
        own = [Shard(x, cell.label) if is_split(cell) else x for cell, x in cells]
        inputs = [*own, *traced.inputs[len(own) :]]
        inlined: list[str] = []
        outputs, new = traced.rebuild(_run_on_shards(traced.jaxpr, inputs, axis, inlined))
        pairs = zip(program.writes, new, strict=True)
        new = [_own_rows(x, axis) if is_split(cell) else x for cell, x in pairs]
        for x in (x for x in (*outputs, *new) if isinstance(x, Shard)):
            _refuse(x, "a result or another Variable")
        return _without_derivative(
            inlined[0], outputs, stored, shares, program.captured
        ) if inlined else outputs, new

    return run()


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_derivative(label: str, outputs: Arrays, *inputs: Arrays) -> Arrays:
    return outputs


@_without_derivative.defjvp
def _refuse_derivative(label: str, *_: object) -> NoReturn:
    raise ValueError(
        f"strategy.run cannot be differentiated where {label}, which is split over devices, goes "
        "through a custom_jvp or custom_vjp function. Take the gradient inside run instead."
    )


def _run_on_shards(
    jaxpr: ClosedJaxpr, inputs: Sequence[Value], axis: str, inlined: list[str]
) -> list[Value]:
    """A function that has to be inlined loses its own derivative. `inlined` gains its table."""

    def step(eqn: JaxprEqn, operands: list[Any]) -> Sequence[Value]:
        op, params = eqn.primitive, eqn.params
        if (table := next((x for x in operands if isinstance(x, Shard)), None)) is None:
            return bind(eqn, operands)
        if op is kernels.launch_p:
            jobs = kernels.with_operands(params["jobs"], operands)
            return [x for job, own in jobs for x in _run_on_shards(job, own, axis, inlined)]
        if op in (primitives.jit_p, *CALLS, *CUSTOM_CALLS):
            inlined.extend([table.label] if op in CUSTOM_CALLS else [])
            body = params.get("jaxpr") or params["call_jaxpr"]
            return _run_on_shards(body, operands, axis, inlined)
        if op is lax.stop_gradient_p:
            return [Shard(lax.stop_gradient(table.rows), table.label)]
        if op in RELABELS and len(operands) == 1:
            return [table]
        if op in ELEMENTWISE:
            height = out_aval(eqn).shape[0]
            own = [x if _is_shared(x, height) else _own_rows(x, axis) for x in operands]
            if any(
                jax.typeof(x).manual_axis_type.varying for x in operands if not isinstance(x, Shard)
            ):
                _refuse(
                    table, "a value that differs between replicas, such as a penalty's gradient"
                )
            return [Shard(bind(eqn, vary_alike(*own))[0], table.label)]
        if op is lax.reduce_sum_p:
            sums = lax.reduce_sum(table.rows, params["axes"])
            if 0 not in params["axes"]:
                return [Shard(sums, table.label)]
            return [vary_over(lax.psum(sums, axis), out_aval(eqn).manual_axis_type.varying)]
        only_first = not any(isinstance(x, Shard) for x in operands[1:])
        if op in kernels.READS and only_first:
            return [_read(eqn, table.rows, *operands[1:], axis=axis)]
        if op in kernels.WRITES and only_first and not out_aval(eqn).manual_axis_type.varying:
            ids = _in_shard(operands[1], len(table.rows), axis)
            return [Shard(op(table.rows, ids, operands[2])[0], table.label)]
        _refuse(table, op.name)

    return walk(jaxpr, inputs, step, equations=live_equations(jaxpr, [True] * len(jaxpr.out_avals)))


def _own_rows(table: Value, axis: str) -> jax.Array:
    if isinstance(table, Shard):
        return table.rows
    height = len(table) // lax.axis_size(axis)
    table = vary_over(jnp.asarray(table), frozenset([axis]))
    return lax.dynamic_slice_in_dim(table, lax.axis_index(axis) * height, height)


def _refuse(table: Shard, use: str) -> NoReturn:
    raise ValueError(
        f"strategy.run would gather all of {table.label}, which is split over devices, on each "
        f"replica, for {use}. Only look its rows up and update them, outside any loop or cond, or "
        "use it in a tfl.function, without run."
    )


def _is_shared(x: Value, height: int) -> bool:
    return not isinstance(x, Shard) and jnp.shape(x)[:1] != (height,)


def _read(eqn: JaxprEqn, shard: jax.Array, *by_slot: jax.Array, axis: str) -> jax.Array:
    """Each replica reads the rows that it holds for all of them, and zeros for the others."""
    height, differs = in_aval(eqn).shape[0], bool(out_aval(eqn).manual_axis_type.varying)
    ids, *weights = lax.all_gather(by_slot, axis) if differs else by_slot
    if eqn.primitive is not kernels.sum_bags_p and eqn.params.get("mode") != "fill":
        ids = jnp.clip(ids, 0, height - 1)
    is_wrong = ((ids < 0) | (ids > height)) & (lax.axis_index(axis) == 0)
    own = jnp.where(is_wrong, -1, _in_shard(ids, len(shard), axis))
    if eqn.primitive is kernels.sum_bags_p:
        shares = kernels.sum_bags(shard, own, next(iter(weights), None))
    else:
        shares = kernels.look_up(shard, own)
    total = lax.psum_scatter(shares, axis) if differs else lax.psum(shares, axis)
    return total.astype(shares.dtype)


def _in_shard(ids: jax.Array, height: int, axis: str) -> jax.Array:
    return kernels.in_shard(vary_over(ids, frozenset([axis])), height, (axis,))
