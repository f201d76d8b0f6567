"""Where a Variable's value is kept, and in what form."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, ClassVar

import jax
import numpy as np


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

    def for_seeds(self) -> Placement:
        """The placement of a random generator's state, which replica 0 moves on for all."""
        return self

    def to_stored(self, value: jax.Array) -> jax.Array:
        return value

    def to_value(self, stored: jax.Array) -> jax.Array:
        return stored

    def put(self, stored: jax.Array) -> jax.Array:
        if self.sharding is None or (stored.committed and _alike(stored, self.sharding)):
            return stored
        return jax.device_put(stored, self.sharding)

    def __reduce__(self) -> tuple[object, ...]:
        """Devices do not pickle, so a mesh is stored as their ids."""
        mesh, others = self.sharding.mesh, {k: x for k, x in vars(self).items() if k != "sharding"}
        types = [axis_type.name for axis_type in mesh.axis_types]
        layout = mesh.device_ids.tolist(), mesh.axis_names, types, tuple(self.sharding.spec)
        return _unpickle, (type(self), others, *layout)

    def __deepcopy__(self, memo: object) -> Placement:
        return self


def _unpickle(
    kind: type[Placement], others: dict[str, Any], ids: Any, names: Any, types: Any, spec: Any
) -> Placement:
    """Where the devices are other ones, replicas use all that there are, and a table is whole."""
    by_id = {device.id: device for device in jax.devices()}
    if by_id.keys() >= set(np.ravel(ids)):
        devices = np.vectorize(by_id.get, [object])(ids)
    elif kind is Placement:
        return ANYWHERE
    else:
        devices = np.array(jax.devices())
    mesh = jax.sharding.Mesh(devices, names, tuple(jax.sharding.AxisType[name] for name in types))
    return kind(jax.sharding.NamedSharding(mesh, jax.P(*spec)), **others)


def _alike(array: jax.Array, sharding: jax.sharding.Sharding) -> bool:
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
