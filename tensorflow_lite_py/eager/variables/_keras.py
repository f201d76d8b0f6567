"""Keeps Keras's own variables from going wrong in silence. It never imports Keras."""

import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ._frame import Frame, current_frame, eagerly

_LOST = (
    "A write to Keras's {} inside tfl.function or strategy.run would be lost. Before the first "
    "step, build the model or the metric that owns it, and call tfl.keras_variables on that. In "
    "place of a Keras optimizer, use tfl.Optimizer."
)


def refuse_keras(leaf: object) -> None:
    """Keras's class is called Variable too, so the usual errors would make no sense."""
    if any(kind.__module__.startswith("keras.") for kind in type(leaf).__mro__):
        raise TypeError(
            f"This {type(leaf).__name__} is Keras's own. Before the first step, call variables = "
            "tfl.keras_variables(model), and use those. For a checkpoint, add trainable_only=False."
        )


@contextlib.contextmanager
def watching_keras(frame: Frame) -> Iterator[None]:
    """A compiled function would read or write a Keras variable only once, as it is traced.

    So a write is refused, and a read holds only until the variable changes.
    """
    stateless = getattr(sys.modules.get("keras"), "StatelessScope", None)
    if stateless is None:
        yield
        return
    try:
        with _watchful(stateless)(collect_losses=True, initialize_variables=False) as scope:
            yield
    finally:
        with eagerly(), stateless():  # leaving it gives the new variables their real values
            pass
    frame.assumptions += scope.reads.values()
    if scope.temporaries or not all(holds() for holds in scope.reads.values()):
        gc.collect()  # the trace made variables, and only those that it kept matter
    for kept in (x() for x in scope.temporaries):
        if kept is not None:  # such as the state of a metric that builds on first use
            raise TypeError(_LOST.format(kept.path))


@functools.cache
def _watchful(stateless: Any) -> type:
    class Watchful(stateless):
        """Keras tells its innermost scope of each read and write. This one passes them on."""

        def __init__(self, **options: bool) -> None:
            super().__init__(**options)
            self.temporaries: list[weakref.ref[Any]] = []  # made and written in the scope
            self.reads: dict[int, Callable[[], bool]] = {}

        def get_current_value(self, variable: Any) -> Any:
            if any(x() is variable for x in self.temporaries):
                return super().get_current_value(variable)
            if not hasattr(variable, "backing"):
                self.reads[id(variable)] = _still_holds(variable)
            with self._left():
                return variable.value

        def add_update(self, update: tuple[Any, Any]) -> None:
            variable, value = update
            if self.original_scope or hasattr(variable, "backing") or not current_frame():
                with self._left():
                    variable.assign(value)
            elif variable._value is None:
                self.temporaries.append(weakref.ref(variable))
                super().add_update(update)
            else:
                raise TypeError(_LOST.format(variable.path))

        @contextlib.contextmanager
        def _left(self) -> Iterator[None]:
            self.__exit__()
            try:
                yield
            finally:
                self.__enter__()

    return Watchful


def _still_holds(variable: Any) -> Callable[[], bool]:
    alive, array = weakref.ref(variable), variable._value
    # One that has since been moved into a Variable has no `_value` of its own.
    return lambda: (x := alive()) is None or vars(x).get("_value", x) is array
