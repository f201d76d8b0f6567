"""The places where the library has to know which function of JAX, optax or Keras is calling it.

In each, the caller does something that no hook shows, and a result would be wrong or slow without
a word. tests/eager/test_callers.py and the tests of Keras fail if a new release hides one of them.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import jax
import optax

_NEAR = 12  # frames, from a primitive's own function down to a trace
_KERAS_RUNS = "fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"


def _nearest(matches: Callable[[FrameType], bool], depth: int) -> FrameType | None:
    frame = sys._getframe(2).f_back  # the caller of the function that asked
    for _ in range(depth):
        if frame is None or matches(frame):
            return frame
        frame = frame.f_back
    return None


def scales_by_learning_rate() -> bool:
    """Whether optax is multiplying a learning rate by its sign, which it does only once."""
    return bool(_nearest(lambda f: f.f_code is optax.scale_by_learning_rate.__code__, 1))


def wants_only_structure() -> bool:
    """Whether `jax.tree.structure` is flattening, and so will drop the leaves."""
    return bool(_nearest(lambda f: f.f_code is jax.tree_util.tree_structure.__code__, 1))


def iterated_on_host() -> tuple[jax.Array, int] | None:
    """The split array, and its row, that `Array.__iter__` is fetching through the host, unseen."""
    frame = _nearest(
        lambda f: f.f_code.co_name == "<genexpr>" and f.f_globals["__name__"] == "jax._src.array",
        _NEAR,
    )
    names = frame.f_locals if frame else {}
    return (names["self" if "self" in names else "x"], names["i"]) if "i" in names else None


def fills_outside_primitives() -> bool:
    """Whether `lax.full` is about to copy the current broadcast to devices by hand, unseen."""
    frame = _nearest(lambda f: f.f_code is jax.lax.full.__code__, _NEAR)
    return frame is not None and "broadcast_shape" in frame.f_locals


def keras_model_taking_state() -> Any | None:
    """The model that is reading its variables, in order to donate their arrays to its step."""
    frame = _nearest(lambda f: f.f_code.co_name == "_get_jax_state", _NEAR)
    return frame.f_locals["self"] if frame else None


class KerasRun(NamedTuple):
    name: str
    model: Any
    state: Any  # the arrays that it has taken from the model, if it has yet


def keras_run() -> KerasRun | None:
    """The innermost `fit`, `predict` or the like that is under way."""
    frame = _nearest(
        lambda f: f.f_code.co_name in _KERAS_RUNS and f.f_globals["__name__"].startswith("keras."),
        sys.getrecursionlimit(),
    )
    if frame is None:
        return None
    return KerasRun(frame.f_code.co_name, frame.f_locals["self"], frame.f_locals.get("state"))
