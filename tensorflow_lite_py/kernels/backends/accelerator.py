"""The back end for GPUs and TPUs, where a small step's time goes to launching XLA's kernels.

Duplicates are found and summed by sorting, so no two threads meet on a popular row, and sums are
added in a fixed order. All the tables of a launch share each sort.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._arrays import Arrays
from ..._jaxprs import bind
from ..fusion._launch import Jobs, one_by_one
from ..primitives._ids import pad_out_of_range, per_row
from ..primitives._merge import Groups, group_ids_p, slot_values, sum_rows_p
from ..primitives._rows import gather
from .xla import Xla, scatter

_FIRST_BLOCK, _LATER_BLOCKS = 8, 64  # slots that are summed at once; the first reads the most
_BRANCHES = 128  # of a search, at each step


class _Call(NamedTuple):
    """A grouping's ids, or a sum's owners with a row for each."""

    keys: jax.Array
    limit: int
    rows: Any = None

    @classmethod
    def of(cls, keys: jax.Array, *terms: jax.Array, **params: Any) -> "_Call":
        if not terms:
            return cls(keys, params["height"])
        return cls(keys, params["count"], slot_values(terms, params["layout"]))

    def row_type(self) -> str:
        return "" if self.rows is None else f"{self.rows.dtype}{self.rows.shape[1:]}"


class Accelerator(Xla):
    def group_ids(self, ids: jax.Array, height: int) -> Arrays:
        return next(_group([_Call(ids, height)]))

    def sum_rows(self, *operands: jax.Array, **params: Any) -> Arrays:
        if not operands[0].size:
            return sum_rows_p.plain(*operands, **params)
        return next(_sum([_Call.of(*operands, **params)]))

    def launch(self, *arrays: jax.Array, jobs: Jobs) -> Arrays:
        given = dict(zip((id(x) for job in jobs for x in job.jaxpr.invars), arrays, strict=True))
        done: dict[int, Arrays] = {}
        for kernel, together in (group_ids_p, _group), (sum_rows_p, _sum):
            eqns = [eqn for job in jobs for eqn in job.eqns if eqn.primitive is kernel]
            calls = {id(e): _Call.of(*(given[id(x)] for x in e.invars), **e.params) for e in eqns}
            if 0 < sum(x.limit + 1 for x in calls.values()) < 2**32:
                order = sorted(calls, key=lambda key: calls[key].row_type())
                done |= zip(order, together([calls[key] for key in order]), strict=True)
        return one_by_one(
            *arrays, jobs=jobs, run=lambda eqn, xs: done.get(id(eqn)) or bind(eqn, xs)
        )


def _keys(calls: Sequence[_Call]) -> jax.Array:
    """End to end, with each call's above those of the one before."""
    lows = accumulate((x.limit + 1 for x in calls), initial=0)
    keys = (pad_out_of_range(x.keys, x.limit).astype(jnp.uint32) for x in calls)
    return jnp.concatenate([x + np.uint32(low) for x, low in zip(keys, lows, strict=False)])


def _sorted(keys: jax.Array) -> Sequence[jax.Array]:
    return lax.sort((keys, lax.iota(jnp.int32, len(keys))), num_keys=1, is_stable=True)


def _group(calls: Sequence[_Call]) -> Iterator[Arrays]:
    in_order, origins = _sorted(keys := _keys(calls))
    firsts, start = gather(origins, _count_below(in_order, keys)), 0
    for ids, height, _ in calls:
        yield list(Groups.of(ids, firsts[start : start + len(ids)] - start, height))
        start += len(ids)


def _count_below(in_order: jax.Array, keys: jax.Array) -> jax.Array:
    """`searchsorted`, for keys that are there. Its binary search would take four kernels."""
    if len(in_order) <= _BRANCHES:
        return (in_order < keys[:, None]).sum(1, jnp.int32)
    blocks = jnp.pad(in_order, (0, -len(in_order) % _BRANCHES), "edge").reshape(-1, _BRANCHES)
    block = _count_below(blocks[:, -1], keys)
    return block * _BRANCHES + (gather(blocks, block) < keys[:, None]).sum(1, jnp.int32)


def _sum(calls: Sequence[_Call]) -> Iterator[Arrays]:
    (in_order, origins), start, low = _sorted(_keys(calls)), 0, 0
    for _, alike in groupby(calls, _Call.row_type):
        _, counts, terms = zip(*alike, strict=True)
        rows, count = jnp.concatenate(terms), sum(counts) + len(counts)
        keys = (in_order[start : start + len(rows)] - np.uint32(low)).astype(jnp.int32)
        rows = gather(rows, origins[start : start + len(rows)] - start)
        totals = _sums_to_end_of_run(keys, rows, _FIRST_BLOCK)
        starts_run = (keys != jnp.roll(keys, 1)) | (lax.iota(jnp.int32, len(keys)) == 0)
        sums = jnp.zeros_like(totals, shape=(count, *totals.shape[1:]))
        sums = scatter("set", sums, jnp.where(starts_run, keys, count), totals, sums.shape)
        # Each call's last row is the sum of its padding.
        yield from ([x[:-1]] for x in lax.split(sums, [n + 1 for n in counts]))
        start, low = start + len(rows), low + count


def _sums_to_end_of_run(keys: jax.Array, rows: jax.Array, size: int) -> jax.Array:
    """For each slot, its row plus the later ones with the same key. The keys are sorted."""
    slots, size = len(keys), min(size, len(keys))
    spare = [(0, -slots % size)]
    keys = jnp.pad(keys, spare, mode="edge").reshape(-1, size)
    rows = jnp.pad(rows, spare + [(0, 0)] * (rows.ndim - 1)).reshape(*keys.shape, *rows.shape[1:])
    follows = jnp.triu(keys[:, :, None] == keys[:, None])
    sums = jnp.where(per_row(follows, rows[:, None]), rows[:, None], 0).sum(2, rows.dtype)
    if len(keys) > 1:  # a run that reaches the next block goes on from that block's first slot
        beyond = jnp.roll(_sums_to_end_of_run(keys[:, 0], sums[:, 0], _LATER_BLOCKS), -1, 0)
        goes_on = keys == jnp.pad(keys[1:, :1], [(0, 1), (0, 0)], constant_values=-1)
        sums += jnp.where(per_row(goes_on, sums), beyond[:, None], 0)
    return lax.collapse(sums, 0, 2)[:slots]
