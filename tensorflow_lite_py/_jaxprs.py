"""Tracing to a jaxpr and walking one, the same way on every supported JAX."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import compress
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core, source_info_util

from tensorflow_lite_py._arrays import PyTree, is_array

Equation = Any

BACKWARD = "transpose"  # JAX's own label for the equations of a backward pass
NEEDS_VALUES = (  # what a function raises if it can be run, but not traced
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def nested_equations(jaxpr: Any, seen: set[int] | None = None) -> Iterator[Equation]:
    seen = set() if seen is None else seen
    for eqn in opened(jaxpr)[0].eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            if id(inner) not in seen:
                seen.add(id(inner))
                yield from nested_equations(inner, seen)


def must_run(eqn: Equation) -> bool:
    """Whether it matters though no result is used: by an effect, or as a check for `checkify`."""
    return bool(eqn.effects) or (eqn.primitive is lax.gather_p and eqn.invars[0].aval.size == 0)


def labelled(label: str) -> AbstractContextManager[Any]:
    """Labels the block's equations, as `grad` and `vmap` do and as no `named_scope` can."""
    return source_info_util.transform_name_stack(label)


def has_label(eqn: Equation, label: str) -> bool:
    (wanted,) = source_info_util.NameStack().transform(label).stack
    stack = eqn.source_info.name_stack.stack
    return any(type(entry) is type(wanted) and entry == wanted for entry in stack)


def dependent_outputs(jaxpr: Any, inputs: Sequence[bool]) -> list[bool]:
    """Which outputs are computed from the marked inputs."""
    jaxpr = opened(jaxpr)[0]
    dependent = set(map(id, compress(jaxpr.invars, inputs)))
    for eqn in jaxpr.eqns:
        if any(id(var) in dependent for var in eqn.invars):
            dependent.update(map(id, eqn.outvars))
    return [id(var) in dependent for var in jaxpr.outvars]


def live_equations(
    jaxpr: Any, wanted: Sequence[bool], keep: Callable[[Equation], bool]
) -> list[tuple[Equation, list[bool], set[Any]]]:
    """The equations that matter, each with the outputs that do and the variables that it ends."""
    outputs = [var for var, want in zip(jaxpr.outvars, wanted, strict=True) if want]
    live = {var for var in outputs if isinstance(var, core.Var)}
    kept = []
    for eqn in reversed(jaxpr.eqns):
        used = [var in live for var in eqn.outvars]
        if any(used) or must_run(eqn) or keep(eqn):
            ending = {var for var in eqn.invars if isinstance(var, core.Var)} - live
            live |= ending
            kept.append((eqn, used, ending))
    return kept[::-1]


def bind(eqn: Equation, *operands: Any) -> list[Any]:
    """Runs the equation as written, keeping its names and source line for profiles and errors."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
    ):
        result = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def stage(function: Callable[..., PyTree], *avals: Any) -> tuple[Callable[..., PyTree], PyTree]:
    """Traces `function` once. Returns a replay of it, and its outputs' types."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*avals)
    structure = jax.tree.structure(shapes)

    def replay(*arguments: Any) -> PyTree:
        return jax.tree.unflatten(structure, core.jaxpr_as_fun(jaxpr)(*jax.tree.leaves(arguments)))

    return replay, jax.tree.unflatten(structure, jaxpr.out_avals)


class Traced(NamedTuple):
    jaxpr: Any
    inputs: list[Any]  # the array leaves of the arguments
    rebuild: Callable[[Sequence[Any]], PyTree]  # makes the result from the jaxpr's outputs


def trace(function: Callable[..., PyTree], *arguments: PyTree) -> Traced:
    """Traces over the array leaves only, so that flags, functions and the like pass through."""
    inputs, rebuild_arguments = split_arrays(arguments)
    rebuilders = []

    def on_arrays(*tracers: Any) -> list[Any]:
        outputs, rebuild = split_arrays(function(*rebuild_arguments(tracers)))
        rebuilders.append(rebuild)
        return outputs

    return Traced(jax.make_jaxpr(on_arrays)(*inputs), inputs, rebuilders[0])


def split_arrays(tree: PyTree) -> tuple[list[Any], Callable[[Sequence[Any]], PyTree]]:
    """The tree's arrays, and a function that puts others in their places."""
    leaves, structure = jax.tree.flatten(tree)
    others = [None if is_array(leaf) else leaf for leaf in leaves]

    def rebuild(arrays: Sequence[Any]) -> PyTree:
        supply = iter(arrays)
        return jax.tree.unflatten(
            structure, [next(supply) if other is None else other for other in others]
        )

    return [leaf for leaf in leaves if is_array(leaf)], rebuild
