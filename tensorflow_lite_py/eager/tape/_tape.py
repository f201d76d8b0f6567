"""TensorFlow's gradient tape, for plain `jax.numpy` code."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from ..._arrays import PyTree, is_inexact, vary_over, varying_axes
from ..._jaxprs import BACKWARD, labelled
from ...sparse._indexed_slices import Gradient, after_reads, is_sparse, with_values
from ..variables import _tracing
from ..variables._frame import current_frame
from ..variables._keras import refuse_keras
from ..variables._variable import Variable, cell_of, is_variable
from . import _backprop, _jacobians
from ._backprop import Node
from ._recorder import spare_recorder

_Source = jax.Array | Variable
Unconnected = Literal["none", "zero"]

_OWN_GRADIENT = (
    "A tape does not record its own gradient. For higher derivatives, call gradient inside the "
    "block of a second tape that encloses the first."
)


class GradientTape:
    """Records the operations in its block on trainable Variables and on watched arrays.

    Values stay real arrays, so the block may print them and branch on them.

    Args:
        persistent: allow more than one call of `gradient` or `jacobian`.
        watch_accessed_variables: if false, only the Variables given to `watch` are followed.

    >>> table = tfl.Variable(jnp.ones((1000, 4)))
    >>> with tfl.GradientTape() as tape:
    ...     loss = jnp.sum(table[jnp.array([7, 2])] ** 2)
    >>> tape.gradient(loss, table).indices.tolist()
    [7, 2]
    """

    _block: contextlib.AbstractContextManager[None] | None = None  # it installs the recorder

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        self._recorder = spare_recorder()
        self._recorder.watches_trainable = bool(watch_accessed_variables)
        self._watched_until_spent: list[Variable] = []
        self._persistent, self._spent = persistent, False

    def __enter__(self) -> GradientTape:
        self._check_unspent()
        if self._block is not None:
            raise RuntimeError("This tape is already recording. Nest a second tape instead.")
        self._recorder.parent_trace = _tracing.current_trace()
        self._block = _tracing.under(self._recorder)
        self._block.__enter__()
        self._recorder.recording = True
        return self

    def __exit__(self, *exception: Any) -> None:
        block, self._block = self._block, None
        assert block is not None
        block.__exit__(*exception)  # first: after an interrupt here, JAX must have a whole trace
        self._recorder.recording, self._recorder.parent_trace = False, None

    def __del__(self) -> None:
        if self._block is None and hasattr(self, "_recorder"):
            self._recorder.retire()

    def watch(self, tree: PyTree) -> None:
        """Follows the arrays and Variables in `tree` from here on."""
        self._check_unspent()
        leaves = jax.tree.leaves_with_path(tree, is_leaf=is_variable)
        for path, leaf in leaves:
            name = f"The value{jax.tree_util.keystr(path)} to watch"
            _check_floats(leaf, name)
            if is_variable(leaf) and not cell_of(leaf).placement.stores_value:
                raise TypeError(f"{name} is replica-local, so has no gradient. Watch its .value.")
            if not is_variable(leaf) and (frame := current_frame()):
                frame.check_watched(leaf)
        for _, leaf in leaves:
            if is_variable(leaf):
                self._recorder.watch_cell(cell_of(leaf))
            elif self._recorder.node_of(leaf) is None:
                self._recorder.follow(leaf, _backprop.leaf())

    def watched_variables(self) -> tuple[Variable, ...]:
        """The Variables that this tape has followed so far, in the order they were made."""
        cells = sorted(self._recorder.leaves, key=lambda cell: cell.birth)
        alive = (variable for cell in cells if (variable := cell.owner()) is not None)
        return (*self._watched_until_spent, *alive)

    def reset(self) -> None:
        """Forgets all that was recorded and watched, as if the block started here."""
        self._check_unspent()
        self._recorder.forget()

    @contextlib.contextmanager
    def stop_recording(self) -> Iterator[None]:
        """What the block computes is a constant to this tape."""
        if self._block is None:
            raise RuntimeError("This tape is not recording: call stop_recording inside its block.")
        with self._paused():
            yield

    def gradient(
        self,
        target: PyTree,
        sources: PyTree,
        output_gradients: PyTree = None,
        unconnected_gradients: Unconnected = "none",
    ) -> PyTree:
        """The gradient of the sum of `target`.

        Args:
            target: an array or a pytree of them.
            sources: a pytree of Variables, watched arrays, and arrays computed from them.
            output_gradients: weights for `target`, in its structure. `None` stands for ones.
            unconnected_gradients: what a source that `target` does not depend on gets: `"none"`
                or `"zero"`.

        Returns:
            A tree like `sources`. One that was read only by row lookups gets an `IndexedSlices`.
        """
        targets = jax.tree.leaves(target, is_leaf=is_variable)
        for variable in filter(is_variable, targets):
            self._recorder.watch_cell(cell_of(variable))
        leaves, structure, nodes = self._sources(sources, unconnected_gradients)
        weights = [None] * len(targets)
        if output_gradients is not None:
            layout: PyTreeDef = jax.tree.structure(target, is_leaf=is_variable)
            try:
                weights = layout.flatten_up_to(output_gradients)
            except ValueError as error:
                raise ValueError(f"output_gradients must match target: {error}") from None
        with self._paused(), labelled(BACKWARD):
            seeds = [
                (self._target_node(x), _seed(x, w)) for x, w in zip(targets, weights, strict=True)
            ]
            gradients = _gradients([(node, seed) for node, seed in seeds if node], nodes)
            traced = [x for x in targets if isinstance(x, jax.core.Tracer)]
            for index, (gradient, source) in enumerate(zip(gradients, leaves, strict=True)):
                if gradient is None and unconnected_gradients == "zero":
                    gradients[index] = jnp.zeros_like(jnp.asarray(source))
                elif is_sparse(gradient):
                    # The target follows every lookup, so a later in-place update will too.
                    gradients[index] = after_reads(_conjugate(gradient), traced)
                else:
                    gradients[index] = _conjugate(gradient)
        return structure.unflatten(self._finish(gradients))

    def jacobian(
        self, target: jax.Array, sources: PyTree, unconnected_gradients: Unconnected = "none"
    ) -> PyTree:
        """For each source, a dense array of shape `target.shape + source.shape`.

        Args:
            target: an array.
            sources: as in `gradient`.
            unconnected_gradients: as in `gradient`.
        """
        node = self._target_node(target)
        leaves, structure, nodes = self._sources(sources, unconnected_gradients)
        with self._paused():
            jacobians = _jacobians.whole(partial(_pull_back, target, node, nodes), target)
            for index, source in enumerate(leaves):
                if jacobians[index] is None and unconnected_gradients == "zero":
                    jacobians[index] = jnp.zeros(target.shape + source.shape, source.dtype)
        return structure.unflatten(self._finish(jacobians))

    def batch_jacobian(
        self, target: jax.Array, source: _Source, unconnected_gradients: Unconnected = "none"
    ) -> jax.Array:
        """The Jacobian of each `target[i]` by `source[i]`, without the zeros between examples.

        Examples that affect each other raise, or give NaN inside `tfl.function`. The check takes
        two more backward passes for each doubling of the batch.

        Args:
            target: `[batch, ...]`.
            source: `[batch, ...]`, a Variable or an array that the tape follows.
            unconnected_gradients: as in TensorFlow, either choice gives zeros.

        Returns:
            An array of shape `target.shape + source.shape[1:]`.
        """
        _check_floats(source, "source")
        node, (*_, nodes) = self._target_node(target), self._sources(source, unconnected_gradients)
        if not target.ndim or target.shape[:1] != source.shape[:1]:
            raise ValueError(
                f"target and source must start with the same batch axis, got shapes {target.shape} "
                f"and {source.shape}. Without one, use jacobian."
            )
        with self._paused():
            found = _jacobians.by_example(lambda x: _pull_back(target, node, nodes, x)[0], target)
            if found is None:
                found = jnp.zeros(target.shape + source.shape[1:], source.dtype)
        return self._finish([found])[0]

    def _sources(
        self, sources: PyTree, unconnected: str
    ) -> tuple[list[_Source], PyTreeDef, list[Node | None]]:
        self._check_unspent()
        if unconnected not in ("none", "zero"):
            raise ValueError(
                f"unconnected_gradients must be 'none' or 'zero', got {unconnected!r}."
            )
        with_paths, structure = jax.tree.flatten_with_path(sources, is_leaf=is_variable)
        nodes = []
        for path, source in with_paths:
            if is_variable(source):
                nodes.append(self._recorder.leaves.get(cell_of(source)))
            elif node := self._recorder.node_of(source):
                nodes.append(node)
            else:
                refuse_keras(source)
                raise ValueError(
                    f"sources{jax.tree_util.keystr(path)} is not a Variable, and this tape did not "
                    "follow it. Call tape.watch on it before it is used. A Variable passed into "
                    "jax.jit arrives as an array; tfl.function keeps it a Variable."
                )
        return [source for _, source in with_paths], structure, nodes

    def _target_node(self, target: _Source) -> Node | None:
        _check_floats(target, "target")
        if is_variable(target):
            return self._recorder.watch_cell(cell_of(target))
        return self._recorder.node_of(target)

    def _finish(self, results: list[Any]) -> list[Any]:
        if not self._persistent:
            self._spent, self._watched_until_spent = True, list(self.watched_variables())
            self._recorder.release()
        elif self._recorder.recording:
            # How they depend on the sources was not recorded, so they must not pass for constants.
            op = _backprop.Op(self._recorder.nodes(), _backprop.refusal(_OWN_GRADIENT))
            results = jax.tree.map(
                lambda x: self._recorder.output_of(op, x) if is_inexact(x) else x, results
            )
        return results

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        was_recording, self._recorder.recording = self._recorder.recording, False
        try:
            yield
        finally:
            self._recorder.recording = was_recording and not self._spent

    def _check_unspent(self) -> None:
        if self._spent:
            raise RuntimeError(
                "This tape has given its one gradient and freed its record. Ask for all sources "
                "in one call, or use GradientTape(persistent=True)."
            )


def _gradients(
    seeds: list[tuple[Node, jax.Array]], sources: list[Node | None]
) -> list[Gradient | None]:
    """Refuses a source that is an unused read of a Variable which the target does depend on."""
    found = _backprop.backpropagate(seeds, [*sources, *map(_backprop.original, sources)])
    of_sources, of_variables = found[: len(sources)], found[len(sources) :]
    if any(a is None and b is not None for a, b in zip(of_sources, of_variables, strict=True)):
        raise ValueError(
            "A source is a read of a Variable that the target does not use. jax.tree.leaves gives "
            "such reads: pass the Variables themselves, or the whole tree, as sources."
        )
    return of_sources


def _pull_back(
    target: _Source, node: Node | None, sources: list[Node | None], weights: jax.Array
) -> list[jax.Array | None]:
    """Dense gradients, for a Jacobian."""
    weights = weights * _ones_like(target)  # so that it is split over devices as the target is
    gradients = _backprop.backpropagate([(node, _seed(target, weights))] if node else [], sources)
    return [_conjugate(x.to_dense() if is_sparse(x) else x) for x in gradients]


def _check_floats(value: object, name: str) -> None:
    if not (isinstance(value, jax.Array) or is_variable(value)):
        refuse_keras(value)
        raise TypeError(
            f"{name} must be a JAX array or a Variable, got {type(value).__name__}. A tape cannot "
            "follow Python numbers or NumPy arrays: convert with jnp.asarray, and use the result."
        )
    if not is_inexact(value):
        raise TypeError(f"{name} must hold floats, got {value.dtype}. Cast it with .astype.")


def _seed(target: _Source, weights: Any) -> jax.Array:
    if weights is None:
        frame, ones = current_frame(), _ones_like(target)
        return frame.differentiable(ones) if frame and is_variable(target) else ones
    weights = jnp.asarray(weights.to_dense() if is_sparse(weights) else weights, target.dtype)
    if weights.shape != target.shape:
        raise ValueError(
            f"output_gradients must have its target's shape, {target.shape}; got {weights.shape}."
        )
    weights = _conjugate(weights)
    return weights if isinstance(target, Variable) else vary_over(weights, varying_axes(target))


def _conjugate(x: Any) -> Any:
    """Between JAX's convention and TensorFlow's, in which minus the gradient points downhill."""
    if x is None or x.dtype.kind != "c":
        return x
    return with_values(x, x.values.conj()) if is_sparse(x) else x.conj()


@jax.jit
def _ones_like(x: jax.Array) -> jax.Array:
    return vary_over(jnp.ones_like(x), varying_axes(x))
