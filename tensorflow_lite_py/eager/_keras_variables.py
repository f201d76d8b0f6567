"""Keeps a Keras model's weights in Variables, so that tapes and optimizers work on the model.

A copy of the weights would go stale, and `model.save` would then write old ones without a word.
So each Keras variable gives up its array, and reads and writes a Variable in its place.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from .. import _callers
from .._arrays import is_inexact
from ..autodiff._keras_state import State, Step, keeper_of
from .variables import _tracing
from .variables._access import spendable, store, writing
from .variables._cell import Cell
from .variables._frame import current_frame
from .variables._placement import Placement, default_placement, placing
from .variables._variable import Variable, cell_of


def keras_variables(model: Any, *, trainable_only: bool = True) -> list[Variable]:
    """Moves the state of a Keras model or metric into Variables, for a tape and an `Optimizer`.

    From then on the model and the Variables are one. Later calls give the same Variables.

    Args:
        model: a built model, layer or metric, on Keras's JAX backend.
        trainable_only: if false, the result holds the rest of the state too, as a checkpoint needs.

    Returns:
        A Variable for each of `model.trainable_variables`, in order. With `trainable_only=False`,
        one for each of `model.variables`, and then for the states of any stateful RNNs.

    >>> import keras
    >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    >>> variables = tfl.keras_variables(model)
    >>> with tfl.GradientTape() as tape:
    ...     loss = model(jnp.ones((4, 3))).sum()
    >>> tape.gradient(loss, variables)[1].tolist()
    [4.0, 4.0]
    """
    is_metric = hasattr(model, "stateless_update_state")
    if not (is_metric or hasattr(model, "stateless_call")):
        raise TypeError(
            f"model must be a Keras 3 model, layer or metric, got {type(model).__name__}. In place "
            "of a Keras optimizer, use tfl.Optimizer."
        )
    if not (model.variables if is_metric else model.built):
        raise ValueError("The model has no weights yet. Call it on a batch, or call its build.")
    placement = default_placement()
    if is_metric:
        everything = model.variables
        _move(everything, set(), placement.for_sums())
    else:
        everything = [*model.variables, *_recurrent_states(model)]
        _move(everything, set(map(id, model.variables)) - set(map(id, model.weights)), placement)
    if hasattr(model, "fit"):
        keeper_of(model)  # now, so that it covers the whole of the first run
    trainable = () if is_metric else model.trainable_variables
    return [x.backing for x in (trainable if trainable_only else everything)]


def _recurrent_states(model: Any) -> list[Any]:
    """Keras leaves them out of `variables`."""
    import keras

    layers = (x for x in model._flatten_layers() if isinstance(x, keras.layers.RNN) and x.stateful)
    return [state for layer in layers for state in keras.tree.flatten(layer.states)]


def _move(variables: list[Any], seeds: set[int], placement: Placement) -> None:
    if not (new := [x for x in variables if not isinstance(x, _Backed)]):
        return
    _check_can_move(new)
    # All are made before any is swapped in, so that a failure leaves the model as it was.
    made = [_variable_for(x, placement.for_seeds() if id(x) in seeds else placement) for x in new]
    for own, variable in zip(new, made, strict=True):
        del own._value
        own.__class__, own.backing = _backed(own.__class__, id(own) in seeds), variable


def _step_in_place(step: Step, state: State) -> tuple[Any, State]:
    """Keras donates the state, so a step is an update like any other.

    Between steps, the state holds cells in place of their arrays. So the Variables are current at
    every batch, and Keras holds nothing that their updates could delete.
    """
    old, structure = jax.tree.flatten(state)
    with writing([x for x in old if isinstance(x, Cell)]):
        lent = [spendable(x) if isinstance(x, Cell) else x for x in old]
        outputs, new = step(jax.tree.unflatten(structure, lent))
        kept = jax.tree.leaves(new)
        for i, x in enumerate(old):
            if isinstance(x, Cell):
                store(x, kept[i])
                kept[i] = x
    return outputs, jax.tree.unflatten(structure, kept)


class _Backed:
    """Mixed into a Keras variable, all of whose reads and writes go through `_value`."""

    backing: Variable

    @property
    def _value(self) -> Any:
        # Any model may share this variable, as a tower does, so each is met as it runs.
        if (model := _callers.keras_model_taking_state()) is None:
            return self._read()
        keeper_of(model).take_step = _step_in_place
        return cell_of(self.backing)

    @_value.setter
    def _value(self, value: jax.Array | None) -> None:
        if value is not None:  # fit and predict drop their references while they hold the arrays
            self.backing.assign(value)

    def _read(self) -> jax.Array:
        return self.backing.value

    def assign(self, value: Any) -> Any:
        if isinstance(value, Cell):  # a run is putting its state back
            return value
        return super().assign(value)  # type: ignore[misc]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "trainable":  # a layer was frozen or thawed
            cell_of(self.backing).may_train = bool(value) and is_inexact(self.backing)
        elif name == "constraint":
            self.backing.constraint = value

    def __reduce__(self) -> tuple[object, ...]:
        """A copy is a plain Keras variable."""
        value = jnp.copy(self.backing.value)
        state = {name: x for name, x in vars(self).items() if name != "backing"}
        return object.__new__, (type(self).__bases__[1],), state | {"_value": value}


class _BackedSeed(_Backed):
    """A generator's seed and count. Each replica adds its index to the seed, for its own draws."""

    def _read(self) -> jax.Array:
        state, frame = self.backing.value, current_frame()
        index = frame.replica_index() if frame else None
        # A large odd stride, because layers are often seeded 1, 2, 3.
        stride = jnp.array([0x61C88647, 0], state.dtype)
        return state if index is None else state + stride * index.astype(state.dtype)


@functools.cache
def _backed(kind: type, is_seed: bool) -> type:
    return type(kind.__name__, (_BackedSeed if is_seed else _Backed, kind), {})


def _variable_for(own: Any, placement: Placement) -> Variable:
    with placing(placement):
        return Variable(own._value, own.trainable, own.path, constraint=own.constraint)


def _check_can_move(variables: list[Any]) -> None:
    if _tracing.current_trace() is not _tracing.EAGER:
        raise RuntimeError(
            "Call keras_variables(model) once before the first step: outside any tape, "
            "tfl.function or jax.jit. The reads that those have already seen would be lost."
        )
    for own in variables:
        if not isinstance(vars(own).get("_value"), jax.Array) or hasattr(own, "get_metadata"):
            raise TypeError(
                f"{own.path} does not hold a plain JAX array. Set KERAS_BACKEND=jax before "
                "importing Keras, and leave its NNX mode off."
            )
        if own.overwrite_with_gradient:
            raise TypeError(
                f"{own.path} is to be overwritten by its gradient, as in float8 training, which "
                "only Keras's own optimizers do. Train this model with fit."
            )
