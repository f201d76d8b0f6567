"""What reading or writing a cell means here: eagerly, under a tape, or in a compiled function."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from functools import partial

import jax

from ..._arrays import ArrayFunction, PyTree, is_inexact
from ..._jaxprs import labelled
from . import _tracing
from ._cell import Cell, copy_of, locked, may_donate
from ._frame import Frame, current_frame, eagerly
from ._operators import ActsAsArray
from ._placement import Placement

READ = "read"  # labels the equation by which a compiled function reads a Variable


def is_eager() -> bool:
    """Whether nothing is being compiled. A tape, `vmap` or `grad` may still be under way."""
    return current_frame() is None and _tracing.surroundings().base is _tracing.EAGER


def read(cell: Cell) -> jax.Array:
    """The value, to keep: later updates do not change it."""
    if current_frame():
        return peek(cell)
    with cell.lock:
        value = peek(cell)
        cell.share()
    return value


def peek(cell: Cell) -> jax.Array:
    """The value, for as long as the cell is locked or pinned. The tapes are told of it."""
    frame, (tapes, base) = current_frame(), _tracing.surroundings()
    if frame is None and base is _tracing.EAGER:
        with cell.lock, _tracing.under(base):
            value = load(cell)
            value = _tracing.alias(value, base) if is_inexact(value) else value
    elif frame is not None and base is frame.trace:
        with _tracing.under(base):
            value = frame.load(cell)
            if any(tape.watches(cell) for tape in tapes):
                value = frame.differentiable(value)
        with labelled(READ):
            value = _tracing.alias(value, base) if is_inexact(value) else value
    elif base is _tracing.EAGER:
        raise TypeError(f"tfl.function cannot know {cell.label} at compile time.")
    else:
        aval = frame.value_type(cell) if frame else cell.value_type
        value = _tracing.Placeholder(cell, aval, partial(_read_for_jaxpr, cell)).lifted(base)
    for tape in tapes:
        tape.note_read(cell, value)
    return value


def peek_stored(cell: Cell) -> jax.Array:
    """`peek`, of the stored array. Where that is not the value, no tape follows it."""
    if cell.placement.stores_value:
        return peek(cell)
    return frame.stored(cell) if (frame := current_frame()) else cell.stored()


def _read_for_jaxpr(cell: Cell) -> jax.Array:
    """A cached jaxpr may later run under a tape, so a placeholder has the type that tapes need."""
    return frame.differentiable(read(cell)) if (frame := current_frame()) else read(cell)


@contextlib.contextmanager
def writing(cells: Sequence[Cell], *operands: PyTree, lock: bool = True) -> Iterator[Frame | None]:
    """Refuses a write that would be lost. In the block, other threads wait and tapes are blind."""
    frame, base = current_frame(), _tracing.surroundings().base
    leaves = jax.tree.leaves(operands, is_leaf=lambda x: isinstance(x, ActsAsArray))
    if frame is None:
        lost = base is not _tracing.EAGER or any(isinstance(x, jax.core.Tracer) for x in leaves)
    else:
        lost = base is not frame.trace or any(map(_tracing.is_transformed, leaves))
    if lost and cells:
        raise TypeError(
            f"A write to {cells[0].label} inside jax.jit, scan, cond, vmap or grad would be "
            "lost. Use tfl.function in place of jax.jit; from the others, return the new value "
            "and assign it outside."
        )
    with locked(cells) if lock and not frame else contextlib.nullcontext(), _tracing.under(base):
        yield frame


def load(cell: Cell) -> jax.Array:
    """The value, inside `writing`."""
    frame = current_frame()
    return frame.load(cell) if frame else cell.placement.to_value(cell.stored())


def store(cell: Cell, value: jax.Array, shared: bool = False) -> None:
    """Sets the value, inside `writing`."""
    if frame := current_frame():
        frame.store(cell, value)
    else:
        cell.commit(cell.placement.to_stored(value), shared)


@contextlib.contextmanager
def writing_one(cell: Cell, operand: PyTree, reducible: bool = True) -> Iterator[PyTree]:
    """`writing`, which gives the operand as the replicas have combined it."""
    with writing([cell], operand) as frame:
        yield frame.agreed(cell, operand, reducible) if frame else operand


def spendable(cell: Cell) -> jax.Array:
    """The value, to donate, inside `writing`."""
    if current_frame():
        return load(cell)
    return cell.placement.to_value(cell.owned() if may_donate() else copy_of(cell.stored()))


def update_in_place(cells: Sequence[Cell], donating: ArrayFunction, *operands: PyTree) -> None:
    """Sets the cells to `donating(their values, *operands)`, inside `writing`."""
    old = list(map(spendable, cells))
    if not (current_frame() or may_donate()):  # a failed check runs it again, on the same arrays
        donating = inspect.unwrap(donating)
    for cell, value in zip(cells, donating(old, *operands), strict=True):
        store(cell, value)


def place(cell: Cell, placement: Placement, value: jax.Array) -> None:
    """Gives a new cell its placement and its first value, which may be traced."""
    if isinstance(value, jax.core.Tracer):
        with writing([cell], value) as frame:
            assert frame is not None  # or `writing` would have refused the tracer
            cell.placement = placement.for_initial(value, cell.label)
            frame.initialise(cell, value)
    else:
        with eagerly():
            cell.place(placement, value)


def move(cell: Cell, placement: Placement) -> None:
    """Gives a cell that was just made another placement."""
    if (frame := current_frame()) and cell in frame.initial:
        place(cell, placement, frame.load(cell))
    else:
        with eagerly():
            cell.place(placement, load(cell))
