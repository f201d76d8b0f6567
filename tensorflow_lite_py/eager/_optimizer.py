"""Drives an optax transform over Variables."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, PyTreeDef

from .._arrays import PyTree, is_inexact, promoting
from .._jaxprs import trace
from ..optimizers._sparse import as_transform, sparse
from ..optimizers._state_layout import held_gradients, owned_by
from ..sparse._indexed_slices import Gradient, is_sparse
from ._names import distinct_names, path_name
from .variables._access import peek, writing
from .variables._cell import pinned
from .variables._frame import current_frame, eagerly
from .variables._function import Function
from .variables._keras import refuse_keras
from .variables._placement import ANYWHERE, Placement, placing
from .variables._tracing import Placeholder
from .variables._variable import Variable, cell_of, cells_of, is_variable

_BUILDING = threading.RLock()


class Optimizer:
    """Keeps the state of any optax transform in Variables, and applies its updates in place.

    Args:
        tx: it sees a dict keyed by the Variables' names, so masks can select by name.

    >>> v, optimizer = tfl.Variable([1.0, 2.0]), tfl.Optimizer(optax.sgd(0.5))
    >>> optimizer.apply_gradients([(jnp.array([2.0, 2.0]), v)])
    >>> v.tolist()
    [0.0, 1.0]
    """

    def __init__(self, tx: optax.GradientTransformation) -> None:
        self._tx = as_transform(tx, "tx")
        self._step: _Step | None = None

    @property
    def state(self) -> PyTree:
        """The transform's state, with Variables for its arrays. `None` until it is built."""
        return self._step and jax.tree.unflatten(self._step.structure, self._step.slots)

    @property
    def variables(self) -> list[Variable]:
        """The Variables of `state`."""
        return list(self._step.slots) if self._step else []

    def build(self, variables: Iterable[Variable]) -> None:
        """Makes the state for these Variables. The first `apply_gradients` does so otherwise."""
        variables = _distinct(variables)
        with _BUILDING:
            if self._step is None or not self._step.is_initialised():
                self._step = _Step(self._tx, [v for v in variables if is_inexact(v)])
        for variable in variables:
            if is_inexact(variable) and variable not in self._step.keys:
                raise ValueError(
                    f"This optimizer was built without {cell_of(variable).label}. Call "
                    "optimizer.build(all_variables) before the first step, or use a second one."
                )

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[Any, Variable]], **extra_args: Any
    ) -> None:
        """Takes one step. A Variable that is left out, or whose gradient is None, is skipped.

        Args:
            grads_and_vars: pairs of an array or an `IndexedSlices`, and its Variable.
            extra_args: passed on to the transform's `update`.
        """
        pairs = list(grads_and_vars)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            raise TypeError("apply_gradients takes pairs: pass zip(gradients, variables).")
        variables = _distinct(variable for _, variable in pairs)
        gradients = {v: _checked(gradient, v) for gradient, v in pairs if gradient is not None}
        if not gradients:
            raise ValueError(
                "Every gradient is None, so the loss depends on none of these Variables. Compute "
                "the whole loss inside the tape's block, with jax.numpy rather than NumPy. For a "
                "Keras model, call tfl.keras_variables(model) before that block."
            )
        # The step locks the Variables together with their state, in the one safe order.
        with writing(cells_of(variables), list(gradients.values()), extra_args, lock=False):
            self.build(variables)
            assert self._step is not None
            self._step.take({self._step.keys[v]: x for v, x in gradients.items()}, extra_args)


def keys_of(optimizer: Optimizer) -> dict[Variable, str]:
    """The key by which the transform knows each Variable that it trains."""
    return optimizer._step.keys if optimizer._step else {}


class _Step:
    """A transform bound to its parameters and its state."""

    def __init__(
        self, tx: optax.GradientTransformationExtraArgs, variables: list[Variable]
    ) -> None:
        self._tx = tx
        names = distinct_names(variable.name or "variable" for variable in variables)
        self.keys = dict(zip(variables, names, strict=True))
        frame, cells = current_frame(), cells_of(variables)
        # Real values keep their sharding, and do not make tfl.function trace a second time.
        traced = frame is not None and any(cell in frame.written for cell in cells)
        context = contextlib.nullcontext() if traced else eagerly()
        with context, placing(_beside(variables)), pinned(cells):
            state = tx.init(dict(zip(names, map(peek, cells), strict=True)))
            leaves, structure = jax.tree.flatten_with_path(state)
            self.structure: PyTreeDef = structure
            del state
            self._paths = [path for path, _ in leaves]
            self.slots: list[Variable] = []
            while leaves:  # one at a time, so that at most one is held twice
                path, value = leaves.pop(0)
                self.slots.append(Variable(value, trainable=False, name=path_name(path)))
        self.take = Function(self._update)

    def is_initialised(self) -> bool:
        """False if the state was made by a trace that then failed."""
        frame = current_frame()
        return all(
            x.array is not None or (frame and x in frame.written) for x in cells_of(self.slots)
        )

    def _update(self, gradients: dict[str, Gradient], extra_args: dict[str, Any]) -> None:
        frame = current_frame()
        assert frame is not None
        cells = dict(zip(self.keys.values(), cells_of(self.keys), strict=True))
        params = {key: frame.load(cell) for key, cell in cells.items()}
        skipped = params.keys() - gradients.keys()
        gradients = frame.summed(gradients) | {key: jnp.zeros_like(params[key]) for key in skipped}
        slots = cells_of(self.slots)
        state = jax.tree.unflatten(self.structure, old := list(map(frame.load, slots)))
        owners = owned_by(self._tx.init, params, skipped) if skipped else {}
        pending = _pending(state, owners)

        def step(tx: optax.GradientTransformationExtraArgs) -> PyTree:
            updates, new_state = tx.update(gradients, state, params, **extra_args)
            with promoting():
                moved = {k: x + updates[k] for k, x in params.items() if updates[k] is not None}
            return moved, self.structure.flatten_up_to(new_state)

        has_rows = any(map(is_sparse, gradients.values()))
        moved, new_slots = _bare_or_sparse(step, self._tx) if has_rows else step(self._tx)
        for variable, name in self.keys.items():
            if variable.constraint is not None and name in moved:
                moved[name] = variable.constraint(moved[name].astype(variable.dtype))
                cells[name].check_shape(moved[name], "The constraint's result")
        new = {}
        for cell, key, before, after in [
            *((cell, key, params[key], moved[key]) for key, cell in cells.items() if key in moved),
            *zip(slots, map(owners.get, self._paths), old, new_slots, strict=True),
        ]:
            after = jnp.asarray(after, cell.dtype)
            if key in pending:
                new[cell] = jnp.where(pending[key], after, before)
            elif key not in skipped:
                new[cell] = after
        for cell, value in new.items():
            cell.check_type(value, "The transform's result")
        for cell, value in new.items():
            frame.store(cell, value)


def _bare_or_sparse(step: Callable[..., PyTree], tx: optax.GradientTransformation) -> PyTree:
    """`step(tx)`, or `step(sparse(tx))` if `tx` cannot take an `IndexedSlices`.

    Bare comes first because it is quicker, and because `tx` may be written for `IndexedSlices`.
    That is safe: a stock transform that meets one is right, or raises. The attempt has a trace of
    its own, so that a failure leaves nothing behind.
    """

    def attempt() -> PyTree:
        with contextlib.suppress(Exception):  # JAX never frees a trace that ends by raising
            return step(tx)

    traced = trace(attempt)
    if traced.rebuild(traced.jaxpr.out_avals) is None:
        return step(sparse(tx))
    # Under `strategy.run`, a Variable that a nested trace reads is typed as differing by replica.
    # A learning rate must not be, so a transform that reads one is run again, directly.
    return step(tx) if any(isinstance(x, Placeholder) for x in traced.jaxpr.consts) else traced()


def _pending(state: PyTree, owners: dict[KeyPath, str]) -> dict[str, jax.Array]:
    """For each skipped Variable, whether an earlier gradient of it is still to be applied."""
    held = {id(x) for _, tree in held_gradients(state) for x in jax.tree.leaves(tree)}
    pending: dict[str, jax.Array] = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        if path in owners and id(leaf) in held:
            pending[owners[path]] = pending.get(owners[path], False) | (leaf != 0).any()
    return pending


def _beside(variables: list[Variable]) -> Placement:
    """State that follows no parameter, such as a step count, is replicated on their mesh."""
    for variable in variables:
        if isinstance(sharding := cell_of(variable).placement.sharding, jax.sharding.NamedSharding):
            return Placement(jax.sharding.NamedSharding(sharding.mesh, jax.P()))
    return ANYWHERE


def _distinct(variables: Iterable[object]) -> list[Variable]:
    seen: dict[Variable, None] = {}
    for variable in variables:
        if not is_variable(variable):
            refuse_keras(variable)
            raise TypeError(
                f"An optimizer updates Variables, got {type(variable).__name__}. Pairs are "
                "(gradient, variable), in that order."
            )
        if variable in seen:
            raise ValueError(
                f"The optimizer was given {cell_of(variable).label} twice. List it once."
            )
        seen[variable] = None
    return list(seen)


def _checked(gradient: Any, variable: Variable) -> Gradient:
    cell = cell_of(variable)
    if not (is_inexact(cell) and cell.placement.stores_value):
        raise TypeError(f"Only floats that are not replica-local train; {cell.label} cannot.")
    gradient = gradient if is_sparse(gradient) else jnp.asarray(gradient)
    if gradient.shape != variable.shape or not is_inexact(gradient):
        raise ValueError(
            f"The gradient of {cell.label} must be floats of shape {variable.shape}, got "
            f"{gradient.dtype} of shape {gradient.shape}. Check the order of the pairs."
        )
    return gradient
