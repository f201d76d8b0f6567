"""What a back end is, and what it is told about the program that it is lowered in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.extend.mlir import ir

from ..._arrays import Arrays
from ..._jaxprs import in_aval
from ..primitives._kernel import Kernel
from ..primitives._lookups import READS

_MAKE_WHOLE_ARRAYS = [
    f"stablehlo.{op}"
    for op in ("constant", "custom_call", "scatter", "while", "optimization_barrier")
]


@dataclass(frozen=True)
class Context:
    platforms: Sequence[str]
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
        source: Any = self.operands[id(operands[job.jaxpr.invars.index(eqn.invars[0])])].owner
        while _name(source) in ("stablehlo.reshape", "sdy.sharding_constraint"):
            source = source.operands[0].owner
        if isinstance(source, ir.Block):  # an argument, and an inner function's could be anything
            return if_unknown or str(getattr(source.owner, "sym_name", "")) == '"main"'
        return _name(source) in _MAKE_WHOLE_ARRAYS or (if_unknown and "hlo." not in _name(source))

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

    @classmethod
    def describe(cls) -> str:
        """How the kernels run, and why, for `explain`."""
        return f"plain JAX, because the device is a {jax.default_backend().upper()}"

    @classmethod
    def writes_whole_table(cls, dtype: np.dtype) -> bool:
        """Whether writing a row costs a pass over a table of this dtype."""
        return False


def _name(source: Any) -> str:
    return "" if isinstance(source, ir.Block) else source.operation.name
