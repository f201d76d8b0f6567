"""The four places where eager mode has to know which function of JAX or optax is calling it.

In each, the caller does something that no hook shows, and a result would be wrong or slow without
a word. tests/eager/test_callers.py fails if a new release hides one of them.
"""

import sys
from collections.abc import Callable
from types import FrameType

import jax
import optax

_NEAR = 12  # frames, from a primitive's own function down to a trace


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
