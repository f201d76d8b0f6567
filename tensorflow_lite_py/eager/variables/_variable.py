"""A mutable array."""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from ... import _callers
from ..._arrays import as_values, check_fits
from ...sparse._indexed_slices import IndexedSlices, is_sparse
from ...sparse._lookup import embedding_lookup
from ...sparse._quantized import borrowed
from . import _access, _scatter
from ._access import writing, writing_one
from ._cell import Cell, label_for
from ._frame import current_frame, eagerly
from ._operators import ActsAsArray
from ._placement import ANYWHERE, Placement, default_placement, placing
from ._values import checked, initial_array

Constraint = Callable[[jax.Array], jax.Array]
_rows = jax.jit(operator.getitem, inline=True)  # eager indexing dispatches six ops


class Variable(ActsAsArray):
    """An array of a fixed shape and dtype that can be assigned to. Tapes watch trainable ones.

    It has an array's operators and attributes, such as `shape`, `dtype` and `T`.

    Every write returns the Variable. It needs the Variable's own dtype, and converts only Python
    numbers. The `scatter` methods work in place, at a cost that follows the number of rows.

    Args:
        initial_value: an array, which is copied, or a function of no arguments that returns one.
        trainable: whether tapes watch it unasked. Only floats can be trainable.
        name: used in errors, and by optimizers to name their state.
        dtype: by default that of `initial_value`. One that would truncate it raises.
        constraint: a function from the value to an allowed one, which `Optimizer` applies after
            each step. It gets the whole array, so such a step costs all its rows.

    >>> v = tfl.Variable([1.0, 2.0])
    >>> before = v.value
    >>> v.assign_add(2 * v).tolist(), before.tolist()
    ([3.0, 6.0], [1.0, 2.0])
    """

    def __init__(
        self,
        initial_value: Any,
        trainable: bool = True,
        name: str | None = None,
        *,
        dtype: DTypeLike | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        if not (constraint is None or callable(constraint)):
            raise TypeError(f"constraint must be a function of the value, got {constraint!r}.")
        if not (name is None or isinstance(name, str)):
            raise TypeError(f"name must be a string or None, got {name!r}.")
        frame = current_frame()
        if frame is not None and not frame.may_create:
            raise ValueError(
                f"A tfl.function may make Variables only on its first call, but it made "
                f"{name or 'one'} again. Make it outside, or only if it does not exist yet."
            )
        value = initial_array(initial_value, dtype, label_for(name))
        self.shape, self.dtype, self.constraint = value.shape, value.dtype, constraint
        self._cell = Cell(self, name, value, bool(trainable))
        _access.place(self._cell, default_placement(), value)
        if frame is not None:
            frame.has_created = True

    @property
    def name(self) -> str | None:
        """The name that it was made with."""
        return self._cell.name

    @property
    def trainable(self) -> bool:
        """Whether tapes watch it unasked."""
        return self._cell.trainable

    @property
    def value(self) -> jax.Array:
        """The current value. Later updates do not change it."""
        return _access.read(self._cell)

    def read_value(self) -> jax.Array:
        """The same as `value`."""
        return self.value

    def sparse_read(self, indices: ArrayLike) -> jax.Array:
        """The rows at `indices`, as `embedding_lookup` reads them. Their gradient is sparse."""
        return embedding_lookup(self, indices)  # type: ignore[arg-type]

    def assign(self, value: Any) -> Variable:
        """Replaces the value with one of the same shape and dtype."""
        with writing_one(self._cell, checked(self._cell, value, "value")) as agreed:
            _access.store(self._cell, agreed, shared=True)
        return self

    def assign_add(self, delta: Any) -> Variable:
        """Adds an array of the same shape and dtype, or an `IndexedSlices`."""
        return self.scatter_add(delta) if is_sparse(delta) else self._combine(operator.add, delta)

    def assign_sub(self, delta: Any) -> Variable:
        """Subtracts an array of the same shape and dtype, or an `IndexedSlices`."""
        return self.scatter_sub(delta) if is_sparse(delta) else self._combine(operator.sub, delta)

    def scatter_add(self, sparse_delta: IndexedSlices) -> Variable:
        """Adds to rows. Duplicates add up."""
        _scatter.add(self._cell, sparse_delta)
        return self

    def scatter_sub(self, sparse_delta: IndexedSlices) -> Variable:
        """Subtracts from rows. Duplicates add up."""
        _scatter.add(self._cell, sparse_delta, subtract=True)
        return self

    def scatter_update(self, sparse_delta: IndexedSlices) -> Variable:
        """Replaces rows. Of duplicates, the last one wins.

        >>> v = tfl.Variable([1, 2, 3])
        >>> v.scatter_update(tfl.IndexedSlices([7, 8, 9], [0, 2, 0], v.shape)).tolist()
        [9, 2, 8]
        """
        _scatter.combine(self._cell, sparse_delta, _scatter.last)
        return self

    def scatter_min(self, sparse_delta: IndexedSlices) -> Variable:
        """Keeps, element by element, the least of each row and those given for it."""
        _scatter.combine(self._cell, sparse_delta, _scatter.least)
        return self

    def scatter_max(self, sparse_delta: IndexedSlices) -> Variable:
        """Keeps, element by element, the greatest of each row and those given for it."""
        _scatter.combine(self._cell, sparse_delta, _scatter.greatest)
        return self

    def scatter_mul(self, sparse_delta: IndexedSlices) -> Variable:
        """Multiplies rows, by each duplicate in turn."""
        _scatter.combine(self._cell, sparse_delta, _scatter.product)
        return self

    def scatter_div(self, sparse_delta: IndexedSlices) -> Variable:
        """Divides rows, by each duplicate in turn. Integers round towards zero."""
        _scatter.combine(self._cell, sparse_delta, _scatter.quotient)
        return self

    def scatter_nd_update(self, indices: ArrayLike, updates: ArrayLike) -> Variable:
        """Replaces elements or slices. Of duplicates, the last one wins.

        Args:
            indices: `[..., depth]`, places along the first `depth` axes. One that is out of range
                raises, or is skipped if it is traced.
            updates: `[..., *shape[depth:]]`, a value for each place.

        >>> tfl.Variable([[1, 2], [3, 4]]).scatter_nd_update([[1, 0]], [9]).tolist()
        [[1, 2], [9, 4]]
        """
        _scatter.update_nd(self._cell, indices, updates)
        return self

    def __getitem__(self, index: Any) -> jax.Array:
        index = jax.tree.map(_checked_index, index)  # reads any Variables before taking the lock
        with _borrowed(self) as array:
            is_ids = isinstance(index, jax.Array) and index.ndim and index.dtype == np.int32
            result = _rows(array, index) if is_ids and current_frame() is None else array[index]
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
        cell = self._cell
        state = None if self.constraint is None else {"constraint": self.constraint}
        if not isinstance(cell.placement.sharding, jax.sharding.NamedSharding):
            return Variable, (self.value, self.trainable, self.name), state
        return self._unpickle, (self.value, cell.may_train, self.name, cell.placement), state

    @classmethod
    def _unpickle(
        cls, value: jax.Array, trainable: bool, name: str | None, placement: Placement
    ) -> Variable:
        if placement.stores_value and placement.sharding is not None:
            value = jax.device_put(value, placement.sharding)
        with placing(ANYWHERE):
            variable = Variable(value, trainable, name)
        _access.move(variable._cell, placement)
        return variable

    def __copy__(self) -> Variable:
        twin = object.__new__(Variable)
        with writing([self._cell]), eagerly():
            vars(twin).update(vars(self), _cell=self._cell.copy(twin))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Variable:
        twin = memo[id(self)] = self.__copy__()
        twin.constraint = copy.deepcopy(self.constraint, memo)  # it may be the model's method
        return twin

    def _combine(self, function: Callable[..., jax.Array], delta: ArrayLike) -> Variable:
        with writing_one(self._cell, checked(self._cell, delta, "delta")) as agreed:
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
    values = [checked(cell, x, "The value") for cell, x in zip(cells, values, strict=True)]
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


def _checked_index(part: object) -> object:
    if isinstance(part, slice):
        return slice(*as_values((part.start, part.stop, part.step)))
    check_fits(np.int64(part) if type(part) is int else part, "The index")
    return part
