"""Where the arrays of a step's arguments and result lie, and what its user calls them."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.tree_util import KeyPath

from .._arrays import PyTree, is_array
from . import _keras
from .rules._loops import scan_layout


class Leaf(NamedTuple):
    path: KeyPath
    shape: tuple[int, ...]
    name: str


class Layout(NamedTuple):
    """Arrays are known by their positions among the inputs and outputs of the step's jaxpr."""

    inputs: list[Leaf]
    results: list[Leaf]
    sure: dict[int, int]  # the input that an output replaces
    likely: dict[int, int]  # the same, where only their order says so
    is_from_keras: bool = False
    is_loop: bool = False


def layout_of(
    step: Callable[..., PyTree], inputs: list[Leaf], result: PyTree, changed: Sequence[int | None]
) -> Layout:
    """The outputs after the result are changes to these inputs, in place."""
    results, alike = leaves_of(result), defaultdict[object, list[list[int]]](list)
    sure = {i: x for i, x in enumerate(changed, len(results)) if x is not None}
    likely: dict[int, int] = {}
    for prefix, contents, positions in _containers(inputs):
        alike[contents] += [positions] if prefix else []  # all arguments together say nothing
    for _, contents, outputs in _containers(results):  # a part that mirrors just one other
        if len(alike[contents]) == 1 and sure.keys().isdisjoint(outputs):
            sure |= zip(outputs, alike[contents][0], strict=True)
    free, shapes = enumerate(inputs), {x.shape for x in inputs} - {()}
    for i, leaf in ((i, x) for i, x in enumerate(results) if x.shape in shapes):
        likely |= islice(((i, j) for j, x in free if x.shape == leaf.shape), 1)
    results += [Leaf((), (), "change in place")] * len(changed)
    return Layout(inputs, results, sure, likely, _keras.is_train_step(step))


def layout_of_body(eqn: JaxprEqn, body: Jaxpr) -> Layout:
    """A loop's carries replace each other. A branch that skips the step shows what each does."""
    inputs = [Leaf((), (), "an array that it carries")] * len(body.invars)
    results = [Leaf((), (), f"result in a {eqn.primitive}")] * len(body.outvars)
    if eqn.primitive in (lax.scan_p, lax.while_p):
        layout = scan_layout(eqn) if eqn.primitive is lax.scan_p else None
        first, last = layout or (len(inputs) - len(results), len(inputs))
        return Layout(inputs, results, dict(enumerate(range(first, last))), {}, is_loop=True)
    passed = {
        i: branch.invars.index(x)
        for branch in jaxprs_in_params(eqn.params)
        for i, x in enumerate(branch.outvars)
        if x in branch.invars
    }
    return Layout(inputs, results, {}, passed)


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
