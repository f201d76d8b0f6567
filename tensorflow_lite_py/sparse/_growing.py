"""Moves a vocabulary's keys, and their rows, to a taller table. The host finds each its row."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.tree_util import keystr

from .. import kernels
from .._arrays import PyTree
from .._jaxprs import trace
from ._buckets import FEW_EMPTY, WAYS, Buckets, homes_of
from ._heights import flattened, tables_in, unused_height
from ._keys import is_padding


def grown(tree: PyTree, rows: int, sources: np.ndarray, init: Callable[[int], PyTree]) -> PyTree:
    """Row `r` is the old row `sources[r]`, or `init`'s for -1. Any beyond `rows` stay last."""
    size = unused_height(named := flattened(tree)[0])
    follows, height = tables_in(named, init, trace(lambda: init(size)), size)
    if height < rows:
        raise ValueError(f"The table has {height} rows, fewer than the Vocabulary's {rows}.")
    sources = np.append(sources, np.arange(rows, height, dtype=np.int32))
    made, structure = jax.tree.flatten(init(len(sources)))
    leaves = []
    for (path, old), new, is_table in zip(named, made, follows, strict=True):
        if np.shape(new)[:1] != ((len(sources),) if is_table else np.shape(old)[:1]):
            raise ValueError(f"init({len(sources)}) gives tree{keystr(path)} {len(new)} rows.")
        leaves.append(_moved(old, new, sources) if is_table else old)
    return jax.tree.unflatten(structure, leaves)


def _moved(old: jax.Array, new: jax.Array, sources: np.ndarray, axis: int = 0) -> jax.Array:
    """`old` at `sources`, and `new` for -1. It is split as `new` is, or else as `old` is."""

    def merged(old: jax.Array, new: jax.Array, sources: jax.Array) -> jax.Array:
        old, new = (x.swapaxes(0, axis) for x in (old, new))
        rows = old.at[sources].get(mode="clip", out_sharding=kernels.sharding_of(new))
        rows = jnp.where(kernels.per_row(sources >= 0, new), rows, new.astype(old.dtype))
        return rows.swapaxes(0, axis)

    old, new = jnp.asarray(old), jnp.asarray(new)
    split = new.sharding if len(new.devices()) > 1 else old.sharding if old.committed else None
    return jax.jit(merged, out_shardings=split)(old, jax.device_put(new, split), sources)


def rehashed(table: Buckets, old: PyTree, empty: PyTree) -> tuple[PyTree, np.ndarray]:
    """Moves arrays that follow the table's rows into `empty`. Also gives each row's source."""
    sources = _sources_in(table, jax.tree.leaves(empty)[0].shape[-1])
    return jax.tree.map(lambda x, new: _moved(x, new, sources, -1), old, empty), sources


def _sources_in(table: Buckets, rows: int) -> np.ndarray:
    """For each row of a table of that height, the old row of the key that it gets, or -1."""
    keys: Any = jnp.asarray(table.keys)
    keys = np.asarray(keys if keys.is_fully_addressable else process_allgather(keys, tiled=True))
    old = np.flatnonzero(~is_padding(*keys))
    homes = np.asarray(homes_of(jnp.asarray(keys.T[old]), rows))
    sizes = np.bincount(np.arange(rows) // WAYS)
    # A key whose two homes are full evicts another, so every bucket keeps what room it can.
    for spare in range(min(FEW_EMPTY, (rows - len(old)) // len(sizes)), -1, -1):
        if (buckets := _assigned(homes, np.maximum(sizes - spare, 0))) is not None:
            sources = np.full(rows, -1, np.int32)
            sources[buckets * WAYS + _ranks(buckets)] = old
            return sources
    raise ValueError(f"The vocabulary's {len(old)} keys do not all fit {rows} rows. Ask for more.")


def _assigned(homes: np.ndarray, capacities: np.ndarray) -> np.ndarray | None:
    """A home for each key, if they fit. Keys flow from their first homes to where there is room."""
    from scipy.sparse import csgraph, csr_array  # JAX requires SciPy

    count, (first, second) = len(capacities), homes
    excess, buckets = np.bincount(first, minlength=count) - capacities, np.arange(count)
    source, sink = count, count + 1
    tails = np.concatenate([first, np.where(excess > 0, source, buckets)])
    heads = np.concatenate([second, np.where(excess > 0, buckets, sink)])
    limits = np.concatenate([first != second, abs(excess)])
    tails, heads, limits = (x.astype(np.int32) for x in (tails, heads, limits))
    graph = csr_array((limits, (tails, heads)), (count + 2,) * 2)
    result = csgraph.maximum_flow(graph, source, sink)
    if result.flow_value < excess.clip(0).sum():
        return None
    moving = result.flow[first, second] if result.flow_value else 0
    moves: np.ndarray = _ranks(first.astype(np.int64) * count + second) < moving
    return first + moves * (second - first)


def _ranks(labels: np.ndarray) -> np.ndarray:
    """How many earlier entries have the same label."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return ranks
