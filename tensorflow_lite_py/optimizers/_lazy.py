"""Runs any optax transform on the touched rows alone."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from .._arrays import PyTree, is_inexact
from .._jaxprs import NEEDS_VALUES
from ..kernels import keep, listed_rows, touched_rows
from ..sparse._indexed_slices import is_batched, is_sparse, restricted
from ._sparse import as_transform, sparse
from ._state_layout import held_gradients, row_layout


def lazy(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs an optax transform on only the rows that each `IndexedSlices` names.

    Untouched rows and their state stay unchanged, so `lazy(optax.adam(1e-3))` is lazy Adam: its
    moments decay only when their row is touched, which differs from dense Adam. Dense leaves get
    plain `inner`, in the same call, so a global norm covers every leaf.
    A transform that needs a whole table, as LAMB does, is computed whole and kept in those rows.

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
        masked = partial(_masked_update, inner, dict.fromkeys(tables))
        if not tables:
            return masked(updates, state, params, **extra_args)
        if any(is_batched(gradients[i]) for i in tables):
            raise ValueError(
                "This IndexedSlices has batch axes. Add it up with its .sum(0) or .mean(0), or "
                "call update under the same vmap."
            )
        try:
            tx = sparse(optax.GradientTransformationExtraArgs(inner.init, masked))
            return tx.update(updates, state, params, **extra_args)
        except NEEDS_VALUES:  # `inner` branches on values, so it can only be run, on whole tables
            dense = jax.tree.map(
                lambda x: x.to_dense() if is_sparse(x) else x, updates, is_leaf=is_sparse
            )
            ids = {i: gradients[i].indices for i in tables}
            results, state = _masked_update(inner, ids, dense, state, params, **extra_args)
            results = jax.tree.map(
                lambda x, given: restricted(x, given) if is_sparse(given) else x, results, updates
            )
            return results, state

    return optax.GradientTransformationExtraArgs(inner.init, update_fn)


def _masked_update(
    inner: optax.GradientTransformationExtraArgs,
    tables: Mapping[int, jax.Array | None],
    /,
    updates: PyTree,
    state: PyTree,
    params: PyTree = None,
    **extra_args: Any,
) -> tuple[PyTree, PyTree]:
    """`inner.update` on dense gradients, with its results kept in the rows that those read.

    `tables` came as `IndexedSlices`, with these ids if there is no pass to find them. An enclosing
    `sparse` or `row_sparse` may know the rows of any other gradient too. So a reason not to be lazy
    is left for it to raise.
    """
    structure: jax.tree_util.PyTreeDef
    with_paths, structure = jax.tree.flatten_with_path(updates)
    with_rows = [i for i, (_, x) in enumerate(with_paths) if is_inexact(x) and x.ndim and x.size]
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

    def rows_of(i: int) -> jax.Array:
        path, gradient = with_paths[i]
        if (ids := tables.get(i)) is not None:
            return listed_rows(gradient, ids)
        return touched_rows(gradient, name=jax.tree_util.keystr(path), refusal=refusals.get(i))

    touched = {i: rows_of(i) for i in with_rows}

    def kept(new: jax.Array, old: jax.Array | None, owner: int | None) -> jax.Array:
        if owner not in touched or jnp.shape(new)[:1] != touched[owner].shape:
            return new
        new = new.astype(old.dtype) if old is not None and owner in tables else new
        return keep(new, touched[owner], old)

    results, new_state = inner.update(updates, state, params, **extra_args)
    results = (kept(x, None, i) for i, x in enumerate(structure.flatten_up_to(results)))
    slots, state_structure = jax.tree.flatten(new_state)
    slots = [kept(*x) for x in zip(slots, jax.tree.leaves(state), owners, strict=True)]
    return structure.unflatten(results), jax.tree.unflatten(state_structure, slots)
