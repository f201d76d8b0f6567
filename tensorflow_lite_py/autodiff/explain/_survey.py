"""Lists what a jaxpr does to the rows of its inputs: lookups, row writes, and all other work."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax import lax
from jax.core import Atom, ShapedArray
from jax.extend.core import JaxprEqn

from ... import kernels
from ..._jaxprs import AnyJaxpr, Site, avals_of, bodies_of, in_aval, walk
from ..._primitives import RELABELS
from ..rules._lookups import WRITES, row_access


@dataclass(eq=False)
class Lineage:
    """Where an array's rows come from.

    A table, and all that meets it row for row (its gradient, state and update), are one family.
    """

    inputs: frozenset[int] = frozenset()  # the nearest ones, so not an updated table's state
    distance: int = 0  # from those, in equations
    made_at: Site = ()
    _parent: Lineage | None = None

    @property
    def family(self) -> Lineage:
        root = self
        while root._parent:
            root._parent = root._parent._parent or root._parent  # keeps later searches short
            root = root._parent
        return root

    @classmethod
    def of(cls, sources: Sequence[Lineage], site: Site) -> Lineage:
        distance = min((x.distance for x in sources if x.inputs), default=0)
        nearest = frozenset(i for x in sources if x.distance == distance for i in x.inputs)
        lineage = cls(nearest, distance + 1, site)
        for family in {x.family for x in sources}:
            family._parent = lineage
        return lineage


class Use(NamedTuple):
    site: Site
    array: Lineage
    shape: tuple[int, ...]
    slots: int = 0  # how many rows are read or written


class Survey:
    def __init__(self, jaxpr: AnyJaxpr, inputs: Sequence[Lineage]) -> None:
        self.lookups: list[Use] = []
        self.writes: list[Use] = []
        self.work: list[Use] = []  # on every row
        self.uses: list[Use] = []  # each operand and result that has rows, in order
        self._walk(jaxpr, inputs, ())

    def _walk(self, jaxpr: AnyJaxpr, inputs: Sequence[Lineage], site: Site) -> list[Lineage]:
        def step(eqn: JaxprEqn, operands: list[Lineage]) -> list[Lineage]:
            here = (*site, eqn)
            self.uses += (taken := _uses(here, operands, avals_of(eqn.invars)))
            results = self._inside(here, operands)
            results = self._row_access(here, operands) if results is None else results
            if results is None:
                results = [_result(here, taken, aval) for aval in avals_of(eqn.outvars)]
                self.work += taken + _uses(here, results, avals_of(eqn.outvars))
            self.uses += _uses(here, results, avals_of(eqn.outvars))
            return results

        return walk(jaxpr, inputs, step, lambda *_: Lineage())

    def _inside(self, site: Site, operands: list[Lineage]) -> list[Lineage] | None:
        """The results of a call, a branch or a loop."""
        eqn, params = site[-1], site[-1].params
        if eqn.primitive is kernels.launch_p:
            jobs = kernels.with_operands(params["jobs"], operands)
            return [x for job, own in jobs for x in self._walk(job, own, site)]
        if eqn.primitive is lax.while_p:
            constants, carries = params["cond_nconsts"], len(operands) - len(eqn.outvars)
            self._walk(params["cond_jaxpr"], operands[:constants] + operands[carries:], site)
            return self._walk(params["body_jaxpr"], operands[constants:], site)
        branches = []
        for body, given in bodies_of(eqn, operands):
            outer = eqn.invars[len(operands) - len(given) :]
            results = self._walk(body, _unless_stacked(given, outer, body.invars), site)
            branches.append(_unless_stacked(results, eqn.outvars, body.outvars))
        merged = [x[0] if len(x) == 1 else Lineage.of(x, site) for x in zip(*branches, strict=True)]
        return merged if branches else None

    def _row_access(self, site: Site, operands: list[Lineage]) -> list[Lineage] | None:
        """The results of an equation that costs only some rows of its table."""
        eqn, op = site[-1], site[-1].primitive
        if op in (*RELABELS, lax.stop_gradient_p):
            return operands
        if op is kernels.sum_rows_p:  # it makes an array, and adds rows to it
            shape, slots = avals_of(eqn.outvars)[0].shape, in_aval(eqn).size
            self.writes.append(Use(site, made := Lineage(made_at=site), shape, slots))
            return [made]
        if (slots := _slots_of(eqn)) is None:
            return None
        use = Use(site, operands[0], in_aval(eqn).shape, slots)
        if op in (*WRITES, *kernels.WRITES, lax.scatter_p):
            self.writes.append(use)
            return [use.array]
        if op is not kernels.take_rows_p:  # an optimizer's read is no lookup of the user's
            self.lookups.append(use)
        return [Lineage()]


def _slots_of(eqn: JaxprEqn) -> int | None:
    if access := row_access(eqn):
        return access.slots
    if eqn.primitive in (
        kernels.look_up_p,
        kernels.sum_bags_p,
        kernels.take_rows_p,
        *kernels.WRITES,
    ):
        return in_aval(eqn, 1).size
    if eqn.primitive is lax.gather_p:  # of parts of rows, like `table[ids, :8]`
        numbers = eqn.params["dimension_numbers"]
        by_row = 0 in numbers.start_index_map and eqn.params["slice_sizes"][0] == 1
        return math.prod(in_aval(eqn, 1).shape[:-1]) if by_row and numbers.offset_dims else None
    return 0 if eqn.primitive is lax.scatter_p else None


def _shape(aval: object) -> tuple[int, ...]:
    return aval.shape if isinstance(aval, ShapedArray) else ()


def _uses(site: Site, arrays: Sequence[Lineage], avals: Sequence[ShapedArray]) -> list[Use]:
    pairs = zip(arrays, map(_shape, avals), strict=True)
    return [Use(site, array, shape) for array, shape in pairs if shape]


def _result(site: Site, operands: Sequence[Use], aval: ShapedArray) -> Lineage:
    adds_rows, height = site[-1].primitive in (lax.concatenate_p, lax.pad_p), _shape(aval)[:1]
    return Lineage.of([x.array for x in operands if adds_rows or x.shape[:1] == height], site)


def _unless_stacked(
    arrays: Sequence[Lineage], outer: Sequence[Atom], inner: Sequence[Atom]
) -> list[Lineage]:
    """A `scan` slices its inputs and stacks its outputs, so their rows are other ones inside."""
    ranks = ([len(_shape(atom.aval)) for atom in atoms] for atoms in (outer, inner))
    return [x if a == b else Lineage() for x, a, b in zip(arrays, *ranks, strict=True)]
