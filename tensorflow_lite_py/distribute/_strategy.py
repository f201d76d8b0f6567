"""Data-parallel training with Variables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from numpy.lib.array_utils import normalize_axis_index

from .._arrays import Arrays, PyTree, as_values, check_arguments_fit, is_array, is_inexact, widen
from .._jaxprs import trace
from .._splices import splice_tree
from ..eager.variables import _tracing
from ..eager.variables._access import peek_stored, writing
from ..eager.variables._cell import Cell
from ..eager.variables._frame import Frame, current_frame
from ..eager.variables._function import Function, is_traced
from ..eager.variables._placement import placing
from ..eager.variables._staging import Staged, stage
from ..eager.variables._variable import is_variable
from ..sparse._indexed_slices import is_sparse
from ._reduction import Reduction, as_reduction
from ._replicas import (
    Mirrored,
    ReplicaFrame,
    ReplicaLocal,
    as_mesh,
    combine,
    is_local,
    is_split,
    split,
)
from ._split_variables import run_with_split_variables
from ._summed_once import check_summed_once


class MirroredStrategy:
    """Runs a function on every device, each with its share of the batch and all the weights.

    Args:
        mesh: with one axis. By default, all devices of all processes along `"replicas"`.

    >>> strategy = tfl.distribute.MirroredStrategy()
    >>> sums = strategy.run(jnp.sum, jnp.arange(8.0))
    >>> strategy.reduce("SUM", sums).item()
    28.0
    """

    def __init__(self, mesh: Mesh | None = None) -> None:
        self.mesh = as_mesh(mesh)
        self._compiled = Function(self._run)

    @property
    def num_replicas(self) -> int:
        """The number of devices in the mesh."""
        return self.mesh.size

    @property
    def num_replicas_in_sync(self) -> int:
        """TensorFlow's name for `num_replicas`."""
        return self.num_replicas

    def scope(self, reduction: Reduction | str | None = None) -> AbstractContextManager[None]:
        """Variables made in the block are mirrored, and streaming metrics count per replica.

        Args:
            reduction: how the replicas' operands of a write in `run` combine. With `None`, a write
                that could differ between them raises. Optimizers always sum gradients.
        """
        reduction = None if reduction is None else as_reduction(reduction)
        return placing(Mirrored.over(self.mesh, reduction))

    def replica_local_scope(self, reduction: Reduction | str) -> AbstractContextManager[None]:
        """Variables made in the block have a value for each replica, reduced when read outside."""
        return placing(ReplicaLocal.over(self.mesh, as_reduction(reduction)))

    def run(self, fn: Callable[..., PyTree], /, *args: Any, **kwargs: Any) -> PyTree:
        """Calls `fn` on every replica, compiled as by `tfl.function`.

        Arrays among the arguments are split along their leading axis; scalars, Variables and other
        objects are shared. Each array of the result gains a leading axis over the replicas.
        """
        if not callable(fn):
            raise TypeError(f"fn must be callable, got {fn!r}.")
        return self._compiled(fn, args, kwargs)

    def replica_key(self, key: jax.Array) -> jax.Array:
        """Inside `run`, a random key of this replica's own, made from one that they all share.

        >>> strategy = tfl.distribute.MirroredStrategy()
        >>> draw = lambda key: jax.random.uniform(strategy.replica_key(key))
        >>> len(set(strategy.run(draw, jax.random.key(0)).tolist())) == strategy.num_replicas
        True
        """
        if not isinstance(frame := current_frame(), ReplicaFrame):
            raise RuntimeError("Call replica_key inside the function that strategy.run runs.")
        return jax.random.fold_in(as_values(key), frame.replica_index())

    def reduce(self, reduction: Reduction | str, x: PyTree, axis: int | None = None) -> PyTree:
        """Combines a result of `run` over the replicas.

        Args:
            reduction: how their values combine.
            x: a pytree from `run`.
            axis: an axis of one replica's value to sum or average over as well, such as 0 for a
                loss for each example.
        """
        reduction = as_reduction(reduction)
        if isinstance(current_frame(), ReplicaFrame):
            raise RuntimeError("reduce takes the result of run. Inside run, use all_reduce.")
        for path, leaf in jax.tree.leaves_with_path(x):
            if jnp.shape(leaf)[:1] != (self.num_replicas,):
                raise ValueError(
                    f"x{jax.tree_util.keystr(path)} must have one entry for each of the "
                    f"{self.num_replicas} replicas, as a result of run does; got shape "
                    f"{jnp.shape(leaf)}."
                )
        if axis is None:
            return combine(x, self.mesh, reduction)
        along = partial(self._reduce_along, reduction, axis)
        return jax.tree.map(along, x, is_leaf=is_sparse)

    def _reduce_along(self, reduction: Reduction, axis: int, x: jax.Array) -> jax.Array:
        if reduction is Reduction.FIRST or is_sparse(x):
            raise ValueError("axis goes with the SUM or the MEAN of arrays. Pass axis=None.")
        axis = normalize_axis_index(axis, x.ndim - 1, "Of one replica's value")
        own = (jnp.sum if reduction is Reduction.SUM else jnp.mean)(widen(x), axis + 1)
        total = combine(own, self.mesh, reduction)
        return total.astype(x.dtype) if is_inexact(x) else total

    def _run(self, fn: Callable[..., PyTree], args: PyTree, kwargs: PyTree) -> PyTree:
        frame = current_frame()
        nested = isinstance(frame, ReplicaFrame)
        if frame is None or nested or _tracing.surroundings().base is not frame.trace:
            raise RuntimeError(
                "strategy.run cannot be called inside another run, jax.jit, scan or cond. Call it "
                "eagerly or inside a tfl.function."
            )
        self._check_divides(args, kwargs)
        check_arguments_fit(args, kwargs, is_variable)
        arrays, with_shares = splice_tree((args, kwargs), is_array, is_variable)
        arrays = [split(x, self.mesh) if x.ndim else x for x in arrays]
        specs = [self._spec(x.ndim > 0) for x in arrays]

        def call(*shares: jax.Array) -> PyTree:
            args, kwargs = with_shares(shares)
            with self.scope():
                result = fn(*args, **kwargs)
            return jax.tree.map(lambda x: jnp.asarray(x) if is_traced(x) else x, result)

        return self._execute(self._stage(call, arrays, specs, frame), arrays, specs, frame)

    def _stage(
        self, call: Callable[..., PyTree], arrays: Arrays, specs: list[P], frame: Frame
    ) -> Staged:
        """Traces `call` for one replica, which tells what Variables `shard_map` must be given."""
        differentiated = frame.differentiated or _tracing.may_be_differentiated()
        replica, programs = ReplicaFrame(self.mesh, frame.may_create, differentiated), []

        def on_replica(shares: list[jax.Array]) -> None:
            programs.append(stage(call, shares, replica))

        mapped = jax.shard_map(on_replica, mesh=self.mesh, in_specs=(specs,), out_specs=None)
        jax.eval_shape(mapped, arrays)
        check_summed_once(programs[0].jaxpr)
        frame.has_created |= replica.has_created
        return programs[0]

    def _execute(self, program: Staged, arrays: Arrays, specs: list[P], frame: Frame) -> PyTree:
        stored, traces = list(map(peek_stored, program.reads)), []

        def own(stored: Arrays) -> Arrays:
            return [x[0] if is_local(v) else x for v, x in zip(program.reads, stored, strict=True)]

        def on_replica(stored: Arrays, shares: Arrays) -> tuple[Arrays, Arrays]:
            outputs, new = program.run(own(stored), program.captured, shares)
            new = [x[None] if is_local(v) else x for v, x in zip(program.writes, new, strict=True)]
            return [jnp.asarray(x)[None] for x in outputs], new

        def as_if_whole(stored: Arrays, shares: Arrays) -> None:
            traces.append(trace(program.run, own(stored), program.captured, shares).jaxpr)

        in_specs = self._specs(program.reads), specs
        mapped = partial(jax.shard_map, mesh=self.mesh, in_specs=in_specs)
        if any(map(is_split, [*program.reads, *program.writes])):
            whole = [
                jax.ShapeDtypeStruct(x.shape, x.dtype) if is_split(v) else x
                for v, x in zip(program.reads, stored, strict=True)
            ]
            jax.eval_shape(mapped(as_if_whole, out_specs=None), whole, arrays)
            outputs, new = run_with_split_variables(program, traces[0], stored, arrays, self.mesh)
        else:
            out_specs = self._spec(True), self._specs(program.writes)
            outputs, new = mapped(on_replica, out_specs=out_specs)(stored, arrays)
        with writing(program.writes, new):
            frame.written.update(zip(program.writes, new, strict=True))
        return program.rebuild(outputs)

    def _spec(self, by_replica: bool) -> P:
        return P(*self.mesh.axis_names) if by_replica else P()

    def _specs(self, cells: Sequence[Cell]) -> list[P]:
        return [self._spec(is_local(cell)) for cell in cells]

    def _check_divides(self, args: PyTree, kwargs: PyTree) -> None:
        whole = lambda x: is_variable(x) or is_sparse(x)  # noqa: E731
        for kind, tree in ("args", args), ("kwargs", kwargs):
            for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=whole):
                name = kind + jax.tree_util.keystr(path)
                if is_sparse(leaf):
                    raise TypeError(f"{name} is an IndexedSlices. Pass its values and indices.")
                if is_array(leaf) and leaf.ndim and (pad := -len(leaf) % self.num_replicas):
                    raise ValueError(
                        f"{name} has {len(leaf)} rows, which {self.num_replicas} replicas cannot "
                        "share evenly. Pad the batch, and give the padding zero weight in the loss "
                        "and the metrics:\n"
                        f"    weights = jnp.pad(jnp.ones({len(leaf)}), (0, {pad}))\n"
                        f"    x = jnp.pad(x, [(0, {pad})] + [(0, 0)] * (x.ndim - 1))"
                    )
