"""Says for each looked-up table whether a step stays sparse.

The step as written tells which inputs are tables. The program that the pass makes of it, which is
the one that runs, tells what they cost.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

from ... import kernels
from ..._arrays import PyTree, is_inexact
from ..._jaxprs import nested_equations, out_aval, trace
from .._rewrite import rewrite
from .._speed_up import is_wrapped, masked, unwrapped
from .._steps import Step, trace_step
from ..rules._lazy import is_mask
from ._blame import LAZY_HELPS
from ._costs import Costs
from ._report import ExplainReport
from ._survey import Lookup, Survey, arguments_of


def explain(step: Callable[..., Any], *args: Any, **kwargs: Any) -> ExplainReport:
    """Reports which of a step's tables stay sparse under `row_sparse`, without running it.

    Args:
        step: wrapped or not, or under `pmap`. Pass the jitted step to have its donation checked.
        args, kwargs: its arguments. Arrays may be `jax.ShapeDtypeStruct`s.

    Returns:
        A report to print. It gives each table's touched rows and whether it is sparse. For a
        dense one, it gives the line that made it so and the remedy.

    >>> def step(table, ids):
    ...     return table - 0.5 * jax.grad(lambda table: table[ids].sum())(table)
    >>> table, ids = jnp.ones((1000, 4)), jnp.array([1, 7])
    >>> print(tfl.explain(tfl.row_sparse(step), table, ids))  # doctest: +ELLIPSIS
    table  rows touched  cost
    table  2 of 1,000    sparse
    <BLANKLINE>
    Row kernels: ...
    """
    plain, lazy = unwrapped(step, through_jit=True)
    traced = trace_step(plain, args, kwargs, check=False)
    donated = _donated(step, args, kwargs) if isinstance(step, jax.stages.Wrapped) else None
    report = explain_traced(traced, lazy, donated)
    if is_wrapped(step) or not any(table.sparse for table in report.tables):
        return report
    return dataclasses.replace(report, unwrapped=_scatters_into_tables(traced, report))


def _scatters_into_tables(traced: Step, report: ExplainReport) -> bool:
    """As `jax.grad` does. `tfl.grad`, or a `row_sparse` further in, leaves no such scatter."""
    scatters = (x for x in nested_equations(traced.jaxpr) if x.primitive is jax.lax.scatter_add_p)
    names = [x.name for x in traced.layout.inputs]
    shapes = {traced.inputs[names.index(x.path)].shape for x in report.tables if x.sparse}
    return any(out_aval(eqn).shape in shapes for eqn in scatters)


def explain_traced(
    traced: Step, lazy: bool, donated: Sequence[bool] | None = None
) -> ExplainReport:
    report = _report(traced, lazy, donated)
    if lazy or not any(table.source for table in report.tables):
        return report
    try:
        if_lazy = _report(traced, lazy=True).tables
    except ValueError:  # it refuses this step
        return report
    tables = (
        dataclasses.replace(x, remedy=f"{LAZY_HELPS} Otherwise: {x.remedy}")
        if x.source and then.sparse
        else x
        for x, then in zip(report.tables, if_lazy, strict=True)
    )
    return dataclasses.replace(report, tables=tuple(tables))


def _report(traced: Step, lazy: bool, donated: Sequence[bool] | None = None) -> ExplainReport:
    jaxpr = masked(traced, lazy)
    # A table that falls back to the plain program is just as dense, but would not show why.
    rewritten = trace(partial(rewrite, jaxpr, for_speed=True, retreats=False), traced.inputs)
    inputs, names = arguments_of(traced.jaxpr), [x.name for x in traced.layout.inputs]
    as_written, as_run = Survey(traced.jaxpr, inputs), Survey(rewritten.jaxpr, inputs)
    costs = Costs(inputs, as_written, as_run, lazy, any(map(is_mask, nested_equations(jaxpr))))
    uses = Survey(jaxpr, own := arguments_of(jaxpr)).uses
    kept = {x.array.family for x in uses if x.site[-1].primitive is kernels.keep_p}
    found = _tables(as_written, traced.inputs)
    reports = [
        dataclasses.replace(
            costs.report(names[i], inputs[i].family, traced.inputs[i], lookups),
            lazy=own[i].family in kept,
        )
        for i, lookups in sorted(found.items())
    ]
    tables = {inputs[i].family for i in found}
    writes = ((x.array.family, x.site[-1].primitive) for x in as_run.writes if x.array.inputs)
    updated = {family for family, op in writes if op in kernels.WRITES or family in tables}
    copied = [
        name
        for name, x, array, given in zip(names, inputs, traced.inputs, donated or (), strict=False)
        if not given and x.family in updated and is_inexact(array)
    ]
    needed = dict(kernels.needed_after_writes(rewritten.jaxpr))
    reread = tuple(name for i, name in enumerate(names) if i in needed and name not in copied)
    backend = kernels.backend_for().describe()
    return ExplainReport(tuple(reports), (*copied, *reread), backend, lazy, reread=reread)


def _tables(survey: Survey, inputs: Sequence[jax.Array]) -> dict[int, list[Lookup]]:
    """The lookups of each input that is trained or, if none is, of any that is read by rows."""
    updated = {i for x in survey.outputs for i in x.array.inputs if x.shape == inputs[i].shape}
    written = {i for x in survey.writes for i in x.array.inputs}
    updated -= {i for x in survey.outputs if not x.array.distance for i in x.array.inputs} - written
    gradients = {x.shape for x in survey.outputs if not x.array.inputs}
    tables = defaultdict(list)
    for lookup in survey.lookups:
        array, shape = lookup.use.array, lookup.use.shape
        plain = {i for i in array.inputs if lookup.of_rows and not _is_flattened(inputs[i], shape)}
        for i in plain:
            tables[i].append(lookup)
        for i in array.views - plain if shape in survey.differentiated else ():
            if is_inexact(inputs[i]) and (i in updated or inputs[i].shape in gradients):
                tables[i].append(lookup._replace(unusual=True))
    trained = {i: x for i, x in tables.items() if i in updated or inputs[i].shape in gradients}
    return trained or {i: x for i, x in tables.items() if is_inexact(inputs[i])}


def _is_flattened(table: jax.Array, shape: tuple[int, ...]) -> bool:
    return table.ndim > len(shape) and table.shape[0] != shape[0]


def _donated(jitted: Callable[..., Any], args: PyTree, kwargs: PyTree) -> list[bool] | None:
    jaxpr = trace(lambda args, kwargs: jitted(*args, **kwargs), args, kwargs).jaxpr.jaxpr
    calls = [eqn for eqn in jaxpr.eqns if "donated_invars" in eqn.params]
    if len(calls) != 1:
        return None
    flags = dict(zip(map(id, calls[0].invars), calls[0].params["donated_invars"], strict=True))
    return [flags.get(id(var), True) for var in jaxpr.invars]
