"""Scopes, reuse modes and getters: how `get_variable` is configured."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import enum
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeAlias

from jax import Device
from jax.sharding import Sharding
from jax.typing import DTypeLike

from ._names import joined
from ._store import Regularizer
from .variables._variable import Variable

Getter = Callable[..., Variable]
Location: TypeAlias = Device | Sharding | None
CachingDevice: TypeAlias = Location | Callable[[str], Location]


class Reuse(enum.Enum):
    """Whether `get_variable` may make a Variable, return one that exists, or do either."""

    CREATE_NEW_ONLY = "create_new_only"
    REUSE_EXISTING_ONLY = "reuse_existing_only"
    REUSE_OR_CREATE_NEW = "reuse_or_create_new"


class VariableGetter(abc.ABC):
    """Takes part in making a Variable. A plain function with this signature serves too.

    Getters stack, the innermost first, and run only when a Variable is made. Each gets the full
    name and the resolved arguments, and usually hands them, changed, to `underlying_getter`.

    >>> def frozen(name, *, underlying_getter, **options):
    ...     return underlying_getter(name, **options | {"trainable": False})
    >>> with tfl.VariableStore(), tfl.variable_scope("encoder", getter=frozen):
    ...     tfl.get_variable("kernel", shape=(2, 2)).trainable
    False
    """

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
    ) -> Variable: ...


@dataclasses.dataclass(frozen=True)
class Scope:
    name: str = ""
    reuse: Reuse = Reuse.REUSE_OR_CREATE_NEW
    getters: tuple[Getter, ...] = ()  # outermost first
    initializer: Any = None
    regularizer: Regularizer | None = None

    def child(
        self,
        name: str,
        reuse: Reuse | None,
        getter: Getter | None,
        initializer: Any,
        regularizer: Regularizer | None,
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
        )


_ROOT = Scope()
_CURRENT = ContextVar("scope", default=_ROOT)


def current_scope() -> Scope:
    return _CURRENT.get()


@contextlib.contextmanager
def variable_scope(
    name: str,
    *,
    reuse: Reuse | None = None,
    getter: Getter | None = None,
    initializer: Any = None,
    regularizer: Regularizer | None = None,
) -> Iterator[None]:
    """Prefixes names in the block with `name/`, and sets the defaults of `get_variable`.

    Args:
        name: joined to the enclosing scope's.
        reuse, initializer, regularizer: as in `get_variable`. `None` inherits.
        getter: stacks on those of the enclosing scopes.

    >>> with tfl.VariableStore(), tfl.variable_scope("layer"):
    ...     tfl.get_variable("bias", shape=()).name
    'layer/bias'
    """
    token = _CURRENT.set(current_scope().child(name, reuse, getter, initializer, regularizer))
    try:
        yield
    finally:
        _CURRENT.reset(token)
