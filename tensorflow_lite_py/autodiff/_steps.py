"""Traces a user's training step, which may change its arguments in place.

The step sees copies of them, so a change would be lost in silence. Changes to the Variables of Flax
NNX objects are carried back to the originals, and any other is refused.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import NamedTuple

import jax
from jax.extend.core import ClosedJaxpr

from .._arrays import PyTree, is_array
from .._jaxprs import trace
from .._splices import splice_tree
from . import _keras
from ._layout import Layout, leaves_of, named_arguments

_Changes = dict[int, tuple[PyTree, PyTree]]  # old and new


class Step(NamedTuple):
    jaxpr: ClosedJaxpr
    inputs: list[jax.Array]
    rebuild: Callable[[Iterable[jax.Array]], PyTree]  # it makes the changes too
    layout: Layout


def trace_step(step: Callable[..., PyTree], args: PyTree, kwargs: PyTree, check: bool) -> Step:
    """With `check`, a change that cannot be carried back raises."""
    inputs, layouts = named_arguments(step, args, kwargs), []
    nnx = sys.modules.get("flax.nnx")  # whoever has its objects has imported it

    def nodes_of(arguments: PyTree) -> tuple[list[PyTree], Callable[..., PyTree]]:
        is_node = lambda x: isinstance(x, getattr(nnx, "Pytree", ()))  # noqa: E731
        return splice_tree(arguments, is_node, is_node)

    originals = nodes_of((args, kwargs))[0]
    graph = _Graph(nnx, originals) if nnx and originals else None

    def call(args: PyTree, kwargs: PyTree) -> PyTree:
        positions = {id(x): i for i, x in enumerate(splice_tree((args, kwargs))[0])}
        if graph:
            copies, with_nodes = nodes_of((args, kwargs))
            nodes, find_changes = graph.joined(copies)
            args, kwargs = with_nodes(nodes)
        # Plain containers are exempt: steps often rebind an entry of their batch.
        objects = jax.tree.leaves((args, kwargs), lambda x: type(x) not in (dict, list, tuple))
        before = jax.tree.leaves(objects)
        result, changes = step(*args, **kwargs), find_changes() if graph else {}
        outputs = result, {position: new for position, (_, new) in changes.items()}
        replaced = [positions.get(id(old)) for old, new in changes.values() if is_array(new)]
        layouts.append(Layout(inputs, leaves_of(result), replaced, _keras.is_train_step(step)))
        if check:
            _check_none_lost(objects, {*map(id, before), *map(id, jax.tree.leaves(outputs))})
        return outputs

    def rebuild(arrays: Iterable[jax.Array]) -> PyTree:
        result, changes = traced.rebuild(arrays)
        if graph and changes:
            graph.apply(changes)
        return result

    traced = trace(call, args, kwargs)
    return Step(traced.jaxpr, traced.inputs, rebuild, layouts[0])


class _Graph:
    """The NNX objects among the arguments. Changes are keyed by position in their joint state."""

    def __init__(self, nnx: ModuleType, nodes: list[PyTree]) -> None:
        self._nnx, self._nodes = nnx, nodes
        self._definition, state = nnx.split(nodes)
        self._leaves, self._structure = jax.tree.flatten(state)

    def joined(self, copies: PyTree) -> tuple[list[PyTree], Callable[[], _Changes]]:
        """The copies, sharing what the originals share, and a way to find their changes."""
        originals = map(id, jax.tree.leaves(self._nodes))
        tracers = dict(zip(originals, jax.tree.leaves(copies), strict=True))
        before = [tracers.get(id(leaf), leaf) for leaf in self._leaves]
        nodes = self._nnx.merge(self._definition, jax.tree.unflatten(self._structure, before))

        def find_changes() -> _Changes:
            definition, state = self._nnx.split(nodes)
            if definition != self._definition:
                return {}
            pairs = enumerate(zip(before, jax.tree.leaves(state), strict=True))
            return {position: (old, new) for position, (old, new) in pairs if new is not old}

        return nodes, find_changes

    def apply(self, changes: dict[int, jax.Array]) -> None:
        leaves = [changes.get(position, leaf) for position, leaf in enumerate(self._leaves)]
        self._nnx.update(self._nodes, jax.tree.unflatten(self._structure, leaves))


def _check_none_lost(objects: Sequence[object], kept: set[int]) -> None:
    for changed in objects:
        if any(isinstance(x, jax.Array) and id(x) not in kept for x in jax.tree.leaves(changed)):
            raise ValueError(
                f"The step changed its {type(changed).__name__} argument in place and did not "
                "return it. Return the new values. Flax NNX objects may have their Variables "
                "changed, but only by a step that adds none and sets no other attribute: call "
                "model.train() before the step, and nnx.pop what it sows."
            )
