"""Getters that decide how a Variable's per-replica values combine."""

from collections.abc import Callable
from typing import Any

from jax.sharding import Mesh

from ..eager._scopes import VariableGetter
from ..eager.variables._access import move
from ..eager.variables._placement import default_placement, placing
from ..eager.variables._variable import Variable, cell_of
from ._reduction import Reduction, as_reduction
from ._replicas import Mirrored, ReplicaLocal, as_mesh


class ReductionVariableGetter(VariableGetter):
    """A getter whose Variables combine their replicas' values by `reduction`.

    Subclasses define `__call__`, usually by choosing between the two built-in getters.

    Args:
        reduction: kept as `self.reduction`.
    """

    def __init__(self, reduction: Reduction | str) -> None:
        self.reduction = as_reduction(reduction)


class _PlacingGetter(ReductionVariableGetter):
    _placement: type[Mirrored] | type[ReplicaLocal]

    def __init__(self, reduction: Reduction | str, mesh: Mesh | None = None) -> None:
        super().__init__(reduction)
        self._mesh = None if mesh is None else as_mesh(mesh)

    def __call__(
        self, name: str, *, underlying_getter: Callable[..., Variable], **options: Any
    ) -> Variable:
        enclosing = default_placement().sharding
        mesh = as_mesh(self._mesh or (enclosing and enclosing.mesh))
        with placing(Mirrored.over(mesh, None)):  # no reduction yet, which suits any dtype
            variable = underlying_getter(name, **options)
        # Moved afterwards, so that the innermost getter has the last word.
        move(cell_of(variable), self._placement.over(mesh, self.reduction))
        return variable


class MirroredVariableGetter(_PlacingGetter):
    """Makes Variables that every replica holds whole. Writes in `run` are reduced, then applied.

    Args:
        reduction: how the replicas' operands of a write combine.
        mesh: by default that of the enclosing strategy scope, or else all devices.
    """

    _placement = Mirrored


class ReplicaLocalVariableGetter(_PlacingGetter):
    """Makes Variables of which each replica has its own. Reads outside `run` are reduced.

    They are not trainable.

    Args:
        reduction: how the replicas' values combine when read.
        mesh: by default that of the enclosing strategy scope, or else all devices.

    >>> getter = tfl.distribute.ReplicaLocalVariableGetter(tfl.distribute.Reduction.SUM)
    >>> with tfl.VariableStore():
    ...     seen = tfl.get_variable("seen", dtype=jnp.int32, shape=(), getter=getter)
    >>> _ = tfl.distribute.MirroredStrategy().run(lambda x: seen.assign_add(len(x)), jnp.ones(16))
    >>> seen.item()
    16
    """

    _placement = ReplicaLocal
