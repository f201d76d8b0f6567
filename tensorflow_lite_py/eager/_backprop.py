"""The graph that a tape records, and the walk back through it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tensorflow_lite_py._arrays import vary_alike
from tensorflow_lite_py.autodiff._reach import Reach
from tensorflow_lite_py.eager._pullbacks import Gradients, Pullback
from tensorflow_lite_py.kernels import mark_untouched
from tensorflow_lite_py.sparse._indexed_slices import (
    IndexedSlices,
    from_rows,
    is_sparse,
    showing_overflow,
)

_clock = itertools.count()
_add = jax.jit(lambda a, b: a + b, inline=True)  # dispatches faster than jnp.add


class Op:
    """Points only at earlier ops, so one that no live array leads to is freed at once."""

    __slots__ = ("inputs", "pullback", "time")

    def __init__(self, inputs: Sequence[Node], pullback: Pullback) -> None:
        self.inputs, self.pullback, self.time = inputs, pullback, next(_clock)


Node = tuple[Op, int]  # an op, and the position of one of its outputs


def _pass_on(cotangents: dict[int, Any], wanted: tuple[bool, ...]) -> list[Any]:
    return Gradients([cotangents[0]] * len(wanted), (Reach.COTANGENT,) * len(wanted))


def now() -> int:
    return next(_clock)


def leaf() -> Node:
    return Op((), _pass_on), 0


def same_as(node: Node) -> Node:
    return Op((node,), _pass_on), 0


def original(node: Node | None) -> Node | None:
    """What `same_as` was given, if it made this node."""
    return node[0].inputs[0] if node and node[0].pullback is _pass_on and node[0].inputs else None


def refusal(message: str) -> Pullback:
    """For an op that is an error only if a gradient has to pass through it."""

    def pullback(*_: Any) -> Sequence[Any]:
        raise ValueError(message)

    return pullback


def backpropagate(seeds: Sequence[tuple[Node, Any]], sources: Sequence[Node | None]) -> list[Any]:
    """Each source's gradient, or None if no seed reaches it."""
    results: dict[Node | None, Any] = dict.fromkeys(sources)
    ops = _ancestors(op for (op, _), _ in seeds)
    after_sources: set[Op] = set()
    for op in ops:
        if any(node in results or node[0] in after_sources for node in op.inputs):
            after_sources.add(op)

    sums: dict[Op, dict[int, _Sum]] = {}

    def add(node: Node, cotangent: Any, by_lookups: bool = False) -> None:
        outputs = sums.setdefault(node[0], {})
        if node[1] not in outputs:
            outputs[node[1]] = _Sum()
        outputs[node[1]].add(cotangent, by_lookups)

    for node, cotangent in seeds:
        add(node, cotangent)
    for op in reversed(ops):
        if op not in sums:
            continue
        cotangents, marked_up_to = {}, Reach.COTANGENT
        for position, terms in sums.pop(op).items():
            total = cotangents[position] = terms.total()
            if not terms.by_lookups:
                marked_up_to = Reach.LOOKUPS
            if (op, position) in results:
                marks = terms.by_lookups and not is_sparse(total) and total.ndim
                results[op, position] = mark_untouched(total) if marks else total
        if op in after_sources:
            wanted = tuple(node in results or node[0] in after_sources for node in op.inputs)
            gradients = op.pullback(cotangents, wanted)
            reach = getattr(gradients, "reach", None) or [Reach.EVERYWHERE] * len(wanted)
            for node, gradient, keep, extent in zip(
                op.inputs, gradients, wanted, reach, strict=True
            ):
                if keep and gradient is not None:
                    add(node, gradient, extent <= marked_up_to)
    return [results[source] for source in sources]


def follow_only_from(
    outputs: Iterable[Node | None], inputs: Sequence[Node | None], start: int
) -> bool:
    """Whether the ops since `start` lead from `inputs` alone to `outputs`."""
    pending, found = [node for node in outputs if node], set(inputs)
    while pending:
        if (node := pending.pop()) not in found:
            if node[0].time < start or not node[0].inputs:
                return False
            found.add(node)
            pending += node[0].inputs
    return True


def _ancestors(ops: Iterable[Op]) -> list[Op]:
    """These ops and all that they depend on, oldest first."""
    found = set(ops)
    pending = list(found)
    while pending:
        for op, _ in pending.pop().inputs:
            if op not in found:
                found.add(op)
                pending.append(op)
    return sorted(found, key=lambda op: op.time)


class _Sum:
    """Dense terms are added as they come. Sparse ones are joined once, which keeps that linear."""

    __slots__ = ("by_lookups", "dense", "sparse")

    def __init__(self) -> None:
        self.dense: Any = None
        self.sparse: list[IndexedSlices] = []
        self.by_lookups = True  # every term is zero but for what was looked up

    def add(self, term: Any, by_lookups: bool) -> None:
        if is_sparse(term):
            self.sparse.append(term)
        else:
            self.dense = term if self.dense is None else _add(self.dense, term)
            self.by_lookups &= by_lookups

    def total(self) -> Any:
        if not self.sparse:
            return self.dense
        rows = self.sparse[0] if len(self.sparse) == 1 else _joined(self.sparse)
        return rows if self.dense is None else rows + self.dense


@jax.jit
def _joined(terms: list[IndexedSlices]) -> IndexedSlices:
    ids = jnp.concatenate(vary_alike(*(term.indices for term in terms)))
    values = jnp.concatenate([term.values for term in terms])
    return showing_overflow(from_rows(ids, values, terms[0].dense_shape))
