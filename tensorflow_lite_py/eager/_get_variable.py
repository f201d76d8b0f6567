"""Makes or finds a Variable by name."""

import math
import operator
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from .._arrays import as_values, concrete, is_array
from . import _store
from ._scopes import CachingDevice, Getter, Location, Reuse, current_scope
from ._store import Regularizer, VariableStore, collection_names, current_store
from .variables._variable import Variable, is_variable


def get_variable(
    name: str,
    *,
    dtype: DTypeLike | None = None,
    shape: Sequence[int] | None = None,
    initializer: Any = None,
    regularizer: Regularizer | None = None,
    trainable: bool = True,
    reuse: Reuse | None = None,
    collections: Iterable[str] = (),
    caching_device: CachingDevice = None,
    getter: Getter | None = None,
) -> Variable:
    """The Variable of this name in the current scope and store, made if need be.

    Args:
        name: joined to the scope's name with `/`.
        dtype: float32 by default, or that of an array given as `initializer`.
        shape: needed to make a Variable, unless `initializer` is a value.
        initializer: one of `jax.nn.initializers`, or a value. By default Glorot uniform for floats,
            and zeros for the rest.
        regularizer: a function from the value to a loss; see `store.regularization_losses`.
        trainable: whether tapes watch it unasked.
        reuse: by default the scope's, which at the root is `Reuse.REUSE_OR_CREATE_NEW`.
        collections: names of the store's collections for it to join.
        caching_device: where the value is kept: a device, a sharding, or a function from the full
            name to one. With a sharding, each device computes only its own part of the value.
        getter: runs before the scopes' getters.

    Returns:
        The Variable, or whichever one a getter put in its place.

    >>> with tfl.VariableStore():
    ...     tfl.get_variable("kernel", shape=(3, 2)) is tfl.get_variable("kernel")
    True
    """
    scope = current_scope().child(name, reuse, getter, initializer, regularizer)
    if not name:
        raise ValueError(f"A Variable in the scope {scope.name!r} needs a name, got ''.")
    if (store := current_store()) is None:
        raise RuntimeError(
            f"get_variable({scope.name!r}) needs a store: call it inside `with "
            "tfl.VariableStore() as store:`, or inside `with store:` for one that exists."
        )
    shape = _as_shape(shape, scope.name)
    dtype = None if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    if (existing := _reused(store, scope.name, scope.reuse, shape, dtype)) is not None:
        return existing
    if dtype is None:
        own = is_array(scope.initializer) or is_variable(scope.initializer)
        dtype = jax.dtypes.canonicalize_dtype(scope.initializer.dtype if own else jnp.float32)
    with _store.all_or_nothing(store):
        variable = _through(
            store,
            scope.getters,
            scope.name,
            dtype=dtype,
            shape=shape,
            initializer=scope.initializer,
            regularizer=scope.regularizer,
            trainable=trainable,
            reuse=scope.reuse,
            collections=collection_names(collections, f"collections for {scope.name!r}"),
            caching_device=caching_device,
        )
    _store.adopt(store, scope.name, variable)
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
        value = _converted(value, dtype, name)
        if shape is not None and value.shape != shape:
            raise ValueError(
                f"Variable {name!r} has shape {shape}, but its initializer gave {value.shape}."
            )
        return value

    def initial_value() -> jax.Array:
        if not callable(initializer):
            return jax.device_put(checked(initializer), sharding)
        draw = lambda key: checked(initializer(key, shape, dtype))  # noqa: E731
        if isinstance(sharding, jax.sharding.Sharding):
            return jax.jit(draw, out_shardings=sharding)(_store.key_for(store, name))
        return jax.device_put(draw(_store.key_for(store, name)), sharding)

    traced = isinstance(initializer, jax.core.Tracer)
    variable = Variable(initial_value() if traced else initial_value, trainable, name)
    collections = collection_names(collections, f"collections for {name!r}")
    _store.add(store, name, variable, collections, regularizer)
    return variable


def _converted(value: ArrayLike, dtype: DTypeLike, name: str) -> jax.Array:
    """Floats may be rounded to a float. Nothing else may be lost."""
    value = as_values(value)
    from_floats = jnp.issubdtype(dtype, jnp.floating) and not jnp.iscomplexobj(value)
    if from_floats or jnp.issubdtype(dtype, jnp.complexfloating):
        return jnp.asarray(value, dtype)
    if getattr(value, "dtype", None) == dtype:
        return jnp.asarray(value)
    if (host := concrete(value)) is None:
        exact = np.can_cast(jnp.asarray(value).dtype, dtype, "same_kind")
    else:
        with np.errstate(invalid="ignore"):
            value = host.real.astype(dtype)
        exact = bool((value == host).all())
    if not exact:
        raise TypeError(
            f"Variable {name!r} is {dtype}, which cannot hold what its initializer gave. Round "
            "and cast the initializer, or change dtype."
        )
    return jnp.asarray(value, dtype)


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
    if where is None or isinstance(where, jax.Device | jax.sharding.Sharding):
        return where
    raise TypeError(
        f"caching_device for {name!r} must be a jax.Device, a sharding, or a function that "
        f"returns one; got {where!r}."
    )
