"""A row program: reads, arithmetic and writes that work slot by slot, at one vector of ids."""

from __future__ import annotations

from dataclasses import dataclass, field

from jax.core import Atom
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from ..._jaxprs import in_aval
from ..primitives._merge import Summing
from ..primitives._rows import WRITES, take_rows_p, zero_padding_p
from ._slotwise import slot_operands


@dataclass
class RowProgram:
    """A job's jaxpr, and the parts that its operands play. No result needs a padding slot."""

    job: ClosedJaxpr
    ids: Atom | None = None  # a lone sum has none
    height: int = 0
    at_home: Atom | None = None
    tables: list[Atom] = field(default_factory=list)
    written: dict[Atom, Atom] = field(default_factory=dict)  # for each new table, the old one
    rows: set[Atom] = field(default_factory=set)  # these have a row for each slot
    shared: set[Atom] = field(default_factory=set)  # and these are the same for all slots
    sums: list[JaxprEqn] = field(default_factory=list)

    @classmethod
    def of(cls, job: ClosedJaxpr) -> RowProgram | None:
        """None for a job of another kind."""
        program = cls(job)
        for eqn in job.eqns:
            if eqn.primitive in (take_rows_p, *WRITES):
                table, program.ids, *rest = eqn.invars
                program.height = in_aval(eqn).shape[0]
                program.tables.append(table)
                if eqn.primitive in WRITES:
                    program.written[eqn.outvars[0]] = table
                    program.rows.add(rest.pop(0))
                program.at_home = rest[0] if rest else program.at_home
            elif (by_slot := slot_operands(eqn)) is None:
                return None
            elif eqn.primitive is zero_padding_p:
                program.ids, program.height = eqn.invars[0], eqn.params["height"]
                program.rows.add(eqn.invars[1])
            elif isinstance(eqn.primitive, Summing):
                program.sums.append(eqn)
            else:
                for operand, flag in zip(eqn.invars, by_slot, strict=True):
                    if isinstance(operand, Var):
                        (program.rows if flag else program.shared).add(operand)
        return program

    @property
    def is_separable(self) -> bool:
        """Whether its slots can run apart: no operand plays two parts, or is written twice."""
        by_slot = self.rows | {x for eqn in self.sums for x in eqn.invars if isinstance(x, Var)}
        twofold = self.shared & by_slot or (self.shared | by_slot) & {*self.tables}
        return not twofold and len({*self.written.values()}) == len(self.written)
