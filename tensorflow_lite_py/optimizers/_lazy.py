"""Runs any optax transform on the touched rows alone."""

from collections.abc import Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from .._arrays import PyTree, is_inexact
from .._jaxprs import NEEDS_VALUES, labelled
from ..autodiff.rules._lazy import INSIDE_LAZY
from ..kernels import mark_untouched, on_touched_p
from ..sparse._indexed_slices import Gradient, is_batched, is_sparse, restricted
from ._sparse import as_transform, sparse
from ._state_layout import held_gradients, row_layout


def lazy(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs an optax transform on only the rows that each `IndexedSlices` names.

    Untouched rows and their state stay unchanged, so `lazy(optax.adam(1e-3))` is lazy Adam: its
    moments decay only when their row is touched, which differs from dense Adam. Dense leaves get
    plain `inner`, in the same call, so a global norm covers every leaf.
    Masks see a table's real shape, but a norm or a mean of it, as in LAMB, sees the touched rows.

    Args:
        inner: an optax transform whose state is laid out by rows.

    Returns:
        A transform with `inner`'s own state.

    >>> table, tx = jnp.ones(3), tfl.optimizers.lazy(optax.adamw(0.5, weight_decay=1.0))
    >>> gradient = tfl.IndexedSlices(jnp.array([2.0]), jnp.array([1]), (3,))
    >>> updates, _ = tx.update(gradient, tx.init(table), table)
    >>> optax.apply_updates(table, updates).round(3).tolist()
    [1.0, 0.0, 1.0]
    """
    inner = as_transform(inner)

    def update_fn(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, PyTree]:
        gradients = jax.tree.leaves(updates, is_leaf=is_sparse)
        tables = [i for i, x in enumerate(gradients) if is_sparse(x)]
        marked = partial(_marked_update, inner, tables)
        if not tables:
            return marked(updates, state, params, **extra_args)
        if any(is_batched(gradients[i]) for i in tables):
            raise ValueError(
                "This IndexedSlices has batch axes. Add it up with its .sum(0) or .mean(0), or "
                "call update under the same vmap."
            )
        try:
            tx = sparse(optax.GradientTransformationExtraArgs(inner.init, marked))
            return tx.update(updates, state, params, **extra_args)
        except NEEDS_VALUES:  # `inner` branches on values, so it can only be run, on whole tables
            dense = jax.tree.map(_marked_dense, updates, is_leaf=is_sparse)
            results, state = marked(dense, state, params, **extra_args)
            results = jax.tree.map(
                lambda x, given: restricted(x, given) if is_sparse(given) else x, results, updates
            )
            return results, state

    return optax.GradientTransformationExtraArgs(inner.init, update_fn)


def _marked_update(
    inner: optax.GradientTransformationExtraArgs,
    tables: Collection[int],
    /,
    updates: PyTree,
    state: PyTree,
    params: PyTree = None,
    **extra_args: Any,
) -> tuple[PyTree, PyTree]:
    """`inner.update` on dense gradients, with all that has rows passed through `on_touched`.

    Any of them may stand for an `IndexedSlices` that an enclosing `sparse` was given. So a reason
    not to be lazy is left in the mark, and raised only if the gradient turns out to be sparse.
    """
    structure: jax.tree_util.PyTreeDef
    with_paths, structure = jax.tree.flatten_with_path(updates)
    gradients = [x for _, x in with_paths]
    with_rows = [i for i, x in enumerate(gradients) if _has_rows(x)]
    if not with_rows:
        return inner.update(updates, state, params, **extra_args)
    owners, refusals = row_layout(inner.init, updates, with_rows, state)
    for name, _ in held_gradients(state):
        refusals = dict.fromkeys(
            with_rows,
            f"lazy cannot run {name}, which holds gradients back for a later step. Stack the "
            "micro-batches' IndexedSlices with lax.map and call their .sum(0) or .mean(0) instead, "
            "or use tfl.optimizers.sparse.",
        )
    if refused := [refusals[i] for i in tables if i in refusals]:
        raise ValueError(refused[0])

    def mark(x: jax.Array, owner: int | None, *old: jax.Array, entering: bool) -> jax.Array:
        if owner not in with_rows or jnp.shape(x)[:1] != gradients[owner].shape[:1]:
            return x
        path, refusal = with_paths[owner][0], refusals.get(owner)
        return on_touched_p(
            x, gradients[owner], *old, path=path, entering=entering, refusal=refusal
        )[0]

    def mark_each(tree: PyTree, entering: bool) -> PyTree:
        leaves = enumerate(structure.flatten_up_to(tree))
        return structure.unflatten(mark(x, i, entering=entering) for i, x in leaves)

    slots, state_structure = jax.tree.flatten(state)
    arguments = (
        mark_each(updates, entering=True),
        jax.tree.unflatten(state_structure, map(partial(mark, entering=True), slots, owners)),
        None if params is None else mark_each(params, entering=True),
    )
    with labelled(INSIDE_LAZY):
        results, state = inner.update(*arguments, **extra_args)
    new_slots, state_structure = jax.tree.flatten(state)
    new_slots = [
        mark(new.astype(old.dtype) if owner in tables else new, owner, old, entering=False)
        for new, old, owner in zip(new_slots, slots, owners, strict=True)
    ]
    return mark_each(results, entering=False), jax.tree.unflatten(state_structure, new_slots)


def _has_rows(gradient: jax.Array) -> bool:
    return is_inexact(gradient) and gradient.ndim > 0 and gradient.size > 0


def _marked_dense(gradient: Gradient) -> Gradient:
    return mark_untouched(gradient.to_dense()) if is_sparse(gradient) else gradient
