"""Picks each kernel's form, when a program is lowered."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr
from jax.extend.mlir import ir
from jax.interpreters import mlir

from .._arrays import promoting
from .._jaxprs import in_aval
from . import _jobs, _sharded, _xla
from ._launch import launch_p, with_operands
from ._library import load_library
from ._lookups import look_up_p, spread_bags_p, sum_bags_p
from ._merge import group_ids_p, sum_rows_p
from ._primitive import Form, Kernel, settings_for, trace_form
from ._queue import queue_p
from ._rows import add_rows_p, set_rows_p, take_rows_p, zero_padding_p
from ._spread_merge import group_spread_p, sum_spread_p
from ._squares import sum_squares_p
from ._touched import cover_p, keep_p, touched_p

_SCATTERS_BFLOAT16 = jax.__version_info__ >= (0, 12)  # on the CPU, in place
_MAKE_WHOLE_ARRAYS = [
    f"stablehlo.{op}"
    for op in ("constant", "custom_call", "scatter", "while", "optimization_barrier")
]


class Target(NamedTuple):
    cpu: bool
    split: bool  # XLA is to partition the program over devices


def describe() -> str:
    """The form in which the kernels run on the default device, and why."""
    if (platform := jax.default_backend()) != "cpu":
        return f"plain JAX, because the device is a {platform.upper()}"
    return load_library().description


def writes_whole_table(dtype: np.dtype) -> bool:
    """Whether writing a row on the default device costs a pass over a table of this dtype."""
    on_plain_cpu = jax.default_backend() == "cpu" and load_library().target is None
    return on_plain_cpu and dtype == jnp.bfloat16 and not _SCATTERS_BFLOAT16


def _is_in_memory(table: ir.Value, if_unknown: bool) -> bool:
    """Whether XLA holds this array whole.

    If not, it may be a cast or a scaled table. XLA computes those at just the rows that its own
    gather reads, but would build them whole for the library.
    """
    source = table.owner
    if isinstance(source, ir.Block):  # an argument, and an inner function's could be anything
        return if_unknown or str(getattr(source.owner, "sym_name", "")) == '"main"'
    if (name := source.operation.name) in ("stablehlo.reshape", "sdy.sharding_constraint"):
        return _is_in_memory(source.operands[0], if_unknown)
    return name in _MAKE_WHOLE_ARRAYS or (if_unknown and not name.startswith("stablehlo."))


def _stack_of(table: ir.Value) -> _xla.Stack:
    """The shape of the stack of tables that this is a flat view of, if it is.

    XLA copies a donated array that is written through a reshape. So a write undoes the reshape and
    redoes it on its result, and both pairs cancel.
    """
    source = table.owner
    if isinstance(source, ir.Block) or source.operation.name != "stablehlo.reshape":
        return None
    flat, stack = (tuple(ir.RankedTensorType(x.type).shape) for x in (table, source.operands[0]))
    is_stack = len(stack) > 1 and min(stack) > 0 and flat == (stack[0] * stack[1], *stack[2:])
    return stack if is_stack else None


def _suits_library(
    job: ClosedJaxpr, operands: Sequence[ir.Value], if_unknown: bool = False
) -> bool:
    eqn = job.eqns[-1]
    if eqn.primitive not in (look_up_p, take_rows_p, sum_bags_p):
        return True
    is_small = in_aval(eqn).shape[0] <= in_aval(eqn, 1).size
    return is_small or _is_in_memory(operands[job.jaxpr.invars.index(eqn.invars[0])], if_unknown)


def _native_form(
    kernel: Kernel,
    avals: Sequence[ShapedArray],
    operands: Sequence[ir.Value],
    params: dict[str, Any],
    library: str,
) -> Form | None:
    if kernel is launch_p:
        jobs = params["jobs"]
    else:
        jobs = [trace_form(kernel.bind, avals, params)]
        # XLA fuses a lone mask into its neighbours.
        if kernel is zero_padding_p or not _jobs.is_native(jobs[0].eqns[0]):
            return None
    suited = [_suits_library(job, own) for job, own in with_operands(jobs, operands)]
    if not any(suited):
        return None
    return lambda *arrays, **_: _jobs.run(
        library, jobs, suited, list(map(_stack_of, operands)), arrays
    )


def _sharded_form(
    kernel: Kernel,
    avals: Sequence[ShapedArray],
    operands: Sequence[ir.Value],
    params: dict[str, Any],
) -> Form | None:
    if kernel in (zero_padding_p, spread_bags_p, sum_squares_p):  # XLA fuses these
        return None
    jobs = params["jobs"] if kernel is launch_p else [trace_form(kernel.bind, avals, params)]
    plans = [
        plan if (plan := _sharded.plan(job)) and _suits_library(job, own, if_unknown=True) else None
        for job, own in with_operands(jobs, operands)
    ]
    return (lambda *arrays, **_: _sharded.run(jobs, plans, arrays)) if any(plans) else None


def _xla_form(
    kernel: Kernel, avals: Sequence[ShapedArray], table: ir.Value, target: Target
) -> Form:
    if kernel in (take_rows_p, look_up_p):
        return _xla.with_two_slots(kernel.plain)
    if kernel in (set_rows_p, add_rows_p):
        as_bits = target.cpu and avals[0].dtype == jnp.bfloat16 and not _SCATTERS_BFLOAT16
        stack = None if target.split else _stack_of(table)
        write: Form = partial(_xla.set_as_bits if as_bits else _xla.set_unique, stack=stack)
        add = partial(_xla.add_unique, write=write, stack=stack)
        return _xla.with_two_slots(write if kernel is set_rows_p else add)
    if kernel is sum_rows_p and avals[0].size:
        return _xla.sum_dropping if target.cpu or target.split else _xla.sum_sorted
    if kernel is sum_squares_p and target.cpu and not target.split:
        return _xla.sum_squares_together
    return kernel.plain


def _is_split(axes: Any) -> bool:
    if hasattr(axes, "manual_axes"):  # inside shard_map
        return any(
            size > 1 and name not in axes.manual_axes for name, size in axes.mesh.shape.items()
        )
    return axes.num_devices > 1


def _lower(kernel: Kernel, context: Any, *operands: ir.Value, **params: Any) -> Sequence[ir.Value]:
    module, avals = context.module_context, context.avals_in
    cpu = list(context.platforms or module.platforms) == ["cpu"]
    target = Target(cpu, _is_split(module.axis_context))
    form = _sharded_form(kernel, avals, operands, params) if target.split else None
    # An export may run where this library is not installed.
    if cpu and not (target.split or module.lowering_parameters.for_export):
        library = load_library().target
        form = _native_form(kernel, avals, operands, params, library) if library else None
    form = form or _xla_form(kernel, avals, operands[0], target)
    with settings_for(avals):
        return mlir.lower_fun(partial(form, **params))(context, *operands)


for _kernel in (
    *(look_up_p, sum_bags_p, spread_bags_p, group_ids_p, sum_rows_p, sum_squares_p),
    *(take_rows_p, add_rows_p, set_rows_p, zero_padding_p, launch_p),
    *(group_spread_p, sum_spread_p, queue_p),
):
    mlir.register_lowering(_kernel, partial(_lower, _kernel), cacheable=False)
for _kernel in keep_p, touched_p, cover_p:
    mlir.register_lowering(_kernel, mlir.lower_fun(promoting()(_kernel.plain)))
