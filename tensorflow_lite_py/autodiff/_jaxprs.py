"""Tracing to a jaxpr and walking one, the same way on every supported JAX."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core, source_info_util

from tensorflow_lite_py._arrays import PyTree, is_array

Equation = Any


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def nested_equations(jaxpr: Any, seen: set[int] | None = None) -> Iterator[Equation]:
    seen = set() if seen is None else seen
    for eqn in opened(jaxpr)[0].eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            if id(inner) not in seen:
                seen.add(id(inner))
                yield from nested_equations(inner, seen)


def looks_up(eqn: Equation) -> bool:
    inner = (e for jaxpr in core.jaxprs_in_params(eqn.params) for e in nested_equations(jaxpr))
    return any(e.primitive.name in ("gather", "dynamic_slice") for e in (eqn, *inner))


def live_equations(
    jaxpr: Any, wanted: Sequence[bool], keep_lookups: bool
) -> list[tuple[Equation, list[bool], set[Any]]]:
    """The equations that matter, each with the outputs that do and the variables that it ends."""
    outputs = [var for var, keep in zip(jaxpr.outvars, wanted, strict=True) if keep]
    live = {var for var in outputs if isinstance(var, core.Var)}
    kept = []
    for eqn in reversed(jaxpr.eqns):
        used = [var in live for var in eqn.outvars]
        if any(used) or eqn.effects or (keep_lookups and looks_up(eqn)):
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
