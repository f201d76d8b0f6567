"""Refuses Keras's own variables where they would not work. It never imports Keras."""

import functools
import sys
from typing import Any

import jax

from ._frame import current_frame


def refuse_keras(leaf: object) -> None:
    """Keras's class is called Variable too, so the usual errors would make no sense."""
    if any(kind.__module__.startswith("keras.") for kind in type(leaf).__mro__):
        raise TypeError(
            f"This {type(leaf).__name__} is Keras's own. Before the first step, call variables = "
            "tfl.keras_variables(model), and use those. For a checkpoint, add trainable_only=False."
        )


def refuse_lost_keras_writes() -> None:
    """A write to one in a compiled function would happen once, as it is traced, and never again."""
    kind = getattr(sys.modules.get("keras"), "Variable", None)
    if hasattr(kind, "_direct_assign"):
        _guard(kind)


@functools.cache
def _guard(kind: Any) -> None:
    assign = kind._direct_assign  # Keras has no hook for this. Its stateless calls never get here.

    @functools.wraps(assign)
    def guarded(self: Any, value: Any) -> None:
        held = vars(self).get("_value")
        if (
            current_frame()
            and isinstance(held, jax.Array)
            and not isinstance(held, jax.core.Tracer)
        ):
            raise TypeError(
                f"A write to Keras's {self.path} inside tfl.function or strategy.run would be "
                "lost. Before the first step, call tfl.keras_variables on the model or the metric "
                "that owns it. In place of a Keras optimizer, use tfl.Optimizer."
            )
        assign(self, value)

    kind._direct_assign = guarded
