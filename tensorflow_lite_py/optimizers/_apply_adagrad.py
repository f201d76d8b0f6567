"""TensorFlow's `ResourceSparseApplyAdagrad`, in which duplicates apply one after another."""

from functools import partial, singledispatch
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from .. import kernels
from .._arrays import (
    as_floats,
    as_ids,
    as_values,
    check_not_negative,
    promoting,
    squared_magnitude,
    summing_dtype,
)


def sparse_apply_adagrad(
    var: Any,
    accum: Any,
    lr: ArrayLike,
    grad: ArrayLike,
    indices: ArrayLike,
    *,
    update_slots: bool = True,
    use_locking: bool = False,
    epsilon: ArrayLike | None = None,
) -> tuple[Any, Any]:
    """TensorFlow's `ResourceSparseApplyAdagrad`, in which duplicates apply one after another.

    For each `i` in order: `accum[indices[i]] += grad[i]²`, then
    `var[indices[i]] -= lr · grad[i] / (√accum[indices[i]] + epsilon)`.

    On arrays it is pure, and a `jit` that donates both updates them in place. Variables are always
    updated in place.

    Args:
        var: `[rows, ...]`.
        accum: of the same shape. Make it float32 if `var` is narrower, or it will stop growing.
        lr: a scalar.
        grad: one row for each index.
        indices: a vector of row ids.
        update_slots: if false, `accum` is read but never changed.
        use_locking: has no effect on arrays.
        epsilon: added outside the root, as in `ResourceSparseApplyAdagradV2`.

    Returns:
        The new `(var, accum)`, or the two Variables, updated.

    >>> var, accum = tfl.sparse_apply_adagrad(jnp.zeros(2), jnp.zeros(2), 1.0, [3.0, 4.0], [1, 1])
    >>> round(var[1].item(), 4), accum.tolist()
    (-1.8, [0.0, 25.0])
    """
    del use_locking  # a donated buffer cannot be shared, so Variables are always locked
    return apply_to(var, accum, bool(update_slots), *as_values((lr, grad, indices, epsilon)))


@singledispatch
def apply_to(var: Any, accum: Any, update_slots: bool, *operands: ArrayLike) -> tuple[Any, Any]:
    """Updates arrays. Eager mode registers the version for Variables."""
    var, accum = as_floats(var, "var"), as_floats(accum, "accum")
    return apply_rows(var, accum, *checked(var, accum, *operands), update_slots)


def checked(
    var: Any, accum: Any, lr: ArrayLike, grad: ArrayLike, indices: ArrayLike, epsilon: ArrayLike
) -> tuple[ArrayLike, jax.Array, jax.Array, ArrayLike]:
    """Checks all, and returns the last four, with the gradient and the ids as arrays."""
    for name, array in ("var", var), ("accum", accum):
        if not jnp.issubdtype(array.dtype, jnp.inexact):
            raise TypeError(f"{name} must hold floats, got {array.dtype}. Make it float32.")
    if not var.shape or accum.shape != var.shape:
        raise ValueError(
            f"var and accum must have one shape, [rows, ...]; got {var.shape} and {accum.shape}."
        )
    ids, grad = as_ids(indices, "indices"), jnp.asarray(grad)
    if ids.ndim != 1:
        raise ValueError(f"indices must be a vector, got shape {ids.shape}. Flatten it and grad.")
    if grad.shape != (expected := (len(ids), *var.shape[1:])):
        raise ValueError(f"grad must have one row for each index: {expected}, got {grad.shape}.")
    for name, scalar in ("lr", lr), ("epsilon", epsilon):
        if scalar is not None and np.ndim(scalar) != 0:
            raise ValueError(f"{name} must be a scalar, got shape {np.shape(scalar)}.")
    if epsilon is not None:
        check_not_negative(epsilon, "epsilon")
    kernels.check_in_range(indices, "indices", var.shape[0])
    return lr, grad, ids, epsilon


@partial(jax.jit, static_argnames="update_slots")
@promoting()
def apply_rows(
    var: jax.Array,
    accum: jax.Array,
    lr: ArrayLike,
    grad: jax.Array,
    ids: jax.Array,
    epsilon: ArrayLike | None,
    update_slots: bool,
) -> tuple[jax.Array, jax.Array]:
    height, slots = len(var), len(ids)
    if slots == 0:
        return var, accum
    ids = kernels.usable(kernels.saturate_ids(kernels.unsplit(ids), height), height, padded=False)
    ids, order = lax.sort((ids, jnp.arange(slots)), num_keys=1)
    grad = kernels.unsplit(grad)[order].astype(summing_dtype(var.dtype, accum.dtype))
    groups = kernels.group_ids(ids, height)
    old_sums = kernels.take_rows(accum, ids).real.astype(grad.real.dtype)
    roots = jnp.sqrt(old_sums)
    if update_slots:
        roots = jnp.hypot(roots, _running_norms(ids, abs(grad)))
        added = kernels.sum_rows(groups.owners, [kernels.Term(squared_magnitude(grad))], slots)
        # At inf the row would never move again.
        new_sums = jnp.minimum(old_sums + added, jnp.finfo(accum.dtype).max.astype(added.dtype))
        accum = kernels.set_rows(accum, groups.ids, new_sums)
    divisors = roots if epsilon is None else roots + epsilon
    steps = jnp.where(divisors == 0, 0, grad / jnp.where(divisors == 0, 1, divisors))
    steps = kernels.sum_rows(groups.owners, [kernels.Term(-steps * lr)], slots)
    return kernels.add_rows(var, groups.ids, steps), accum


def _running_norms(sorted_ids: jax.Array, magnitudes: jax.Array) -> jax.Array:
    """For each slot, the root of the summed squares of its id's gradients so far.

    A prefix scan by doubling. `hypot` keeps 1e-30 and 3e19 from under- or overflowing.
    """
    if len(sorted_ids) == 1:
        return magnitudes
    slots = jnp.arange(len(sorted_ids))

    def absorb(norms: jax.Array, distance: jax.Array) -> tuple[jax.Array, None]:
        earlier = jnp.maximum(slots - distance, 0)
        same = kernels.per_row((slots >= distance) & (sorted_ids[earlier] == sorted_ids), norms)
        return lax.cond(
            same.any(),
            lambda: jnp.where(same, jnp.hypot(norms, norms[earlier]), norms),
            lambda: norms,
        ), None

    return lax.scan(absorb, magnitudes, 2 ** jnp.arange((len(slots) - 1).bit_length()))[0]
