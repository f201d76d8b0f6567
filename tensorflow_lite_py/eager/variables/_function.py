"""`jax.jit` for code that reads and writes Variables."""

from __future__ import annotations

import contextlib
import functools
import threading
import types
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp
from jax.core import AbstractValue

from ..._arrays import Arrays, PyTree, as_values, check_arguments_fit, fits, is_array
from ..._jaxprs import nested_equations
from ..._splices import splice_tree
from . import _tracing
from ._access import is_eager, peek_stored, writing
from ._cell import locked, may_donate
from ._frame import Frame
from ._staging import Staged, stage
from ._variable import is_variable

Fn = TypeVar("Fn", bound=Callable[..., Any])


@overload
def function(fn: Fn, *, donate: bool = True) -> Fn: ...
@overload
def function(*, donate: bool = True) -> Callable[[Fn], Fn]: ...
def function(fn: Any = None, *, donate: bool = True) -> Any:
    """Compiles `fn`, which may read and write Variables, optimizers and streaming metrics.

    Args:
        fn: the function. Leave it out to get a decorator.
        donate: update Variables in place. If false, each written Variable is copied and the call
            waits for its result, so a call that fails leaves them all as they were.

    Returns:
        A function that takes and gives what `fn` does. Its `lower` method is that of `jax.jit`.

    >>> total = tfl.Variable(0.0)
    >>> add = tfl.function(lambda x: total.assign_add(x.sum()))
    >>> add(jnp.ones(3)).item(), add(jnp.ones(3)).item(), total.item()
    (3.0, 6.0, 6.0)
    """
    if fn is None:
        return functools.partial(function, donate=donate)
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {fn!r}.")
    return Function(fn, donate)


class Function:
    """What `tfl.function` returns. Call it as the function itself; it also works as a method."""

    def __init__(self, fn: Callable[..., PyTree], donate: bool = True) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._donate = fn, donate
        self._tracing = threading.RLock()
        # Keyed by the objects among the arguments, such as `self`: each has its own first call.
        self._versions: dict[Hashable, dict[Hashable, list[_Compiled]]] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., PyTree]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[object, ...]:
        return Function, (self._fn, self._donate)  # a copy compiles for its own Variables

    def __call__(self, *args: Any, **kwargs: Any) -> PyTree:
        if not is_eager():
            return as_values(self._fn(*args, **kwargs))  # already compiling
        compiled, arguments = self._compiled_for(args, kwargs)
        if _tracing.current_trace() is _tracing.EAGER:
            return compiled.call_eagerly(arguments, self._donate and may_donate())
        return compiled.call_transformed(arguments)

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The program that this call would run, as `jax.jit(...).lower` gives it."""
        compiled, arguments = self._compiled_for(args, kwargs)
        return compiled.lower(arguments, self._donate)

    def _compiled_for(self, args: PyTree, kwargs: PyTree) -> tuple[_Compiled, Arrays]:
        leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=is_variable)
        arguments, objects = [], []
        signature: list[object] = []
        for leaf in leaves:
            if is_traced(leaf):
                arguments.append(leaf)
                signature.append(_type_of(leaf))
                if not fits(leaf):
                    check_arguments_fit(args, kwargs, is_variable)
            elif isinstance(leaf, bool | str | bytes):
                signature.append(leaf)
            else:
                objects.append(_identity(leaf))
                signature.append(None)
        owners = tuple(objects)
        differentiated = _tracing.may_be_differentiated()
        key = (
            differentiated,
            structure,
            tuple(signature),
            jax.enable_x64.value,
            jax.default_matmul_precision.value,
            jax.sharding.get_abstract_mesh(),
        )
        if compiled := self._find(owners, key):
            return compiled, arguments

        _, with_tracers = splice_tree((args, kwargs), is_traced, is_variable)

        def call(*tracers: jax.Array) -> PyTree:
            args, kwargs = with_tracers(tracers)
            return self._fn(*args, **kwargs)

        with self._tracing:
            if compiled := self._find(owners, key):
                return compiled, arguments
            frame = Frame(owners not in self._versions, differentiated)
            program = stage(call, arguments, frame)
            if frame.has_created:
                # Later calls take the path on which the Variables exist, so that one is compiled.
                program.initialise(arguments)
                frame = Frame(False, differentiated)
                program = stage(call, arguments, frame)
            compiled, versions = _Compiled(program, frame.assumptions), self._versions_of(owners)
            if not any(isinstance(x, jax.core.Tracer) for x in program.captured):
                versions[key] = [*filter(_Compiled.holds, versions.get(key, ())), compiled]
        return compiled, arguments

    def _find(self, owners: Hashable, key: Hashable) -> _Compiled | None:
        for compiled in self._versions.get(owners, {}).get(key, ()):
            if compiled.is_current():
                return compiled
        return None

    def _versions_of(self, owners: tuple[Hashable, ...]) -> dict[Hashable, list[_Compiled]]:
        if owners not in self._versions:
            self._versions[owners] = {}
            for owner in owners:
                if isinstance(owner, _ById):
                    owner.when_gone(functools.partial(_forget, weakref.ref(self), owners))
        return self._versions[owners]


class _Compiled:
    def __init__(self, program: Staged, assumptions: list[Callable[[], bool]]) -> None:
        self._program, self._captured, self._assumptions = program, program.captured, assumptions
        written = set(program.writes)
        updated = self._updated = [cell for cell in program.reads if cell in written]
        only_read = self._only_read = [cell for cell in program.reads if cell not in written]
        writes = self._writes = list(dict.fromkeys([*updated, *program.writes]))
        self._all = [*writes, *only_read]

        def tfl_function(old: Arrays, read: Arrays, captured: Arrays, arguments: Arrays) -> PyTree:
            stored = dict(zip([*updated, *only_read], [*old, *read], strict=True))
            outputs, new = program.run([stored[x] for x in program.reads], captured, arguments)
            # XLA gives each donated buffer to the first output of its type, so these come first.
            by_cell = dict(zip(program.writes, new, strict=True))
            return [by_cell[cell] for cell in writes], outputs

        self._jitted = {False: jax.jit(tfl_function), True: jax.jit(tfl_function, donate_argnums=0)}
        names = {eqn.primitive.name for eqn in nested_equations(program.jaxpr)}
        self._calls_back = any(name.endswith("_callback") for name in names)
        self._traced_with = self._settings()

    def is_current(self) -> bool:
        """False once a Variable has been frozen, thawed or given another constraint."""
        return self._settings() == self._traced_with and self.holds()

    def holds(self) -> bool:
        return all(assumption() for assumption in self._assumptions)

    def _settings(self) -> list[tuple[bool, object]]:
        return [(cell.may_train, getattr(cell.owner(), "constraint", None)) for cell in self._all]

    def call_eagerly(self, arguments: Arrays, donate: bool) -> PyTree:
        with locked(self._all):
            read = [cell.stored() for cell in self._only_read]
            old = [cell.owned() if donate else cell.stored() for cell in self._updated]
            new, outputs = self._run(bool(donate), old, read, arguments)
            if not donate:
                jax.block_until_ready((new, outputs))
            for cell, stored in zip(self._writes, new, strict=True):
                cell.commit(stored)
        return self._program.rebuild(outputs)

    def call_transformed(self, arguments: Arrays) -> PyTree:
        """Under a tape, `vmap` or `grad`, which may keep the old values: nothing is donated."""
        with locked(self._all):
            old, read = ([peek_stored(x) for x in xs] for xs in (self._updated, self._only_read))
            for cell in self._updated if _tracing.only_tapes_listen() else self._all:
                cell.share()
            new, outputs = self._run(False, old, read, arguments)
            # A tape keeps a table only if its gradient needs it, as a lookup's does not. One that
            # nothing kept, and that no result can be a view of, may still be updated in place.
            alive, shapes = list(map(weakref.ref, read)), {jnp.shape(x) for x in (*new, *outputs)}
            del read
            for cell, value in zip(self._only_read, alive, strict=True):
                if value() is not None or cell.stored().shape in shapes:
                    cell.share()
            with writing(self._writes, new):
                jax.block_until_ready(new)
                for cell, stored in zip(self._writes, new, strict=True):
                    cell.commit(stored, shared=True)
        return self._program.rebuild(outputs)

    def _run(
        self, donate: bool, old: Arrays, read: Arrays, arguments: Arrays
    ) -> tuple[Arrays, Arrays]:
        if not self._calls_back:
            return self._jitted[donate](old, read, self._captured, arguments)
        try:
            for cell in self._all:
                cell.awaits_callback = True
            return jax.block_until_ready(self._jitted[donate](old, read, self._captured, arguments))
        finally:
            for cell in self._all:
                cell.awaits_callback = False

    def lower(self, arguments: Arrays, donate: bool) -> jax.stages.Lowered:
        old, read = ([x.stored() for x in cells] for cells in (self._updated, self._only_read))
        return self._jitted[bool(donate)].lower(old, read, self._captured, arguments)


def is_traced(leaf: object) -> bool:
    return type(leaf) in (int, float, complex) or is_array(leaf)


def _type_of(leaf: object) -> AbstractValue:
    try:
        return jax.typeof(leaf)
    except ValueError as error:  # JAX's caches wrap whatever is raised as they compare keys
        if "KeyboardInterrupt" in str(error):
            raise KeyboardInterrupt from error
        raise


class _ById:
    """Stands for an object in a key, without keeping it alive if that can be helped."""

    def __init__(self, target: object) -> None:
        self._id, self._target = id(target), target

    def when_gone(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(TypeError):  # it allows no weak reference, so stays held
            self._target = weakref.ref(self._target, lambda _: callback())

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ById) and other._id == self._id


def _identity(leaf: object) -> Hashable:
    return _ById(leaf) if type(leaf).__hash__ in (None, object.__hash__) else leaf


def _forget(function: weakref.ref[Function], owners: Hashable) -> None:
    if alive := function():
        alive._versions.pop(owners, None)
