"""Traces a user's training step, which may change its arguments in place.

The step sees copies of them, so a change would be lost in silence. Changes to the Variables of Flax
NNX objects are carried back to the originals, and any other is refused.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType

import jax

from .._arrays import PyTree
from .._jaxprs import Traced, trace
from .._splices import splice_tree


def trace_step(step: Callable[..., PyTree], args: PyTree, kwargs: PyTree, check: bool) -> Traced:
    """The result's `rebuild` makes the changes. With `check`, one that it cannot make raises."""
    nnx = sys.modules.get("flax.nnx")  # whoever has its objects has imported it

    def nodes_of(arguments: PyTree) -> tuple[list[PyTree], Callable[..., PyTree]]:
        is_node = lambda x: isinstance(x, getattr(nnx, "Pytree", ()))  # noqa: E731
        return splice_tree(arguments, is_node, is_node)

    originals = nodes_of((args, kwargs))[0]
    graph = _Graph(nnx, originals) if nnx and originals else None

    def call(args: PyTree, kwargs: PyTree) -> PyTree:
        if graph:
            copies, with_nodes = nodes_of((args, kwargs))
            nodes, find_changes = graph.joined(copies)
            args, kwargs = with_nodes(nodes)
        # Plain containers are exempt: steps often rebind an entry of their batch.
        objects = jax.tree.leaves((args, kwargs), lambda x: type(x) not in (dict, list, tuple))
        before = jax.tree.leaves(objects)
        outputs = step(*args, **kwargs), find_changes() if graph else {}
        if check:
            _check_none_lost(objects, {*map(id, before), *map(id, jax.tree.leaves(outputs))})
        return outputs

    def rebuild(arrays: Iterable[jax.Array]) -> PyTree:
        result, changes = traced.rebuild(arrays)
        if graph and changes:
            graph.apply(changes)
        return result

    traced = trace(call, args, kwargs)
    return traced._replace(rebuild=rebuild)


class _Graph:
    """The NNX objects among the arguments. Changes are keyed by position in their joint state."""

    def __init__(self, nnx: ModuleType, nodes: list[PyTree]) -> None:
        self._nnx, self._nodes = nnx, nodes
        self._definition, state = nnx.split(nodes)
        self._leaves, self._structure = jax.tree.flatten(state)

    def joined(self, copies: PyTree) -> tuple[list[PyTree], Callable[[], dict[int, jax.Array]]]:
        """The copies, sharing what the originals share, and a way to find their changes."""
        originals = map(id, jax.tree.leaves(self._nodes))
        tracers = dict(zip(originals, jax.tree.leaves(copies), strict=True))
        before = [tracers.get(id(leaf), leaf) for leaf in self._leaves]
        nodes = self._nnx.merge(self._definition, jax.tree.unflatten(self._structure, before))

        def find_changes() -> dict[int, jax.Array]:
            definition, state = self._nnx.split(nodes)
            if definition != self._definition:
                return {}
            pairs = enumerate(zip(before, jax.tree.leaves(state), strict=True))
            return {position: new for position, (old, new) in pairs if new is not old}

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
