"""Runs the pass on a whole, unchanged training step."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from .._arrays import check_arguments_fit
from .._jaxprs import labelled
from . import _keras, _steps
from ._caches import CACHES, check_row_by_row
from ._keras_copies import follow_copies
from ._keras_state import keeping_any_runs_state
from ._rewrite import rewrite
from ._sparsity_patterns import flattened
from ._speed_up import WRAPPED, mark_wrapper, masked, unwrapped
from .explain import explain_traced

Step = TypeVar("Step", bound=Callable[..., Any])


def row_sparse(step: Step, *, strict: bool = False, lazy: bool = False) -> Step:
    """Makes a training step read and write only the table rows that it looks up.

    Wrap a step written with `jax.grad` and stock optax, then jit it and donate the parameters and
    the optimizer state: `jax.jit(tfl.row_sparse(step), donate_argnums=(0, 1))`.

    Args:
        step: a pure function, except that it may change Flax NNX objects. A table that cannot
            stay sparse is updated densely.
        strict: raise a `ValueError`, with the text of `explain`, if a table is dense for any
            reason but its small size.
        lazy: for optimizers that move every row, like Adam. The optimizer's update and new
            state are kept in the rows that the gradient reads. In all other rows the update is
            zero and the state keeps its bits. All else that the step does is done in full.

    Returns:
        A function with the arguments and results of `step`. Without `lazy`, the results are equal
        up to rounding.

    >>> def step(table, ids):
    ...     return table - 0.5 * jax.grad(lambda table: table[ids].sum())(table)
    >>> jax.jit(tfl.row_sparse(step, strict=True))(jnp.ones(8), jnp.array([1, 1]))[:3].tolist()
    [1.0, 0.0, 1.0]
    >>> decayed = lambda table, ids: 0.5 * step(table, ids)
    >>> jax.jit(tfl.row_sparse(decayed, lazy=True))(jnp.ones(8), jnp.array([1]))[:3].tolist()
    [1.0, 0.25, 1.0]
    """
    if not callable(step):
        raise TypeError(f"step must be callable, got {step!r}.")
    # The pass cannot make lazy what it has already rewritten.
    plain = unwrapped(step)[0] if lazy else step
    method = _keras.train_step_in(step)
    if lazy and method:
        _keras.check_can_be_lazy(method)

    @functools.wraps(step, updated=())
    @keeping_any_runs_state()
    def sparse_step(*args: Any, **kwargs: Any) -> Any:
        check_arguments_fit(args, kwargs)
        if lazy and method:  # it may have been compiled again
            _keras.check_can_be_lazy(method)
        traced = _steps.trace_step(plain, args, kwargs, check=True)
        if CACHES:
            check_row_by_row(flattened(traced.jaxpr), traced.inputs)
        if strict:
            _check_stays_sparse(traced, lazy)
        with labelled(WRAPPED):
            outputs = rewrite(masked(traced, lazy), traced.inputs, for_speed=True)
        return traced.rebuild([x if isinstance(x, jax.Array) else jnp.asarray(x) for x in outputs])

    mark_wrapper(sparse_step, lazy)
    if method:
        _keras.prepare_for_fit(method)
        follow_copies(method.__self__, sparse_step, functools.partial(row_sparse, strict=strict))
    return cast(Step, sparse_step)


def _check_stays_sparse(traced: _steps.Step, lazy: bool) -> None:
    report = explain_traced(traced, lazy)
    if lazy and not report.tables:
        raise ValueError(
            "This step looks up no rows of its arguments, so lazy=True would change nothing. Wrap "
            "a function that both takes the gradient and applies it."
        )
    if any(not (table.sparse or table.small) for table in report.tables):
        raise ValueError(f"This step does not stay row-sparse.\n\n{report}")
