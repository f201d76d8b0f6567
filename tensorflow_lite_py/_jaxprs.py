"""Tracing to a jaxpr and walking one, the same way on every supported JAX."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar, cast

import jax
from jax import lax
from jax.core import Atom, ShapedArray
from jax.extend import core, source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from ._arrays import PyTree, is_array
from ._splices import splice_tree

AnyJaxpr = Jaxpr | ClosedJaxpr  # newer releases of JAX have only the one class
Site = tuple[JaxprEqn, ...]  # an equation, after the calls and loops that enclose it
T = TypeVar("T")

FORWARD, BACKWARD = "jvp", "transpose"  # JAX's own labels for the equations under `grad`
NEEDS_VALUES = (  # what a function raises if it can be run, but not traced
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def opened(jaxpr: AnyJaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    return cast(Jaxpr, getattr(jaxpr, "jaxpr", jaxpr)), getattr(jaxpr, "consts", ())


def avals_of(atoms: Iterable[Atom]) -> list[ShapedArray]:
    """Their types, for callers that know them to be arrays and not refs or tokens."""
    return [cast(ShapedArray, atom.aval) for atom in atoms]


def shapes_given(jaxpr: AnyJaxpr) -> set[object]:
    """Those of its inputs and outputs. An array of any other shape is an activation."""
    inner = opened(jaxpr)[0]
    atoms = *inner.constvars, *inner.invars, *inner.outvars
    return {getattr(atom.aval, "shape", None) for atom in atoms}


def in_aval(eqn: JaxprEqn, position: int = 0) -> ShapedArray:
    return cast(ShapedArray, eqn.invars[position].aval)


def out_aval(eqn: JaxprEqn) -> ShapedArray:
    return cast(ShapedArray, eqn.outvars[0].aval)


def nested_equations(jaxpr: AnyJaxpr, seen: set[int] | None = None) -> Iterator[JaxprEqn]:
    seen = set() if seen is None else seen
    for eqn in opened(jaxpr)[0].eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            if id(inner) not in seen:
                seen.add(id(inner))
                yield from nested_equations(inner, seen)


def equations_in(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """It, and those of its bodies."""
    yield eqn
    for body in core.jaxprs_in_params(eqn.params):
        yield from nested_equations(body)


def must_run(eqn: JaxprEqn) -> bool:
    """Whether it matters though no result is used: by an effect, or as a check for `checkify`."""
    return bool(eqn.effects) or (eqn.primitive is lax.gather_p and in_aval(eqn).size == 0)


def labelled(label: str) -> AbstractContextManager[object]:
    """Labels the block's equations, as `grad` and `vmap` do and as no `named_scope` can."""
    return source_info_util.transform_name_stack(label)


def has_label(site: Site, label: str) -> bool:
    (wanted,) = source_info_util.NameStack().transform(label).stack
    entries = (entry for eqn in site for entry in eqn.source_info.name_stack.stack)
    return any(type(entry) is type(wanted) and entry == wanted for entry in entries)


def live_equations(
    jaxpr: AnyJaxpr, wanted: Sequence[bool], keep: Callable[[JaxprEqn], bool] = must_run
) -> list[JaxprEqn]:
    """The equations that the wanted outputs need, with a `DropVar` for each unused result."""
    jaxpr = opened(jaxpr)[0]
    live = {id(var) for var, want in zip(jaxpr.outvars, wanted, strict=True) if want}
    kept = []
    for eqn in reversed(jaxpr.eqns):
        if not live.isdisjoint(map(id, eqn.outvars)) or keep(eqn):
            live.update(map(id, eqn.invars))
            results = [var if id(var) in live else core.DropVar(var.aval) for var in eqn.outvars]
            kept.append(eqn if results == eqn.outvars else eqn.replace(outvars=results))
    return kept[::-1]


def walk(
    jaxpr: AnyJaxpr,
    inputs: Sequence[T],
    step: Callable[[JaxprEqn, list[T]], Sequence[T]],
    lift: Callable[[Atom, Any], T] = lambda atom, value: value,
    *,
    constants: Sequence[T] | None = None,
    equations: Sequence[JaxprEqn] | None = None,
) -> list[T]:
    """`eval_jaxpr` over values of any kind: arrays, the pass's forms, or facts about them.

    Args:
        jaxpr: what to evaluate.
        inputs: one for each of its inputs.
        step: gives an equation's results from its operands.
        lift: makes a value of each literal and constant. An open jaxpr's constants are None.
        constants: values to use in place of its constants.
        equations: only these are run. An output that none of them makes is None.
    """
    jaxpr, own = opened(jaxpr)
    if constants is None:
        constants = [lift(var, value) for var, value in zip_longest(jaxpr.constvars, own)]
    equations = jaxpr.eqns if equations is None else equations
    binders = map(id, [*jaxpr.constvars, *jaxpr.invars])
    env: dict[int, Any] = dict(zip(binders, [*constants, *inputs], strict=True))
    last_users = {id(atom): eqn for eqn in equations for atom in eqn.invars}
    outputs = set(map(id, jaxpr.outvars))

    def read(atom: Atom) -> Any:
        return lift(atom, atom.val) if isinstance(atom, core.Literal) else env.get(id(atom))

    for eqn in equations:
        env.update(zip(map(id, eqn.outvars), step(eqn, list(map(read, eqn.invars))), strict=True))
        for key in set(map(id, eqn.invars)) - outputs:
            if last_users[key] is eqn:  # outside `jit`, this frees the array
                env.pop(key, None)
    return list(map(read, jaxpr.outvars))


def bodies_of(eqn: JaxprEqn, operands: list[T]) -> list[tuple[Jaxpr, list[T]]]:
    """Each jaxpr that maps the equation's operands to its results, with the operands it takes."""
    given = operands[1:] if eqn.primitive is lax.cond_p else operands
    bodies = list(core.jaxprs_in_params(eqn.params))
    fit = all((len(x.invars), len(x.outvars)) == (len(given), len(eqn.outvars)) for x in bodies)
    return [(body, given) for body in bodies if fit]


def bind(eqn: JaxprEqn, operands: Sequence[Any]) -> list[jax.Array]:
    """Runs the equation as written, keeping its names and source line for profiles and errors."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


class Traced(NamedTuple):
    jaxpr: ClosedJaxpr
    inputs: list[Any]  # the array leaves of the arguments
    rebuild: Callable[[Iterable[Any]], PyTree]  # makes the result from the jaxpr's outputs

    def __call__(self, *arguments: PyTree) -> PyTree:
        """The function's result for arguments of the same types, without tracing it again."""
        return self.rebuild(core.jaxpr_as_fun(self.jaxpr)(*splice_tree(arguments)[0]))


def trace(function: Callable[..., PyTree], *arguments: PyTree) -> Traced:
    """Traces over arrays and their types only, so that flags and functions pass through."""
    inputs, rebuild_arguments = splice_tree(
        arguments, lambda leaf: is_array(leaf) or isinstance(leaf, ShapedArray)
    )
    rebuilders = []

    def on_arrays(*tracers: jax.Array) -> list[jax.Array]:
        outputs, rebuild = splice_tree(function(*rebuild_arguments(tracers)))
        rebuilders.append(rebuild)
        return outputs

    return Traced(jax.make_jaxpr(on_arrays)(*inputs), inputs, rebuilders[0])
