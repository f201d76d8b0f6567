"""Finds a Variable in a store by its full name, or makes it through a stack of getters."""

import enum
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Device
from jax.sharding import Sharding
from jax.typing import ArrayLike, DTypeLike

from .._arrays import is_array
from . import _store
from ._store import Regularizer, VariableStore, collection_names
from .variables._cell import label_for
from .variables._values import converted
from .variables._variable import Variable, is_variable

Getter = Callable[..., Variable]
Location: TypeAlias = Device | Sharding | None
CachingDevice: TypeAlias = Location | Callable[[str], Location]


class Reuse(enum.Enum):
    """Whether `get_variable` may make a Variable, return one that exists, or do either.

    Its members are `CREATE_NEW_ONLY`, `REUSE_EXISTING_ONLY` and `REUSE_OR_CREATE_NEW`.
    """

    CREATE_NEW_ONLY = "create_new_only"
    REUSE_EXISTING_ONLY = "reuse_existing_only"
    REUSE_OR_CREATE_NEW = "reuse_or_create_new"


class Request(NamedTuple):
    """The arguments of `get_variable` that a getter is given, besides the name."""

    shape: Any = None
    dtype: Any = None
    initializer: Any = None
    regularizer: Regularizer | None = None
    trainable: bool = True
    reuse: Reuse = Reuse.REUSE_OR_CREATE_NEW
    collections: Iterable[str] = ()
    caching_device: CachingDevice = None

    def checked(self, name: str) -> Self:
        return self._replace(
            shape=_as_shape(self.shape, name),
            dtype=jax.dtypes.canonicalize_dtype(self.dtype),
            collections=collection_names(self.collections, f"collections for {name!r}"),
        )


def find_or_make(
    store: VariableStore, getters: Sequence[Getter], name: str, request: Request, dtype: DTypeLike
) -> Variable:
    """`dtype` serves if neither the request nor its initializer has one."""
    if (existing := _reused(store, name, request)) is not None:
        return existing
    if request.dtype is None:
        own = request.initializer
        request = request._replace(dtype=own.dtype if is_array(own) or is_variable(own) else dtype)
    with _store.all_or_nothing(store):
        variable = _through(store, getters, name, **request.checked(name)._asdict())
    _store.adopt(store, name, variable)
    return variable


def _through(
    store: VariableStore, getters: Sequence[Getter], name: str, **options: Any
) -> Variable:
    if not getters:
        return _create(store, name, Request(**options).checked(name))
    underlying = partial(_through, store, getters[:-1], **options)
    variable = getters[-1](name, **options, underlying_getter=underlying)
    if not is_variable(variable):
        raise TypeError(f"The getter of {name!r} must return a Variable, got {variable!r}.")
    return variable


def _reused(store: VariableStore, name: str, request: Request) -> Variable | None:
    variable = _store.find(store, name)
    if variable is None:
        if request.reuse is Reuse.REUSE_EXISTING_ONLY:
            raise ValueError(
                f"Variable {name!r} does not exist, and reuse is REUSE_EXISTING_ONLY. Check the "
                "name and the scope, or use Reuse.REUSE_OR_CREATE_NEW."
            )
        return None
    if request.reuse is Reuse.CREATE_NEW_ONLY:
        raise ValueError(
            f"Variable {name!r} already exists, and reuse is CREATE_NEW_ONLY. Choose another name "
            "or scope, or use Reuse.REUSE_OR_CREATE_NEW."
        )
    shape = _as_shape(request.shape, name)
    dtype = None if request.dtype is None else jax.dtypes.canonicalize_dtype(request.dtype)
    for what, asked, actual in ("shape", shape, variable.shape), ("dtype", dtype, variable.dtype):
        if asked is not None and asked != actual:
            raise ValueError(
                f"Variable {name!r} has {what} {actual}, so cannot be reused with {what} {asked}."
            )
    return variable


def _create(store: VariableStore, name: str, request: Request) -> Variable:
    if (existing := _reused(store, name, request)) is not None:
        return existing  # a getter asked for another name
    shape, dtype = request.shape, request.dtype
    initializer = _default_initializer if request.initializer is None else request.initializer
    if callable(initializer) and shape is None:
        raise ValueError(f"Variable {name!r} does not exist yet, so it needs a shape.")
    sharding = _location(request.caching_device, name)

    def checked(value: ArrayLike) -> jax.Array:
        value = converted(value, dtype, label_for(name))
        if shape is not None and value.shape != shape:
            raise ValueError(
                f"Variable {name!r} has shape {shape}, but its initializer gave {value.shape}."
            )
        return value

    def initial_value() -> jax.Array:
        if not callable(initializer):
            return jax.device_put(checked(initializer), sharding)
        draw = lambda key: checked(initializer(key, shape, dtype))  # noqa: E731
        if isinstance(sharding, Sharding):
            return jax.jit(draw, out_shardings=sharding)(_store.key_for(store, name))
        return jax.device_put(draw(_store.key_for(store, name)), sharding)

    traced = isinstance(initializer, jax.core.Tracer)
    variable = Variable(initial_value() if traced else initial_value, request.trainable, name)
    _store.add(store, name, variable, request.collections, request.regularizer)
    return variable


def _default_initializer(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    if not jnp.issubdtype(dtype, jnp.floating) or 0 in shape:
        return jnp.zeros(shape, dtype)
    if len(shape) >= 2:
        return jax.nn.initializers.glorot_uniform()(key, shape, dtype)
    limit = math.sqrt(3 / math.prod(shape))  # both fans are the length, as in TensorFlow
    return jax.random.uniform(key, shape, dtype, -limit, limit)


def _as_shape(shape: Any, name: str) -> tuple[int, ...] | None:
    if shape is None:
        return None
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise TypeError(f"The shape of {name!r} must be integers, got {shape!r}.") from None
    if min(sizes, default=0) < 0:
        raise ValueError(f"The shape of {name!r} must hold no negative size, got {sizes}.")
    return sizes


def _location(caching_device: CachingDevice, name: str) -> Location:
    where = caching_device(name) if callable(caching_device) else caching_device
    if where is None or isinstance(where, Device | Sharding):
        return where
    raise TypeError(
        f"caching_device for {name!r} must be a jax.Device, a sharding, or a function that "
        f"returns one; got {where!r}."
    )
