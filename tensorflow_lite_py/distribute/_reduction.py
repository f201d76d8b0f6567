"""How the replicas' values combine."""

import contextlib
import enum
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._arrays import PyTree, check_fits, is_inexact, summing_dtype
from .._jaxprs import labelled
from ..kernels import gather_across
from ..sparse._indexed_slices import Gradient, IndexedSlices, from_rows, is_batched, is_sparse

ADDS_REPLICAS = "sum_over_replicas"  # labels the equations of a `Reduction.SUM`


class Reduction(enum.Enum):
    """How the replicas' values combine: `SUM`, `MEAN`, or `FIRST`, which takes replica 0's.

    Wherever one is expected, its name serves too, in either case: `"SUM"` or `"mean"`.
    """

    SUM = "sum"
    MEAN = "mean"
    FIRST = "first"


_BY_NAME = {**Reduction.__members__, "ONLY_FIRST_REPLICA": Reduction.FIRST}  # as in TensorFlow


def as_reduction(reduction: object) -> Reduction:
    found = _BY_NAME.get(reduction.upper()) if isinstance(reduction, str) else reduction
    if not isinstance(found, Reduction):
        raise TypeError(
            f"reduction must be Reduction.SUM, .MEAN or .FIRST, or one's name; got {reduction!r}."
        )
    return found


def all_reduce(tree: PyTree, reduction: Reduction | str, axis_name: Hashable) -> PyTree:
    """Combines each leaf over a mapped axis.

    Under `shard_map`, the gradient of a replicated input is already summed over the replicas, so
    reducing it again would count it twice.

    Args:
        tree: arrays and `IndexedSlices`. The latter exchange only their rows.
        reduction: how the replicas' values combine.
        axis_name: that of an enclosing `shard_map` or `vmap`.

    Returns:
        The combined tree, the same on every replica.

    >>> reduce = lambda x: tfl.distribute.all_reduce(x, tfl.distribute.Reduction.MEAN, "replicas")
    >>> jax.vmap(reduce, axis_name="replicas")(jnp.array([1.0, 3.0])).tolist()
    [2.0, 2.0]
    """
    reduction = as_reduction(reduction)

    def reduce_leaf(path: jax.tree_util.KeyPath, leaf: Any) -> Gradient:
        check_fits(leaf, f"tree{jax.tree_util.keystr(path)}")
        leaf = leaf if is_sparse(leaf) else jnp.asarray(leaf)
        if reduction is Reduction.MEAN and not is_inexact(leaf):
            raise TypeError(
                f"The mean of tree{jax.tree_util.keystr(path)} would not be {leaf.dtype}. "
                "Cast it to a float, or use Reduction.SUM."
            )
        if not is_sparse(leaf):
            return _reduce_dense(leaf, reduction, axis_name)
        if is_batched(leaf):
            return jax.vmap(lambda one: reduce_leaf(path, one))(leaf)
        return _reduce_rows(leaf, reduction, axis_name)

    with labelled(ADDS_REPLICAS) if reduction is Reduction.SUM else contextlib.nullcontext():
        return jax.tree.map_with_path(reduce_leaf, tree, is_leaf=is_sparse)


def _reduce_dense(x: jax.Array, reduction: Reduction, axis_name: Hashable) -> jax.Array:
    if reduction is Reduction.FIRST:
        x = jnp.where(lax.axis_index(axis_name) == 0, x, jnp.zeros((), x.dtype))
    total = lax.psum(x.astype(summing_dtype(x.dtype)), axis_name)
    if reduction is Reduction.MEAN:
        total = total / lax.axis_size(axis_name)
    counts_flags = x.dtype == bool and reduction is Reduction.SUM
    return total if counts_flags else total.astype(x.dtype)


def _reduce_rows(x: IndexedSlices, reduction: Reduction, axis_name: Hashable) -> IndexedSlices:
    if reduction is Reduction.FIRST:
        ids, values = (_reduce_dense(part, reduction, axis_name) for part in (x.indices, x.values))
    else:
        ids, values = gather_across(x.indices, x.values, axis_name)
    if reduction is Reduction.MEAN:
        values = values / lax.axis_size(axis_name)
    return from_rows(ids, values, x.dense_shape)
