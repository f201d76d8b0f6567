"""Drives an optax transform over Variables."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from tensorflow_lite_py._arrays import PyTree, promoting
from tensorflow_lite_py._jaxprs import trace
from tensorflow_lite_py.eager._frame import current_frame, eagerly
from tensorflow_lite_py.eager._function import Function
from tensorflow_lite_py.eager._holding import pinned
from tensorflow_lite_py.eager._names import distinct_names, path_name
from tensorflow_lite_py.eager._placement import ANYWHERE, Placement, placing
from tensorflow_lite_py.eager._variable import (
    Variable,
    is_differentiable,
    is_variable,
    writing,
)
from tensorflow_lite_py.optimizers._sparse import as_transform, sparse
from tensorflow_lite_py.optimizers._state_layout import held_gradients, owned_by
from tensorflow_lite_py.sparse._indexed_slices import is_sparse

_BUILDING = threading.RLock()


class Optimizer:
    """Keeps the state of any optax transform in Variables, and applies its updates in place.

    The transform sees a dict of parameters keyed by the Variables' names, so masks and
    `optax.partition` can select by name.

    >>> v, optimizer = tfl.Variable([1.0, 2.0]), tfl.Optimizer(optax.sgd(0.5))
    >>> optimizer.apply_gradients([(jnp.array([2.0, 2.0]), v)])
    >>> v.tolist()
    [0.0, 1.0]
    """

    def __init__(self, tx: optax.GradientTransformation) -> None:
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise TypeError(f"tx must be an optax transform, like optax.adam(1e-3); got {tx!r}.")
        self._tx = as_transform(tx)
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
                self._step = _Step(self._tx, [v for v in variables if is_differentiable(v)])
        for variable in variables:
            if is_differentiable(variable) and variable not in self._step.keys:
                raise ValueError(
                    f"This optimizer was built without {variable._label}. Call "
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
                "the whole loss inside the tape's block, with jax.numpy rather than NumPy."
            )
        # The step locks the Variables together with their state, in the one safe order.
        with writing(variables, list(gradients.values()), extra_args, lock=False):
            self.build(variables)
            assert self._step is not None
            self._step.take({self._step.keys[v]: x for v, x in gradients.items()}, extra_args)


class _Step:
    """A transform bound to its parameters and its state."""

    def __init__(self, tx: Any, variables: list[Variable]) -> None:
        self._tx = tx
        names = distinct_names(variable.name or "variable" for variable in variables)
        self.keys = dict(zip(variables, names, strict=True))
        frame = current_frame()
        # Real values keep their sharding, and do not make tfl.function trace a second time.
        traced = frame is not None and any(v in frame.written for v in variables)
        with (
            contextlib.nullcontext() if traced else eagerly(),
            placing(_beside(variables)),
            pinned(variables) as values,
        ):
            state = tx.init(dict(zip(names, values, strict=True)))
            leaves, structure = jax.tree.flatten_with_path(state)
            self.structure: Any = structure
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
        return all(v._array is not None or (frame and v in frame.written) for v in self.slots)

    def _update(self, gradients: dict[str, Any], extra_args: dict[str, Any]) -> None:
        frame = current_frame()
        assert frame is not None
        params = {key: frame.load(variable) for variable, key in self.keys.items()}
        skipped = params.keys() - gradients.keys()
        gradients = frame.summed(gradients) | {key: jnp.zeros_like(params[key]) for key in skipped}
        old = {slot: frame.load(slot) for slot in self.slots}
        state = jax.tree.unflatten(self.structure, old.values())
        owners = owned_by(self._tx.init, params, skipped) if skipped else {}
        pending = _pending(state, owners)
        arguments = gradients, state, params, extra_args
        updates, state = _updater(self._tx, *arguments)(*arguments)

        with promoting():
            stepped: list[tuple[Variable, str | None, Any, Any]] = [
                (variable, key, params[key], params[key] + updates[key])
                for variable, key in self.keys.items()
                if updates[key] is not None
            ]
        new_slots = self.structure.flatten_up_to(state)
        for slot, path, value in zip(self.slots, self._paths, new_slots, strict=True):
            stepped.append((slot, owners.get(path), old[slot], value))
        new = {}
        for variable, key, before, after in stepped:
            after = jnp.asarray(after, variable.dtype)
            if key in pending:
                new[variable] = jnp.where(pending[key], after, before)
            elif key not in skipped:
                new[variable] = after
        for variable, value in new.items():
            variable._check_type(value, "The transform's result")
        for variable, value in new.items():
            frame.store(variable, value)


def _pending(state: PyTree, owners: dict[Any, str]) -> dict[str, jax.Array]:
    """For each skipped Variable, whether an earlier gradient of it is still to be applied."""
    held = {id(x) for _, tree in held_gradients(state) for x in jax.tree.leaves(tree)}
    pending: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(state):
        if path in owners and id(leaf) in held:
            pending[owners[path]] = pending.get(owners[path], False) | (leaf != 0).any()
    return pending


def _beside(variables: list[Variable]) -> Placement:
    """State that follows no parameter, such as a step count, is replicated on their mesh."""
    for variable in variables:
        if isinstance(sharding := variable._placement.sharding, jax.sharding.NamedSharding):
            return Placement(jax.sharding.NamedSharding(sharding.mesh, jax.P()))
    return ANYWHERE


def _updater(tx: Any, gradients: PyTree, *rest: Any) -> Any:
    """`tx`'s update, inside `sparse` if it cannot take these gradients bare.

    Bare comes first because it is quicker, and because `tx` may be written for `IndexedSlices`.
    That is safe: a stock transform that meets one is right, or raises.
    """

    def update_of(tx: Any) -> Any:
        return lambda gradients, state, params, extra: tx.update(gradients, state, params, **extra)

    if not any(map(is_sparse, gradients.values())):
        return update_of(tx)
    try:
        trace(update_of(tx), gradients, *rest)
        return update_of(tx)
    except Exception:
        return update_of(sparse(tx))


def _distinct(variables: Iterable[Any]) -> list[Variable]:
    seen: dict[Variable, None] = {}
    for variable in variables:
        if not is_variable(variable):
            raise TypeError(
                f"An optimizer updates Variables, got {type(variable).__name__}. Pairs are "
                "(gradient, variable), in that order."
            )
        if variable in seen:
            raise ValueError(f"The optimizer was given {variable._label} twice. List it once.")
        seen[variable] = None
    return list(seen)


def _checked(gradient: Any, variable: Variable) -> Any:
    if not (is_differentiable(variable) and variable._placement.stores_value):
        raise TypeError(f"Only floats that are not replica-local train; {variable._label} cannot.")
    gradient = gradient if is_sparse(gradient) else jnp.asarray(gradient)
    if gradient.shape != variable.shape or not is_differentiable(gradient):
        raise ValueError(
            f"The gradient of {variable._label} must be floats of shape {variable.shape}, got "
            f"{gradient.dtype} of shape {gradient.shape}. Check the order of the pairs."
        )
    return gradient
