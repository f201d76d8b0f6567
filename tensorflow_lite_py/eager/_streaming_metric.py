"""Keeps a functional metric's state in Variables."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from .._arrays import PyTree, as_values
from . import _store
from ._names import distinct_names, joined, path_name
from ._scopes import current_scope
from ._store import collection_names, current_store
from .variables._access import writing
from .variables._cell import locked
from .variables._frame import current_frame, eagerly
from .variables._placement import default_placement, placing
from .variables._variable import Variable, assign_all, cells_of


class StreamingMetric:
    """A metric that accumulates over calls of `update`.

    Args:
        metric: any object with `init()`, `update(state, ...)` and `compute(state)`.
        variables_collections: made inside a store, the collections that its Variables join.
        values_collections: those that its `result` method joins, so one loop reads every metric.
        updates_collections: those that its `update` method joins.
        resets_collections: those that its `reset` method joins.

    Each argument can be read back as an attribute.

    >>> precision = tfl.StreamingMetric(tfl.metrics.GroupedPrecision())
    >>> precision.update([[1, 2]], [[1, 2]])
    >>> precision([[3, 4]], [[3, 5]]).item()
    0.75
    """

    # Also what a pickle reads back that holds no names.
    variables_collections: tuple[str, ...] = ("metric_variables",)
    values_collections: tuple[str, ...] = ("metric_values",)
    updates_collections: tuple[str, ...] = ("metric_updates",)
    resets_collections: tuple[str, ...] = ("metric_resets",)

    def __init__(
        self,
        metric: Any,
        *,
        variables_collections: Iterable[str] = variables_collections,
        values_collections: Iterable[str] = values_collections,
        updates_collections: Iterable[str] = updates_collections,
        resets_collections: Iterable[str] = resets_collections,
    ) -> None:
        if isinstance(metric, type) or not all(
            callable(getattr(metric, method, None)) for method in ("init", "update", "compute")
        ):
            raise TypeError(
                "metric must be an object with init, update and compute, like "
                f"tfl.metrics.GroupedPrecision(); got {metric!r}."
            )
        self.variables_collections = collection_names(
            variables_collections, "variables_collections"
        )
        self.values_collections = collection_names(values_collections, "values_collections")
        self.updates_collections = collection_names(updates_collections, "updates_collections")
        self.resets_collections = collection_names(resets_collections, "resets_collections")
        self.metric, store = metric, current_store()
        self.name = joined(current_scope().name, getattr(metric, "name", None) or "metric")
        if store is not None:
            self.name = distinct_names([*_store.metric_names(store), self.name])[-1]
        with eagerly():
            leaves, structure = jax.tree.flatten_with_path(metric.init())
            placement = default_placement().for_sums()
            if not placement.stores_value:
                self._check_state_is_sums()
        self._structure: jax.tree_util.PyTreeDef = structure
        self._keys = [path_name(path) or "state" for path, _ in leaves]
        names = [joined(self.name, key) for key in self._keys]
        if store is not None and (taken := store.variables.keys() & names):
            raise ValueError(f"The store already holds {sorted(taken)}. Rename the metric.")
        with placing(placement):
            self._variables = [
                Variable(value, trainable=False, name=name)
                for name, (_, value) in zip(names, leaves, strict=True)
            ]
        if store is not None:
            _store.metric_names(store).append(self.name)
            for name, variable in zip(names, self._variables, strict=True):
                _store.add(store, name, variable, self.variables_collections)
            _store.join(store, self.values_collections, self.result)
            _store.join(store, self.updates_collections, self.update)
            _store.join(store, self.resets_collections, self.reset)

    def __call__(self, *args: Any, **kwargs: Any) -> jax.Array:
        """Calls `update`, and returns the new `result`."""
        self.update(*args, **kwargs)
        return self.result()

    @property
    def variables(self) -> list[Variable]:
        """The Variables that hold the metric's state."""
        return list(self._variables)

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Counts one more batch. The arguments are those of the metric's `update`."""
        (args, kwargs), cells = as_values((args, kwargs)), cells_of(self._variables)
        # The metric may read other Variables, so it runs unlocked, and again if it lost a race.
        while True:
            with writing(cells, args, kwargs) as frame:
                if frame and not all(map(frame.adds_up, cells)):
                    raise ValueError(
                        f"The metric {self.name!r} has one state for all replicas. Make it inside "
                        "strategy.scope(), which gives each replica its own."
                    )
                state, before = self._state(), [cell.array for cell in cells]
            with writing(cells, lock=False):
                state = self.metric.update(state, *args, **kwargs)
            with writing(cells):
                if frame or all(cell.array is x for cell, x in zip(cells, before, strict=True)):
                    return self._assign(state)

    def result(self) -> jax.Array:
        """The value over everything counted since the last `reset`, by every replica."""
        frame = current_frame()
        with locked(() if frame else cells_of(self._variables)):  # no update is seen half done
            state = self._state()
        return self.metric.compute(frame.summed(state) if frame else state)

    def reset(self) -> None:
        """Forgets everything that was counted."""
        with writing(cells_of(self._variables), lock=False):
            self._assign(self.metric.init())

    def _state(self) -> PyTree:
        return jax.tree.unflatten(self._structure, [variable.value for variable in self._variables])

    def _assign(self, state: PyTree) -> None:
        assign_all(self._variables, self._structure.flatten_up_to(state))

    def _check_state_is_sums(self) -> None:
        """Replicas' states are added. A state that starts above 0, or a maximum, would go wrong."""
        empty = self.metric.init()
        ones = jax.tree.map(jnp.ones_like, empty)

        def total(state: PyTree) -> float:
            return sum(float(jnp.abs(leaf).sum()) for leaf in jax.tree.leaves(state))

        merges = hasattr(self.metric, "merge")
        if total(empty) or (merges and total(self.metric.merge(ones, ones)) != 2 * total(ones)):
            raise ValueError(
                f"The state of the metric {self.name!r} is not sums that start at 0, so replicas "
                "cannot add theirs up. Make and update it outside the strategy."
            )


def state_of(metric: StreamingMetric) -> dict[str, Variable]:
    """Its Variables, by their paths in the metric's state."""
    return dict(zip(metric._keys, metric._variables, strict=True))
