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
    is_compiling,
    promoting,
    squared_magnitude,
    summing_dtype,
    widen,
)
from ..kernels import per_row
from ..sparse._indexed_slices import Gradient, is_batched, is_sparse
from ._sparse import sparse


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

        gradients = jax.tree.map_with_path(checked, updates, state.sum_of_squares, is_leaf=_is_leaf)
        updates, accumulators = (_update if is_compiling() else _compiled_update)(
            gradients, state.sum_of_squares, rate=rate, eps=eps, update_slots=update_slots
        )
        return updates, SparseAdagradState(optax.safe_increment(state.count), accumulators)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)


def _is_leaf(x: object) -> bool:
    return x is None or is_sparse(x)


def _dense_update(gradients: PyTree, sums: PyTree, _: None, **settings: Any) -> PyTree:
    structure: jax.tree_util.PyTreeDef
    leaves, structure = jax.tree.flatten(gradients, _is_leaf)
    pairs = zip(leaves, structure.flatten_up_to(sums), strict=True)
    results = [(None, own) if x is None else _step(x, own, **settings) for x, own in pairs]
    return tuple(structure.unflatten(x[i] for x in results) for i in range(2))


_DENSE = optax.GradientTransformationExtraArgs(optax.init_empty_state, _dense_update)
_update = sparse(_DENSE).update
# For eager calls only: a gradient that enters a `jit` forgets how its rows are laid out.
_compiled_update = jax.jit(_update, static_argnames="update_slots")


@partial(jax.jit, static_argnames="update_slots")
@promoting()
def _step(
    gradient: jax.Array, sums: jax.Array, rate: ArrayLike, eps: ArrayLike, update_slots: bool
) -> tuple[jax.Array, jax.Array]:
    wide = widen(gradient)
    if update_slots:
        squares = squared_magnitude(wide)
        if sums.ndim < wide.ndim:
            squares = squares.mean(tuple(range(1, wide.ndim)))
        sums += squares.astype(sums.dtype)
    roots = jnp.where(sums > 0, jnp.sqrt(sums + eps), jnp.inf)
    return (wide * per_row(jnp.negative(rate) / roots, wide)).astype(gradient.dtype), sums


def _one_per_row(param: jax.Array) -> jax.Array:
    """An array of one number for each row, placed on the devices as `param`'s rows are."""
    return param.real.sum(tuple(range(1, param.ndim)))
