"""Gathers a function's row kernels, and the arithmetic between them, into a few launches.

The equations are walked backwards. One that only a program needs, slot by slot, joins that
program. Each job gets a *stage*: the most launches on any path from it to the results. Jobs
of one stage cannot depend on each other, so they share a launch, whatever tables they serve.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from ..._arrays import PyTree, is_compiling
from ..._jaxprs import Traced, avals_of, must_run, trace
from ..._splices import splice_tree
from ..primitives._kernel import Kernel
from ..primitives._rows import WRITES, take_rows_p, zero_padding_p
from ._factors import with_factors
from ._graph import Computed, Edge, Node, flatten
from ._hazards import tables_behind, with_writes_last
from ._launch import launch_p, ordered_after
from ._slotwise import has_elements, slot_operands


def fuse(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """The same function, with its row kernels fused, and each write put after its table's reads."""

    def fused(*args: PyTree) -> PyTree:
        return run_fused(trace(lambda: function(*args))) if is_compiling() else function(*args)

    return fused


def run_fused(traced: Traced) -> PyTree:
    """`fuse`, for a function of no arguments that has been traced."""
    if not is_compiling():
        return traced()
    nodes, results = flatten(traced.jaxpr)
    nodes, tree = with_factors(nodes, traced.rebuild(results))
    results, rebuild = splice_tree(tree, lambda x: isinstance(x, Edge))
    partition = _Partition(results, tables_behind(nodes))
    for node in reversed(with_writes_last(nodes)):
        partition.place(node)
    arrays: Computed = {}
    for stage in sorted(partition.stages, reverse=True):
        _run_stage(partition.stages[stage][::-1], arrays)
    return rebuild([value.read(arrays) for value in results])


class _RowIds(NamedTuple):
    ids: Edge
    height: int


@dataclass(eq=False)
class _Job:
    """Work for a launch, or one equation that is left outside."""

    stage: int
    launched: bool
    rows: _RowIds | None  # those that it writes or masks
    nodes: list[Node] = field(default_factory=list)
    results: list[Edge] = field(default_factory=list)
    after: list[Edge] = field(default_factory=list)  # reads of the tables that it writes

    @property
    def stage_before(self) -> int:
        """The latest stage of anything that it needs."""
        return self.stage + self.launched


class _Use(NamedTuple):
    job: _Job
    by_slot: bool  # within a program


class _Partition:
    def __init__(self, results: Sequence[Edge], tables: dict[Edge, set[Edge]]) -> None:
        self._tables = tables
        self.stages: dict[int, list[_Job]] = defaultdict(list)
        self._results = set(results)
        self._uses: dict[Edge, list[_Use]] = defaultdict(list)
        self._writers: dict[Edge, list[_Job]] = defaultdict(list)
        self._programs: dict[tuple[_RowIds, int], _Job] = {}
        self._next_effect: list[_Job] = []

    def place(self, node: Node) -> None:
        """Puts the node in a job. Every node that comes after it has been placed."""
        eqn, live = node.eqn, [x for x in node.outputs if self._uses[x] or x in self._results]
        if not (live or must_run(eqn)):
            return
        uses = [use for value in live for use in self._uses[value]]
        by_slot, writes = slot_operands(eqn), eqn.primitive in WRITES
        if by_slot and (writes or eqn.primitive is zero_padding_p):
            job = self._program_at(node, uses)
        else:
            job = (by_slot and self._program_around(node, uses)) or self._own_job(node, uses, live)
        job.nodes.insert(0, node)
        if not self._results.isdisjoint(live) or any(use.job is not job for use in uses):
            job.results += node.outputs
        for index, value in enumerate(node.inputs):
            self._uses[value].append(_Use(job, bool(job.rows and by_slot and by_slot[index])))
        if writes:
            self._writers[node.inputs[0]].append(job)

    def _program_at(self, node: Node, uses: list[_Use]) -> _Job:
        """The latest program on the node's rows that is early enough for it."""
        rows, masks = _rows_of(node), node.eqn.primitive is zero_padding_p
        stages = (
            job.stage if masks and by_slot and job.rows == rows else job.stage_before
            for job, by_slot in uses
        )
        if (rows, stage := max(stages, default=0)) not in self._programs:
            self._programs[rows, stage] = self._added(_Job(stage, True, rows))
        return self._programs[rows, stage]

    def _program_around(self, node: Node, uses: list[_Use]) -> _Job | None:
        """The program that alone needs the node, if there is one."""
        if node.outputs[0] in self._results or set(uses) != {_Use(uses[0].job, by_slot=True)}:
            return None
        job = uses[0].job
        if node.eqn.primitive is take_rows_p:
            others_write = any(writer is not job for writer in self._writers[node.inputs[0]])
            return None if others_write or _rows_of(node) != job.rows else job
        return job

    def _own_job(self, node: Node, uses: list[_Use], live: list[Edge]) -> _Job:
        later = [use.job for use in uses] + (self._next_effect if node.eqn.effects else [])
        numbers = [x for x in live if isinstance(getattr(x.aval, "dtype", None), np.dtype)]
        for table in dict.fromkeys(table for x in node.inputs for table in self._tables[x]):
            for writer in self._writers[table]:
                if reads := [x for x in numbers if table not in self._tables[x]]:
                    writer.after.append(reads[0])
                    later.append(writer)
        stage = max((job.stage_before for job in later), default=0)
        rows = _rows_of(node) if node.eqn.primitive in WRITES else None
        is_job = isinstance(kernel := node.eqn.primitive, Kernel) and kernel.is_job
        job = self._added(_Job(stage, is_job and has_elements(*avals_of(node.eqn.invars)), rows))
        if node.eqn.effects:
            self._next_effect = [job]
        return job

    def _added(self, job: _Job) -> _Job:
        self.stages[job.stage].append(job)
        return job


def _rows_of(node: Node) -> _RowIds:
    if node.eqn.primitive is zero_padding_p:
        return _RowIds(node.inputs[0], node.eqn.params["height"])
    return _RowIds(node.inputs[1], node.inputs[0].aval.shape[0])


def _run_stage(jobs: Sequence[_Job], arrays: Computed) -> None:
    def has_work(job: _Job) -> bool:  # or it only masks
        return any(getattr(node.eqn.primitive, "is_job", False) for node in job.nodes)

    if launched := [job for job in jobs if job.launched and has_work(job)]:
        operands = [_operands(job, arrays) for job in launched]
        results = launch_p.bind(
            *(array for own in operands for array in own.values()),
            jobs=tuple(map(_as_jaxpr, launched, operands)),
        )
        arrays.update(zip((x for job in launched for x in job.results), results, strict=True))
    for job in sorted(jobs, key=lambda job: not job.launched):
        if job not in launched:
            arrays.update(zip(job.results, _run(job, _operands(job, arrays)), strict=True))


def _operands(job: _Job, arrays: Computed) -> Computed:
    made = {value for node in job.nodes for value in node.outputs}
    inputs = (value for node in job.nodes for value in node.inputs)
    operands = {x: x.read(arrays) for x in inputs if not (x in made or x.is_literal)}
    if job.rows and job.after:
        ids = job.rows.ids
        operands[ids] = ordered_after(operands[ids], [arrays[read] for read in job.after])
    return operands


def _run(job: _Job, arrays: Computed) -> list[jax.Array]:
    for node in job.nodes:
        node.run(arrays)
    return [arrays[value] for value in job.results]


def _as_jaxpr(job: _Job, operands: Computed) -> ClosedJaxpr:
    def run(*arrays: jax.Array) -> list[jax.Array]:
        return _run(job, dict(zip(operands, arrays, strict=True)))

    return jax.make_jaxpr(run)(*(value.aval for value in operands))
