"""A mutable array."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..._arrays import as_values, check_fits, is_array
from ...sparse._indexed_slices import IndexedSlices, is_sparse
from ...sparse._lookup import borrowed
from .. import _callers
from . import _access
from ._access import writing, writing_one
from ._cell import Cell
from ._frame import current_frame, eagerly
from ._operators import ActsAsArray
from ._placement import ANYWHERE, Placement, default_placement, placing

_add_in_place = jax.jit(lambda values, rows: [values[0] + rows], donate_argnums=0)


class Variable(ActsAsArray):
    """An array of a fixed shape and dtype that can be assigned to. Tapes watch trainable ones.

    Args:
        initial_value: an array, which is copied, or a function of no arguments that returns one.
        trainable: whether tapes watch it unasked. Only floats can be trainable.
        name: used in errors, and by optimizers to name their state.

    >>> v = tfl.Variable([1.0, 2.0])
    >>> before = v.value
    >>> v.assign_add(2 * v).tolist(), before.tolist()
    ([3.0, 6.0], [1.0, 2.0])
    """

    def __init__(self, initial_value: Any, trainable: bool = True, name: str | None = None) -> None:
        if not (name is None or isinstance(name, str)):
            raise TypeError(f"name must be a string or None, got {name!r}.")
        frame = current_frame()
        if frame is not None and not frame.may_create:
            raise ValueError(
                f"A tfl.function may make Variables only on its first call, but it made "
                f"{name or 'one'} again. Make it outside, or only if it does not exist yet."
            )
        value = _initial_array(initial_value, name)
        self.shape, self.dtype = value.shape, value.dtype
        self._cell = Cell(name, value, bool(trainable))
        _access.place(self._cell, default_placement(), value)
        if frame is not None:
            frame.has_created = True

    @property
    def name(self) -> str | None:
        return self._cell.name

    @property
    def trainable(self) -> bool:
        return self._cell.trainable

    @property
    def value(self) -> jax.Array:
        """The current value. Later updates do not change it."""
        return _access.read(self._cell)

    def assign(self, value: Any) -> Variable:
        """Replaces the value with one of the same shape and dtype. Returns the Variable."""
        with writing_one(self._cell, _checked(self._cell, value, "value")) as agreed:
            _access.store(self._cell, agreed, shared=True)
        return self

    def assign_add(self, delta: Any) -> Variable:
        """Adds an array of the same shape and dtype, or an `IndexedSlices`."""
        return self.scatter_add(delta) if is_sparse(delta) else self._combine(operator.add, delta)

    def assign_sub(self, delta: Any) -> Variable:
        """Subtracts an array of the same shape and dtype, or an `IndexedSlices`."""
        return self.scatter_add(-delta) if is_sparse(delta) else self._combine(operator.sub, delta)

    def scatter_add(self, sparse_delta: IndexedSlices) -> Variable:
        """Adds rows in place, at a cost that follows their number. Duplicates add up."""
        if not is_sparse(sparse_delta):
            raise TypeError(
                f"scatter_add takes tfl.IndexedSlices(rows, ids, {self.shape}), got "
                f"{type(sparse_delta).__name__}."
            )
        self._cell.check_type(sparse_delta, "sparse_delta")
        with writing_one(self._cell, sparse_delta) as rows:
            _access.update_in_place([self._cell], _add_in_place, rows)
        return self

    def __getitem__(self, index: Any) -> jax.Array:
        index = jax.tree.map(_checked_index, index)  # reads any Variables before taking the lock
        with _borrowed(self) as array:
            result = array[index]
            if result.size == array.size and current_frame() is None:  # as in v[...]
                self._cell.share()
        return result

    def __rmul__(self, other: ArrayLike) -> jax.Array:
        if _callers.scales_by_learning_rate():
            raise TypeError(
                f"optax would read {self._cell.label} once, and miss later assignments. Pass the "
                "learning rate as a schedule: lambda step: variable.value."
            )
        return operator.mul(other, self.value)

    def __repr__(self) -> str:
        heading = f"{self._cell.label}, {self.dtype}{list(self.shape)}"
        if current_frame() is not None or not self._cell.has_value:
            return f"<{heading}>"
        with eagerly(), _borrowed(self) as array:
            return f"<{heading}: {array}>"

    def __reduce__(self) -> tuple[object, ...]:
        if not isinstance(self._cell.placement.sharding, jax.sharding.NamedSharding):
            return Variable, (self.value, self.trainable, self.name)
        return _unpickle, (self.value, self._cell.may_train, self.name, self._cell.placement)

    def __copy__(self) -> Variable:
        twin = object.__new__(Variable)
        with writing([self._cell]), eagerly():
            vars(twin).update(vars(self), _cell=self._cell.copy())
        return twin

    def __deepcopy__(self, memo: object) -> Variable:
        return self.__copy__()

    def _combine(self, function: Callable[..., jax.Array], delta: ArrayLike) -> Variable:
        with writing_one(self._cell, _checked(self._cell, delta, "delta")) as agreed:
            _access.store(self._cell, function(_access.load(self._cell), agreed))
        return self


def is_variable(leaf: object) -> TypeGuard[Variable]:
    return isinstance(leaf, Variable)


def cell_of(variable: Variable) -> Cell:
    return variable._cell


def cells_of(variables: Iterable[Variable]) -> list[Cell]:
    return [variable._cell for variable in variables]


def assign_all(variables: Sequence[Variable], values: Sequence[ArrayLike]) -> None:
    """Checks every value before it assigns any."""
    cells = cells_of(variables)
    values = [_checked(cell, x, "The value") for cell, x in zip(cells, values, strict=True)]
    with writing(cells, values):
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


@borrowed.register(Variable)
@contextlib.contextmanager
def _borrowed(variable: Variable) -> Iterator[jax.Array]:
    with variable._cell.lock:
        yield _access.peek(variable._cell)


def _flatten(variable: Variable) -> tuple[list[Any], None]:
    # A read that nobody wants would still make the next update copy the array.
    return [0 if _callers.wants_only_structure() else variable.value], None


# To JAX a Variable is its value: `jit`, `grad` and `jax.tree.map` read it, and give back arrays.
jax.tree_util.register_pytree_node(Variable, _flatten, lambda _, read: read[0])


def _unpickle(
    value: jax.Array, trainable: bool, name: str | None, placement: Placement
) -> Variable:
    if placement.stores_value and placement.sharding is not None:
        value = jax.device_put(value, placement.sharding)
    with placing(ANYWHERE):
        variable = Variable(value, trainable, name)
    _access.move(variable._cell, placement)
    return variable


def _checked(cell: Cell, value: Any, name: str) -> jax.Array:
    """`value` as an array of the cell's type. Only Python numbers are converted."""
    value = value.value if is_variable(value) else value
    if is_sparse(value):
        raise TypeError(f"{name} is an IndexedSlices. Use scatter_add, or call .to_dense().")
    array = value if isinstance(value, jax.Array) else _from_host(value, name)
    untyped = not is_array(value) or jax.typeof(array).weak_type
    if untyped and _kind(array.dtype) <= _kind(cell.dtype):
        array = jnp.asarray(value, cell.dtype)
    cell.check_type(array, name)
    return array


def _checked_index(part: object) -> object:
    if isinstance(part, slice):
        return slice(*as_values((part.start, part.stop, part.step)))
    check_fits(np.int64(part) if type(part) is int else part, "The index")
    return part


def _initial_array(initial_value: Any, name: str | None) -> jax.Array:
    if callable(initial_value):
        with eagerly():
            initial_value = initial_value()
    leaves, structure = jax.tree.flatten(initial_value)
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    with contextlib.nullcontext() if traced else eagerly():
        value = jax.tree.unflatten(structure, leaves)
        if not isinstance(value, jax.Array):
            value = _from_host(value, f"The initial value of {name or 'a Variable'}")
        elif not traced:
            value = jnp.copy(value)
        return jnp.asarray(value, value.dtype)  # not weakly typed, so its dtype never drifts


def _from_host(value: object, name: str) -> jax.Array:
    """A copy, because JAX may share a NumPy array's memory."""
    for leaf in jax.tree.leaves(value):
        check_fits(leaf, name)
    try:
        return jnp.array(value.copy() if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array or numbers, got {value!r}.") from error


def _kind(dtype: np.dtype) -> int:
    kinds = jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating, jnp.generic
    return next(rank for rank, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind))
