"""The sum under a norm of many arrays."""

import functools
import operator
from collections.abc import Sequence

import jax

from ._kernel import Kernel

Axes = tuple[int, ...] | None  # None: every axis of every array, down to one scalar


def add_up(arrays: Sequence[jax.Array], axes: Axes) -> jax.Array:
    return functools.reduce(operator.add, (x.sum(axes, keepdims=axes is not None) for x in arrays))


def sum_squares(squares: Sequence[jax.Array], axes: Axes) -> jax.Array:
    """`add_up`, for arrays that hold nothing negative."""
    if len({x.shape for x in squares}) == len(squares):  # no faster form would apply
        return add_up(squares, axes)
    return sum_squares_p(*squares, axes=axes)[0]


sum_squares_p = Kernel("sum_squares", lambda *squares, axes: [add_up(squares, axes)])
