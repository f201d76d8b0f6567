"""Lists what a jaxpr does to the rows of its inputs: lookups, row writes, and all other work."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax import lax
from jax.core import Atom, ShapedArray
from jax.extend.core import JaxprEqn, primitives

from ... import kernels
from ..._arrays import is_inexact
from ..._jaxprs import (
    BACKWARD,
    AnyJaxpr,
    Site,
    avals_of,
    bodies_of,
    equations_in,
    has_label,
    in_aval,
    live_equations,
    must_run,
    opened,
    out_aval,
    walk,
)
from ..._primitives import RELABELS
from ..rules._backgrounds import ELEMENTWISE
from ..rules._indexing import (
    GATHERS,
    READS,
    SCATTERS,
    Indexing,
    indexing_of,
    partial_access,
    row_access,
)
from ..rules._stacks import flattens, stack_access

_USERS_READS = kernels.look_up_p, kernels.sum_bags_p  # `take_rows` is an optimizer's
_VIEWS = {
    *(lax.broadcast_in_dim_p, lax.convert_element_type_p, lax.select_n_p, lax.transpose_p),
    *(lax.reshape_p, lax.squeeze_p, lax.slice_p, lax.split_p),
}


@dataclass(eq=False)
class Lineage:
    """Where an array's rows come from.

    A table, and all that meets it row for row (its gradient, state and update), are one family.
    `inputs` are the positions of the inputs that the array is nearest to, `distance` equations
    away: for `table + update`, that is the table and not its optimizer state.
    """

    inputs: frozenset[int] = frozenset()
    distance: int = 0
    made_at: Site = ()
    views: frozenset[int] = frozenset()  # inputs that it only scales, reshapes, slices or repeats
    varies: bool = False  # with any input
    grouped: bool = False  # it follows from a search for duplicate ids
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


class Lookup(NamedTuple):
    use: Use
    row_size: int
    of_rows: bool  # on the first axis alone. Activations are often read in the other ways.
    unusual: bool = False  # it is not `of_rows`, or not of the input as it stands


class Survey:
    def __init__(self, jaxpr: AnyJaxpr, inputs: Sequence[Lineage]) -> None:
        self.lookups: list[Lookup] = []
        self.differentiated: set[tuple[int, ...]] = set()  # the shapes that something scatters into
        self.writes: list[Use] = []
        self.work: list[Use] = []  # on every row
        self.uses: list[Use] = []  # each operand and result that has rows, in order
        results, avals = self._walk(jaxpr, inputs, ()), avals_of(opened(jaxpr)[0].outvars)
        self.outputs = _uses((), results, avals)

    def _walk(self, jaxpr: AnyJaxpr, inputs: Sequence[Lineage], site: Site) -> list[Lineage]:
        def step(eqn: JaxprEqn, operands: list[Lineage]) -> list[Lineage]:
            here = (*site, eqn)
            self.uses += (taken := _uses(here, operands, avals_of(eqn.invars)))
            self._note_indexing(here, operands)
            results = self._inside(here, operands)
            results = self._row_access(here, operands) if results is None else results
            if results is None:
                results = [_result(here, taken, aval) for aval in avals_of(eqn.outvars)]
                self.work += taken + _uses(here, results, avals_of(eqn.outvars))
                for result in results:
                    result.views = _views(eqn, operands)
            grouped = eqn.primitive.name.startswith("tfl_group") or any(x.grouped for x in operands)
            for result in results:
                result.varies |= any(x.varies for x in operands)
                result.grouped |= grouped
            self.uses += _uses(here, results, avals_of(eqn.outvars))
            return results

        # A linear loss's gradient needs no lookup, but it is the lookup that names the table.
        live = live_equations(jaxpr, [True] * len(opened(jaxpr)[0].outvars), _has_lookup_or_effect)
        return walk(jaxpr, inputs, step, lambda *_: Lineage(), equations=live)

    def _note_indexing(self, site: Site, operands: list[Lineage]) -> None:
        eqn, access = site[-1], indexing_of(site[-1])
        if eqn.primitive in (*SCATTERS, *kernels.WRITES, kernels.spread_bags_p):
            self.differentiated.add(out_aval(eqn).shape)
        elif (
            eqn.primitive in (*GATHERS, *_USERS_READS)
            and (shape := _shape(in_aval(eqn)))
            and not _is_transposed(site)
        ):
            is_stack = access is not None and _looks_stacked(access)
            if (slots := _slots_of(eqn)) is not None and not is_stack:
                of_rows = not access or access.picks_whole(1) or bool(access.window_axes)
                use = Use(site, operands[0], shape, slots)
                self.lookups.append(Lookup(use, math.prod(shape[1:]), of_rows))
            elif access and (
                named := [a for a in access.indexed if access.window[a] == 1 < shape[a]]
            ):
                row = (n for a, n in enumerate(shape) if a not in (*named, *access.batched))
                use = Use(site, operands[0], shape, access.slots)
                self.lookups.append(Lookup(use, math.prod(row), of_rows=False))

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
            results = self._walk(body, self._across(site, given, outer, body.invars), site)
            branches.append(self._across(site, results, eqn.outvars, body.outvars))
        merged = [x[0] if len(x) == 1 else Lineage.of(x, site) for x in zip(*branches, strict=True)]
        return merged if branches else None

    def _across(
        self, site: Site, arrays: list[Lineage], outer: Sequence[Atom], inner: Sequence[Atom]
    ) -> list[Lineage]:
        """Into or out of a body. To slice or stack, as `scan` does, is to visit each row."""
        passed = []
        for array, aval, own in zip(arrays, avals_of(outer), avals_of(inner), strict=True):
            is_whole = len(_shape(aval)) == len(_shape(own))
            self.work += [] if is_whole else _uses(site, [array], [aval])
            passed.append(array if is_whole else Lineage(views=array.views, varies=array.varies))
        return passed

    def _row_access(self, site: Site, operands: list[Lineage]) -> list[Lineage] | None:
        """The results of an equation that costs only some rows of its table."""
        eqn, op = site[-1], site[-1].primitive
        if op in (*RELABELS, lax.stop_gradient_p) or _keeps_rows(eqn):
            return operands
        if op is kernels.sum_rows_p:  # it makes an array, and adds rows to it
            shape, slots = avals_of(eqn.outvars)[0].shape, in_aval(eqn).size
            made, merges = Lineage(made_at=site), operands[0].grouped and slots == shape[0]
            self.writes += [] if merges else [Use(site, made, shape, slots)]  # that is no table
            return [made]
        is_input = operands and operands[0].views == operands[0].inputs != frozenset()
        if op is lax.scatter_add_p and not (row_access(eqn) or is_input):  # it is left to XLA
            self.work += _uses(site, operands[:1], [in_aval(eqn)])
            return operands[:1]
        if (slots := _slots_of(eqn)) is None or not _shape(in_aval(eqn)):
            return None
        use = Use(site, operands[0], in_aval(eqn).shape, slots)
        if op in (*SCATTERS, *kernels.WRITES, lax.scatter_p):
            # A plain scatter into a fresh array builds a mask or a count, which is no table. But if
            # a loop carries floats through it, it is a gradient that is being summed.
            sums = loops_around(use) and is_inexact(in_aval(eqn))
            self.writes += [use] if use.array.inputs or op in kernels.WRITES or sums else []
            return [use.array]
        return [Lineage()]


def arguments_of(jaxpr: AnyJaxpr) -> list[Lineage]:
    positions = (frozenset([i]) for i in range(len(opened(jaxpr)[0].invars)))
    return [Lineage(itself, views=itself, varies=True) for itself in positions]


def loops_around(use: Use) -> list[JaxprEqn]:
    """The scans that were entered since the array was made."""
    return [x for x in use.site if x.primitive is lax.scan_p and x not in use.array.made_at]


def _has_lookup_or_effect(eqn: JaxprEqn) -> bool:
    return must_run(eqn) or any(x.primitive in READS for x in equations_in(eqn))


def _is_transposed(site: Site) -> bool:
    """A scatter's gradient is a gather. `checkpoint` repeats true lookups in the backward pass."""
    return has_label(site, BACKWARD) and all(x.primitive is not primitives.remat_p for x in site)


def _looks_stacked(access: Indexing) -> bool:
    """`t[i, j]` of a matrix may be one number of a row, or a row of a stack of biases."""
    shape = access.table.shape
    picks_two = access.window[:2] == (1, 1) and 1 in access.indexed
    return picks_two and (len(shape) > 2 or shape[0] < shape[1])


def _views(eqn: JaxprEqn, operands: Sequence[Lineage]) -> frozenset[int]:
    has_one_input = eqn.primitive in ELEMENTWISE and sum(x.varies for x in operands) == 1
    keeps = has_one_input or eqn.primitive in _VIEWS
    return frozenset().union(*(x.views for x in operands if keeps))


def _keeps_rows(eqn: JaxprEqn) -> bool:
    """It joins or splits a stack's rows, or drops or restores the axis that `pmap` maps over."""
    if eqn.primitive is lax.convert_element_type_p:  # a weak type is dropped for free
        return in_aval(eqn).dtype == out_aval(eqn).dtype
    if eqn.primitive not in (lax.reshape_p, lax.squeeze_p, lax.broadcast_in_dim_p):
        return False
    fewer, more = sorted([in_aval(eqn), out_aval(eqn)], key=lambda x: x.ndim)
    if eqn.primitive is lax.reshape_p:
        return flattens(eqn, more, fewer)
    return fewer.ndim > 1 and more.shape == (1, *fewer.shape)


def _slots_of(eqn: JaxprEqn) -> int | None:
    if access := row_access(eqn) or partial_access(eqn) or stack_access(eqn):
        return access.slots
    if eqn.primitive in (*kernels.READS, *kernels.WRITES):
        return in_aval(eqn, 1).size
    if eqn.primitive is lax.gather_p:  # `row_access` knows all but those with a symbolic batch
        numbers = eqn.params["dimension_numbers"]
        by_row = 0 in numbers.start_index_map and eqn.params["slice_sizes"][0] == 1
        return math.prod(in_aval(eqn, 1).shape[:-1]) if by_row and numbers.offset_dims else None
    return 0 if eqn.primitive in (lax.scatter_p, lax.scatter_add_p) else None


def _shape(aval: object) -> tuple[int, ...]:
    """Empty for what cannot be a table, such as a ref or an array of random keys."""
    return aval.shape if isinstance(aval, ShapedArray) and isinstance(aval.dtype, np.dtype) else ()


def _uses(site: Site, arrays: Sequence[Lineage], avals: Sequence[ShapedArray]) -> list[Use]:
    pairs = zip(arrays, map(_shape, avals), strict=True)
    return [Use(site, array, shape) for array, shape in pairs if shape]


def _row_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The sizes of the axes that name a row: two for a stack of tables, and else one.

    With only its first axis, a stack would be taken for kin of any array with an entry per table.
    """
    return shape[:2] if len(shape) > 2 and shape[0] < shape[1] else shape[:1]


def _result(site: Site, operands: Sequence[Use], aval: ShapedArray) -> Lineage:
    grows, height = site[-1].primitive in (lax.concatenate_p, lax.pad_p), _row_axes(_shape(aval))
    sources = [x.array for x in operands if grows or _row_axes(x.shape) == height]
    result = Lineage.of(sources, site)
    if site[-1].primitive in (lax.transpose_p, lax.reshape_p):  # it stays in its operand's family
        Lineage.of([result, *(x.array for x in operands)], site)
    return result
