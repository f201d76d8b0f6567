"""Refuses Keras's own variables where they would not work. It never imports Keras."""

import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import jax

from ._frame import Frame, current_frame

_LOST = (
    "A write to Keras's {} inside tfl.function or strategy.run would be lost. Before the first "
    "step, build the model or the metric that owns it, and call tfl.keras_variables on that. In "
    "place of a Keras optimizer, use tfl.Optimizer."
)
# For each trace under way, the variables that it has both made and written.
_temporaries: dict[Frame, list[weakref.ref[Any]]] = {}


def refuse_keras(leaf: object) -> None:
    """Keras's class is called Variable too, so the usual errors would make no sense."""
    if any(kind.__module__.startswith("keras.") for kind in type(leaf).__mro__):
        raise TypeError(
            f"This {type(leaf).__name__} is Keras's own. Before the first step, call variables = "
            "tfl.keras_variables(model), and use those. For a checkpoint, add trainable_only=False."
        )


@contextlib.contextmanager
def refusing_lost_keras_writes(frame: Frame) -> Iterator[None]:
    """A write to one in a compiled function would happen once, as it is traced, and never again."""
    kind = getattr(sys.modules.get("keras"), "Variable", None)
    if hasattr(kind, "_direct_assign"):
        _guard(kind)
    written = _temporaries[frame] = []
    try:
        yield
    finally:
        del _temporaries[frame]
    if any(x() is not None for x in written):
        gc.collect()
    for kept in (x() for x in written):  # such as the state of a metric that builds on first use
        if kept is not None:
            raise TypeError(_LOST.format(kept.path))


@functools.cache
def _guard(kind: Any) -> None:
    assign = kind._direct_assign  # Keras has no hook for this. Its stateless calls never get here.

    @functools.wraps(assign)
    def guarded(self: Any, value: Any) -> None:
        frame, held = current_frame(), vars(self).get("_value")
        if frame and isinstance(held, jax.core.Tracer):
            _temporaries[frame].append(weakref.ref(self))
        elif frame and isinstance(held, jax.Array):
            raise TypeError(_LOST.format(self.path))
        assign(self, value)

    kind._direct_assign = guarded
