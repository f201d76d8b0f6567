"""Puts `keep` after each of an optimizer's results, and tells it the gradient's rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.core import Atom
from jax.extend.core import JaxprEqn, Var, jaxpr_as_fun

from ... import kernels
from ..._drafts import ENCLOSING, Draft, edited, with_bodies
from ..._jaxprs import BACKWARD, equations_in, labelled, nested_equations
from ..._primitives import CUSTOM_CALLS
from ...sparse._indexed_slices import Gradient, is_sparse
from .._layout import Layout, layout_of_body
from .._sparsity_patterns import flattened, pattern_of
from ..rules._backgrounds import ELEMENTWISE
from ._branches import with_rows_shown
from ._flow import READS, Flow, arrays_in, is_in_loss, lacks_rows, shape_of
from ._optimizers import Training, Update
from ._pairing import Pairing


def with_masks(jaxpr: Any, arguments: Sequence[Gradient], layout: Layout | None = None) -> Any:
    """Completes the masks of `optimizers.lazy`. With a step's `layout`, all optimizers get them."""
    if layout is None and not any(map(lacks_rows, nested_equations(jaxpr))):
        return jaxpr
    if any(map(is_sparse, arguments)):
        function = jaxpr_as_fun(jaxpr)
        named = jax.make_jaxpr(lambda *arrays: function(*map(_naming_rows, arrays, arguments)))
        jaxpr = named(*jaxpr.in_avals)
    return _masked(flattened(jaxpr), layout)


def _naming_rows(x: jax.Array, argument: Gradient) -> jax.Array:
    """An `IndexedSlices` enters a jaxpr as an array. This makes it a gradient with those ids."""
    if not is_sparse(argument):
        return x
    with labelled(BACKWARD):
        return kernels.keep(x, kernels.listed_rows(x, argument.indices))


def _masked(jaxpr: Any, layout: Layout | None) -> Any:
    jaxpr, flow = with_rows_shown(jaxpr, lazy=layout is not None)
    pairs = Pairing(flow, layout) if layout else ()
    updates = [x for table, state in pairs for x in Training(flow, table, state).updates()]
    masker = _Masker(flow, updates, lazy=layout is not None)
    return edited(jaxpr, masker.edit, masker.results)


class _Masker:
    def __init__(self, flow: Flow, updates: Sequence[Update], lazy: bool) -> None:
        self._flow, self._updates, self._lazy = flow, updates, lazy
        # A gradient needs no mask: it is zero already in the rows that it does not read.
        self._owners = {x: u for u in updates for x in u.olds if not flow.reaches[x].partial}
        self._raw_reads = {x for update in updates for x in _raw_reads(flow, update)}
        self._raw: dict[Var, Atom] = {}
        self._kept: dict[tuple[Var, Var | None], Atom] = {}
        self._touched: dict[Update, Atom] = {}

    def edit(self, draft: Draft, eqn: JaxprEqn, operands: list[Atom]) -> Sequence[Atom]:
        for i, x in enumerate(eqn.invars):
            if isinstance(x, Var) and x in self._owners and (id(eqn), x) not in self._raw_reads:
                operands[i] = self._read(draft, x)
        if lacks_rows(eqn) and (touched := self._complete(draft, eqn)):
            results = [touched]
        else:
            results = draft.add(self._with_masked_bodies(eqn), operands)
        self._raw.update(zip(eqn.outvars, results, strict=True))
        return results

    def results(self, draft: Draft, outputs: list[Atom]) -> list[Atom]:
        slots = {i: (update, old) for update in self._updates for i, old in update.results.items()}
        for i, x in enumerate(self._flow.jaxpr.outvars):
            if isinstance(x, Var):
                outputs[i] = self._keep(draft, x, *slots[i]) if i in slots else self._read(draft, x)
        return outputs

    def _read(self, draft: Draft, x: Var) -> Atom:
        """What all but its optimizer see. Before the gradient is taken, no row is kept yet."""
        update = self._owners.get(x)
        is_ready = update and self._raw.keys() >= {*update.gradients}
        if update and is_ready and shape_of(x)[:1] == shape_of(update.gradients[0])[:1]:
            return self._keep(draft, x, update, update.olds[x])
        return self._raw.get(x, x)

    def _keep(self, draft: Draft, x: Var, update: Update, old: Var | None) -> Atom:
        at = self._flow.makers[x]
        if update not in self._touched:
            axes = min(map(self._flow.row_axes, update.gradients))
            masks = [self._rows_of(draft, at, g, axes) for g in update.gradients]
            self._touched[update] = draft.emit(at, lambda x, *more: sum(more, x), *masks)
        if (x, old) not in self._kept:
            olds = [] if old is None else [self._read(draft, old)]
            self._kept[x, old] = draft.emit(
                at, kernels.keep, self._raw[x], self._touched[update], *olds
            )
        return self._kept[x, old]

    def _rows_of(self, draft: Draft, at: JaxprEqn, gradient: Var, axes: int) -> Atom:
        pattern, inputs = pattern_of(self._flow.jaxpr, self._flow.reaches, gradient)
        find = partial(kernels.touched_rows, pattern=pattern, axes=axes)
        operands = (self._raw.get(x, x) if isinstance(x, Var) else x for x in (gradient, *inputs))
        return draft.emit(at, find, *operands)

    def _complete(self, draft: Draft, eqn: JaxprEqn) -> Atom | None:
        """`optimizers.lazy` was given this gradient as an array."""
        flow, gradient = self._flow, eqn.invars[0]
        if not isinstance(gradient, Var):
            return None
        entries = flow.entries(flow.cone([gradient]), shape_of(gradient))
        if not (entries and all(map(flow.row_axes, entries))):
            return None
        if not flow.row_axes(gradient):
            raise ValueError(
                f"The gradient{eqn.params['name']} is dense by the time it reaches lazy, so every "
                "row would move. If weight decay or momentum comes before it, put the whole chain "
                "inside lazy(...). In place of MultiSteps, stack the micro-batches' IndexedSlices "
                "with lax.map, and call their .sum(0) or .mean(0)."
            )
        if eqn.params["refusal"] and not flow.reaches[gradient].is_zero:
            raise ValueError(eqn.params["refusal"])
        return self._rows_of(draft, eqn, gradient, flow.row_axes(gradient))

    def _with_masked_bodies(self, eqn: JaxprEqn) -> JaxprEqn:
        """Each turn of a loop is a step, unless the loop is part of a loss."""
        inner = [*equations_in(eqn)][1:] if eqn.primitive in ENCLOSING else []
        is_step = self._lazy and any(map(is_in_loss, inner))
        is_step = is_step and eqn.primitive not in CUSTOM_CALLS and not is_in_loss(eqn)
        if not (is_step or any(map(lacks_rows, inner))):
            return eqn
        return with_bodies(eqn, lambda x: _masked(x, layout_of_body(eqn, x) if is_step else None))


def _raw_reads(flow: Flow, update: Update) -> set[tuple[int, Var]]:
    """The equations that see every row of a value as it was computed: LAMB's norms, for one."""
    start = min(map(flow.generation, update.gradients))

    def is_its(x: Var) -> bool:
        is_later = flow.position(x) >= start and x not in update.own and flow.op(x) not in READS
        return is_later or (x in update.values and x in flow.makers)

    made = flow.needs(update.values, is_its)
    reads = [(x, y) for x in made for y in arrays_in(flow.makers[x].invars) if y in update.olds]
    by_row = (
        x in update.values and flow.op(x) in ELEMENTWISE
        for x, y in reads
        if not flow.reaches[y].partial
    )
    # If the optimizer reads its new state only row by row, it can read the masked state too. Then
    # XLA need not copy the old state to compute the new one twice, masked and not.
    state = {flow.jaxpr.outvars[i] for i in update.results} if all(by_row) else set()
    return {(id(flow.makers[x]), y) for x, y in reads if y not in state}
