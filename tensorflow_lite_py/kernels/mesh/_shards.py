"""Runs any function where its rows are, through the exchange."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax

from ..._arrays import Arrays, PyTree
from ..primitives._ids import pad_out_of_range
from ..primitives._sharding import MeshAxes
from ._exchange import RemoteCall, run_at_homes
from ._merge import capacity


@jax.tree_util.register_static
@dataclass(frozen=True)
class Shards:
    """Each device along `axes` of a `shard_map` holds `own` rows. With no axes, one holds all.

    A function gets ids into one device's rows, with `own` for padding, and a row of each of
    `values` for each id. It may be called several times, on some of the ids.
    """

    own: int
    axes: MeshAxes = ()

    @property
    def height(self) -> int:
        return self.own * lax.axis_size(self.axes)

    @property
    def first(self) -> Any:
        return lax.axis_index(self.axes) * self.own if self.axes else 0

    def ask(self, answer: Callable[..., Arrays], ids: jax.Array, *values: jax.Array) -> Arrays:
        """`answer(ids, *values)`, which has a row for each id."""
        return self._run(lambda ids, _, own: ([], answer(ids, *own)), [], ids, values)[1]

    def write(self, write: Any, tree: PyTree, ids: jax.Array, *values: jax.Array) -> PyTree:
        """`write(tree, ids, *values)`, which gives the new tree."""
        return self._run(lambda ids, x, own: (write(x, ids, *own), []), tree, ids, values)[0]

    def from_later(self, x: jax.Array, hops: int) -> jax.Array:
        """`x` of the device that is so many further on. `ppermute` counts in the mesh's order."""
        sizes = {k: n for k, n in jax.sharding.get_abstract_mesh().shape.items() if k in self.axes}
        ring = np.arange(self.height // self.own).reshape(*sizes.values())
        ring = ring.transpose(*map([*sizes].index, self.axes)).ravel()
        return lax.ppermute(x, tuple(sizes), np.stack([np.roll(ring, -hops), ring], 1).tolist())

    def _run(self, run: Any, tree: PyTree, ids: jax.Array, values: Arrays) -> PyTree:
        if not self.axes:
            return run(pad_out_of_range(ids, self.own), tree, values)
        room = capacity(len(ids), lax.axis_size(self.axes))
        return run_at_homes([RemoteCall(run, ids, self.height, room, tree, values)], self.axes)[0]
