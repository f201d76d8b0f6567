"""Finds a Variable in a store by its full name, or makes it through a stack of getters."""

import enum
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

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


def find_or_make(
    store: VariableStore,
    getters: Sequence[Getter],
    name: str,
    *,
    dtype: DTypeLike | None = None,
    default_dtype: DTypeLike = jnp.float32,
    shape: Sequence[int] | None = None,
    initializer: Any = None,
    regularizer: Regularizer | None = None,
    trainable: bool = True,
    reuse: Reuse = Reuse.REUSE_OR_CREATE_NEW,
    collections: Iterable[str] = (),
    caching_device: CachingDevice = None,
) -> Variable:
    shape = _as_shape(shape, name)
    dtype = None if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    if (existing := _reused(store, name, reuse, shape, dtype)) is not None:
        return existing
    if dtype is None:
        own = is_array(initializer) or is_variable(initializer)
        dtype = jax.dtypes.canonicalize_dtype(initializer.dtype if own else default_dtype)
    with _store.all_or_nothing(store):
        variable = _through(
            store,
            getters,
            name,
            dtype=dtype,
            shape=shape,
            initializer=initializer,
            regularizer=regularizer,
            trainable=trainable,
            reuse=reuse,
            collections=collection_names(collections, f"collections for {name!r}"),
            caching_device=caching_device,
        )
    _store.adopt(store, name, variable)
    return variable


def _through(
    store: VariableStore, getters: Sequence[Getter], name: str, **options: Any
) -> Variable:
    if not getters:
        return _create(store, name, **options)
    underlying = partial(_through, store, getters[:-1], **options)
    variable = getters[-1](name, **options, underlying_getter=underlying)
    if not is_variable(variable):
        raise TypeError(f"The getter of {name!r} must return a Variable, got {variable!r}.")
    return variable


def _reused(
    store: VariableStore,
    name: str,
    reuse: Reuse,
    shape: tuple[int, ...] | None,
    dtype: DTypeLike | None,
) -> Variable | None:
    variable = _store.find(store, name)
    if variable is None:
        if reuse is Reuse.REUSE_EXISTING_ONLY:
            raise ValueError(
                f"Variable {name!r} does not exist, and reuse is REUSE_EXISTING_ONLY. Check the "
                "name and the scope, or use Reuse.REUSE_OR_CREATE_NEW."
            )
        return None
    if reuse is Reuse.CREATE_NEW_ONLY:
        raise ValueError(
            f"Variable {name!r} already exists, and reuse is CREATE_NEW_ONLY. Choose another name "
            "or scope, or use Reuse.REUSE_OR_CREATE_NEW."
        )
    for what, asked, actual in ("shape", shape, variable.shape), ("dtype", dtype, variable.dtype):
        if asked is not None and asked != actual:
            raise ValueError(
                f"Variable {name!r} has {what} {actual}, so cannot be reused with {what} {asked}."
            )
    return variable


def _create(
    store: VariableStore,
    name: str,
    *,
    dtype: DTypeLike,
    shape: Sequence[int] | None,
    initializer: Any,
    regularizer: Regularizer | None,
    trainable: bool,
    reuse: Reuse,
    collections: Iterable[str],
    caching_device: CachingDevice,
) -> Variable:
    shape, dtype = _as_shape(shape, name), jax.dtypes.canonicalize_dtype(dtype)
    if (existing := _reused(store, name, reuse, shape, dtype)) is not None:
        return existing  # a getter asked for another name
    initializer = _default_initializer if initializer is None else initializer
    if callable(initializer) and shape is None:
        raise ValueError(f"Variable {name!r} does not exist yet, so it needs a shape.")
    sharding = _location(caching_device, name)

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
    variable = Variable(initial_value() if traced else initial_value, trainable, name)
    collections = collection_names(collections, f"collections for {name!r}")
    _store.add(store, name, variable, collections, regularizer)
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
