"""What `row_sparse` and `explain` share: a step's masked program, and the mark on its wrapper."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from ._steps import Step
from .lazy import with_masks

WRAPPED = "row_sparse"  # labels the equations that it makes


def masked(step: Step, lazy: bool) -> ClosedJaxpr:
    return with_masks(step.jaxpr, step.inputs, step.layout if lazy else None)


def mark_wrapper(wrapper: Any, lazy: bool) -> None:
    # `functools.wraps` copies attributes to other decorators' wrappers, so the mark names its own.
    wrapper._row_sparse = weakref.ref(wrapper), lazy


def unwrapped(step: Any, through_jit: bool = False) -> tuple[Callable[..., Any], bool]:
    """The step as its author wrote it, and whether it has been made lazy."""
    lazy = False
    while hasattr(step, "__wrapped__"):
        owner, is_lazy = getattr(step, "_row_sparse", (lambda: None, False))
        if owner() is step:
            lazy, through_jit = lazy or is_lazy, False  # a jit inside it is part of the step
        elif not (through_jit and isinstance(step, jax.stages.Wrapped)):
            break
        step = step.__wrapped__
    return step, lazy


def is_wrapped(step: Any) -> bool:
    """Whether `row_sparse` is among the step's decorators."""
    return hasattr(inspect.unwrap(step, stop=lambda x: hasattr(x, "_row_sparse")), "_row_sparse")
