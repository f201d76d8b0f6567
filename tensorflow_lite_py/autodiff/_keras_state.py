"""Keeps a Keras model's state when one of its runs raises.

A run, such as `fit` or `predict`, empties the model's variables, passes their arrays from step to
step, and puts them back at the end. Left to itself it loses them if a step raises.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from .. import _callers

State = tuple[list[Any], ...]
Step = Callable[[State], tuple[Any, State]]  # on one batch, to its outputs and the new state


def keeper_of(model: Any) -> "Keeper":
    if "_state_keeper" not in vars(model):
        model._state_keeper = Keeper(model)
    return model._state_keeper


def intercept(model: Any, method: str, interceptor: Callable[..., Any], *leading: Any) -> None:
    """On this model alone, calls `interceptor(*leading, the method, ...)` in the method's place."""
    original = getattr(model, method)
    replacement = functools.partial(interceptor, *leading, original)
    setattr(model, method, functools.update_wrapper(replacement, original))


class Keeper:
    """Stands between one model's runs and its compiled steps."""

    def __init__(self, model: Any) -> None:
        self._model = model
        # `keras_variables` replaces this, to lend each step the arrays of its Variables.
        self.take_step: Callable[[Step, State], tuple[Any, State]] = lambda step, x: step(x)
        for function in "train_function", "test_function", "predict_function":
            intercept(model, f"make_{function}", self._make, function)
            if getattr(model, function):
                intercept(model, function, self._step)
        for run in "evaluate", "predict":
            intercept(model, run, self._run)

    def _make(self, function: str, make: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        before = getattr(self._model, function)
        make(*args, **kwargs)
        if getattr(self._model, function) is not before:
            intercept(self._model, function, self._step)

    def _run(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return run(*args, **kwargs)
        finally:  # as `fit` does, for when a callback raises
            self._model.jax_state_sync()

    def _step(self, function: Any, state: State, batches: Iterator[Any]) -> tuple[Any, State]:
        def step(given: State) -> tuple[Any, State]:
            nonlocal state
            if isinstance(batch, list) and model.steps_per_execution > 1 and model.jit_compile:
                # An epoch's last batches run in turn, so one could raise after another has donated.
                jax.eval_shape(lambda x: function(x, iter([batch])), given)
            # `take_step` may hold Ctrl-C back until after this, and then the new state is put back.
            outputs, state = function(given, iter([batch]))
            return outputs, state

        model = self._model
        try:
            batch = next(batches)
            return self.take_step(step, state)
        except StopIteration:  # only the epoch ends
            _put_back(model, state)
            raise
        except BaseException:
            _abandon_run(model, state)
            raise


@contextlib.contextmanager
def keeping_any_runs_state() -> Iterator[None]:
    """For a step that gave no sign of its model, such as one wrapped in the model's class."""
    try:
        yield
    except BaseException:
        if (run := _callers.keras_run()) and run.state and not run.model._jax_state_synced:
            _abandon_run(run.model, run.state)
        raise


def _abandon_run(model: Any, state: State) -> None:
    _put_back(model, state)
    run, optimizer = _callers.keras_run(), getattr(model, "optimizer", None)
    if run and run.name == "fit" and getattr(optimizer, "use_ema", False):
        # On its way out, `fit` would set the weights to their average, which starts at zero.
        skipped = "finalize_variable_values"
        setattr(optimizer, skipped, lambda _: delattr(optimizer, skipped))


def _put_back(model: Any, state: State) -> None:
    lists = [model.trainable_variables, model.non_trainable_variables]
    lists += [model.optimizer.variables] if len(state) == 4 else []
    lists += [model.metrics_variables] if len(state) > 2 else []
    with jax.core.eval_context():
        for variables, values in zip(lists, state, strict=True):
            for variable, value in zip(variables, values, strict=True):
                if not (isinstance(value, jax.Array) and value.is_deleted()):
                    variable.assign(value)
    model._jax_state_synced = True  # or Keras would write an older state over this one
