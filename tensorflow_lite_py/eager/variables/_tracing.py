"""Implements JAX's `Trace` protocol, which changes between releases.

An `Interceptor` is a trace with no tracer class: it sees every primitive, while values stay what
they were. A `Placeholder` is how a Variable gets into a jaxpr that JAX may cache.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend import core
from jax.extend.core import Primitive

from ..._arrays import ArrayFunction, Arrays, PyTree
from ..._jaxprs import AnyJaxpr, opened
from ._aliases import alias_of
from ._cell import Cell

Trace = Any  # a `jax.core.Trace`, with members that its base class does not declare
Params = dict[str, Any]
under = core.set_current_trace

with jax.core.eval_context():
    EAGER: Trace = core.find_top_trace(())

# These run the user's function on every call. Any other trace is taken to cache what it sees.
_TRANSFORMS = frozenset({"BatchTrace", "JVPTrace", "LinearizeTrace"})


def current_trace() -> Trace:
    return core.find_top_trace(())


class Placeholder(jax.core.Tracer):
    """A constant of a jaxpr that means "this Variable's value when the jaxpr runs".

    JAX passes tracer constants as operands, however deep they were met. So an interceptor sees
    the placeholder each time a cached jaxpr runs, and puts the current value in its place.
    """

    __slots__ = ("cell", "read")

    def __init__(self, cell: Cell, aval: ShapedArray, read: Callable[[], jax.Array] | None) -> None:
        super().__init__(_NEVER_CURRENT, aval)
        self.cell, self.read = cell, read  # a frame's own are filled in, and never read

    def lifted(self, trace: Trace) -> jax.Array:
        return trace.stage_value(self)

    def refuse(self) -> NoReturn:
        """For a placeholder that is about to be computed with, because nothing replaced it."""
        raise TypeError(
            f"A function given to jax.jit, scan, cond or the like closes over "
            f"{self.cell.label}. JAX caches such functions, so it would miss later "
            "assignments. Wrap the outermost call in tfl.function, or pass the Variable as an "
            "argument."
        )

    full_lower = refuse  # JAX calls it on each operand of an op that is about to run


_NEVER_CURRENT = jax.core.Trace()


class Interceptor(jax.core.Trace):
    """Hands every primitive on to its parent, with placeholders replaced. Subclasses do more."""

    def __init__(self, parent: Trace = None) -> None:
        super().__init__()
        self.parent_trace = parent
        self.requires_low = False  # lowering here would discard custom derivative rules

    def on_primitive(self, primitive: Primitive, operands: Arrays, params: Params) -> PyTree:
        with under(self.parent_trace):
            return primitive.bind(*operands, **params)

    def on_custom_call(self, body: ArrayFunction, call: ArrayFunction, operands: Arrays) -> Arrays:
        """`call` runs `body` with its custom derivative rule attached."""
        with under(self):
            staged = jax.make_jaxpr(call)(*operands)  # brings what it closes over into sight
        jaxpr, constants = opened(staged)
        resolved = self._resolved(constants)
        self.on_captured([*resolved, *captured_by({"jaxpr": staged})])
        with under(self.parent_trace):
            return jax.core.eval_jaxpr(jaxpr, resolved, *operands)

    def on_captured(self, values: Sequence[object]) -> None:
        """A function with a custom rule closes over these."""

    def on_renamed(self, old: jax.Array, new: jax.Array) -> None:
        """JAX replaced a value with an equal one, without running a primitive."""

    def _resolved(self, operands: Sequence[Any]) -> Sequence[Any]:
        if Placeholder not in map(type, operands):
            return operands
        with under(self):
            return [(x.read or x.refuse)() if type(x) is Placeholder else x for x in operands]

    def stage_value(self, value: jax.Array) -> jax.Array:
        (value,) = self._resolved([value])
        with under(self.parent_trace):
            staged = self.parent_trace.stage_value(value)
        if staged is not value:
            self.on_renamed(value, staged)
        return staged

    def process_primitive(
        self, primitive: Primitive, operands: Arrays, params: Params, /
    ) -> PyTree:
        return self.on_primitive(primitive, self._resolved(operands), params)

    def process_custom_jvp_call(self, primitive: Primitive, /, *rest: Any, **params: Any) -> PyTree:
        body, *rules, operands = rest
        call = partial(primitive.bind, subfuns=(body, *rules), **params)
        outputs = self.on_custom_call(body.call_wrapped, call, self._resolved(operands))
        _keep_one_result(body, rules[0])
        return outputs

    process_custom_vjp_call = process_custom_jvp_call

    def process_call(
        self, primitive: Primitive, body: Any, operands: Arrays, params: Params, /
    ) -> PyTree:
        with under(self):
            return body.call_wrapped(*operands)

    def process_shard_map(
        self, primitive: Primitive, body: Any, operands: Arrays, **params: Any
    ) -> PyTree:
        """Becomes one jitted call, whose operands include all that the body closes over."""
        trees = []

        def call(*operands: jax.Array) -> list[jax.Array]:
            results = primitive.bind(*operands, subfuns=(body,), **params)
            trees.append(results.update([None] * len(results)))  # its structure, with no tracer
            return list(results)

        with under(self):
            jaxpr, constants = opened(jax.make_jaxpr(call)(*operands))
            outputs = jax.jit(partial(jax.core.eval_jaxpr, jaxpr))(constants, *operands)
        return trees[0].update(outputs)


class Listener(Interceptor):
    """A tape's interceptor, which is told of each read of a Variable."""

    def watches(self, cell: Cell) -> bool:
        raise NotImplementedError

    def note_read(self, cell: Cell, value: jax.Array) -> None:
        raise NotImplementedError


def _keep_one_result(body: Any, rule: Any) -> None:
    """JAX reads the output's structure from whichever of the two ran, and fails if both did.

    Both do when the call is staged and then recorded by a tape, so the body's is forgotten.
    """
    if any(getattr(store, "_store", store) for store in rule.stores):  # true once filled
        for store in filter(None, body.stores):
            store.reset()


class Surroundings(NamedTuple):
    tapes: list[Listener]  # those opened since `base`, innermost first
    base: Trace  # EAGER, the interceptor of a tfl.function, or a trace that builds a jaxpr


def surroundings() -> Surroundings:
    trace, tapes = current_trace(), []
    while trace is not EAGER:
        if isinstance(trace, Listener):
            tapes.append(trace)
        elif type(trace).__name__ not in _TRANSFORMS:
            break
        trace = trace.parent_trace
    return Surroundings(tapes, trace)


def may_be_differentiated() -> bool:
    """Whether a tape or a `grad` is under way, since the innermost trace that builds a jaxpr."""
    trace, base = current_trace(), surroundings().base
    while type(trace).__name__ == "BatchTrace":
        trace = trace.parent_trace
    return trace is not base


def only_tapes_listen() -> bool:
    """Whether no `vmap` or `grad` is under way, since the innermost trace that builds a jaxpr."""
    trace = current_trace()
    while isinstance(trace, Listener):
        trace = trace.parent_trace
    return type(trace).__name__ not in _TRANSFORMS


def is_transformed(value: object) -> bool:
    """Whether the value belongs to a `vmap` or a `grad` that is under way."""
    return isinstance(value, jax.core.Tracer) and type(value._trace).__name__ in _TRANSFORMS


def alias(value: Any, trace: Trace) -> jax.Array:
    """The same value as a new object, since tapes tell values apart by identity."""
    if trace is not EAGER:
        with under(trace):
            return jnp.copy(value)
    return alias_of(value)


_JAXPRS = core.Jaxpr, core.ClosedJaxpr
_CAPTURED: weakref.WeakKeyDictionary[AnyJaxpr, list[object]] = weakref.WeakKeyDictionary()


def captured_by(params: Params) -> list[object]:
    """The arrays and refs that a primitive's jaxprs hold as constants, at any depth."""
    found = []
    for param in (params["jaxpr"],) if "jaxpr" in params else params.values():
        for jaxpr in param if type(param) is tuple else (param,):
            if type(jaxpr) in _JAXPRS:
                if (captured := _CAPTURED.get(jaxpr)) is None:
                    captured = _CAPTURED[jaxpr] = _constants_of(jaxpr)
                found += captured
    return found


def _constants_of(closed: AnyJaxpr) -> list[object]:
    jaxpr, constants = opened(closed)
    atoms = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
    own = [*constants, *(atom.val for atom in atoms if isinstance(atom, core.Literal))]
    nested = [x for eqn in jaxpr.eqns for x in captured_by(eqn.params)]
    return [x for x in own if isinstance(x, jax.Array) or is_ref(x)] + nested


def is_ref(value: object) -> bool:
    """`isinstance(value, jax.Ref)`, which is slow to say no to an array."""
    return (
        isinstance(value, jax.Ref) if isinstance(value, jax.core.Tracer) else type(value) is jax.Ref
    )
