"""`jax.grad`, with row-sparse gradients for arrays that are only looked up."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import PyTree
from .._jaxprs import BACKWARD, NEEDS_VALUES, labelled, trace
from ..sparse._indexed_slices import after_reads, is_sparse
from ._forward import forward
from ._pullback import pull_back
from ._reach import Reach


def grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    sparse: PyTree = "auto",
) -> Callable[..., Any]:
    """`jax.grad`, except that an array read only through row lookups gets an `IndexedSlices`.

    Args:
        fun, argnums, has_aux: as in `jax.grad`.
        sparse: `"auto"`, or a pytree prefix of the gradient whose leaves are `"auto"`, `False`
            (always dense) or `True` (an `IndexedSlices`, or an error).

    Returns:
        A function that gives the gradient, or `(gradient, aux)`.

    >>> gradient = tfl.grad(lambda table: table[jnp.array([2, 0])].sum())(jnp.ones((1000, 4)))
    >>> gradient.indices.tolist(), gradient.values.shape
    ([2, 0], (2, 4))
    """
    both = value_and_grad(fun, argnums, has_aux, sparse=sparse)

    @functools.wraps(fun, updated=())
    def gradient_function(*args: Any, **kwargs: Any) -> PyTree:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient_function


def value_and_grad(
    fun: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    sparse: PyTree = "auto",
) -> Callable[..., tuple[Any, Any]]:
    """`jax.value_and_grad`, with the gradients of `grad`.

    Args:
        fun, argnums, has_aux, sparse: as in `grad`.

    Returns:
        A function that gives `(value, gradient)`, or `((value, aux), gradient)`.

    >>> value, gradient = tfl.value_and_grad(lambda table: table[jnp.array([2])].sum())(jnp.ones(9))
    >>> value.item(), gradient.indices.tolist()
    (1.0, [2])
    """
    if not callable(fun):
        raise TypeError(f"fun must be callable, got {fun!r}.")
    for choice in [None] if sparse is None else jax.tree.leaves(sparse):
        if not (isinstance(choice, bool) or (isinstance(choice, str) and choice == "auto")):
            raise ValueError(f"sparse must hold True, False or 'auto', got {choice!r}.")
    single = not isinstance(argnums, Sequence)
    numbers = list(map(operator.index, argnums if isinstance(argnums, Sequence) else [argnums]))

    @functools.wraps(fun, updated=())
    def value_and_gradient_function(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        positions = _positions(numbers, len(args))

        def of_inputs(inputs: PyTree) -> PyTree:
            replaced = dict(zip(positions, [inputs] if single else inputs, strict=True))
            return fun(*(replaced.get(i, arg) for i, arg in enumerate(args)), **kwargs)

        inputs = args[positions[0]] if single else tuple(args[i] for i in positions)
        _check_inputs(inputs)
        loss, pullback, *aux = forward(of_inputs, inputs, has_aux)
        _check_loss(loss)
        with labelled(BACKWARD):
            gradients = _pull_back(pullback, loss, inputs, sparse)
        # The outputs follow every lookup, so a later in-place update will too.
        outputs = [x for x in jax.tree.leaves((loss, aux)) if isinstance(x, jax.core.Tracer)]
        gradients = jax.tree.map(
            lambda x: after_reads(x, outputs) if is_sparse(x) else x, gradients, is_leaf=is_sparse
        )
        return ((loss, *aux) if has_aux else loss), gradients

    return value_and_gradient_function


def _pull_back(
    pullback: Callable[[jax.Array], PyTree], loss: jax.Array, inputs: PyTree, sparse: PyTree
) -> PyTree:
    with_paths, structure = jax.tree.flatten_with_path(inputs)
    try:
        choices = jax.tree.leaves(jax.tree.broadcast(sparse, inputs))
    except ValueError as error:
        raise ValueError(f"sparse must be a pytree prefix of the gradient: {error}") from None
    one = jnp.ones_like(loss)

    def wants_rows(index: int, reach: Reach) -> bool:
        is_table = not _is_read_in_parts(reach, np.shape(with_paths[index][1]))
        return is_table if choices[index] == "auto" else choices[index]

    try:
        traced = trace(lambda pullback, one: jax.tree.leaves(pullback(one)), pullback, one)
    except NEEDS_VALUES:  # a custom backward rule that branches on values can only be run
        gradients = jax.tree.leaves(pullback(one))
    else:
        gradients = [x for x, _ in pull_back(traced.jaxpr, traced.inputs, wants_rows)]

    for index, (gradient, (path, _)) in enumerate(zip(gradients, with_paths, strict=True)):
        if is_sparse(gradient):
            continue
        gradients[index] = jnp.asarray(gradient)
        if choices[index] is True:
            raise ValueError(
                f"sparse=True, but the input{jax.tree_util.keystr(path)} of shape "
                f"{np.shape(gradient)} is not read only through row lookups. tfl.explain shows "
                "the line that reads it whole; pass 'auto' to allow a dense gradient."
            )
    return jax.tree.unflatten(structure, gradients)


def _is_read_in_parts(reach: Reach, shape: tuple[int, ...]) -> bool:
    """As in `x[0] * x[1]` of a vector, or `w[0]` and `w[1]` of two layers: these are no tables."""
    if not reach.fixed or len(shape) == 1:
        return bool(reach.fixed)
    return sum(map(len, reach.fixed)) >= shape[0] == len(set().union(*reach.fixed))


def _positions(numbers: Sequence[int], count: int) -> list[int]:
    if not all(-count <= number < count for number in numbers):
        raise TypeError(f"argnums is {numbers}, but only {count} positional arguments were passed.")
    positions = [number % count for number in numbers]
    if len(set(positions)) != len(positions):
        raise ValueError(f"argnums must not name an argument twice, got {numbers}.")
    return positions


def _check_inputs(inputs: PyTree) -> None:
    for path, leaf in jax.tree.leaves_with_path(inputs, is_leaf=is_sparse):
        dtype = "an IndexedSlices" if is_sparse(leaf) else jax.typeof(leaf).dtype
        if is_sparse(leaf) or not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(
                f"Gradients need float arrays, but the input{jax.tree_util.keystr(path)} is "
                f"{dtype}. Convert it, or pass it in an argument that argnums does not name."
            )


def _check_loss(loss: object) -> None:
    aval = jax.typeof(loss) if isinstance(loss, jax.Array | float | np.generic) else None
    if aval is None or aval.shape or not jnp.issubdtype(aval.dtype, jnp.floating):
        raise TypeError(
            f"fun must return a real scalar, got {aval or type(loss).__name__}. Sum or average "
            "the loss, and pass has_aux=True to return more beside it."
        )
