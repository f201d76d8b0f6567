"""The values of Variables while a function that uses them is being traced."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from tensorflow_lite_py._arrays import PyTree
from tensorflow_lite_py.eager import _tracing
from tensorflow_lite_py.eager._custom_rules import check_constants

if TYPE_CHECKING:
    from tensorflow_lite_py.eager._variable import Variable


class Frame:
    """Reads and writes go here, so a trace that fails has changed no Variable.

    The methods that take or give a value are what a frame for one replica overrides.

    Args:
        may_create: whether the function may make Variables.
        differentiated: whether a tape or `jax.grad` outside it may take its gradient.
    """

    def __init__(self, may_create: bool, differentiated: bool) -> None:
        self.may_create, self.differentiated = may_create, differentiated
        self.trace = _Differentiated() if differentiated else _tracing.Interceptor()
        self.entries: dict[Variable, _tracing.StandIn] = {}  # what each holds when the call starts
        self.written: dict[Variable, jax.Array] = {}
        self.created: list[Variable] = []
        self.initial: dict[Variable, jax.Array] = {}  # of new Variables, where that is traced

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        self.trace.parent_trace = _tracing.current_trace()
        try:
            with _as_current(self), _tracing.under(self.trace):
                yield
        finally:  # no tracer may outlive its trace
            self.trace.parent_trace = None
            self.written.clear()
            self.initial.clear()

    def stored(self, variable: Variable) -> jax.Array:
        if variable in self.written:
            return self.written[variable]
        if variable not in self.entries:
            self.entries[variable] = _tracing.StandIn(variable, self.stored_type(variable))
        return _tracing.lifted(self.entries[variable], self.trace.parent_trace)

    def stored_type(self, variable: Variable) -> Any:
        return variable._stored_type

    def value_type(self, variable: Variable) -> Any:
        return variable._type

    def load(self, variable: Variable) -> jax.Array:
        return variable._placement.to_value(self.stored(variable))

    def store(self, variable: Variable, value: jax.Array) -> None:
        self.overwrite(variable, variable._placement.to_stored(value))

    def overwrite(self, variable: Variable, stored: jax.Array) -> None:
        if self.differentiated and jnp.issubdtype(variable.dtype, jnp.inexact):
            stored = _in_place_of(jax.lax.stop_gradient(stored), self.stored(variable))
        self.written[variable] = stored

    def initialise(self, variable: Variable, value: jax.Array) -> None:
        self.initial[variable] = self.written[variable] = variable._placement.to_stored(value)

    def differentiable(self, value: jax.Array) -> jax.Array:
        """`value`, in the form that a tape should follow."""
        return value

    def check_watched(self, value: jax.Array) -> None:
        """Raises if a tape should not follow the array."""

    def agreed(self, variable: Variable, operand: Any) -> Any:
        """What a write of `operand` applies, once the replicas have combined theirs."""
        return operand

    def summed(self, tree: PyTree) -> PyTree:
        """The replicas' total."""
        return tree

    def adds_up(self, variable: Variable) -> bool:
        """Whether each replica can keep its own running sum in the Variable."""
        return True


class _Differentiated(_tracing.Interceptor):
    def on_captured(self, values: Sequence[Any]) -> None:
        check_constants(values)


@jax.custom_jvp
def _in_place_of(new: jax.Array, old: jax.Array) -> jax.Array:
    """As in eager code, a later read's gradient goes to the Variable, not to what was assigned."""
    return new


_in_place_of.defjvp(lambda primals, tangents: (_in_place_of(*primals), tangents[1]))


class _ThreadState(threading.local):
    frame: Frame | None = None


_STATE = _ThreadState()


def current_frame() -> Frame | None:
    return _STATE.frame


@contextlib.contextmanager
def _as_current(frame: Frame | None) -> Iterator[None]:
    enclosing, _STATE.frame = _STATE.frame, frame
    try:
        yield
    finally:
        _STATE.frame = enclosing


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Steps out of every trace and tape, to compute real values."""
    mesh = jax.sharding.get_abstract_mesh()
    outside = jax.sharding.AbstractMesh((), ()) if mesh.manual_axes else mesh
    with _as_current(None), jax.core.eval_context(), jax.sharding.use_abstract_mesh(outside):
        yield
