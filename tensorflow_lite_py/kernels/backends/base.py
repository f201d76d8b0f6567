"""What a back end is, and what it is told about the program that it is lowered in."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.extend.mlir import ir

from ..._arrays import Arrays
from ..._jaxprs import in_aval
from ..primitives._ids import MAX_HEIGHT
from ..primitives._kernel import Kernel
from ..primitives._lookups import READS
from ..primitives._quantized import refuse_row

_MAKE_WHOLE_ARRAYS = [
    f"stablehlo.{op}"
    for op in ("constant", "custom_call", "scatter", "while", "optimization_barrier")
]
_VIEWS = "stablehlo.reshape", "sdy.sharding_constraint"
_MOST_OPERATIONS = 5000  # that are looked through for each table


@dataclass(frozen=True)
class Context:
    platforms: Sequence[str]
    module: ir.Module  # as far as it has been lowered
    partitioned: bool  # XLA is to split the program over devices
    exported: bool  # it may run where this library is not installed
    operands: Mapping[int, ir.Value]  # the kernel's, by the id of the tracer that stands for each

    def can_read(self, job: ClosedJaxpr, operands: Arrays, if_unknown: bool = False) -> bool:
        """Whether the job reads no large table that XLA does not hold whole.

        That may be a cast or a scaled table. XLA computes those at just the rows that its own
        gather reads, but would build them whole for any other code.
        """
        eqn = job.eqns[-1]
        if eqn.primitive not in READS or in_aval(eqn).shape[0] <= in_aval(eqn, 1).size:
            return True
        return self.holds(operands[job.jaxpr.invars.index(eqn.invars[0])], if_unknown)

    def holds(self, table: jax.Array, if_unknown: bool = False) -> bool:
        """Whether XLA has this operand whole in memory."""
        source: Any = self.operands[id(table)].owner
        while _name(source) in _VIEWS:
            source = source.operands[0].owner
        if _computes(source):
            return False
        if if_unknown or _name(source) in _MAKE_WHOLE_ARRAYS or _is_main(source):
            return True
        # It comes from a caller or a callee, as in a `scan` or an inner `jit`. Whatever made it has
        # been lowered already, so it is whole if nothing so far computes such an array.
        like = ir.RankedTensorType(self.operands[id(table)].type)
        ops = list(islice(_operations(self.module.operation), _MOST_OPERATIONS))
        made = (x.type for op in ops if _computes(op) for x in op.results)
        return len(ops) < _MOST_OPERATIONS and not any(_could_hold(x, like) for x in made)

    def stored_shape(self, table: jax.Array) -> tuple[int, ...]:
        """That of the stack of tables that this operand is a flat view of, or else its own.

        XLA copies a donated array that is written through a reshape. So a write undoes the reshape
        and redoes it on its result, and both pairs cancel.
        """
        source: Any = self.operands[id(table)].owner
        if self.partitioned or _name(source) != "stablehlo.reshape":
            return table.shape
        stack = tuple(ir.RankedTensorType(source.operands[0].type).shape)
        is_stack = len(stack) > 1 and min(stack) > 0 and table.shape[1:] == stack[2:]
        return stack if is_stack else table.shape


class Backend:
    """Computes kernels on one kind of device, as a program is lowered.

    A method with a kernel's name and signature takes the place of its plain form, and has to give
    the same results. To run fused work, define `launch`, and see `RowProgram`.
    """

    def __init__(self, context: Context) -> None:
        self.context = context

    def run(self, kernel: Kernel, *arrays: jax.Array, **params: Any) -> Arrays:
        return getattr(self, kernel.method, kernel.plain)(*arrays, **params)

    def refuse_row(self, packed: jax.Array, row: jax.Array) -> Arrays:
        if not self.context.exported:
            is_wrong = row.min() < MAX_HEIGHT
            jax.lax.cond(is_wrong, lambda: jax.debug.callback(refuse_row, row.min()), lambda: None)
        return [packed]

    @classmethod
    def describe(cls) -> str:
        """How the kernels run, and why, for `explain`."""
        return f"plain JAX, because the device is a {jax.default_backend().upper()}"

    @classmethod
    def price_of_a_row(cls, height: int) -> int:
        """How many rows of a dense step cost as much as one touched row of a sparse step."""
        return 4

    @classmethod
    def prepare_collectives(cls) -> None:
        """Raises if JAX is set up so that they cannot be trusted."""

    @classmethod
    def writes_whole_table(cls, dtype: np.dtype) -> bool:
        """Whether writing a row costs a pass over a table of this dtype."""
        return False


def _name(source: Any) -> str:
    return "" if isinstance(source, ir.Block) else source.operation.name


def _computes(source: Any) -> bool:
    return "hlo." in (name := _name(source)) and name not in (*_VIEWS, *_MAKE_WHOLE_ARRAYS)


def _is_main(source: Any) -> bool:
    return isinstance(source, ir.Block) and str(getattr(source.owner, "sym_name", "")) == '"main"'


def _operations(parent: Any) -> Iterator[Any]:
    for op in (op for region in parent.regions for block in region for op in block):
        yield op
        yield from _operations(op)


def _could_hold(array: Any, table: ir.RankedTensorType) -> bool:
    """Whether the table could be that array, reshaped, or a shard of it."""
    is_alike = getattr(array, "element_type", None) == table.element_type
    return (
        is_alike and math.gcd(math.prod(array.shape) or 1, size := math.prod(table.shape)) == size
    )
