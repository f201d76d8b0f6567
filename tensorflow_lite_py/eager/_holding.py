"""Keeps Variables' buffers safe from other threads, from Ctrl-C and from donation."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax

from tensorflow_lite_py.eager._interrupts import Uninterrupted

if TYPE_CHECKING:
    from tensorflow_lite_py.eager._variable import Variable


class locked:
    """Holds the Variables against other threads, and against Ctrl-C.

    Locks are taken in one order, so the block must not use any other Variable.
    """

    __slots__ = ("_locks", "_uninterrupted")

    def __init__(self, variables: Iterable[Variable]) -> None:
        self._locks = [variable._safe_lock for variable in sorted(variables, key=id)]
        self._uninterrupted = Uninterrupted()

    def __enter__(self) -> None:
        self._uninterrupted.__enter__()
        for lock in self._locks:
            lock.acquire()

    def __exit__(self, *_: Any) -> None:
        for lock in self._locks:
            lock.release()
        self._uninterrupted.__exit__()


@contextlib.contextmanager
def pinned(variables: Sequence[Variable]) -> Iterator[list[jax.Array]]:
    """The values, for a block that may use other Variables. An update meanwhile makes a copy."""
    pin = object()
    try:
        for variable in variables:
            variable._pins.add(pin)
        yield [variable._read(lend=True) for variable in variables]
    finally:
        for variable in variables:
            variable._pins.discard(pin)


def may_donate() -> bool:
    """JAX's checks raise after the step has run, when the old values would be gone."""
    return not (jax.debug_nans.value or jax.debug_infs.value)
