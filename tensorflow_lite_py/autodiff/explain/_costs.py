"""Traces the work in a rewritten program back to tables, and to the step's own equations."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import jax
from jax import lax
from jax.extend.core import primitives

from ... import kernels
from ..._jaxprs import Site, has_label, in_aval
from .._interpreter import is_cheaper_dense
from .._speed_up import WRAPPED
from ..rules import RULES
from ..rules._backgrounds import ELEMENTWISE
from ..rules._indexing import SCATTERS
from ._blame import blame
from ._report import TableReport
from ._survey import Lineage, Lookup, Survey, Use, loops_around

_SMALL_WEIGHTS = 2**16  # numbers: a dense matrix that happens to be indexed, like a CRF's
_ROW_BY_ROW = {*ELEMENTWISE, lax.broadcast_in_dim_p}
_Key = Lineage | tuple[int, ...]  # a table's family or, failing that, its shape


class Costs:
    def __init__(
        self, inputs: list[Lineage], as_written: Survey, as_run: Survey, lazy: bool, masked: bool
    ) -> None:
        self._lazy, self._masked = lazy, masked
        self._with_inputs = {x.array.family for x in as_written.uses if x.array.inputs}
        # What the pass makes of an equation has that equation's traceback.
        self._origins: dict[int, list[tuple[int, Use]]] = defaultdict(list)
        for order, use in enumerate(as_written.uses):
            self._origins[id(use.site[-1].source_info.traceback)].append((order, use))
        # A gradient is made whole by a write into zeros, which is blamed on the op that needed it.
        # Arithmetic on it that a rule could have done by rows is only a consequence.
        by_rows = RULES.keys() - SCATTERS
        dense = [x for x in as_run.writes if not x.array.inputs]
        dense += [x for x in as_run.work if x.array.inputs or x.site[-1].primitive not in by_rows]
        # If a wrapper further in updates a table, what is done outside is no part of that step.
        inside = {x.array.family for x in as_written.writes if has_label(x.site, WRAPPED)}
        dense = [
            x
            for x in dense
            if x.array.family not in inside
            or any(has_label(y.site, WRAPPED) for _, y in self._origins_of(x))
        ]
        self._writes, self._dense = map(self._by_table, (as_run.writes, dense))
        # `vmap` may stack copies of a table. Work on an array of that shape counts for the table.
        copied = {x.shape: x.array.views for x in as_written.work if _stacks_copies(x)}
        for use in as_run.work:
            for position in copied.get(use.shape, ()):
                self._dense[inputs[position].family].append(use)

    def report(
        self, name: str, family: Lineage, table: jax.Array, reads: Sequence[Lookup]
    ) -> TableReport:
        writes, dense = (x[family] + x[table.shape] for x in (self._writes, self._dense))
        gradients = _gradients(writes)
        height = max(_rows_in(table.shape, x) for x in reads)
        lookups = [x.use._replace(shape=(min(_rows_in(x.use.shape, x), height),)) for x in reads]
        touched = max((x.slots for x in gradients), default=sum(x.slots for x in lookups))
        sized = (x for x in lookups + gradients if dense and isinstance(x.slots, int))
        small = [x.slots for x in sized if is_cheaper_dense(x.slots, x.shape[0], self._masked)]
        counts = name, min(max([touched, *small]), height), height
        is_weights = dense and table.size < _SMALL_WEIGHTS and all(x.unusual for x in reads)
        if small or is_weights:
            return TableReport(*counts, sparse=False, small=True)
        if dense:
            source, remedy = blame(self._cause(dense, family), self._lazy)
            return TableReport(*counts, sparse=False, source=source, remedy=remedy)
        slow_writes = bool(writes) and kernels.backend_for().writes_whole_table(table.dtype)
        return TableReport(*counts, sparse=True, slow_writes=slow_writes)

    def _by_table(self, uses: Iterable[Use]) -> dict[_Key, list[Use]]:
        found: dict[_Key, list[Use]] = defaultdict(list)
        for use in uses:
            if not (keys := {use.array.family} & self._with_inputs):
                size = math.prod(use.shape)
                origins = (x for _, x in self._origins_of(use) if math.prod(x.shape) == size)
                keys = {x.array.family for x in origins} & self._with_inputs
            # A gradient that is returned, not applied, has no tie to its table but the shape.
            for key in keys or ([use.shape] if use.slots else []):
                found[key].append(use)
        return found

    def _origins_of(self, use: Use) -> list[tuple[int, Use]]:
        found = (self._origins.get(id(eqn.source_info.traceback)) for eqn in reversed(use.site))
        return next(filter(None, found), [])

    def _cause(self, dense: Sequence[Use], family: Lineage) -> Site:
        """The first dense op, unless it could have run by rows but for a later one."""
        could_wait = _ROW_BY_ROW if self._lazy else {lax.convert_element_type_p}
        ranked = []
        for use in dense:
            op, origins = use.site[-1].primitive, self._origins_of(use)
            origins = [x for x in origins if x[1].array.family is family] or origins
            # An op shares its traceback with its derivative, and with the others of one jnp call.
            alike = [x for x in origins if x[1].site[-1].primitive is op]
            for order, origin in alike[:1] or origins[-1:]:
                is_call = origin.site[-1].primitive is primitives.jit_p  # the pass has opened it
                site = (*origin.site, use.site[-1]) if is_call else origin.site
                ranked.append((site[-1].primitive in could_wait, order, site))
        return min(ranked, key=lambda x: x[:2])[2] if ranked else ()


def _stacks_copies(use: Use) -> bool:
    eqn = use.site[-1]
    is_broadcast = eqn.primitive is lax.broadcast_in_dim_p and bool(use.array.views)
    return is_broadcast and use.shape[0] != 1 and use.shape[1:] == in_aval(eqn).shape


def _rows_in(shape: tuple[int, ...], lookup: Lookup) -> int:
    """A stack has the rows of all its tables."""
    if lookup.of_rows and (len(shape) <= len(lookup.use.shape) or shape[0] == lookup.use.shape[0]):
        return shape[0]
    return math.prod(shape) // max(lookup.row_size, 1)


def _gradients(writes: Sequence[Use]) -> list[Use]:
    """Each update of a table, and each gradient that is made whole, with all of its slots."""
    made: dict[Lineage, Use] = {}
    for write in (x for x in writes if not x.array.inputs):
        repeats = math.prod(loop.params["length"] for loop in loops_around(write))
        earlier = made[write.array].slots if write.array in made else 0
        made[write.array] = write._replace(slots=earlier + write.slots * repeats)
    return [*made.values(), *(x for x in writes if x.site[-1].primitive in kernels.WRITES)]
