"""One view of dense and sparse input, so that each clip is written once."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import PyTree, as_floats
from ..kernels import take_rows
from ..sparse._indexed_slices import IndexedSlices, is_batched, is_sparse, merged_wide, with_values


class Operand(NamedTuple):
    """A dense array as it is, or the merged rows of an `IndexedSlices`."""

    values: jax.Array
    dtype: np.dtype
    slices: IndexedSlices | None = None

    @classmethod
    def of(cls, x: Any) -> Operand:
        if is_sparse(x) and not is_batched(x):
            merged = merged_wide(x)
            return cls(merged.values, x.dtype, merged)
        if not isinstance(x, jax.Array):
            x = x.to_dense() if is_sparse(x) else jnp.asarray(x)
        return cls(x, x.dtype)

    @classmethod
    def of_floats(cls, x: Any, name: str) -> Operand:
        operand = cls.of(x)
        as_floats(operand.values, name)
        return operand

    @classmethod
    def of_tree(cls, tree: PyTree) -> tuple[list[Operand], jax.tree_util.PyTreeDef]:
        leaves, structure = jax.tree.flatten_with_path(tree, is_leaf=is_sparse)
        name = jax.tree_util.keystr
        return [cls.of_floats(leaf, f"tree{name(path)}") for path, leaf in leaves], structure

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape if self.slices is None else self.slices.dense_shape

    def align(self, limit: jax.Array) -> jax.Array:
        """Takes what broadcasts against the whole array, and fits it to `values`."""
        if self.slices is None or limit.ndim < len(self.shape) or len(limit) == 1:
            return limit
        return take_rows(limit, self.slices.indices)

    def rebuild(self, values: jax.Array) -> Any:
        if self.slices is None:
            return values
        return with_values(self.slices, values.astype(self.dtype))
