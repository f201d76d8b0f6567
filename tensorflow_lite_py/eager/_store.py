"""A collection of Variables, by name."""

from __future__ import annotations

import contextlib
import hashlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import numpy as np

from tensorflow_lite_py.eager._variable import Variable, assign_all

Regularizer = Callable[[jax.Array], Any]

_OPEN: ContextVar[tuple[VariableStore, ...]] = ContextVar("stores", default=())


class VariableStore:
    """Holds the Variables that `get_variable` and `StreamingMetric` make inside its block.

    Args:
        seed: with a Variable's full name, it decides the key that its initializer gets.

    >>> with tfl.VariableStore() as store, tfl.variable_scope("layer"):
    ...     bias = tfl.get_variable("bias", shape=(2,), initializer=jax.nn.initializers.ones)
    >>> {name: value.tolist() for name, value in store.state().items()}
    {'layer/bias': [1.0, 1.0]}
    """

    def __init__(self, seed: int = 0) -> None:
        self._seed = operator.index(seed)
        self._variables: dict[str, Variable] = {}
        self._substitutes: dict[str, Variable] = {}  # what a getter returned in a name's place
        self._members: list[_Member] = []
        self._regularizers: list[tuple[Variable, Regularizer]] = []
        self._metric_names: list[str] = []

    def __enter__(self) -> VariableStore:
        _OPEN.set((*_OPEN.get(), self))
        return self

    def __exit__(self, *_: Any) -> None:
        _OPEN.set(_OPEN.get()[:-1])

    @property
    def variables(self) -> dict[str, Variable]:
        """Every Variable by its full name, oldest first."""
        return dict(self._variables)

    @property
    def trainable_variables(self) -> list[Variable]:
        return [variable for variable in self._variables.values() if variable.trainable]

    def collection(self, name: str) -> list[Any]:
        """The members of a collection, oldest first. One that nothing joined is empty."""
        return [member.item for member in self._members if member.collection == name]

    def regularization_losses(self) -> list[jax.Array]:
        """Each regularizer, applied to its Variable's current value. Call it inside the tape."""
        losses = (regularizer(variable.value) for variable, regularizer in self._regularizers)
        return [loss for loss in losses if loss is not None]

    def state(self) -> dict[str, jax.Array]:
        """Every Variable's value by its full name."""
        return {name: variable.value for name, variable in self._variables.items()}

    def load(self, state: Mapping[str, Any]) -> None:
        """Assigns every Variable from `state`. On any mismatch it raises, and assigns none."""
        missing, unknown = self._variables.keys() - state, state.keys() - self._variables.keys()
        if missing or unknown:
            raise ValueError(
                f"state must name exactly this store's Variables. It lacks {sorted(missing)}, and "
                f"the store lacks {sorted(unknown)}."
            )
        assign_all(list(self._variables.values()), [state[name] for name in self._variables])

    def _find(self, name: str) -> Variable | None:
        return self._substitutes.get(name, self._variables.get(name))

    def _join(self, collections: Iterable[str], item: Any) -> None:
        self._members += [_Member(name, item) for name in dict.fromkeys(collections)]

    def _key_for(self, name: str) -> jax.Array:
        key = jax.random.key(self._seed)
        for word in np.frombuffer(hashlib.sha256(name.encode()).digest()[:8], "<u4"):
            key = jax.random.fold_in(key, word)
        return key

    @contextlib.contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        records: list[Any] = [self._variables, self._substitutes, self._members, self._regularizers]
        sizes = list(map(len, records))
        try:
            yield
        except BaseException:
            for record, size in zip(records, sizes, strict=True):
                while len(record) > size:
                    record.popitem() if isinstance(record, dict) else record.pop()
            raise


class _Member(NamedTuple):
    collection: str
    item: Any


def current_store() -> VariableStore | None:
    return stores[-1] if (stores := _OPEN.get()) else None


def collection_names(collections: str | Iterable[str], argument: str) -> tuple[str, ...]:
    names = (collections,) if isinstance(collections, str) else tuple(collections)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must be names of collections, got {collections!r}.")
    return names
