"""Scopes, reuse modes and getters: how `get_variable` is configured."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ._creation import CachingDevice, Getter, Request, Reuse, find_or_make
from ._names import joined
from ._store import Regularizer, VariableStore, current_store
from .variables._variable import Variable


class VariableGetter(abc.ABC):
    """Takes part in making a Variable. A plain function with this signature serves too.

    Getters stack, the innermost first, and run only when a Variable is made. Each gets the full
    name and the resolved arguments, and usually hands them, changed, to `underlying_getter`.

    Called directly, with no `underlying_getter`, an instance makes the Variable itself. It takes
    the name as given, ignores the scopes, and joins the open store if there is one.

    >>> def frozen(name, *, underlying_getter, **options):
    ...     return underlying_getter(name, **options | {"trainable": False})
    >>> with tfl.VariableStore(), tfl.variable_scope("encoder", getter=frozen):
    ...     tfl.get_variable("kernel", shape=(2, 2)).trainable
    False
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if _needs_underlying_getter(vars(cls).get("__call__")):
            cls.__call__ = _standing_alone(cls.__call__)  # type: ignore[method-assign]

    @abc.abstractmethod
    def __call__(
        self,
        name: str,
        *,
        dtype: DTypeLike,
        shape: tuple[int, ...] | None,
        initializer: Any,
        regularizer: Regularizer | None,
        trainable: bool,
        reuse: Reuse,
        collections: tuple[str, ...],
        caching_device: CachingDevice,
        underlying_getter: Getter,
    ) -> Variable:
        """Gives the Variable. `underlying_getter` defaults each argument to the one given here."""


def _needs_underlying_getter(call: object) -> bool:
    if not inspect.isfunction(call):
        return False
    parameter = inspect.signature(call).parameters.get("underlying_getter")
    return parameter is not None and parameter.default is parameter.empty


def _standing_alone(call: Getter) -> Getter:
    @functools.wraps(call)
    def wrapper(self: VariableGetter, name: str, *args: Any, **options: Any) -> Variable:
        if args or options.get("underlying_getter") is not None:
            return call(self, name, *args, **options)
        options.pop("underlying_getter", None)
        if not name:
            raise ValueError(f"A Variable needs a name, got {name!r}.")
        scope = _ROOT.child(name, options.pop("reuse", None), functools.partial(call, self))
        store, request = current_store() or VariableStore(), Request(reuse=scope.reuse, **options)
        return find_or_make(store, scope.getters, name, request, scope.dtype)

    return wrapper


@dataclasses.dataclass(frozen=True)
class Scope:
    name: str = ""
    reuse: Reuse = Reuse.REUSE_OR_CREATE_NEW
    getters: tuple[Getter, ...] = ()  # outermost first
    initializer: Any = None
    regularizer: Regularizer | None = None
    dtype: DTypeLike = jnp.float32

    def child(
        self,
        name: str,
        reuse: Reuse | None,
        getter: Getter | None = None,
        initializer: Any = None,
        regularizer: Regularizer | None = None,
        dtype: DTypeLike | None = None,
    ) -> Scope:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {name!r}.")
        name = joined(self.name, name)
        if not (reuse is None or isinstance(reuse, Reuse)):
            raise TypeError(
                f"reuse for {name!r} must be a tfl.Reuse or None, got {reuse!r}. TensorFlow's "
                "reuse=True is Reuse.REUSE_EXISTING_ONLY."
            )
        for argument, value in ("getter", getter), ("regularizer", regularizer):
            if not (value is None or callable(value)):
                raise TypeError(f"{argument} for {name!r} must be callable, got {value!r}.")
        return Scope(
            name,
            self.reuse if reuse is None else reuse,
            self.getters if getter is None else (*self.getters, getter),
            self.initializer if initializer is None else initializer,
            self.regularizer if regularizer is None else regularizer,
            self.dtype if dtype is None else jax.dtypes.canonicalize_dtype(dtype),
        )


_ROOT = Scope()
_CURRENT = ContextVar("scope", default=_ROOT)
current_scope = _CURRENT.get


@contextlib.contextmanager
def variable_scope(
    name: str,
    *,
    reuse: Reuse | None = None,
    getter: Getter | None = None,
    initializer: Any = None,
    regularizer: Regularizer | None = None,
    dtype: DTypeLike | None = None,
) -> Iterator[None]:
    """Prefixes names in the block with `name/`, and sets the defaults of `get_variable`.

    Args:
        name: joined to the enclosing scope's.
        reuse, initializer, regularizer: as in `get_variable`. `None` inherits.
        getter: stacks on those of the enclosing scopes.
        dtype: that of a new Variable which is given neither a dtype nor an array to start from.

    >>> with tfl.VariableStore(), tfl.variable_scope("layer"):
    ...     tfl.get_variable("bias", shape=()).name
    'layer/bias'
    """
    scope = current_scope().child(name, reuse, getter, initializer, regularizer, dtype)
    token = _CURRENT.set(scope)
    try:
        yield
    finally:
        _CURRENT.reset(token)
