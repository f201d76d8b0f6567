"""Adagrad that costs the rows it touches."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from tensorflow_lite_py._arrays import (
    PyTree,
    as_floats,
    check_not_negative,
    squared_magnitude,
    summing_dtype,
    widen,
)
from tensorflow_lite_py._tuned import tuned
from tensorflow_lite_py.sparse import _cpu
from tensorflow_lite_py.sparse._indexed_slices import (
    is_batched,
    is_sparse,
    merged_wide,
    with_values,
)
from tensorflow_lite_py.sparse._rows import add_rows, per_row, take_rows

_FEW_CHUNKS = 8  # XLA spreads whole kernels over the cores, which wins until the caches overflow


class SparseAdagradState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # steps taken, for schedules
    sum_of_squares: PyTree


def sparse_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    initial_accumulator_value: ArrayLike = 0.1,
    eps: ArrayLike = 1e-7,
    *,
    update_slots: bool = True,
    rowwise: bool = False,
) -> optax.GradientTransformation:
    """`optax.adagrad` for trees that mix arrays and `IndexedSlices`.

    Duplicate rows are summed, then `acc += g²` and `update = -learning_rate · g / √(acc + eps)`.
    See Duchi et al., "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization" (2011).

    Args:
        learning_rate: a number, or a schedule of the step count.
        initial_accumulator_value: where `acc` starts. It is kept in at least float32.
        eps: added under the root.
        update_slots: if false, `acc` is read but never changed.
        rowwise: keep one accumulator for each row, fed the mean of the row's squares.

    >>> table, tx = jnp.zeros(3), tfl.optimizers.sparse_adagrad(1.0, 9.0, eps=0.0)
    >>> gradient = tfl.IndexedSlices(jnp.array([1.0, 3.0]), jnp.array([2, 2]), (3,))
    >>> updates, state = tx.update(gradient, tx.init(table))
    >>> state.sum_of_squares.tolist(), round(optax.apply_updates(table, updates)[2].item(), 4)
    ([9.0, 9.0, 25.0], -0.8)
    """
    check_not_negative(initial_accumulator_value, "initial_accumulator_value")
    check_not_negative(eps, "eps")

    def accumulator_shape(leaf: Any) -> tuple[int, ...]:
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
        updates: PyTree, state: SparseAdagradState, params: PyTree = None
    ) -> tuple[PyTree, SparseAdagradState]:
        del params
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        if np.ndim(rate) != 0:
            raise ValueError(f"learning_rate must be a scalar, got shape {np.shape(rate)}.")

        def step(path: Any, gradient: Any, accumulator: jax.Array) -> tuple[jax.Array, Any]:
            if gradient is None:
                return accumulator, None
            if is_sparse(gradient) and is_batched(gradient):
                gradient = gradient.to_dense()
            gradient = gradient if is_sparse(gradient) else as_floats(gradient, "Each gradient")
            if accumulator_shape(gradient) != accumulator.shape:
                raise ValueError(
                    f"The gradient{jax.tree_util.keystr(path)} has shape {gradient.shape}, but its "
                    f"accumulator has shape {accumulator.shape}. Make the state with this "
                    "optimizer's init, from the parameters being trained."
                )
            take = partial(_step, rate=rate, eps=eps, update_slots=update_slots)
            if not is_sparse(gradient):
                return take(accumulator, None, gradient)
            merged = merged_wide(gradient)
            accumulator, rows = take(accumulator, merged.indices, merged.values)
            return accumulator, with_values(merged, rows.astype(gradient.dtype))

        structure: Any
        leaves, structure = jax.tree.flatten_with_path(
            updates, is_leaf=lambda leaf: leaf is None or is_sparse(leaf)
        )
        accumulators = structure.flatten_up_to(state.sum_of_squares)
        steps = [step(*leaf, acc) for leaf, acc in zip(leaves, accumulators, strict=True)]
        accumulators, updates = (
            jax.tree.unflatten(structure, [s[i] for s in steps]) for i in (0, 1)
        )
        return updates, SparseAdagradState(optax.safe_increment(state.count), accumulators)

    return optax.GradientTransformation(init_fn, update_fn)


@partial(jax.jit, static_argnames="update_slots")
def _step(
    accumulator: jax.Array,
    ids: jax.Array | None,
    gradient: jax.Array,
    rate: ArrayLike,
    eps: ArrayLike,
    update_slots: bool,
) -> tuple[jax.Array, jax.Array]:
    """One step on a whole array, or on the rows at distinct `ids`."""
    at_once = partial(_step_at_once, update_slots=update_slots)
    if ids is None or len(ids) <= _FEW_CHUNKS * _cpu.STEP_CHUNK:
        return at_once(accumulator, ids, gradient, rate, eps)

    def by_chunks(*arguments: jax.Array) -> tuple[jax.Array, jax.Array]:
        *arrays, rate, eps = arguments
        return _cpu.by_chunks(partial(at_once, rate=rate, eps=eps), *arrays)

    return tuned(at_once, by_chunks, accumulator, ids, gradient, rate, eps, tables=1)


def _step_at_once(
    accumulator: jax.Array,
    ids: jax.Array | None,
    gradient: jax.Array,
    rate: ArrayLike,
    eps: ArrayLike,
    update_slots: bool,
) -> tuple[jax.Array, jax.Array]:
    wide = widen(gradient)
    if update_slots:
        squares = squared_magnitude(wide)
        if accumulator.ndim < wide.ndim:
            squares = squares.mean(tuple(range(1, wide.ndim)))
        squares = squares.astype(accumulator.dtype)
        accumulator = accumulator + squares if ids is None else add_rows(accumulator, ids, squares)
    # Reading after the write keeps the write in place.
    sums = accumulator if ids is None else take_rows(accumulator, ids)
    # On the CPU, XLA's rsqrt is slower than a root and a division.
    roots = jnp.where(sums > 0, jnp.sqrt(sums + eps), jnp.inf)
    return accumulator, (-(wide / per_row(roots, wide)) * rate).astype(gradient.dtype)


def _one_per_row(param: jax.Array) -> jax.Array:
    """An array of one number for each row, placed on the devices as `param`'s rows are."""
    return param.real.sum(tuple(range(1, param.ndim)))
