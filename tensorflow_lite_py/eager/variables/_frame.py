"""The values of Variables while a function that uses them is being traced."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import jax
from jax.core import ShapedArray

from ..._arrays import PyTree, is_inexact
from . import _tracing
from ._cell import Cell
from ._custom_rules import check_constants


class Frame:
    """Takes a trace's reads and writes, so that a trace that fails has changed no Variable.

    The methods that take or give a value are what a frame for one replica overrides.

    Args:
        may_create: whether the function may make Variables.
        differentiated: whether a tape or `jax.grad` outside it may take its gradient.
    """

    def __init__(self, may_create: bool, differentiated: bool) -> None:
        self.may_create, self.differentiated = may_create, differentiated
        self.trace = _Differentiated() if differentiated else _tracing.Interceptor()
        self.entries: dict[Cell, _tracing.Placeholder] = {}  # what each holds when the call starts
        self.written: dict[Cell, jax.Array] = {}
        self.has_created = False
        self.initial: dict[Cell, jax.Array] = {}  # of new Variables, where that is traced
        self.assumptions: list[Callable[[], bool]] = []  # the trace holds while these do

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

    def stored(self, cell: Cell) -> jax.Array:
        if cell in self.written:
            return self.written[cell]
        if cell not in self.entries:
            self.entries[cell] = _tracing.Placeholder(cell, self.stored_type(cell), None)
        return self.entries[cell].lifted(self.trace.parent_trace)

    def stored_type(self, cell: Cell) -> ShapedArray:
        return cell.stored_type

    def value_type(self, cell: Cell) -> ShapedArray:
        return cell.value_type

    def load(self, cell: Cell) -> jax.Array:
        return cell.placement.to_value(self.stored(cell))

    def store(self, cell: Cell, value: jax.Array) -> None:
        self.overwrite(cell, cell.placement.to_stored(value))

    def overwrite(self, cell: Cell, stored: jax.Array) -> None:
        if self.differentiated and is_inexact(cell):
            stored = _in_place_of(jax.lax.stop_gradient(stored), self.stored(cell))
        self.written[cell] = stored

    def initialise(self, cell: Cell, value: jax.Array) -> None:
        self.initial[cell] = self.written[cell] = cell.placement.to_stored(value)
        cell.stored_type = jax.typeof(self.written[cell])

    def differentiable(self, value: jax.Array) -> jax.Array:
        """`value`, in the form that a tape should follow."""
        return value

    def check_watched(self, value: jax.Array) -> None:
        """Raises if a tape should not follow the array."""

    def agreed(self, cell: Cell, operand: PyTree, reducible: bool) -> PyTree:
        """What a write of `operand` applies, once the replicas have combined theirs.

        `reducible` says whether a sum or a mean of operands has a meaning.
        """
        return operand

    def summed(self, tree: PyTree) -> PyTree:
        """The replicas' total."""
        return tree

    def replica_index(self) -> jax.Array | None:
        """Which replica this is, if there are replicas."""
        return None

    def adds_up(self, cell: Cell) -> bool:
        """Whether each replica can keep its own running sum in the Variable."""
        return True


class _Differentiated(_tracing.Interceptor):
    def on_captured(self, values: Sequence[object]) -> None:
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
