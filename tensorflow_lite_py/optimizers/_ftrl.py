"""Follow the regularised leader, as Keras and TensorFlow have it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from .._arrays import PyTree, as_floats, check_not_negative, concrete, promoting, summing_dtype
from ..sparse._indexed_slices import is_sparse


class FtrlState(NamedTuple):
    """The state of `ftrl`.

    Attributes:
        count: the steps taken, for schedules.
        sum_of_squares: each weight's sum of squared gradients.
        linear: each weight's linear term, which the paper calls z.
    """

    count: jax.Array  # type: ignore[assignment]
    sum_of_squares: PyTree
    linear: PyTree


def ftrl(
    learning_rate: optax.ScalarOrSchedule,
    *,
    learning_rate_power: ArrayLike = -0.5,
    initial_accumulator_value: ArrayLike = 0.1,
    l1: ArrayLike = 0.0,
    l2: ArrayLike = 0.0,
    l2_shrinkage: ArrayLike = 0.0,
    beta: ArrayLike = 0.0,
) -> optax.GradientTransformationExtraArgs:
    """FTRL-Proximal, as in Keras's `Ftrl`.

    A step sets each weight from its state alone, so the first step sets every untouched row to 0.
    For a table, use `lazy(ftrl(...))`. That is TensorFlow's `ResourceSparseApplyFtrlV2`, with
    duplicates summed first.

    See McMahan et al., "Ad Click Prediction: a View from the Trenches" (2013).

    Args:
        learning_rate: a number, or a schedule of the step count. A step at a rate of 0 changes
            neither the weights nor the sums, where Keras gives NaN.
        learning_rate_power: 0 or less. The rate is scaled by the sum of squares to this power.
        initial_accumulator_value: where the sum of squares starts.
        l1: a penalty that makes small weights exactly 0.
        l2: a penalty that steadies the weights.
        l2_shrinkage: a penalty on the weights' size, added to their gradient.
        beta: the paper's β, which lowers the rate of the first steps.

    Returns:
        A transform whose `update` needs the parameters. Its state is at least float32.

    >>> weights, tx = jnp.zeros(2), tfl.optimizers.ftrl(1.0, initial_accumulator_value=0.0, l1=2.0)
    >>> updates, _ = tx.update(jnp.array([1.0, -4.0]), tx.init(weights), weights)
    >>> optax.apply_updates(weights, updates).tolist()
    [0.0, 0.5]
    """
    for name, value in {"l1": l1, "l2": l2, "l2_shrinkage": l2_shrinkage, "beta": beta}.items():
        check_not_negative(value, name)
    check_not_negative(initial_accumulator_value, "initial_accumulator_value")
    if not callable(learning_rate):
        check_not_negative(learning_rate, "learning_rate")
    if (power := concrete(learning_rate_power)) is not None and not power <= 0:
        raise ValueError(f"learning_rate_power must be 0 or less, got {learning_rate_power}.")

    def filled(param: ArrayLike, value: ArrayLike) -> jax.Array:
        if jnp.iscomplexobj(param := as_floats(param, "Each parameter")):
            raise TypeError(f"ftrl needs real parameters, got {param.dtype}.")
        return jnp.full_like(param, value, summing_dtype(param.dtype))

    def init_fn(params: PyTree) -> FtrlState:
        sums = jax.tree.map(lambda x: filled(x, initial_accumulator_value), params)
        return FtrlState(jnp.zeros((), jnp.int32), sums, jax.tree.map(jnp.zeros_like, sums))

    def scale_of(sums: jax.Array) -> jax.Array:
        # The row kernels have a square root, but no power.
        return jnp.sqrt(sums) if power == -0.5 else sums ** jnp.negative(learning_rate_power)

    @promoting()
    def step(
        rate: ArrayLike, gradient: Any, param: jax.Array, sums: jax.Array, linear: jax.Array
    ) -> tuple[jax.Array | None, jax.Array, jax.Array]:
        if gradient is None:
            return None, sums, linear
        gradient = gradient.to_dense() if is_sparse(gradient) else gradient
        gradient, weight = (jnp.asarray(x, sums.dtype) for x in (gradient, param))
        if not gradient.shape == weight.shape == sums.shape:
            raise ValueError(
                f"A gradient, its parameter and its state have the shapes {gradient.shape}, "
                f"{weight.shape} and {sums.shape}. Make the state with this optimizer's init."
            )
        stopped = jnp.equal(rate, 0)
        rate = jnp.where(stopped, 1, rate)
        new_sums = sums + gradient * gradient
        scale = scale_of(new_sums)
        pull = (scale - scale_of(sums)) / rate - 2 * l2_shrinkage
        new_linear = linear + gradient - pull * weight
        excess = jnp.clip(new_linear, jnp.negative(l1), l1) - new_linear
        new_weight = excess / jnp.where(excess == 0, 1, (scale + beta) / rate + 2 * l2)
        return (
            jnp.where(stopped, 0, new_weight - weight).astype(jnp.result_type(param)),
            jnp.where(stopped, sums, new_sums),
            jnp.where(stopped, linear, new_linear).astype(linear.dtype),
        )

    def update_fn(
        updates: PyTree, state: FtrlState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, FtrlState]:
        if params is None:
            raise ValueError("ftrl needs the parameters: call update(gradients, state, params).")
        rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
        structure: jax.tree_util.PyTreeDef
        gradients, structure = jax.tree.flatten(updates, lambda x: x is None or is_sparse(x))
        others = map(structure.flatten_up_to, (params, state.sum_of_squares, state.linear))
        results = [step(rate, *leaves) for leaves in zip(gradients, *others, strict=True)]
        updates, sums, linear = (structure.unflatten(x[i] for x in results) for i in range(3))
        return updates, FtrlState(optax.safe_increment(state.count), sums, linear)

    return optax.GradientTransformationExtraArgs(init_fn, update_fn)
