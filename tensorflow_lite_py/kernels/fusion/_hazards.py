"""Reads of a table that is also written. XLA copies it unless each of them provably comes first."""

from collections import defaultdict
from collections.abc import Sequence

from jax import lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr

from ..._jaxprs import avals_of, opened
from ..primitives._rows import WRITES
from ._graph import Edge, Node, flatten

_OPAQUE = lax.cond_p, lax.scan_p, lax.while_p  # XLA builds their operands and results


def with_writes_last(nodes: Sequence[Node]) -> list[Node]:
    """All that does not need a write goes before it."""
    writes_before: dict[object, int] = defaultdict(int)
    ranks: list[tuple[int, bool, int]] = []
    for node in nodes:
        effects = ["effects"] if node.eqn.effects else []
        depth = max((writes_before[x] for x in (*node.inputs, *effects)), default=0)
        writes = node.eqn.primitive in WRITES
        writes_before |= dict.fromkeys((*node.outputs, *effects), depth + writes)
        ranks.append((depth, writes, len(ranks)))
    return [nodes[index] for *_, index in sorted(ranks)]


def tables_behind(nodes: Sequence[Node]) -> dict[Edge, set[Edge]]:
    """The written tables that each value stands for.

    A slice, or a result as large as its operand, may never be built. XLA then reads the table
    when that result is read.
    """
    tables: dict[Edge, set[Edge]] = defaultdict(set)
    for node in (x for x in nodes if x.eqn.primitive in WRITES):
        tables[node.inputs[0]].add(node.inputs[0])
    for node in (x for x in nodes if x.eqn.primitive not in (*WRITES, *_OPAQUE)):
        for x, result in ((x, y) for x in node.inputs if tables[x] for y in node.outputs):
            if node.eqn.primitive is lax.slice_p or x.aval.size == getattr(result.aval, "size", 0):
                tables[result] |= tables[x]
    return tables


def needed_after_writes(jaxpr: ClosedJaxpr) -> list[tuple[int | None, ShapedArray]]:
    """The tables that no order saves, because the old one is returned or meets the new one.

    Each is given by its position among the inputs, if it has one, and its type.
    """
    inputs = list(map(Edge, avals_of(opened(jaxpr)[0].invars)))
    nodes, results = flatten(jaxpr, inputs)
    tables, written = tables_behind(nodes), defaultdict[Edge, set[Edge]](set)
    needed = {table for x in results for table in tables[x]}
    for node in nodes:
        before = {table for x in node.inputs for table in written[x]}
        needed |= before & {table for x in node.inputs for table in tables[x]}
        own = node.inputs[:1] if node.eqn.primitive in WRITES else []
        written |= dict.fromkeys(node.outputs, before.union(own))
    return [(inputs.index(x) if x in inputs else None, x.aval) for x in needed]
