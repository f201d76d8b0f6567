"""Where the arrays of a step's arguments and result lie, and what its user calls them."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
from jax.tree_util import KeyPath

from .._arrays import PyTree, is_array
from . import _keras


class Leaf(NamedTuple):
    path: KeyPath
    shape: tuple[int, ...]
    name: str


class Layout(NamedTuple):
    """Arrays are known by their positions among the inputs and outputs of the step's jaxpr."""

    inputs: list[Leaf]
    results: list[Leaf]
    replaced: list[int | None]  # the outputs after the results: changes to these inputs, in place
    is_from_keras: bool

    def name_of(self, output: int) -> str:
        return self.results[output].name if output < len(self.results) else "change in place"

    def is_certain(self, output: int) -> bool:
        """Whether a library, and not the user, says which argument it replaces."""
        return self.is_from_keras or output >= len(self.results)

    def fits(self, output: int, argument: int) -> bool:
        """Whether the output could be the argument's new value."""
        if output >= len(self.results):
            return self.replaced[output - len(self.results)] == argument
        return self.results[output].shape == self.inputs[argument].shape

    def mirrors(self) -> Iterator[dict[int, int]]:
        """For each largest part of the result that is laid out like just one part of an argument:
        the input in the place of each of its outputs."""
        yield {i: x for i, x in enumerate(self.replaced, len(self.results)) if x is not None}
        alike = defaultdict(list)
        for prefix, contents, positions in _containers(self.inputs):
            if prefix:  # the order of the arguments says nothing
                alike[contents].append(positions)
        taken: set[int] = set()
        for _, contents, outputs in _containers(self.results):
            if len(alike[contents]) == 1 and taken.isdisjoint(outputs):
                taken.update(outputs)
                yield dict(zip(outputs, alike[contents][0], strict=True))


def leaves_of(tree: PyTree, root: str = "result") -> list[Leaf]:
    return [
        Leaf(path, x.shape, root + jax.tree_util.keystr(path))
        for path, x in jax.tree.leaves_with_path(tree)
        if is_array(x)
    ]


def named_arguments(step: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> list[Leaf]:
    try:
        parameters = list(inspect.signature(step).parameters.values())
    except ValueError:
        parameters = []
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    roots = [(named[i] if i < len(named) else f"args[{i}]", x) for i, x in enumerate(args)]
    variables = _keras.variable_names(step)
    return [
        leaf._replace(path=(root, *leaf.path), name=variables.get(leaf.name, leaf.name))
        for root, argument in [*roots, *sorted(kwargs.items())]
        for leaf in leaves_of(argument, root)
    ]


def _containers(leaves: Sequence[Leaf]) -> Iterator[tuple[KeyPath, object, list[int]]]:
    """Each one's path, its leaves' paths and shapes, and their positions. Outermost first."""
    members = defaultdict(list)
    for position, leaf in enumerate(leaves):
        for depth in range(len(leaf.path)):
            members[leaf.path[:depth]].append(position)
    for prefix, positions in members.items():
        contents = tuple((leaves[i].path[len(prefix) :], leaves[i].shape) for i in positions)
        yield prefix, contents, positions
