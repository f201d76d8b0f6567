"""One view of dense and sparse input, so that each clip is written once."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._arrays import PyTree, as_floats
from ..kernels import fuse, split_like, take_rows
from ..sparse._indexed_slices import (
    from_summands,
    is_batched,
    is_sparse,
    is_spread,
    merged_summands,
    summands,
)
from ..sparse._summands import Summands


class Operand(NamedTuple):
    """A dense array as it is, or the merged rows of an `IndexedSlices`."""

    values: jax.Array
    dtype: np.dtype
    slices: Summands | None = None

    @classmethod
    def of(cls, x: Any) -> Operand:
        if is_sparse(x) and not is_batched(x):
            merged = merged_summands(x)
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
        split = {i: summands(x) for i, (_, x) in enumerate(leaves) if is_spread(x)}
        merged = fuse(lambda: {i: x.merge() for i, x in split.items()})() if split else {}
        return [
            cls(merged[i].values, leaf.dtype, merged[i])
            if i in merged
            else cls.of_floats(leaf, f"tree{jax.tree_util.keystr(path)}")
            for i, (path, leaf) in enumerate(leaves)
        ], structure

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape if self.slices is None else self.slices.shape

    def gathered(self) -> Operand:
        if self.slices is None:
            return self
        whole = self.slices.gathered()
        return Operand(whole.values, self.dtype, whole)

    def align(self, limit: jax.Array) -> jax.Array:
        """Takes what broadcasts against the whole array, and fits it to `values`."""
        if self.slices is None or limit.ndim < len(self.shape) or len(limit) == 1:
            return limit
        return split_like(take_rows(limit, self.slices.ids, self.slices.at_home), self.slices.ids)

    def rebuild(self, values: jax.Array) -> Any:
        if self.slices is None:
            return values
        return from_summands(self.slices.with_values(values.astype(self.dtype)))
