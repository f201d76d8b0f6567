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
from jax.typing import ArrayLike

from .variables._variable import Variable, assign_all

Regularizer = Callable[[jax.Array], jax.Array | None]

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

    def __exit__(self, *_: object) -> None:
        _OPEN.set(_OPEN.get()[:-1])

    @property
    def variables(self) -> dict[str, Variable]:
        """Every Variable by its full name, oldest first."""
        return dict(self._variables)

    @property
    def trainable_variables(self) -> list[Variable]:
        """The trainable Variables, oldest first."""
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

    def load(self, state: Mapping[str, ArrayLike]) -> None:
        """Assigns every Variable from `state`. On any mismatch it raises, and assigns none."""
        missing, unknown = self._variables.keys() - state, state.keys() - self._variables.keys()
        if missing or unknown:
            raise ValueError(
                f"state must name exactly this store's Variables. It lacks {sorted(missing)}, and "
                f"the store lacks {sorted(unknown)}."
            )
        assign_all(list(self._variables.values()), [state[name] for name in self._variables])


class _Member(NamedTuple):
    collection: str
    item: object


def current_store() -> VariableStore | None:
    return stores[-1] if (stores := _OPEN.get()) else None


def find(store: VariableStore, name: str) -> Variable | None:
    return store._substitutes.get(name, store._variables.get(name))


def add(
    store: VariableStore,
    name: str,
    variable: Variable,
    collections: Iterable[str],
    regularizer: Regularizer | None = None,
) -> None:
    store._variables[name] = variable
    join(store, collections, variable)
    store._regularizers += [] if regularizer is None else [(variable, regularizer)]


def adopt(store: VariableStore, name: str, variable: Variable) -> None:
    """Makes `name` give what a getter returned for it. No Variable is listed twice."""
    if find(store, name) is not variable:
        is_listed = name in store._variables or variable in set(store._variables.values())
        (store._substitutes if is_listed else store._variables)[name] = variable


def join(store: VariableStore, collections: Iterable[str], item: object) -> None:
    store._members += [_Member(name, item) for name in dict.fromkeys(collections)]


def metric_names(store: VariableStore) -> list[str]:
    """The store's own list, for a new metric to add to."""
    return store._metric_names


def key_for(store: VariableStore, name: str) -> jax.Array:
    key = jax.random.key(store._seed)
    for word in np.frombuffer(hashlib.sha256(name.encode()).digest()[:8], "<u4"):
        key = jax.random.fold_in(key, word)
    return key


@contextlib.contextmanager
def all_or_nothing(store: VariableStore) -> Iterator[None]:
    records = [x for x in vars(store).values() if isinstance(x, dict | list)]
    sizes = list(map(len, records))
    try:
        yield
    except BaseException:
        for record, size in zip(records, sizes, strict=True):
            while len(record) > size:
                record.popitem() if isinstance(record, dict) else record.pop()
        raise


def collection_names(collections: str | Iterable[str], argument: str) -> tuple[str, ...]:
    names = (collections,) if isinstance(collections, str) else tuple(collections)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must be names of collections, got {collections!r}.")
    return names
