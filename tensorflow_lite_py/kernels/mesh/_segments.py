"""Sums of segments whose slots are split over devices. Each device is home to a run of the sums.

Summing and reading back are each other's transpose, so a gradient takes the exchange too.
"""

from typing import Any

import jax
from jax.interpreters import ad

from ..._arrays import Arrays, PyTree
from ..primitives._ids import pad_out_of_range, saturate_ids
from ..primitives._kernel import Kernel
from ..primitives._lookups import look_up_p
from ..primitives._sharding import axes_of, split_like, unsplit
from ._spread import Spread, automatic_mesh


def sum_segments(rows: jax.Array, segments: jax.Array, count: int) -> jax.Array:
    """`jax.ops.segment_sum`. Its result is split like the segments, if their count divides."""
    aval = jax.typeof(segments)
    mesh = automatic_mesh(aval, jax.typeof(rows))
    place = Spread(mesh or aval.sharding.mesh, mesh.axis_names if mesh else axes_of(aval), True)
    sizes = count, aval.size
    if not (place.axes and all(isinstance(n, int) and n and n % place.devices == 0 for n in sizes)):
        return jax.ops.segment_sum(unsplit(rows), unsplit(segments), count)
    rows, segments = (
        split_like(rows, segments),
        pad_out_of_range(saturate_ids(segments, count), count),
    )
    return segments_p(rows, segments, count=count, place=place, reads=False)[0]


def _plain(x: jax.Array, segments: jax.Array, count: int, place: Spread, reads: bool) -> Arrays:
    if reads:
        return look_up_p.plain(x, segments, mode="fill")
    return [split_like(jax.ops.segment_sum(unsplit(x), unsplit(segments), count), segments)]


def _jvp(primals: Arrays, tangents: Any, **params: Any) -> PyTree:
    return segments_p(*primals, **params), segments_p(tangents[0], primals[1], **params)


def _transpose(cotangents: Any, _: object, segments: jax.Array, reads: bool, **params: Any) -> Any:
    return *segments_p(ad.instantiate_zeros(*cotangents), segments, reads=not reads, **params), None


segments_p = Kernel("segments", _plain, is_job=True)
ad.primitive_jvps[segments_p], ad.primitive_transposes[segments_p] = _jvp, _transpose
