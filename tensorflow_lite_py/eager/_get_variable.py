"""Makes or finds a Variable by name."""

from collections.abc import Iterable, Sequence
from typing import Any

from jax.typing import DTypeLike

from ._creation import CachingDevice, Getter, Request, Reuse, find_or_make
from ._scopes import current_scope
from ._store import Regularizer, current_store
from .variables._variable import Variable


def get_variable(
    name: str,
    shape: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    initializer: Any = None,
    regularizer: Regularizer | None = None,
    trainable: bool = True,
    *,
    reuse: Reuse | None = None,
    collections: Iterable[str] = (),
    caching_device: CachingDevice = None,
    getter: Getter | None = None,
) -> Variable:
    """The Variable of this name in the current scope and store, made if need be.

    Args:
        name: joined to the scope's name with `/`.
        shape: needed to make a Variable, unless `initializer` is a value.
        dtype: by default that of an array given as `initializer`, or else the scope's, which at
            the root is float32. One that would truncate the initial value raises.
        initializer: one of `jax.nn.initializers`, or a value. By default Glorot uniform for floats,
            and zeros for the rest. Its key follows from the store's seed and the full name.
        regularizer: a function from the value to a loss or `None`; see
            `store.regularization_losses`.
        trainable: whether tapes watch it unasked.
        reuse: by default the scope's, which at the root is `Reuse.REUSE_OR_CREATE_NEW`. Reuse
            checks any shape and dtype that are given.
        collections: names of the store's collections for it to join.
        caching_device: where the value is kept: a device, a sharding, or a function from the full
            name to one. With a sharding, each device computes only its own part of the value.
        getter: runs before the scopes' getters.

    Returns:
        The Variable, or whichever one a getter put in its place.

    >>> with tfl.VariableStore():
    ...     tfl.get_variable("kernel", (3, 2)) is tfl.get_variable("kernel")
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
    inherited = scope.initializer, scope.regularizer
    request = Request(shape, dtype, *inherited, trainable, scope.reuse, collections, caching_device)
    return find_or_make(store, scope.getters, scope.name, request, scope.dtype)
