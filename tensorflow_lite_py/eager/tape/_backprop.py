"""The graph that a tape records, and the walk back through it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import jax

from ...sparse._indexed_slices import Gradient, IndexedSlices, concatenate
from ._pullbacks import Gradients, Pullback

_clock = itertools.count()
_add = jax.jit(lambda a, b: a + b, inline=True)  # dispatches faster than jnp.add


class Op:
    """Points only at earlier ops, so one that no live array leads to is freed at once."""

    __slots__ = ("inputs", "pullback", "time")

    def __init__(self, inputs: Sequence[Node], pullback: Pullback) -> None:
        self.inputs, self.pullback, self.time = inputs, pullback, next(_clock)


Node = tuple[Op, int]  # an op, and the position of one of its outputs


def _pass_on(cotangents: dict[int, Gradient], wanted: tuple[bool, ...]) -> Gradients:
    return Gradients([cotangents[0]] * len(wanted), (False,) * len(wanted))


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

    def pullback(*_: object) -> Gradients:
        raise ValueError(message)

    return pullback


def backpropagate(
    seeds: Sequence[tuple[Node, jax.Array]], sources: Sequence[Node | None]
) -> list[Gradient | None]:
    """Each source's gradient, or None if no seed reaches it."""
    results: dict[Node | None, Gradient | None] = dict.fromkeys(sources)
    ops = _ancestors(op for (op, _), _ in seeds)
    after_sources: set[Op] = set()
    for op in ops:
        if any(node in results or node[0] in after_sources for node in op.inputs):
            after_sources.add(op)

    sums: dict[Op, dict[int, _Sum]] = {}

    def add(node: Node, cotangent: Gradient, by_ids: bool = False) -> None:
        outputs = sums.setdefault(node[0], {})
        if node[1] not in outputs:
            outputs[node[1]] = _Sum()
        outputs[node[1]].add(cotangent, by_ids)

    for node, cotangent in seeds:
        add(node, cotangent)
    for op in reversed(ops):
        if op not in sums:
            continue
        outputs = sums.pop(op)
        cotangents = {position: terms.total() for position, terms in outputs.items()}
        passes_on = op.pullback is _pass_on
        for position, total in cotangents.items():
            # As in TensorFlow, fixed rows alone make a dense gradient.
            is_fixed = not outputs[position].by_ids
            if (op, position) in results:
                results[op, position] = _dense(total) if is_fixed else total
            if is_fixed and not passes_on:
                cotangents[position] = _dense(total)
        if op in after_sources:
            wanted = tuple(node in results or node[0] in after_sources for node in op.inputs)
            gradients = op.pullback(cotangents, wanted)
            for node, keep, gradient, by_ids in zip(
                op.inputs, wanted, gradients.values, gradients.by_ids, strict=True
            ):
                if keep and gradient is not None:
                    add(node, gradient, outputs[0].by_ids if passes_on else by_ids)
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


def _dense(gradient: Gradient) -> Gradient:
    return gradient.to_dense() if isinstance(gradient, IndexedSlices) else gradient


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

    __slots__ = ("by_ids", "dense", "sparse")

    def __init__(self) -> None:
        self.dense: jax.Array | None = None
        self.sparse: list[IndexedSlices] = []
        self.by_ids = False  # some rows were chosen by ids, and not by a fixed slice

    def add(self, term: Gradient, by_ids: bool) -> None:
        if isinstance(term, IndexedSlices):
            self.sparse.append(term)
            self.by_ids |= by_ids
        else:
            self.dense = term if self.dense is None else _add(self.dense, term)

    def total(self) -> Gradient:
        if not self.sparse:
            assert self.dense is not None
            return self.dense
        rows = self.sparse[0] if len(self.sparse) == 1 else concatenate(self.sparse)
        return rows if self.dense is None else rows + self.dense
