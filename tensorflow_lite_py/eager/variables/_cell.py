"""A Variable's storage. The rest of the package uses a Variable through its cell.

A cell holds an ordinary array, and knows whether anyone else may hold it too. A whole read hands
the array out for free. An update donates it, so works in place; if the read may still be held, the
update first makes the one copy that keeps it valid. Row reads only borrow it.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..._arrays import is_inexact
from ..._interrupts import Uninterrupted
from ...sparse._indexed_slices import Gradient
from ._aliases import alias_of, is_worth_sparing, may_have_alias
from ._placement import ANYWHERE, Placement

_IN_CALLBACK = (
    "A host callback uses {}, which the tfl.function that called it holds. Pass the value to the "
    "callback as an argument."
)

copy_of = jax.jit(jnp.copy)
_births = itertools.count()


def label_for(name: str | None) -> str:
    """What errors call a Variable."""
    return f"Variable {name!r}" if name else "an unnamed Variable"


class Cell:
    """The *stored* array is the value, unless the placement derives one from the other."""

    def __init__(self, owner: Any, name: str | None, like: jax.Array, trainable: bool) -> None:
        # Weak, because a cycle would keep a table in memory until the next collection.
        self.owner, self.birth = weakref.ref(owner), next(_births)
        self.name, self.shape, self.dtype = name, like.shape, like.dtype
        self.label = label_for(name)
        self.may_train = trainable and is_inexact(like)
        self.placement = ANYWHERE
        self.value_type = self.stored_type = jax.typeof(like)
        self.array: jax.Array | None = None  # until a traced initial value is computed
        self.awaits_callback = False  # a compiled call that holds the lock runs host callbacks
        self._lock, self._shared = threading.RLock(), False
        self._pins: set[object] = set()

    @property
    def trainable(self) -> bool:
        return self.may_train and self.placement.stores_value

    @property
    def has_value(self) -> bool:
        return self.array is not None and not self.array.is_deleted()

    @property
    def lock(self) -> threading.RLock:
        """Raises in a host callback that the lock's holder is waiting for."""
        on_xlas_thread = self.awaits_callback and isinstance(
            threading.current_thread(), threading._DummyThread
        )
        if on_xlas_thread:
            raise RuntimeError(_IN_CALLBACK.format(self.label))
        return self._lock

    def stored(self) -> jax.Array:
        if self.array is None or self.array.is_deleted():
            if self.awaits_callback:  # XLA runs a small program's callbacks on the calling thread
                raise RuntimeError(_IN_CALLBACK.format(self.label))
            raise RuntimeError(
                f"The value of {self.label} is gone: a call that was to set it failed, or its "
                "buffer was donated. Assign to it or restore a checkpoint. With "
                "tfl.function(fn, donate=False), a failed call keeps the old values."
            )
        return self.array

    def share(self) -> None:
        """Notes that the stored array has been handed out."""
        self._shared = True

    def owned(self) -> jax.Array:
        """The stored array, safe to donate."""
        if self._shared and is_worth_sparing(self.stored()):
            self.array = alias_of(self.stored())  # the old object lives on only if another holds it
            self._shared = may_have_alias(self.array)
        if self._shared or self._pins:
            self.commit(copy_of(self.stored()))
        return self.stored()

    def commit(self, stored: jax.Array, shared: bool = False) -> None:
        self.array, self._shared = self.placement.put(stored), shared

    def place(self, placement: Placement, value: jax.Array) -> None:
        """Takes over `value`, which nothing else holds."""
        self.placement = placement.for_initial(value, self.label)
        self.commit(self.placement.to_stored(value))
        self.stored_type = jax.typeof(self.array)
        self.value_type = jax.typeof(self.placement.to_value(self.stored()))

    def copy(self, owner: Any) -> Cell:
        twin = object.__new__(Cell)
        vars(twin).update(vars(self), _lock=threading.RLock(), _pins=set(), awaits_callback=False)
        twin.owner, twin.birth = weakref.ref(owner), next(_births)
        twin.commit(copy_of(self.stored()))
        return twin

    def check_type(self, value: Gradient, name: str) -> None:
        self.check_shape(value, name)
        self.check_dtype(value, name)

    def check_shape(self, value: Gradient, name: str) -> None:
        if value.shape != self.shape:
            raise ValueError(
                f"{name} has shape {value.shape}, but {self.label} has shape {self.shape}. "
                "Reshape or broadcast it."
            )

    def check_dtype(self, value: Gradient, name: str) -> None:
        if value.dtype != self.dtype:
            raise TypeError(
                f"{name} is {value.dtype}, but {self.label} is {self.dtype}. Cast it with .astype."
            )


class locked:
    """Holds the cells against other threads, and against Ctrl-C.

    Locks are taken in one order, so the block must not use any other Variable.
    """

    __slots__ = ("_locks", "_uninterrupted")

    def __init__(self, cells: Iterable[Cell]) -> None:
        self._locks = [cell.lock for cell in sorted(cells, key=id)]
        self._uninterrupted = Uninterrupted()

    def __enter__(self) -> None:
        self._uninterrupted.__enter__()
        for lock in self._locks:
            lock.acquire()

    def __exit__(self, *_: object) -> None:
        for lock in self._locks:
            lock.release()
        self._uninterrupted.__exit__()


@contextlib.contextmanager
def pinned(cells: Sequence[Cell]) -> Iterator[None]:
    """Keeps the arrays valid without a lock, so the block may use other Variables."""
    pin = object()
    try:
        for cell in cells:
            cell._pins.add(pin)
        yield
    finally:
        for cell in cells:
            cell._pins.discard(pin)


def may_donate() -> bool:
    """JAX's checks raise after the step has run, when the old values would be gone."""
    return not (jax.debug_nans.value or jax.debug_infs.value)
