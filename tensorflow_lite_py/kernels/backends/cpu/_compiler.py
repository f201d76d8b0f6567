"""Compiles a row program to the instructions that native/program.h runs."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Atom, ShapedArray
from jax.extend.core import JaxprEqn, Literal

from ...._jaxprs import avals_of, in_aval, out_aval
from ...fusion._program import RowProgram
from ...fusion._slotwise import COPIES, slot_operands, width_of
from ...primitives._merge import sum_rows_p, terms_of
from ...primitives._rows import add_rows_p, set_rows_p, take_rows_p, zero_padding_p
from ._instructions import TRANSLATIONS, Op
from ._plan import Buffer, Plan

_ROUNDINGS = {np.dtype(jnp.bfloat16): Op.ROUND_TO_BFLOAT16, np.dtype("f2"): Op.ROUND_TO_FLOAT16}
_NEVER_ROUNDS = lax.select_n_p, lax.max_p, lax.min_p, lax.clamp_p, lax.neg_p, lax.abs_p, lax.sign_p


class _Instruction(NamedTuple):
    op: Op
    width: int
    buffer: Buffer | None
    immediate: int
    operands: tuple[int, ...]  # the positions of earlier instructions


class Compiled:
    def __init__(self, plan: Plan, program: RowProgram, inputs: dict[Atom, jax.Array]) -> None:
        self._plan, self._inputs = plan, inputs
        self._positions: dict[_Instruction, int] = {}  # so that none is there twice
        self._values: dict[Atom, int] = {}
        self._buffers: dict[Atom, Buffer] = {}
        self._sums: list[object] = []
        self.results = {new: plan.in_place(inputs[old]) for new, old in program.written.items()}
        # A table is read where it is written: as a second operand, XLA would have to copy it.
        self._tables = {old: self.results[new] for new, old in program.written.items()}
        self._ids, self._height = program.ids and self._buffer(program.ids), program.height
        self._slots = len(inputs[program.ids]) if program.ids else program.job.out_avals[0].shape[0]
        for eqn in program.job.eqns:
            self._values[eqn.outvars[0]] = self._compile(eqn)
        for var in program.job.jaxpr.outvars:  # stores come last, so every load sees the old rows
            op = Op.STORE_TABLE if var in self.results else Op.STORE_SLOTS
            if var not in self.results:
                self.results[var] = plan.result(avals_of([var])[0])
            self._add(op, _width(var), self._values[var], buffer=self.results[var])

    def encoded(self) -> tuple[object, ...]:
        registers = _allocate(list(self._positions))
        constants, body = list[object](), list[object]()
        for (op, *fields, operands), own in zip(self._positions, registers, strict=True):
            sources = [registers[i] for i in operands] + [0] * (3 - len(operands))
            (constants if _is_constant(op) else body).append((op, *fields, own, *sources))
        return self._ids, self._slots, self._height, max(registers) + 1, self._sums, constants, body

    def _compile(self, eqn: JaxprEqn) -> int:
        """The instruction that holds the equation's rows: for a write, those to be stored."""
        primitive, atoms, aval = eqn.primitive, eqn.invars, out_aval(eqn)
        width = width_of(aval)
        if primitive is sum_rows_p:
            terms = terms_of(list(map(self._buffer, atoms[1:])), eqn.params["layout"])
            runs = [(term.rows, term.weights, term.repeats) for term in terms]
            self._sums.append((self._buffer(atoms[0]), self._slots, runs))
            return self._add(Op.LOAD_SUMS, width, immediate=len(self._sums) - 1)
        if primitive is zero_padding_p:
            return self._by_slot(atoms[1], width)
        if primitive is take_rows_p:
            return self._table_rows(atoms[0])
        if primitive is set_rows_p:
            return self._by_slot(atoms[2], width)
        if primitive is add_rows_p:
            rows = self._by_slot(atoms[2], width)
            return self._add(Op.ADD, width, self._table_rows(atoms[0]), rows)
        if primitive is lax.reduce_sum_p:
            wide = _width(atoms[0])
            return self._rounded(self._add(Op.ROW_SUM, wide, self._by_slot(atoms[0], wide)), aval)
        operands = [
            (self._by_slot if by_slot else self._shared)(atom, width)
            for atom, by_slot in zip(atoms, slot_operands(eqn) or (), strict=True)
        ]
        if primitive in COPIES:
            same = in_aval(eqn).dtype == aval.dtype
            return operands[0] if same else self._rounded(operands[0], aval)
        params = {name: eqn.params[name] for name in ("y", "dtype") if name in eqn.params}
        result = TRANSLATIONS[primitive](partial(self._do, width), *operands, **params)
        return result if primitive in _NEVER_ROUNDS else self._rounded(result, aval)

    def _table_rows(self, table: Atom) -> int:
        buffer = self._tables.get(table) or self._buffer(table)
        return self._add(Op.LOAD_TABLE, _width(table), buffer=buffer)

    def _by_slot(self, atom: Atom, width: int) -> int:
        own = _width(atom)
        if atom not in self._values:
            self._values[atom] = self._add(Op.LOAD_SLOTS, own, buffer=self._buffer(atom))
        rows = self._values[atom]
        return rows if own == width else self._add(Op.BROADCAST, width, rows)

    def _shared(self, atom: Atom, width: int) -> int:
        if isinstance(atom, Literal):
            value = np.asarray(atom.val, avals_of([atom])[0].dtype)
            return self._constant(_as_floats(value), width)
        tile = self._plan.operand(_as_floats(self._inputs[atom]))
        return self._add(Op.TILE, width, buffer=tile)

    def _buffer(self, var: Atom) -> Buffer:
        if var not in self._buffers:
            array = self._inputs[var]
            array = _as_floats(array) if array.dtype in (bool, np.uint32) else array
            self._buffers[var] = self._plan.operand(array)
        return self._buffers[var]

    def _constant(self, value: np.ndarray | float, width: int) -> int:
        return self._add(Op.CONSTANT, width, immediate=int(np.float32(value).view(np.uint32)))

    def _rounded(self, rows: int, aval: ShapedArray) -> int:
        op = _ROUNDINGS.get(aval.dtype)
        return rows if op is None else self._add(op, width_of(aval), rows)

    def _do(self, width: int, op: Op, *operands: int | float) -> int:
        rows = (self._constant(x, width) if isinstance(x, float) else x for x in operands)
        return self._add(op, width, *rows)

    def _add(
        self, op: Op, width: int, *operands: int, buffer: Buffer | None = None, immediate: int = 0
    ) -> int:
        instruction = _Instruction(op, width, buffer, immediate, operands)
        return self._positions.setdefault(instruction, len(self._positions))


def _width(atom: Atom) -> int:
    return width_of(avals_of([atom])[0])


def _as_floats(array: Any) -> Any:
    """A register holds a salt's bits as they are."""
    return array.view(np.float32) if array.dtype == np.uint32 else array.astype(np.float32)


def _is_constant(op: Op) -> bool:
    return op in (Op.CONSTANT, Op.TILE)


def _allocate(instructions: list[_Instruction]) -> list[int]:
    """A register for each instruction. Few in all, so that they stay in the first-level cache."""
    last_uses = {i: user for user, x in enumerate(instructions) for i in (user, *x.operands)}
    registers: list[int] = []
    free: list[int] = []
    count = 0
    for position, instruction in enumerate(instructions):
        # A constant is set once, before the first block, so it shares its register with nothing.
        if free and not _is_constant(instruction.op):
            registers.append(free.pop())
        else:
            registers.append(count)
            count += 1
        for i in dict.fromkeys((position, *instruction.operands)):
            if last_uses[i] == position and not _is_constant(instructions[i].op):
                free.append(registers[i])
    return registers
