"""Says for each looked-up table whether a step stays sparse.

The step as written tells which inputs are tables. The program that the pass makes of it, which is
the one that runs, tells what they cost.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from ... import kernels
from ..._arrays import PyTree, is_array
from ..._jaxprs import Site, Traced, trace
from .._interpreter import Goal, is_cheaper_dense
from .._rewrite import rewrite
from ..rules import RULES
from ._blame import blame
from ._report import Report, TableReport
from ._survey import Lineage, Survey, Use


def explain(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """Says what `row_sparse` makes of `step`, without running it. Print the result.

    Args:
        step: wrapped or not. Pass the jitted step to have its donation checked too.
        args, kwargs: its arguments. Arrays may be `jax.ShapeDtypeStruct`s.

    Returns:
        For each table that the step looks up: the rows touched and held, whether it is sparse,
        and if not, the line that made it dense and the remedy.

    >>> def step(table, ids):
    ...     return table - 0.5 * jax.grad(lambda table: table[ids].sum())(table)
    >>> print(tfl.explain(step, jnp.ones((1000, 4)), jnp.array([1, 7])))  # doctest: +ELLIPSIS
    table  rows touched  cost
    table  2 of 1,000    sparse
    <BLANKLINE>
    Row kernels: ...
    """
    plain: Any = step  # as its author wrote it
    while hasattr(plain, "__wrapped__") and (
        isinstance(plain, jax.stages.Wrapped) or hasattr(plain, "_is_row_sparse")
    ):
        plain = plain.__wrapped__
    traced = trace(lambda args, kwargs: plain(*args, **kwargs), args, kwargs)
    donated = _donated(step, args, kwargs) if isinstance(step, jax.stages.Wrapped) else None
    return explain_traced(plain, traced, args, kwargs, donated)


def explain_traced(
    step: Callable[..., Any],
    traced: Traced,
    args: PyTree,
    kwargs: PyTree,
    donated: Sequence[bool] | None = None,
) -> Report:
    rewritten = trace(lambda inputs: rewrite(traced.jaxpr, inputs, Goal.SPEED), traced.inputs)
    inputs = [Lineage(frozenset([i])) for i in range(len(traced.inputs))]
    written, run = Survey(traced.jaxpr, inputs), Survey(rewritten.jaxpr, inputs)
    costs, names = _Costs(written, run), _input_names(step, args, kwargs)
    tables = sorted({i for lookup in written.lookups for i in lookup.array.inputs})
    reports = [costs.report(names[i], inputs[i].family, traced.inputs[i]) for i in tables]
    updated = {write.array.family for write in run.writes if write.array.inputs}
    copied = [
        name
        for name, x, given in zip(names, inputs, donated or (), strict=False)
        if not given and x.family in updated
    ]
    return Report(tuple(reports), tuple(copied), kernels.describe())


class _Costs:
    """Traces the work in the rewritten program back to tables, and to the step's own equations."""

    def __init__(self, written: Survey, run: Survey) -> None:
        self._lookups, self._writes = written.lookups, run.writes
        # A gradient is made whole by writing it into zeros. If a rule could have done an op on it
        # by rows, the op is not why it was made whole, so that write is blamed instead.
        self._dense = [x for x in run.writes if not x.array.inputs] + [
            x for x in run.work if x.array.inputs or not _has_row_rule(x.site)
        ]
        # What the pass makes of an equation has that equation's traceback.
        self._origins: dict[int, list[tuple[int, Use]]] = defaultdict(list)
        for order, use in enumerate(written.uses):
            self._origins[id(use.site[-1].source_info.traceback)].append((order, use))
        self._with_inputs = {x.array.family for x in written.uses if x.array.inputs}

    def report(self, name: str, family: Lineage, table: jax.Array) -> TableReport:
        height = table.shape[0]
        lookups = [x for x in self._lookups if x.array.family is family]
        writes = [x for x in self._writes if self._is_on(x, family, table.shape)]
        dense = [x for x in self._dense if self._is_on(x, family, table.shape)]
        gradients = _gradients(writes)
        touched = max((x.slots for x in gradients), default=sum(x.slots for x in lookups))
        sized = lookups + gradients if dense else lookups
        if small := [x.slots for x in sized if is_cheaper_dense(x.slots, x.shape[0])]:
            return TableReport(name, min(max(touched, *small), height), height, False, small=True)
        if not dense:
            slow = bool(writes) and kernels.writes_whole_table(table.dtype)
            return TableReport(name, min(touched, height), height, sparse=True, slow_writes=slow)
        cause = blame(self._cause(dense, family))
        return TableReport(name, min(touched, height), height, False, False, *cause)

    def _origins_of(self, use: Use) -> list[tuple[int, Use]]:
        found = (self._origins.get(id(eqn.source_info.traceback)) for eqn in reversed(use.site))
        return next(filter(None, found), [])

    def _is_on(self, use: Use, family: Lineage, shape: tuple[int, ...]) -> bool:
        if use.array.family in self._with_inputs:
            return use.array.family is family
        origins = [x for _, x in self._origins_of(use) if x.shape[0] == use.shape[0]]
        if any(x.array.family in self._with_inputs for x in origins):
            return any(x.array.family is family for x in origins)
        # A gradient that is returned, not applied, has no tie to its table but the shape.
        return use.slots > 0 and use.shape == shape

    def _cause(self, dense: Sequence[Use], family: Lineage) -> Site:
        """The first dense op, unless it is only a cast for a later one."""
        ranked = []
        for use in dense:
            op, origins = use.site[-1].primitive, self._origins_of(use)
            origins = [x for x in origins if x[1].array.family is family] or origins
            # An op shares its traceback with its derivative, and with the others of one jnp call.
            alike = [x for x in origins if x[1].site[-1].primitive is op]
            for order, origin in alike[:1] or origins[-1:]:
                is_cast = origin.site[-1].primitive is lax.convert_element_type_p
                ranked.append((is_cast, order, origin.site))
        return min(ranked, key=lambda x: x[:2])[2] if ranked else ()


def _has_row_rule(site: Site) -> bool:
    return site[-1].primitive in RULES.keys() - {lax.scatter_add_p, lax.dynamic_update_slice_p}


def _gradients(writes: Sequence[Use]) -> list[Use]:
    """Each update of a table, and each gradient that is made whole, with all of its slots."""
    made: dict[Lineage, Use] = {}
    for write in (x for x in writes if not x.array.inputs):
        loops = (
            x for x in write.site if x.primitive is lax.scan_p and x not in write.array.made_at
        )
        slots = write.slots * math.prod(loop.params["length"] for loop in loops)
        earlier = made[write.array].slots if write.array in made else 0
        made[write.array] = write._replace(slots=earlier + slots)
    return [*made.values(), *(x for x in writes if x.site[-1].primitive in kernels.WRITES)]


def _input_names(step: Callable[..., Any], args: PyTree, kwargs: PyTree) -> list[str]:
    try:
        parameters = list(inspect.signature(step).parameters.values())
    except ValueError:
        parameters = []
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    roots = [(named[i] if i < len(named) else f"args[{i}]", x) for i, x in enumerate(args)]
    return [
        root + jax.tree_util.keystr(path)
        for root, argument in [*roots, *sorted(kwargs.items())]
        for path, leaf in jax.tree.leaves_with_path(argument)
        if is_array(leaf)
    ]


def _donated(jitted: Callable[..., Any], args: PyTree, kwargs: PyTree) -> list[bool] | None:
    jaxpr = trace(lambda args, kwargs: jitted(*args, **kwargs), args, kwargs).jaxpr.jaxpr
    calls = [eqn for eqn in jaxpr.eqns if "donated_invars" in eqn.params]
    if len(calls) != 1:
        return None
    flags = dict(zip(map(id, calls[0].invars), calls[0].params["donated_invars"], strict=True))
    return [flags.get(id(var), True) for var in jaxpr.invars]
