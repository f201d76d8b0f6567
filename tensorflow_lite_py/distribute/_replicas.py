"""How Variables are kept across replicas, and what reading and writing one means on a replica."""

from __future__ import annotations

import dataclasses
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from .._arrays import AxisNames, PyTree, vary_over, varying_axes
from .._jaxprs import avals_of, labelled
from ..eager.variables._cell import Cell
from ..eager.variables._frame import Frame
from ..eager.variables._placement import Placement
from ..kernels import Spread, backend_for
from ..sparse._indexed_slices import from_summands, is_sparse, summands
from ._reduction import Reduction, all_reduce

FOR_HOMES = "rows_for_homes"  # labels the gathering of a split table's gradient, which is never run


@dataclasses.dataclass(frozen=True)
class Mirrored(Placement):
    """One replicated array. With no reduction, the replicas must write the same value."""

    reduction: Reduction | None = None

    @classmethod
    def over(cls, mesh: Mesh, reduction: Reduction | None) -> Mirrored:
        return cls(NamedSharding(mesh, P()), reduction)

    def for_initial(self, value: jax.Array, label: str) -> Placement:
        _check_reducible(value, self.reduction, label)
        if isinstance(value, jax.core.Tracer) or value.sharding.is_fully_replicated:
            return self
        return Placement(value.sharding)  # a table that is split stays split

    def for_sums(self) -> Placement:
        return ReplicaLocal.over(self.sharding.mesh, Reduction.SUM)

    def for_seeds(self) -> Placement:
        return dataclasses.replace(self, reduction=Reduction.FIRST)


@dataclasses.dataclass(frozen=True)
class ReplicaLocal(Placement):
    """A leading axis with one entry for each replica. The value is their reduction."""

    reduction: Reduction = Reduction.SUM
    stores_value: ClassVar[bool] = False

    @classmethod
    def over(cls, mesh: Mesh, reduction: Reduction) -> ReplicaLocal:
        return cls(NamedSharding(mesh, P(*mesh.axis_names)), reduction)

    def for_initial(self, value: jax.Array, label: str) -> Placement:
        _check_reducible(value, self.reduction, label)
        return self

    def for_sums(self) -> Placement:
        return dataclasses.replace(self, reduction=Reduction.SUM)

    def to_stored(self, value: jax.Array) -> jax.Array:
        mesh = self.sharding.mesh
        if not isinstance(value, jax.core.Tracer):
            value = jax.device_put(value, NamedSharding(mesh, P()))
        return _spread(value, mesh, self.reduction)

    def to_value(self, stored: jax.Array) -> jax.Array:
        return combine(stored, self.sharding.mesh, self.reduction)


class ReplicaFrame(Frame):
    """One replica's view, inside `shard_map`, whose types tell what may differ between replicas."""

    def __init__(self, mesh: Mesh, may_create: bool, differentiated: bool) -> None:
        super().__init__(may_create, differentiated)
        self._mesh, self._axes = mesh, frozenset(mesh.axis_names)

    def stored_type(self, cell: Cell) -> ShapedArray:
        self._check_belongs(cell)
        return _type_of(cell, self._axes if is_local(cell) else frozenset())

    def value_type(self, cell: Cell) -> ShapedArray:
        return _type_of(cell, self._axes)

    def load(self, cell: Cell) -> jax.Array:
        return self.stored(cell)

    def store(self, cell: Cell, value: jax.Array) -> None:
        self._check_belongs(cell)
        if is_local(cell):
            value = vary_over(value, self._axes)
        elif varying_axes(value):
            raise ValueError(
                f"The replicas could write different values to {cell.label}, which they all "
                "share. Make it in strategy.scope(reduction) or strategy.replica_local_scope("
                "reduction), or combine the value with all_reduce first. A read inside a tape's "
                "block, or by a jit that closes over the Variable, counts as differing."
            )
        self.overwrite(cell, value)

    def initialise(self, cell: Cell, value: jax.Array) -> None:
        raise TypeError(
            f"Inside strategy.run, {cell.label} cannot start from a traced value. Pass a "
            "function that returns the value, or make it (or build its optimizer) before the run."
        )

    def differentiable(self, value: jax.Array) -> jax.Array:
        """JAX sums the gradient of a value that does not vary. Each replica is to get its own."""
        return vary_over(value, self._axes)

    def check_watched(self, value: jax.Array) -> None:
        if not varying_axes(value):
            raise ValueError(
                "This array is the same on every replica, so its gradient would be summed over "
                f"them. Watch jax.lax.pcast(x, {self._mesh.axis_names[0]!r}, to='varying') instead."
            )

    def agreed(self, cell: Cell, operand: PyTree, reducible: bool) -> PyTree:
        placement = cell.placement
        if not isinstance(placement, Mirrored) or placement.reduction is None:
            return operand
        if not reducible and placement.reduction is not Reduction.FIRST:
            raise ValueError(
                f"Writes to {cell.label} combine by {placement.reduction}, which of the scatter "
                "methods suits only scatter_add and scatter_sub. Make it with Reduction.FIRST, "
                "or write it outside run."
            )
        return self._reduced(operand, placement.reduction)

    def summed(self, tree: PyTree) -> PyTree:
        """A leaf that does not vary has been summed already, by `jax.grad` or `all_reduce`."""

        def total(leaf: PyTree) -> PyTree:
            if not any(map(varying_axes, jax.tree.leaves(leaf))):
                return leaf
            if not (is_sparse(leaf) and leaf.shape in tables):
                return self._reduced(leaf, Reduction.SUM)
            with labelled(FOR_HOMES):
                slots = summands(self._reduced(leaf, Reduction.SUM))
            table, ids = ShapedArray(leaf.shape, leaf.dtype), jax.typeof(slots.ids)
            spread = Spread.of(table, ids, homes=self._mesh.axis_names)
            return from_summands(dataclasses.replace(slots, spread=spread))

        tables = {cell.shape for cell in self.entries if is_split(cell)}
        return jax.tree.map(total, tree, is_leaf=is_sparse)

    def replica_index(self) -> jax.Array:
        return jax.lax.axis_index(*self._axes)

    def adds_up(self, cell: Cell) -> bool:
        return is_local(cell)

    def _reduced(self, x: PyTree, reduction: Reduction) -> PyTree:
        x = jax.tree.map(lambda part: vary_over(part, self._axes), x)
        return all_reduce(x, reduction, *self._axes)

    def _check_belongs(self, cell: Cell) -> None:
        sharding = cell.placement.sharding
        if sharding is None:
            return
        if sharding.device_set != set(self._mesh.devices.flat):
            raise ValueError(
                f"The devices of {cell.label} are not this strategy's. Make it inside "
                "strategy.scope()."
            )
        by_rows = NamedSharding(self._mesh, P(*self._mesh.axis_names))
        if is_split(cell) and not sharding.is_equivalent_to(by_rows, len(cell.shape)):
            raise ValueError(
                f"{cell.label} is split over devices in another way than the replicas are. Make "
                "it from shard_table(table, strategy.mesh)."
            )


def is_local(cell: Cell) -> bool:
    return isinstance(cell.placement, ReplicaLocal)


def is_split(cell: Cell) -> bool:
    """Whether each replica holds only some of its rows."""
    sharding = cell.placement.sharding
    return not (sharding is None or is_local(cell) or sharding.is_fully_replicated)


def as_mesh(mesh: object) -> Mesh:
    backend_for().prepare_collectives()
    if mesh is None:
        return Mesh(np.array(jax.devices()), ("replicas",))
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh or None, got {mesh!r}.")
    if len(mesh.axis_names) != 1:
        raise ValueError(f"mesh must have one axis, that of the replicas; got {mesh.axis_names}.")
    return mesh


def split(x: jax.Array, mesh: Mesh) -> jax.Array:
    """Over explicit axes, `shard_map` does not move its arguments itself."""
    if not mesh.explicit_axes:
        return x
    return jax.sharding.reshard(x, NamedSharding(mesh, P(*mesh.axis_names)))


@partial(jax.jit, static_argnums=(1, 2))
def combine(tree: PyTree, mesh: Mesh, reduction: Reduction) -> PyTree:
    """Reduces over the leading axis, which has one entry for each replica."""

    def on_replica(tree: PyTree) -> PyTree:
        return all_reduce(jax.tree.map(lambda x: x[0], tree), reduction, *mesh.axis_names)

    tree = jax.tree.map(lambda x: split(x, mesh), tree)
    return jax.shard_map(on_replica, mesh=mesh, in_specs=P(*mesh.axis_names), out_specs=P())(tree)


@partial(jax.jit, static_argnums=(1, 2))
def _spread(value: jax.Array, mesh: Mesh, reduction: Reduction) -> jax.Array:
    def on_replica(value: jax.Array) -> jax.Array:
        if reduction is Reduction.SUM:  # all on replica 0: dividing it up would lose integer counts
            is_first = jax.lax.axis_index(*mesh.axis_names) == 0
            value = jnp.where(is_first, value, jnp.zeros_like(value))
        return value[None]

    return jax.shard_map(on_replica, mesh=mesh, in_specs=P(), out_specs=P(*mesh.axis_names))(value)


def _type_of(cell: Cell, axes: AxisNames) -> ShapedArray:
    make = lambda: vary_over(jnp.zeros(cell.shape, cell.dtype), axes)  # noqa: E731
    return avals_of(jax.make_jaxpr(make)().jaxpr.outvars)[0]


def _check_reducible(value: jax.Array, reduction: Reduction | None, label: str) -> None:
    kind = {Reduction.MEAN: jnp.inexact, Reduction.SUM: jnp.number}.get(
        reduction or Reduction.FIRST
    )
    if kind is not None and not jnp.issubdtype(value.dtype, kind):
        raise TypeError(
            f"{reduction} does not keep {label} in {value.dtype}. Make it float32, or choose "
            "another reduction."
        )
