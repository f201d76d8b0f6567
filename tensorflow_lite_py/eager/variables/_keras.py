"""Refuses Keras's own variables where they would not work. It never imports Keras."""

import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from ._frame import current_frame, eagerly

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
def refusing_lost_keras_writes() -> Iterator[None]:
    """A write to one in a compiled function would happen once, as it is traced, and never again."""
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
    if any(x() is not None for x in scope.temporaries):
        gc.collect()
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

        def get_current_value(self, variable: Any) -> Any:
            if any(x() is variable for x in self.temporaries):
                return super().get_current_value(variable)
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
