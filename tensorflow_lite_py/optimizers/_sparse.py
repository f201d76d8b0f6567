"""Lets stock optax transforms take row-sparse gradients."""

from typing import Any

import jax
import optax

from .._arrays import PyTree, is_array
from .._jaxprs import trace
from ..autodiff._caches import CACHES, check_row_by_row
from ..autodiff._rewrite import rewrite
from ..autodiff._sparsity_patterns import flattened
from ..autodiff.lazy import with_masks
from ..sparse._indexed_slices import is_batched, is_sparse


def sparse(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Lets an optax transform take gradients that hold `IndexedSlices`.

    An update stays an `IndexedSlices`, and costs only its rows, wherever the arithmetic allows:
    scaling, schedules, clipping, SGD and Adagrad do. Momentum and weight decay move every row, so
    they give a dense update; see `lazy` for those.

    Args:
        inner: any optax transform.

    Returns:
        A transform with `inner`'s own results and state.

    >>> tx = tfl.optimizers.sparse(optax.chain(optax.clip(1.0), optax.sgd(0.5)))
    >>> gradient = tfl.IndexedSlices(jnp.array([0.75, 0.75]), jnp.array([2, 2]), (4,))
    >>> updates, _ = tx.update(gradient, tx.init(jnp.zeros(4)))
    >>> type(updates).__name__, updates.to_dense().tolist()
    ('IndexedSlices', [0.0, 0.0, -0.5, 0.0])
    """
    inner = as_transform(inner)

    def update_fn(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, PyTree]:
        leaves, structure = jax.tree.flatten(
            (updates, state, params, extra_args), is_leaf=is_sparse
        )
        leaves = [x.to_dense() if is_sparse(x) and is_batched(x) else x for x in leaves]
        sparse_at = {
            (path, leaf.shape)
            for path, leaf in jax.tree.leaves_with_path(updates, is_leaf=is_sparse)
            if is_sparse(leaf)
        }
        may_be_sparse: list[bool] = []

        def dense_update(
            updates: PyTree, state: PyTree, params: PyTree, extra_args: PyTree
        ) -> PyTree:
            updates, state = inner.update(updates, state, params, **extra_args)
            for path, leaf in jax.tree.leaves_with_path(updates):
                if is_array(leaf):
                    may_be_sparse.append((path, leaf.shape) in sparse_at)
            may_be_sparse.extend(False for leaf in jax.tree.leaves(state) if is_array(leaf))
            return updates, state

        if not (sparse_at or any(map(is_sparse, leaves))):
            return dense_update(*jax.tree.unflatten(structure, leaves))
        as_dense = (jax.eval_shape(x.to_dense) if is_sparse(x) else x for x in leaves)
        traced = trace(dense_update, *jax.tree.unflatten(structure, as_dense))
        arguments = [x for x in leaves if is_sparse(x) or is_array(x)]
        if CACHES:
            check_row_by_row(flattened(traced.jaxpr), arguments)
        jaxpr = with_masks(traced.jaxpr, arguments)
        return traced.rebuild(rewrite(jaxpr, arguments, may_be_sparse=may_be_sparse))

    return optax.GradientTransformationExtraArgs(inner.init, update_fn)


def as_transform(
    inner: optax.GradientTransformation, name: str = "inner"
) -> optax.GradientTransformationExtraArgs:
    if not (hasattr(inner, "init") and hasattr(inner, "update")):
        raise TypeError(f"{name} must be an optax transform, like optax.adam(1e-3); got {inner!r}.")
    if isinstance(inner, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(inner.init, inner.update)
    return optax.with_extra_args_support(inner)
