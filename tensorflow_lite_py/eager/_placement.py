"""Where a Variable's value is kept, and in what form."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, ClassVar

import jax


@dataclasses.dataclass(frozen=True)
class Placement:
    """One array, on `sharding` if there is one. Distribution strategies add other kinds."""

    sharding: Any = None
    stores_value: ClassVar[bool] = True  # the stored array is the value itself

    def for_initial(self, value: jax.Array, label: str) -> Placement:
        """The placement of a Variable that starts at `value`. `label` names it in errors."""
        committed = not isinstance(value, jax.core.Tracer) and value.committed
        return Placement(value.sharding) if committed else self

    def for_sums(self) -> Placement:
        """The placement of running sums, such as a metric's."""
        return self

    def to_stored(self, value: jax.Array) -> jax.Array:
        return value

    def to_value(self, stored: jax.Array) -> jax.Array:
        return stored

    def put(self, stored: jax.Array) -> jax.Array:
        if self.sharding is None or (stored.committed and _alike(stored, self.sharding)):
            return stored
        return jax.device_put(stored, self.sharding)


def _alike(array: jax.Array, sharding: Any) -> bool:
    same_mesh = getattr(array.sharding, "mesh", None) == getattr(sharding, "mesh", None)
    return same_mesh and array.sharding.is_equivalent_to(sharding, array.ndim)


ANYWHERE = Placement()
_DEFAULT = ContextVar("placement", default=ANYWHERE)


def default_placement() -> Placement:
    return _DEFAULT.get()


@contextlib.contextmanager
def placing(placement: Placement) -> Iterator[None]:
    """Gives `placement` to the Variables made in the block."""
    token = _DEFAULT.set(placement)
    try:
        yield
    finally:
        _DEFAULT.reset(token)
