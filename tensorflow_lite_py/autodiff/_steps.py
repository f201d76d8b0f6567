"""Traces a user's training step, which may change its arguments in place.

The step sees copies of them, so a change would be lost in silence. Changes to the Variables of Flax
NNX objects and to the entries of dicts and lists are carried back. Any other is refused.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr

from .._arrays import PyTree
from .._jaxprs import trace
from .._splices import splice_tree
from ._layout import Layout, layout_of, leaves_of, named_arguments
from ._spellings import plainly_spelled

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
        places = list(_places((*args, *kwargs.values())))
        entries = [container[key] for container, key in places]
        objects = jax.tree.leaves((args, kwargs), lambda x: type(x) not in (dict, list, tuple))
        before = jax.tree.leaves(objects)
        result, changes = step(*args, **kwargs), find_changes() if graph else {}
        if changes is None and check and not nodes_of(result)[0]:
            raise _lost("NNX")
        changes = changes or {}
        now = enumerate(zip(entries, map(_entry, places, entries), strict=True))
        rebound = {i: (old, new) for i, (old, new) in now if new is not old}
        outputs = result, *({i: new for i, (_, new) in x.items()} for x in (changes, rebound))
        replaced: list[int | None] = []
        for old, new in *changes.values(), *rebound.values():
            olds, news = splice_tree(old)[0], splice_tree(new)[0]
            is_alike = leaves_of(old) == leaves_of(new)
            replaced += [positions.get(id(x)) for x in olds] if is_alike else [None] * len(news)
        layouts.append(layout_of(step, inputs, result, replaced))
        if check:
            _check_none_lost(objects, {*map(id, before), *map(id, jax.tree.leaves(outputs))})
        return outputs

    def rebuild(arrays: Iterable[jax.Array]) -> PyTree:
        result, changes, rebound = traced.rebuild(arrays)
        for i, (container, key) in enumerate([*_places((*args, *map(kwargs.get, sorted(kwargs))))]):
            if i in rebound:
                container[key] = rebound[i]
        if graph and changes:
            graph.apply(changes)
        return result

    traced = trace(call, args, kwargs)
    return Step(plainly_spelled(traced.jaxpr), traced.inputs, rebuild, layouts[0])


class _Graph:
    """The NNX objects among the arguments. Changes are keyed by position in their joint state."""

    def __init__(self, nnx: ModuleType, nodes: list[PyTree]) -> None:
        self._nnx, self._nodes = nnx, nodes
        self._definition, state = nnx.split(nodes)
        self._leaves, self._structure = jax.tree.flatten(state)

    def joined(self, copies: PyTree) -> tuple[list[PyTree], Callable[[], _Changes | None]]:
        """The copies, sharing what the originals share, and a way to find their changes.

        That gives None if more than their Variables' values has changed.
        """
        originals = map(id, jax.tree.leaves(self._nodes))
        tracers = dict(zip(originals, jax.tree.leaves(copies), strict=True))
        before = [tracers.get(id(leaf), leaf) for leaf in self._leaves]
        nodes = self._nnx.merge(self._definition, jax.tree.unflatten(self._structure, before))

        def find_changes() -> _Changes | None:
            definition, state = self._nnx.split(nodes)
            if definition != self._definition:
                return None
            pairs = enumerate(zip(before, jax.tree.leaves(state), strict=True))
            return {position: (old, new) for position, (old, new) in pairs if new is not old}

        return nodes, find_changes

    def apply(self, changes: dict[int, jax.Array]) -> None:
        leaves = [changes.get(position, leaf) for position, leaf in enumerate(self._leaves)]
        self._nnx.update(self._nodes, jax.tree.unflatten(self._structure, leaves))


def _places(container: PyTree) -> Iterator[tuple[PyTree, Any]]:
    """The container and key of each entry that a step could assign to."""
    if type(container) in (dict, list, tuple):
        for key in sorted(container) if type(container) is dict else range(len(container)):
            yield from [] if type(container) is tuple else [(container, key)]
            yield from _places(container[key])


def _entry(place: tuple[PyTree, Any], if_removed: PyTree) -> PyTree:
    container, key = place
    is_there = key in container if type(container) is dict else key < len(container)
    return container[key] if is_there else if_removed


def _check_none_lost(objects: Sequence[object], kept: set[int]) -> None:
    for changed in objects:
        if any(isinstance(x, jax.Array) and id(x) not in kept for x in jax.tree.leaves(changed)):
            raise _lost(type(changed).__name__)


def _lost(kind: str) -> ValueError:
    return ValueError(
        f"The step changed its {kind} argument in place and did not return it. Return the new "
        "values. Flax NNX objects may have their Variables changed, but only by a step that adds "
        "none and sets no other attribute: call model.train() before the step, and nnx.pop what "
        "it sows."
    )
