"""Edits a jaxpr without tracing it again, so that loops and `shard_map`s need no rule each."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import Atom
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, new_jaxpr_eqn, primitives

from ._arrays import promoting
from ._jaxprs import AnyJaxpr, opened, walk
from ._primitives import CALLS, CUSTOM_CALLS, shard_map_p

ENCLOSING = lax.cond_p, lax.scan_p, lax.while_p, shard_map_p, primitives.remat_p, *CUSTOM_CALLS

Edit = Callable[["Draft", JaxprEqn, list[Atom]], Sequence[Atom]]  # gives the equation's results


class Draft:
    """A list of equations in the making. Calls are opened, so each value has one maker."""

    def __init__(self, edit: Edit) -> None:
        self._edit = edit
        self.equations: list[JaxprEqn] = []
        self._makers: dict[int, JaxprEqn] = {}
        self._constants: dict[int, Any] = {}

    def maker(self, atom: Atom) -> JaxprEqn | None:
        return self._makers.get(id(atom))

    def constant(self, atom: Atom) -> Any:
        """Its value, if the jaxpr closed over it."""
        return self._constants.get(id(atom))

    def add(self, eqn: JaxprEqn, operands: Sequence[Atom]) -> list[Atom]:
        results = [Var(var.aval) for var in eqn.outvars]
        self.equations.append(eqn.replace(invars=list(operands), outvars=results))
        self._makers.update(dict.fromkeys(map(id, results), self.equations[-1]))
        return list(results)

    def emit(self, at: JaxprEqn, function: Callable[..., Any], *operands: Atom) -> Atom:
        """Adds what `function` does, with the mesh and the source line of `at`."""
        with at.ctx.manager, promoting():
            jaxpr = jax.make_jaxpr(function)(*(x.aval for x in operands))
        return self.inline(jaxpr, operands, at, Draft.add)[0]

    def inline(
        self,
        jaxpr: AnyJaxpr,
        operands: Sequence[Atom],
        call: JaxprEqn | None = None,
        edit: Edit | None = None,
    ) -> list[Atom]:
        def lift(atom: Atom, value: Any) -> Atom:
            if isinstance(atom, Literal) or call is not None:
                atom = Literal(value, atom.aval)
            if isinstance(atom, Literal) and np.ndim(value):  # only a `Var` can be in a set
                copy = new_jaxpr_eqn([], [Var(atom.aval)], lax.copy_p, {}, set())
                (atom,) = self.add(copy, [atom])
            if not isinstance(atom, Literal):
                self._constants[id(atom)] = value
            return atom

        def step(eqn: JaxprEqn, operands: list[Atom]) -> Sequence[Atom]:
            eqn = _inside(call, eqn, keeps_line=edit is None) if call else eqn
            if eqn.primitive not in (primitives.jit_p, *CALLS):
                return (edit or self._edit)(self, eqn, operands)
            body = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
            results = self.inline(body, self._placed(eqn, operands, "in_shardings"), eqn, edit)
            return self._placed(eqn, results, "out_shardings")

        return walk(jaxpr, operands, step, lift)

    def _placed(self, call: JaxprEqn, atoms: list[Atom], param: str) -> list[Atom]:
        """The shardings that a `jit` declares become constraints."""
        return [
            self.emit(call, partial(lax.with_sharding_constraint, shardings=sharding), x)
            if isinstance(sharding, jax.sharding.Sharding)
            else x
            for x, sharding in zip(atoms, call.params.get(param, atoms), strict=True)
        ]


def edited(
    jaxpr: Any, edit: Edit, results: Callable[[Draft, list[Atom]], list[Atom]] = lambda _, x: x
) -> Any:
    """The same kind of jaxpr, with the same inputs."""
    (inner, constants), draft = opened(jaxpr), Draft(edit)
    outputs = results(draft, draft.inline(jaxpr, inner.invars))
    new = inner.replace(eqns=draft.equations, outvars=outputs)
    return new if jaxpr is inner else ClosedJaxpr(new, constants)


def with_bodies(eqn: JaxprEqn, change: Callable[[Any], Any]) -> JaxprEqn:
    def changed(param: Any) -> Any:
        if isinstance(param, Jaxpr | ClosedJaxpr):
            return change(param)
        return tuple(map(changed, param)) if type(param) is tuple else param

    if eqn.primitive not in ENCLOSING:
        return eqn
    return eqn.replace(params={name: changed(param) for name, param in eqn.params.items()})


def _inside(call: JaxprEqn, eqn: JaxprEqn, keeps_line: bool) -> JaxprEqn:
    """A jitted function keeps the lines of its first call. So one of JAX's gets its caller's."""
    names, traceback = call.source_info.name_stack + eqn.source_info.name_stack, None
    if not (keeps_line and _is_from_outside_jax(call)):
        traceback = call.source_info.traceback
    return eqn.replace(source_info=eqn.source_info.replace(name_stack=names, traceback=traceback))


def _is_from_outside_jax(call: JaxprEqn) -> bool:
    body = call.params.get("jaxpr")
    return body is None or jax.__path__[0] + os.sep not in opened(body)[0].debug_info.func_src_info
