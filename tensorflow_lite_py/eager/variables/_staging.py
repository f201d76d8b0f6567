"""Turns code that reads and writes Variables into a pure function of their values."""

import dataclasses
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from ..._arrays import Arrays, PyTree
from ..._jaxprs import bind, live_equations, walk
from ..._splices import splice, splice_tree
from ...autodiff._row_sparse import row_sparse
from ._access import peek_stored, writing
from ._cell import Cell
from ._custom_rules import check_jaxpr
from ._frame import Frame
from ._keras import watching_keras
from ._tracing import Placeholder


@dataclasses.dataclass(frozen=True, eq=False)
class Staged:
    """The jaxpr's outputs are the result's arrays, then the writes, then any initial values."""

    jaxpr: ClosedJaxpr
    reads: list[Cell]
    writes: list[Cell]
    uninitialised: list[Cell]
    rebuild: Callable[[Iterable[jax.Array]], PyTree]

    @property
    def captured(self) -> list[jax.Array]:
        """The arrays that the function closes over."""
        return list(filter(_is_captured, self.jaxpr.consts))

    def run(self, stored: Arrays, captured: Arrays, arguments: Arrays) -> tuple[Arrays, Arrays]:
        """From what `reads` store, to the result's arrays and what `writes` are to store."""

        def evaluate(stored: Arrays, captured: Arrays, arguments: Arrays) -> Arrays:
            constants = self._constants(stored, captured)
            return jax.core.eval_jaxpr(self.jaxpr.jaxpr, constants, *arguments)

        outputs = row_sparse(evaluate)(stored, captured, arguments)
        first_write = len(outputs) - len(self.writes)
        return outputs[:first_write], outputs[first_write:]

    def initialise(self, arguments: Arrays) -> None:
        """Gives new Variables their values, running only the equations that those need."""
        if not (count := len(self.uninitialised)):
            return
        wanted = [False] * (len(self.jaxpr.out_avals) - count) + [True] * count
        needed = live_equations(self.jaxpr, wanted, keep=lambda _: False)
        with writing([*self.uninitialised, *self.reads], arguments):
            constants = self._constants(list(map(peek_stored, self.reads)), self.captured)
            values = walk(self.jaxpr, arguments, bind, constants=constants, equations=needed)
            for cell, value in zip(self.uninitialised, values[-count:], strict=True):
                cell.commit(jnp.array(value, cell.dtype))
                cell.stored_type = jax.typeof(cell.stored())

    def _constants(self, stored: Arrays, captured: Arrays) -> Arrays:
        by_cell = dict(zip(self.reads, stored, strict=True))
        _, replace = splice(self.jaxpr.consts, map(_is_captured, self.jaxpr.consts))
        return [by_cell[x.cell] if isinstance(x, Placeholder) else x for x in replace(captured)]


def stage(function: Callable[..., PyTree], arguments: Arrays, frame: Frame) -> Staged:
    """Traces `function(*arguments)` once. It finds its Variables as it goes."""
    found = []

    def traced(*arguments: jax.Array) -> Arrays:
        with watching_keras(frame), frame.entered():
            arrays, rebuild = splice_tree(function(*arguments))
            found.append((list(frame.written), list(frame.initial), rebuild))
            return [*arrays, *frame.written.values(), *frame.initial.values()]

    jaxpr = jax.make_jaxpr(traced)(*arguments)
    if frame.differentiated:
        check_jaxpr(jaxpr)
    placeholders = [x for x in jaxpr.consts if isinstance(x, Placeholder)]
    for placeholder in placeholders:
        if frame.entries.get(placeholder.cell) is not placeholder:
            placeholder.refuse()  # no interceptor replaced it, so it would miss an earlier write
    return Staged(jaxpr, list(dict.fromkeys(x.cell for x in placeholders)), *found[0])


def _is_captured(constant: object) -> bool:
    return isinstance(constant, jax.Array) and not isinstance(constant, Placeholder)
