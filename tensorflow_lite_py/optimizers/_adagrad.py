"""Adagrad that costs the rows it touches."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from .._arrays import (
    PyTree,
    as_floats,
    check_not_negative,
    promoting,
    squared_magnitude,
    summing_dtype,
    widen,
)
from ..kernels import fuse, per_row, set_rows, take_rows, zero_padding
from ..sparse._indexed_slices import Gradient, from_summands, is_batched, is_sparse, summands
from ..sparse._summands import Summands


class SparseAdagradState(NamedTuple):
    """The state of `sparse_adagrad`.

    Attributes:
        count: the steps taken, for schedules.
        sum_of_squares: the accumulators: one for each weight, or with `rowwise` for each row.
    """

    count: jax.Array  # type: ignore[assignment]
    sum_of_squares: PyTree


def sparse_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    *,
    update_slots: bool = True,
    rowwise: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adagrad` for trees that mix arrays and `IndexedSlices`.

    Duplicate rows are summed, then `acc += g²` and `update = -learning_rate · g / √(acc + eps)`.
    See Duchi et al., "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization" (2011).

    It works in `optax.chain`, `optax.inject_hyperparams`, Flax's `TrainState` and `nnx.Optimizer`.
    Like optax's own transforms, it ignores extra arguments to `update`.

    Args:
        learning_rate: a number, or a schedule of the step count.
        initial_accumulator_value: where `acc` starts. It is kept in at least float32.
        eps: added under the root.
        update_slots: if false, `acc` is read but never changed.
        rowwise: keep one accumulator for each row of every leaf, fed the mean of its squares.

    Returns:
        A transform whose update for an `IndexedSlices` is one too.

    >>> table, tx = jnp.zeros(3), tfl.optimizers.sparse_adagrad(1.0, 9.0, eps=0.0)
    >>> gradient = tfl.IndexedSlices(jnp.array([1.0, 3.0]), jnp.array([2, 2]), (3,))
    >>> updates, state = tx.update(gradient, tx.init(table))
    >>> state.sum_of_squares.tolist(), round(optax.apply_updates(table, updates)[2].item(), 4)
    ([9.0, 9.0, 25.0], -0.8)
    """
    check_not_negative(initial_accumulator_value, "initial_accumulator_value")
    check_not_negative(eps, "eps")

    def accumulator_shape(leaf: Gradient) -> tuple[int, ...]:
        return tuple(leaf.shape[:1] if rowwise else leaf.shape)

    def init_accumulator(param: ArrayLike) -> jax.Array:
        param = as_floats(param, "Each parameter")
        dtype = jnp.finfo(summing_dtype(param.dtype)).dtype
        return jnp.full_like(
            _one_per_row(param) if rowwise else param, initial_accumulator_value, dtype
        )

    def init_fn(params: PyTree) -> SparseAdagradState:
        return SparseAdagradState(jnp.zeros((), jnp.int32), jax.tree.map(init_accumulator, params))

    def update_fn(
        updates: PyTree, state: SparseAdagradState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, SparseAdagradState]:
        del params, extra_args
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        if np.ndim(rate) != 0:
            raise ValueError(f"learning_rate must be a scalar, got shape {np.shape(rate)}.")

        def checked(path: jax.tree_util.KeyPath, gradient: Any, accumulator: jax.Array) -> Any:
            if gradient is None:
                return None
            if is_sparse(gradient) and is_batched(gradient):
                gradient = gradient.to_dense()
            gradient = gradient if is_sparse(gradient) else as_floats(gradient, "Each gradient")
            if accumulator_shape(gradient) != accumulator.shape:
                raise ValueError(
                    f"The gradient{jax.tree_util.keystr(path)} has shape {gradient.shape}, but its "
                    f"accumulator has shape {accumulator.shape}. Make the state with this "
                    "optimizer's init, from the parameters being trained."
                )
            return gradient

        structure: jax.tree_util.PyTreeDef
        leaves, structure = jax.tree.flatten_with_path(
            updates, is_leaf=lambda leaf: leaf is None or is_sparse(leaf)
        )
        accumulators = structure.flatten_up_to(state.sum_of_squares)
        results = [checked(*leaf, acc) for leaf, acc in zip(leaves, accumulators, strict=True)]
        tables = {}
        for i, gradient in enumerate(results):
            if is_sparse(gradient):
                tables[i] = accumulators[i], summands(gradient)
            elif gradient is not None:
                accumulators[i], results[i] = _step(
                    accumulators[i], gradient, rate, eps, update_slots
                )
        for i, (accumulator, update) in _step_tables(tables, rate, eps, update_slots).items():
            accumulators[i], results[i] = accumulator, from_summands(update)
        updates, accumulators = (jax.tree.unflatten(structure, x) for x in (results, accumulators))
        return updates, SparseAdagradState(optax.safe_increment(state.count), accumulators)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


@partial(jax.jit, static_argnames="update_slots")
def _step_tables(
    tables: dict[int, tuple[jax.Array, Summands]],
    rate: ArrayLike,
    eps: ArrayLike,
    update_slots: bool,
) -> dict[int, tuple[jax.Array, Summands]]:
    """For each accumulator and gradient, the new accumulator and the update."""

    def step(accumulator: jax.Array, gradient: Summands) -> tuple[jax.Array, Summands]:
        ids = (merged := gradient.merge()).ids
        sums, rows = _step(take_rows(accumulator, ids), merged.values, rate, eps, update_slots)
        rows = zero_padding(ids, rows.astype(gradient.terms[0].rows.dtype), len(accumulator))
        accumulator = set_rows(accumulator, ids, sums) if update_slots else accumulator
        return accumulator, merged.with_values(rows)

    return fuse(lambda: {i: step(*table) for i, table in tables.items()})()


@partial(jax.jit, static_argnames="update_slots")
@promoting()
def _step(
    sums: jax.Array, gradient: jax.Array, rate: ArrayLike, eps: ArrayLike, update_slots: bool
) -> tuple[jax.Array, jax.Array]:
    wide = widen(gradient)
    if update_slots:
        squares = squared_magnitude(wide)
        if sums.ndim < wide.ndim:
            squares = squares.mean(tuple(range(1, wide.ndim)))
        sums += squares.astype(sums.dtype)
    roots = jnp.where(sums > 0, jnp.sqrt(sums + eps), jnp.inf)
    return sums, (-(wide / per_row(roots, wide)) * rate).astype(gradient.dtype)


def _one_per_row(param: jax.Array) -> jax.Array:
    """An array of one number for each row, placed on the devices as `param`'s rows are."""
    return param.real.sum(tuple(range(1, param.ndim)))
