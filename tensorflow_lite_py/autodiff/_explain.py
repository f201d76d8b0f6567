"""Reads the pass's ledger, and says for each looked-up table whether it stayed sparse."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tensorflow_lite_py import kernels
from tensorflow_lite_py._arrays import is_array
from tensorflow_lite_py._jaxprs import Traced, opened, trace
from tensorflow_lite_py.autodiff import _ledger
from tensorflow_lite_py.autodiff._blame import blame
from tensorflow_lite_py.autodiff._forms import Value, aval_of
from tensorflow_lite_py.autodiff._interpreter import Goal
from tensorflow_lite_py.autodiff._report import Report, TableReport
from tensorflow_lite_py.autodiff._rewrite import interpreter_for, unchecked


def explain(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """Says what `row_sparse` makes of `step`, without running it. Print the result.

    For each table that the step looks up, the report gives the rows touched and held, whether it
    is sparse, and if not, the line that made it dense and the remedy. Pass the jitted step to have
    its donation checked too. Arguments may be `jax.ShapeDtypeStruct`s.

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
    args: Any,
    kwargs: Any,
    donated: Sequence[bool] | None = None,
) -> Report:
    ledger: list[_ledger.Entry] = []
    inputs: list[Any] = []

    def rehearse(*tracers: Any) -> None:
        inputs.extend(tracers)
        interpreter = interpreter_for(traced.jaxpr, tracers, Goal.SPEED, ledger)
        interpreter.scope.all_whole(interpreter.run(traced.jaxpr, tracers), interpreter.site)

    with unchecked():
        jax.make_jaxpr(rehearse)(*traced.inputs)
    names = _input_names(step, args, kwargs)
    families = _Families(ledger)
    tables = _looked_up(ledger, inputs, families)
    entries = _entries_by_table(ledger, tables, families)
    written = {families.of(e.table) for e in ledger if isinstance(e, _ledger.Written)}
    reports = [
        _table_report(name, x, entries[id(x)], families.of(x) in written)
        for name, x in zip(names, inputs, strict=True)
        if id(x) in tables
    ]
    copied = [
        name
        for name, x, given in zip(names, inputs, donated or (), strict=False)
        if not given and families.of(x) in written
    ]
    return Report(tuple(reports), tuple(copied), kernels.describe())


class _Families:
    """Groups each table with all that is computed row for row from it: gradient, state, update."""

    def __init__(self, ledger: Sequence[_ledger.Entry]) -> None:
        self._parents: dict[int, int] = {}
        self.sources: dict[int, list[Value]] = defaultdict(list)
        for entry in ledger:
            if isinstance(entry, _ledger.Related):
                self.sources[id(entry.result)].append(entry.source)
                if (family := self.of(entry.result)) != (other := self.of(entry.source)):
                    self._parents[family] = other

    def of(self, value: Value) -> int:
        key = id(value)
        while key in self._parents:
            key = self._parents[key]
        return key


def _looked_up(
    ledger: Sequence[_ledger.Entry], inputs: Sequence[Any], families: _Families
) -> dict[int, Any]:
    """The inputs behind each lookup: the nearest ones, so not an updated table's state."""
    by_id = {id(x): x for x in inputs}
    found: dict[int, Any] = {}
    for entry in ledger:
        if isinstance(entry, _ledger.Lookup):
            level, seen = {id(entry.table)}, set()
            while level and not level & by_id.keys():
                seen |= level
                level = {id(x) for key in level for x in families.sources[key]} - seen
            found |= {key: by_id[key] for key in level & by_id.keys()}
    return found


def _entries_by_table(
    ledger: Sequence[_ledger.Entry], tables: dict[int, Any], families: _Families
) -> dict[int, list[_ledger.Entry]]:
    members = defaultdict(list)
    entries: dict[int, list[_ledger.Entry]] = defaultdict(list)
    for table in tables.values():
        members[families.of(table)].append(table)
    for entry in ledger:
        if isinstance(entry, _ledger.Related | _ledger.Written):
            continue
        # A gradient that is returned, not applied, has no tie to its table but the shape.
        shape = aval_of(entry[0]).shape
        alike = [table for table in tables.values() if table.shape == shape]
        returned = not (isinstance(entry, _ledger.DenseWork) and entry.site.equations)
        for table in members.get(families.of(entry[0]), alike if returned else ()):
            entries[id(table)].append(entry)
    return entries


def _table_report(
    name: str, table: Any, entries: Sequence[_ledger.Entry], written: bool
) -> TableReport:
    made = [e.slots for e in entries if isinstance(e, _ledger.Touched | _ledger.TooSmall)]
    read = sum(e.slots for e in entries if isinstance(e, _ledger.Lookup))
    held = table.shape[0]
    touched = min(max(made, default=read), held)
    work = [e for e in entries if isinstance(e, _ledger.DenseWork)]
    if any(isinstance(e, _ledger.TooSmall) for e in entries):
        return TableReport(name, touched, held, sparse=False, small=True)
    if not work:
        slow_writes = written and kernels.writes_whole_table(table.dtype)
        return TableReport(name, touched, held, sparse=True, slow_writes=slow_writes)

    def telling(entry: _ledger.DenseWork) -> tuple[bool, int]:
        """The first dense op is the cause, unless it is only a cast for a later one."""
        names = [eqn.primitive.name for eqn in entry.site.equations]
        return names[-1:] == ["convert_element_type"], entry.site.order

    reached_lazy = any(isinstance(e, _ledger.ReachedLazy) for e in entries)
    cause = blame(min(work, key=telling).site, reached_lazy)
    return TableReport(name, touched, held, False, False, *cause)


def _input_names(step: Callable[..., Any], args: Any, kwargs: Any) -> list[str]:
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


def _donated(jitted: Callable[..., Any], args: Any, kwargs: Any) -> list[bool] | None:
    jaxpr = opened(trace(lambda args, kwargs: jitted(*args, **kwargs), args, kwargs).jaxpr)[0]
    calls = [eqn for eqn in jaxpr.eqns if "donated_invars" in eqn.params]
    if len(calls) != 1:
        return None
    flags = dict(zip(map(id, calls[0].invars), calls[0].params["donated_invars"], strict=True))
    return [flags.get(id(var), True) for var in jaxpr.invars]
