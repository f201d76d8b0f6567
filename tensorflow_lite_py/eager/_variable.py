"""A mutable array.

A Variable holds an ordinary array, and knows whether anyone else may hold it too. A whole read
hands the array out for free. An update donates it, so works in place; if it was handed out, the
update first makes the one copy that keeps the earlier read valid. Row reads only borrow it.
"""

from __future__ import annotations

import contextlib
import copy
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tensorflow_lite_py._arrays import check_fits, is_array
from tensorflow_lite_py._jaxprs import labelled
from tensorflow_lite_py.eager import _tracing
from tensorflow_lite_py.eager._array_like import ArrayLike
from tensorflow_lite_py.eager._frame import Frame, current_frame, eagerly
from tensorflow_lite_py.eager._holding import locked, may_donate
from tensorflow_lite_py.eager._placement import ANYWHERE, Placement, default_placement, placing
from tensorflow_lite_py.sparse import _lookup
from tensorflow_lite_py.sparse._indexed_slices import IndexedSlices, is_sparse

READ = "read"  # labels the equation by which a compiled function reads a Variable

_IN_CALLBACK = (
    "A host callback uses {}, which the tfl.function that called it holds. Pass the value to the "
    "callback as an argument."
)

_copy = jax.jit(jnp.copy)
_add_in_place = jax.jit(lambda values, rows: [values[0] + rows], donate_argnums=0)


class Variable(ArrayLike):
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
        self._name, self._lock = name, threading.RLock()
        self._array: jax.Array | None = None
        self._shared = False
        self._pins: set[object] = set()
        self._awaits_callback = False  # a compiled call that holds the lock runs host callbacks
        frame = current_frame()
        if frame is not None and not frame.may_create:
            raise ValueError(
                f"A tfl.function may make Variables only on its first call, but it made "
                f"{name or 'one'} again. Make it outside, or only if it does not exist yet."
            )
        value = _initial_array(initial_value, name)
        self.shape, self.dtype = value.shape, value.dtype
        self._trainable = bool(trainable) and is_differentiable(value)
        if isinstance(value, jax.core.Tracer):
            self._type = jax.typeof(value)
            with writing([self], value):
                assert frame is not None  # or `writing` would have refused the tracer
                self._placement = default_placement().for_initial(value, self._label)
                frame.initialise(self, value)
                self._stored_type = jax.typeof(frame.written[self])
        else:
            self._place(default_placement(), value)
        if frame is not None:
            frame.created.append(self)

    @property
    def name(self) -> str | None:
        return self._name

    @property
    def trainable(self) -> bool:
        return self._trainable and self._placement.stores_value

    @property
    def value(self) -> jax.Array:
        """The current value. Later updates do not change it."""
        return self._read()

    def assign(self, value: Any) -> Variable:
        """Replaces the value with one of the same shape and dtype. Returns the Variable."""
        value = self._checked(value, "value")
        with writing([self], value) as frame:
            self._store(frame.agreed(self, value) if frame else value, frame, shared=True)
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
        self._check_type(sparse_delta, "sparse_delta")
        with writing([self], sparse_delta) as frame:
            rows = frame.agreed(self, sparse_delta) if frame else sparse_delta
            update_in_place([self], frame, _add_in_place, rows)
        return self

    def __getitem__(self, index: Any) -> jax.Array:
        index = jax.tree.map(_checked_index, index)  # reads any Variables before taking the lock
        with self._borrowed() as array:
            result = array[index]
            self._shared |= result.size == array.size and current_frame() is None  # as in v[...]
        return result

    def __rmul__(self, other: Any) -> jax.Array:
        if sys._getframe(1).f_code is optax.scale_by_learning_rate.__code__:
            raise TypeError(
                f"optax would read {self._label} once, and miss later assignments. Pass the "
                "learning rate as a schedule: lambda step: variable.value."
            )
        return other * self.value

    def __repr__(self) -> str:
        heading = f"{self._label}, {self.dtype}{list(self.shape)}"
        if current_frame() is not None or not self._has_value:
            return f"<{heading}>"
        with eagerly(), self._borrowed() as array:
            return f"<{heading}: {array}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if not isinstance(self._placement.sharding, jax.sharding.NamedSharding):
            return Variable, (self.value, self.trainable, self.name)
        return _unpickle, (self.value, self._trainable, self.name, self._placement)

    def __copy__(self) -> Variable:
        twin = object.__new__(Variable)
        with writing([self]), eagerly():
            vars(twin).update(
                vars(self), _lock=threading.RLock(), _pins=set(), _awaits_callback=False
            )
            twin._commit(_copy(self._stored()))
        return twin

    def __deepcopy__(self, memo: Any) -> Variable:
        return copy.copy(self)

    @property
    def _label(self) -> str:
        return f"Variable {self._name!r}" if self._name else "an unnamed Variable"

    @property
    def _has_value(self) -> bool:
        return self._array is not None and not self._array.is_deleted()

    @property
    def _safe_lock(self) -> threading.RLock:
        """The lock, unless this is a host callback that its holder is waiting for."""
        if self._awaits_callback and _is_xlas_thread():
            raise RuntimeError(_IN_CALLBACK.format(self._label))
        return self._lock

    def _place(self, placement: Placement, value: jax.Array) -> None:
        """Takes over `value`, which nothing else holds."""
        with eagerly():
            self._placement = placement.for_initial(value, self._label)
            self._commit(self._placement.to_stored(value))
            self._stored_type = jax.typeof(self._array)
            self._type = jax.typeof(self._placement.to_value(self._stored()))

    def _move(self, placement: Placement) -> None:
        """Gives a Variable that was just made another placement."""
        frame = current_frame()
        if frame is not None and self in frame.initial:
            self._placement = placement.for_initial(value := frame.load(self), self._label)
            frame.initialise(self, value)
            self._stored_type = jax.typeof(frame.written[self])
        else:
            with eagerly():
                self._place(placement, self._load(None))

    def _read(self, *, lend: bool = False, raw: bool = False, for_jaxpr: bool = False) -> jax.Array:
        """The value as a new object, which the surrounding tapes are told of.

        Args:
            lend: the caller holds the lock, and lets go of the result before it releases it.
            raw: give the stored array, even if the value is derived from it.
            for_jaxpr: the result replaces a stand-in, so must have that one's type.
        """
        frame, (tapes, base) = current_frame(), _tracing.surroundings()
        if frame is None and base is _tracing.EAGER:
            with self._safe_lock, _tracing.under(base):
                value = self._stored()
                self._shared |= not lend
                value = value if raw else self._placement.to_value(value)
                value = _tracing.alias(value, base) if is_differentiable(value) else value
        elif frame is not None and base is frame.trace:
            with _tracing.under(base):
                value = frame.stored(self) if raw else frame.load(self)
                if for_jaxpr or any(tape.watches(self) for tape in tapes):
                    value = frame.differentiable(value)
            with labelled(READ):
                value = _tracing.alias(value, base) if is_differentiable(value) else value
        elif base is _tracing.EAGER:
            raise TypeError(f"tfl.function cannot know {self._label} at compile time.")
        else:
            aval = frame.value_type(self) if frame else self._type
            value = _tracing.lifted(_tracing.StandIn(self, aval), base)
        for tape in tapes:
            tape.note_read(self, value)
        return value

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[jax.Array]:
        with self._safe_lock:
            yield self._read(lend=True)

    def _stored(self) -> jax.Array:
        if self._array is None or self._array.is_deleted():
            if self._awaits_callback:  # XLA runs a small program's callbacks on the calling thread
                raise RuntimeError(_IN_CALLBACK.format(self._label))
            raise RuntimeError(
                f"The value of {self._label} is gone: a call that was to set it failed, or its "
                "buffer was donated. Assign to it or restore a checkpoint. With "
                "tfl.function(fn, donate=False), a failed call keeps the old values."
            )
        return self._array

    def _owned(self) -> jax.Array:
        """The stored array, safe to donate."""
        if self._shared or self._pins:
            self._commit(_copy(self._stored()))
        return self._stored()

    def _commit(self, stored: jax.Array, shared: bool = False) -> None:
        self._array, self._shared = self._placement.put(stored), shared

    def _load(self, frame: Frame | None) -> jax.Array:
        return frame.load(self) if frame else self._placement.to_value(self._stored())

    def _store(self, value: jax.Array, frame: Frame | None, shared: bool = False) -> None:
        if frame:
            frame.store(self, value)
        else:
            self._commit(self._placement.to_stored(value), shared)

    def _combine(self, function: Callable[[Any, Any], jax.Array], delta: Any) -> Variable:
        delta = self._checked(delta, "delta")
        with writing([self], delta) as frame:
            delta = frame.agreed(self, delta) if frame else delta
            self._store(function(self._load(frame), delta), frame)
        return self

    def _checked(self, value: Any, name: str) -> jax.Array:
        """`value` as an array of this Variable's type. Only Python numbers are converted."""
        value = value.value if isinstance(value, Variable) else value
        if is_sparse(value):
            raise TypeError(f"{name} is an IndexedSlices. Use scatter_add, or call .to_dense().")
        array = value if isinstance(value, jax.Array) else _from_host(value, name)
        untyped = not is_array(value) or jax.typeof(array).weak_type
        if untyped and _kind(array.dtype) <= _kind(self.dtype):
            array = jnp.asarray(value, self.dtype)
        self._check_type(array, name)
        return array

    def _check_type(self, value: Any, name: str) -> None:
        if value.shape != self.shape:
            raise ValueError(
                f"{name} has shape {value.shape}, but {self._label} has shape {self.shape}. "
                "Reshape or broadcast it."
            )
        if value.dtype != self.dtype:
            raise TypeError(
                f"{name} is {value.dtype}, but {self._label} is {self.dtype}. Cast it with .astype."
            )


def _flatten(variable: Variable) -> tuple[tuple[Any], None]:
    # `jax.tree.structure` drops the leaves, and a read would make the next update copy the array.
    is_dropped = sys._getframe(1).f_code is jax.tree_util.tree_structure.__code__
    return (0 if is_dropped else variable.value,), None


def _unpickle(
    value: jax.Array, trainable: bool, name: str | None, placement: Placement
) -> Variable:
    if placement.stores_value and placement.sharding is not None:
        value = jax.device_put(value, placement.sharding)
    with placing(ANYWHERE):
        variable = Variable(value, trainable, name)
    variable._move(placement)
    return variable


# To JAX a Variable is its value: `jit`, `grad` and `jax.tree.map` read it, and give back arrays.
jax.tree_util.register_pytree_node(Variable, _flatten, lambda _, read: read[0])
_lookup.borrowed.register(Variable, Variable._borrowed)


def is_variable(leaf: Any) -> bool:
    return isinstance(leaf, Variable)


def is_differentiable(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


@contextlib.contextmanager
def writing(
    variables: Sequence[Variable], *operands: Any, lock: bool = True
) -> Iterator[Frame | None]:
    """Refuses a write that would be lost. In the block, other threads wait and tapes are blind."""
    frame, base = current_frame(), _tracing.surroundings().base
    leaves = jax.tree.leaves(operands, is_leaf=is_variable)
    if frame is None:
        lost = base is not _tracing.EAGER or any(isinstance(x, jax.core.Tracer) for x in leaves)
    else:
        lost = base is not frame.trace or any(map(_tracing.is_transformed, leaves))
    if lost and variables:
        raise TypeError(
            f"A write to {variables[0]._label} inside jax.jit, scan, cond, vmap or grad would be "
            "lost. Use tfl.function in place of jax.jit; from the others, return the new value "
            "and assign it outside."
        )
    with (
        locked(variables) if lock and not frame else contextlib.nullcontext(),
        _tracing.under(base),
    ):
        yield frame


def update_in_place(
    variables: Sequence[Variable], frame: Frame | None, donating: Callable[..., Any], *operands: Any
) -> None:
    """Sets the Variables to `donating(their values, *operands)`. Call it inside `writing`."""
    if frame is None and not may_donate():
        old = [_copy(variable._load(None)) for variable in variables]
    else:
        for variable in variables if frame is None else ():
            variable._owned()
        old = [variable._load(frame) for variable in variables]
    values = donating(old, *operands)
    for variable, value in zip(variables, values, strict=True):
        variable._store(value, frame)


def assign_all(variables: Sequence[Variable], values: Sequence[Any]) -> None:
    """Checks every value before it assigns any."""
    values = [v._checked(x, "The value") for v, x in zip(variables, values, strict=True)]
    with writing(variables, values):
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


def _is_xlas_thread() -> bool:
    return isinstance(threading.current_thread(), threading._DummyThread)


def _checked_index(part: Any) -> Any:
    if isinstance(part, slice):
        return slice(*jax.tree.map(lambda read: read, (part.start, part.stop, part.step)))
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


def _from_host(value: Any, name: str) -> jax.Array:
    """A copy, because JAX may share a NumPy array's memory."""
    for leaf in jax.tree.leaves(value):
        check_fits(leaf, name)
    try:
        return jnp.array(value.copy() if isinstance(value, np.ndarray) else value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array or numbers, got {value!r}.") from error


def _kind(dtype: Any) -> int:
    kinds = jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating, jnp.generic
    return next(rank for rank, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind))
