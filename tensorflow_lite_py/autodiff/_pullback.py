"""Runs a backward pass, and gives an `IndexedSlices` for each gradient that only lookups reach."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr

from .. import kernels
from .._arrays import is_inexact
from .._jaxprs import opened, trace
from ..sparse._indexed_slices import Gradient, from_summands, is_sparse
from ..sparse._summands import Summands
from ._reach import LOOKUPS, Reach, Reaches
from ._rewrite import rewrite
from ._spellings import plainly_spelled
from .lazy import with_masks


def pull_back(
    backward: ClosedJaxpr, inputs: Sequence[Gradient], wants_rows: Callable[[int, Reach], bool]
) -> list[tuple[Gradient, Reach]]:
    """`wants_rows` is asked about each gradient that could be sparse, given its position."""
    given = [LOOKUPS if is_sparse(x) else Reach() for x in inputs]
    reaches, spelled = Reaches(backward, given).outputs, plainly_spelled(backward)
    if spelled is not backward:  # respelled, fixed rows look like any other lookup
        pairs = zip(reaches, Reaches(spelled, given).outputs, strict=True)
        reaches = [written if written.partial else plain for written, plain in pairs]
    sparse = [
        is_inexact(x) and x.size != 0 and reach.row_axes(x.shape) == 1 and wants_rows(i, reach)
        for i, (x, reach) in enumerate(zip(backward.out_avals, reaches, strict=True))
    ]
    gradients = rewrite(spelled, inputs, may_be_sparse=sparse)
    if lost := [i for i, x in enumerate(gradients) if sparse[i] and not is_sparse(x)]:

        def masks(*arrays: jax.Array) -> list[jax.Array]:
            dense = jax.core.eval_jaxpr(*opened(spelled), *arrays)
            return [kernels.touched_rows(dense[i], name="", refusal=None) for i in lost]

        found = rewrite(with_masks(trace(masks, *backward.in_avals).jaxpr, inputs), inputs)
        for i, mask in zip(lost, found, strict=True):
            gradients[i] = _with_a_slot_for_each_row(jnp.asarray(gradients[i]), jnp.asarray(mask))
    return list(zip(gradients, reaches, strict=True))


def _with_a_slot_for_each_row(dense: jax.Array, touched: jax.Array) -> Gradient:
    """For a lookup that the pass cannot follow. It costs the table, but names the right rows."""
    every_row = jnp.arange(len(dense), dtype=jnp.int32)
    ids = jnp.where(kernels.unsplit(touched) > 0, every_row, len(dense))
    rows = kernels.zero_padding(ids, kernels.unsplit(dense), len(dense))
    return from_summands(Summands(ids, (kernels.Term(rows),), dense.shape, merged=True))
