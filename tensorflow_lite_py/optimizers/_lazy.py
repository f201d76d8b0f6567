"""Runs any optax transform on the touched rows alone."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from tensorflow_lite_py._arrays import PyTree
from tensorflow_lite_py.kernels import fuse, set_rows, take_rows, zero_padding
from tensorflow_lite_py.optimizers._sparse import as_transform
from tensorflow_lite_py.sparse._indexed_slices import (
    from_merged,
    is_batched,
    is_merged,
    is_sparse,
    merged_rows,
    summands,
)

# They hold gradients back for a later step, whose rows will be other ones.
_ACCUMULATING_STATES = (optax.MultiStepsState, optax.ApplyEvery)


def lazy(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`inner`, run on only the rows that each `IndexedSlices` names.

    Untouched rows and their state keep their bits, so `lazy(optax.adam(1e-3))` is lazy Adam: its
    moments decay only when their row is touched, which differs from dense Adam. Dense leaves get
    plain `inner`, in the same call, so a global norm covers every leaf. The state is `inner`'s own.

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
        structure: Any
        gradients, structure = jax.tree.flatten(updates, is_leaf=is_sparse)
        tables = {i: x for i, x in enumerate(gradients) if is_sparse(x)}
        if not tables:
            return inner.update(updates, state, params, **extra_args)
        if any(map(is_batched, tables.values())):
            raise ValueError("This IndexedSlices has batch axes. Call update under the same vmap.")
        weights = None if params is None else structure.flatten_up_to(params)
        slots, state_structure = jax.tree.flatten(state)
        owners = _state_owners(inner.init, structure, weights or gradients, list(tables), state)

        @fuse
        def on_touched_rows() -> tuple[dict[int, jax.Array], list[Any], PyTree]:
            ids, rows = {}, list(gradients)
            for i, table in tables.items():
                ids[i], sums = merged_rows(summands(table), table.shape[0], is_merged(table))
                rows[i] = sums.astype(table.dtype)

            def touched(array: Any, table: int | None) -> Any:
                if table not in ids:
                    return array
                return zero_padding(ids[table], take_rows(array, ids[table]), len(array))

            results, new_state = inner.update(
                jax.tree.unflatten(structure, rows),
                jax.tree.unflatten(state_structure, map(touched, slots, owners)),
                weights
                and jax.tree.unflatten(structure, [touched(x, i) for i, x in enumerate(weights)]),
                **extra_args,
            )
            new_slots = [
                new if table is None else set_rows(old, ids[table], new)
                for old, new, table in zip(slots, jax.tree.leaves(new_state), owners, strict=True)
            ]
            results = structure.flatten_up_to(results)
            for i, table in tables.items():
                results[i] = zero_padding(ids[i], results[i], table.shape[0])
            return ids, results, jax.tree.unflatten(jax.tree.structure(new_state), new_slots)

        ids, results, new_state = on_touched_rows()
        for i, table in tables.items():
            results[i] = from_merged(ids[i], results[i], table.dense_shape)
        return jax.tree.unflatten(structure, results), new_state

    return optax.GradientTransformationExtraArgs(inner.init, update_fn)


def _state_owners(
    init: Callable[..., PyTree], structure: Any, leaves: list[Any], tables: list[int], state: PyTree
) -> list[int | None]:
    """For each leaf of the state, the table whose rows it follows, if any.

    Found by initialising on imagined tables: each is made taller by its own amount, then wider.
    """

    def state_shapes(resize: Callable[[int, tuple[int, ...]], tuple[int, ...]]) -> list[Any]:
        params = [
            jax.ShapeDtypeStruct(resize(tables.index(i), x.shape), x.dtype) if i in tables else x
            for i, x in enumerate(leaves)
        ]
        return [
            x.shape
            for x in jax.tree.leaves(jax.eval_shape(init, jax.tree.unflatten(structure, params)))
        ]

    is_accumulating = lambda node: isinstance(node, _ACCUMULATING_STATES)  # noqa: E731
    for node in filter(is_accumulating, jax.tree.leaves(state, is_leaf=is_accumulating)):
        raise ValueError(
            f"lazy cannot run {type(node).__name__}, which holds gradients back for a later step. "
            "Add the micro-batches' IndexedSlices up instead, or use tfl.optimizers.sparse."
        )
    actual = jax.tree.leaves_with_path(state)
    taller = state_shapes(lambda rank, shape: (shape[0] + rank + 1, *shape[1:]))
    wider = state_shapes(lambda _, shape: (shape[0], *(2 * size for size in shape[1:])))
    if not len(actual) == len(taller) == len(wider):
        raise ValueError("This state was not made by this optimizer's init, for these parameters.")
    owners: list[int | None] = []
    for (path, leaf), tall, wide in zip(actual, taller, wider, strict=True):
        shape = np.shape(leaf)
        if shape == tall == wide:
            owners.append(None)
            continue
        rank = tall[0] - shape[0] - 1 if shape and tall and shape[1:] == tall[1:] else -1
        if not (0 <= rank < len(tables) and leaves[tables[rank]].shape[0] == shape[0]):
            raise ValueError(
                f"lazy needs state that is laid out by rows, but {_name_of(state, path)} has shape "
                f"{shape}. Use tfl.optimizers.sparse for this transform; it gives the dense result."
            )
        owners.append(tables[rank])
    return owners


def _name_of(state: PyTree, path: tuple[Any, ...]) -> str:
    """Like `FactoredState.v_row['table']`: the path, from the innermost optax state on it."""
    name = "state"
    for key in path:
        if hasattr(state, "_fields"):
            name = type(state).__name__
        name += jax.tree_util.keystr((key,))
        children, _ = jax.tree.flatten_with_path(state, is_leaf=lambda x, root=state: x is not root)
        state = dict(children)[(key,)]
    return name
