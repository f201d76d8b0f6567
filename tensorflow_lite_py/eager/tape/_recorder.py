"""The trace behind a tape. It follows ordinary arrays by identity, and builds the graph."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive, primitives

from ... import _callers
from ..._arrays import ArrayFunction, Arrays, PyTree, is_inexact
from ..._jaxprs import opened
from ..variables import _tracing
from ..variables._cell import Cell
from ..variables._custom_rules import CLOSES_OVER, check_jaxpr
from ..variables._tracing import Params, under
from . import _backprop, _pullbacks
from ._backprop import Node, Op
from ._pullbacks import Flags


class Recorder(_tracing.Listener):
    def __init__(self) -> None:
        super().__init__()
        self.recording, self.watches_trainable = False, True
        self.leaves: dict[Cell, Node] = {}
        self._followed: dict[int, tuple[Node, weakref.ref[object]]] = {}

    def forget(self) -> None:
        self.leaves.clear()
        self._followed.clear()

    def release(self) -> None:
        self.recording = False
        self.forget()

    def retire(self) -> None:
        self.release()
        _SPARES.append(self)

    def node_of(self, value: object) -> Node | None:
        entry = self._followed.get(id(value))
        return entry and entry[0]

    def follow(self, value: object, node: Node) -> None:
        followed, key = self._followed, id(value)
        followed[key] = node, weakref.ref(value, lambda _: followed.pop(key, None))

    def nodes(self) -> list[Node]:
        """Those of every Variable and live array."""
        return [*self.leaves.values(), *(node for node, _ in list(self._followed.values()))]

    def output_of(self, op: Op, value: jax.Array) -> jax.Array:
        value = self._unfollowed(value)
        self.follow(value, (op, 0))
        return value

    def watch_cell(self, cell: Cell) -> Node:
        if cell not in self.leaves:
            self.leaves[cell] = _backprop.leaf()
        return self.leaves[cell]

    def watches(self, cell: Cell) -> bool:
        return self.recording and (
            cell in self.leaves or (self.watches_trainable and cell.trainable)
        )

    def note_read(self, cell: Cell, value: jax.Array) -> None:
        if self.watches(cell):
            self.follow(value, _backprop.same_as(self.watch_cell(cell)))

    def on_renamed(self, old: jax.Array, new: jax.Array) -> None:
        if self.recording and (node := self.node_of(old)):
            self.follow(new, node)

    def on_primitive(self, primitive: Primitive, operands: Arrays, params: Params) -> PyTree:
        if primitive is lax.device_put_p and self.recording:
            fetch = _callers.iterated_on_host()
            if fetch and self.node_of(fetch[0]):
                with under(self):
                    return [fetch[0][fetch[1]]]
        captured = _tracing.captured_by(params)
        nodes = list(map(self.node_of, operands))
        captures_followed = any(map(self.node_of, captured))
        if not (captures_followed or any(nodes)):
            return super().on_primitive(primitive, operands, params)
        call = _pullbacks.as_list(primitive, params)
        outputs: Arrays
        if not self.recording or primitive is lax.stop_gradient_p:
            with under(self.parent_trace):
                outputs = list(map(self._unfollowed, call(*operands)))
        elif captures_followed:
            outputs = self._inline(primitive, operands, params)
        else:
            self._check_visible(primitive, [*operands, *captured])
            followed, start = self._followed_by_any(operands), _backprop.now()
            with under(self.parent_trace):
                if primitive is lax.device_put_p:
                    linearized = _pullbacks.linearize_call(call, operands, followed)
                else:
                    linearized = _linearize(primitive, operands, params, followed)
            outputs = self._record_all(operands, followed, start, *linearized)
        return outputs if primitive.multiple_results else outputs[0]

    def on_custom_call(self, body: ArrayFunction, call: Any, operands: Arrays) -> Arrays:
        if not self.recording:
            with under(self.parent_trace):
                return list(map(self._unfollowed, call(*operands)))
        is_eager = self.parent_trace is _tracing.EAGER
        if not any(map(self.node_of, operands)):
            # The rule covers the operands alone, so what the body closes over is recorded plainly.
            with under(self if is_eager else _Guard(self)):
                return (body if is_eager else call)(*operands)
        followed, start = self._followed_by_any(operands), _backprop.now()
        if is_eager and (vjp := _pullbacks.COMPILED_VJPS.get(call.keywords["subfuns"][1].f)):
            with under(self.parent_trace):
                outputs, pullback = body(*operands), _pullbacks.dense_pullback(vjp, *operands)
            return self._record_all(operands, followed, start, outputs, [0], pullback)
        unfollowed = list(map(self._unfollowed, operands))
        with under(guard := _Guard(self)):
            linearized = _pullbacks.linearize_call(call, unfollowed, followed)
        guard.on_captured(linearized[0])
        return self._record_all(operands, followed, start, *linearized)

    def _with_enclosing(self) -> list[Recorder]:
        chain, trace = [], self
        while isinstance(trace, Recorder):
            chain += [trace] if trace.recording else []
            trace = trace.parent_trace
        return chain

    def _followed_by_any(self, operands: Arrays) -> Flags:
        chain = self._with_enclosing()
        return tuple(any(tape.node_of(x) for tape in chain) for x in operands)

    def _record_all(
        self,
        operands: Arrays,
        followed: Flags,
        start: int,
        outputs: Arrays,
        floats: Sequence[int],
        pullback: _pullbacks.Pullback,
    ) -> Arrays:
        """Records the op on this tape, and on those around it.

        They saw only the primitives inside it, so without this would ignore its custom rule.
        """
        floats = [i for i in floats if isinstance(outputs[i], jax.Array)]  # not Python constants
        outputs, ops = list(outputs), []
        for tape in self._with_enclosing():
            nodes = [tape.node_of(x) for x, f in zip(operands, followed, strict=True) if f]
            seen = [tape.node_of(outputs[i]) for i in floats]
            if tape is self or (any(nodes) and _backprop.follow_only_from(seen, nodes, start)):
                ops.append((tape, Op([n or _backprop.leaf() for n in nodes], pullback)))
        for i in floats:
            if any(tape.node_of(outputs[i]) for tape, _ in ops):
                outputs[i] = _tracing.alias(outputs[i], self.parent_trace)
            for tape, op in ops:
                tape.follow(outputs[i], (op, i))
        return outputs

    def _unfollowed(self, value: jax.Array) -> jax.Array:
        """An op may return one of its operands, which must not become the op's output too."""
        return _tracing.alias(value, self.parent_trace) if id(value) in self._followed else value

    def _inline(self, primitive: Primitive, operands: Arrays, params: Params) -> Arrays:
        """Runs a jitted function op by op, which brings what it closes over into sight."""
        if primitive is not primitives.jit_p:
            raise TypeError(
                f"A jitted function inside {primitive.name} closes over an array that the tape "
                "follows, so its gradient would be lost. Pass the array as an argument."
            )
        jaxpr, constants = opened(params["jaxpr"])
        check_jaxpr(jaxpr, [self.node_of(x) is not None for x in (*constants, *operands)])
        with under(self):
            return jax.core.eval_jaxpr(jaxpr, constants, *operands)

    def _check_visible(self, primitive: Primitive, inputs: Sequence[object]) -> None:
        if primitive.ref_primitive or any(map(_tracing.is_ref, inputs)):
            raise TypeError(
                "A tape cannot follow a value through a jax.Ref. Keep the ref inside one jitted "
                "function, or pass the value through jax.lax.stop_gradient first."
            )
        if primitive is lax.broadcast_in_dim_p and _callers.fills_outside_primitives():
            raise TypeError(
                "A tape cannot follow the fill value of a jnp.full that is placed on given "
                "devices. Write jnp.zeros_like(x) + value."
            )


# Recorders are reused, because `jit` keeps a cache entry for each trace that it has met.
_SPARES: list[Recorder] = []


def spare_recorder() -> Recorder:
    try:
        return _SPARES.pop()
    except IndexError:
        return Recorder()


def _linearize(
    primitive: Primitive, operands: Arrays, params: Params, followed: Flags
) -> _pullbacks.Linearized:
    try:
        return _pullbacks.linearize_primitive(primitive, operands, params, followed)
    except _pullbacks.NotDifferentiable as error:
        cause = error.__cause__
    outputs = _pullbacks.as_list(primitive, params)(*operands)
    message = (
        f"The gradient has to pass through {params.get('name', primitive.name)}, which cannot be "
        f"differentiated. If it need not, use jax.lax.stop_gradient. The cause: {cause}"
    )
    floats = [i for i, x in enumerate(outputs) if is_inexact(jax.typeof(x))]
    return outputs, floats, _backprop.refusal(message)


class _Guard(_tracing.Listener):
    """Stands in for a recorder inside a function with a custom rule, which covers only operands."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder.parent_trace)
        self._recorder = recorder

    def watches(self, cell: Cell) -> bool:
        return self._recorder.watches(cell)

    def note_read(self, cell: Cell, value: jax.Array) -> None:
        self._recorder.note_read(cell, value)

    def on_captured(self, values: Sequence[object]) -> None:
        if any(map(self._recorder.node_of, values)):
            raise TypeError(CLOSES_OVER)

    def on_primitive(self, primitive: Primitive, operands: Arrays, params: Params) -> PyTree:
        if primitive is lax.stop_gradient_p:
            return self._recorder.on_primitive(primitive, operands, params)
        self.on_captured([*operands, *_tracing.captured_by(params)])
        return super().on_primitive(primitive, operands, params)

    def on_custom_call(self, body: ArrayFunction, call: ArrayFunction, operands: Arrays) -> Arrays:
        self.on_captured(operands)
        if self.parent_trace is not _tracing.EAGER:
            return super().on_custom_call(body, call, operands)
        with under(self):
            return body(*operands)
