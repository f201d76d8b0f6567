"""Finds each of a vocabulary's keys a row in a taller table, on the host."""

import jax.numpy as jnp
import numpy as np

from ._buckets import FEW_EMPTY, WAYS, Buckets, homes_of, occupied


def sources_in(table: Buckets, rows: int) -> np.ndarray:
    """For each row of a table of that height, the old row of the key that it gets, or -1."""
    old = np.flatnonzero(occupied(table))
    homes = np.asarray(homes_of(jnp.asarray(np.asarray(table.keys).T[old]), rows))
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
