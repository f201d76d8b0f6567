"""Sums of segments whose slots are split over devices. Each device is home to a run of the sums.

Summing and reading back are each other's transpose, so a gradient takes the exchange too.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
from jax.interpreters import ad

from ..._arrays import Arrays, PyTree
from ..primitives._ids import pad_out_of_range
from ..primitives._kernel import Kernel, Tangents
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
    rows, segments = split_like(rows, segments), pad_out_of_range(segments, count).astype("int32")
    return sum_segments_p(rows, segments, count=count, place=place)[0]


def _sum(rows: jax.Array, segments: jax.Array, count: int, place: Spread) -> Arrays:
    return [split_like(jax.ops.segment_sum(unsplit(rows), unsplit(segments), count), segments)]


def _read(sums: jax.Array, segments: jax.Array, count: int, place: Spread) -> Arrays:
    return look_up_p.plain(sums, segments, mode="fill")


def _jvp(kernel: Kernel, primals: Arrays, tangents: Sequence[Any], **params: Any) -> PyTree:
    return kernel.bind(*primals, **params), kernel.bind(tangents[0], primals[1], **params)


def _transpose(
    other: Kernel, cotangents: Tangents, _: object, segments: jax.Array, **params: Any
) -> list[Any]:
    return [*other.bind(ad.instantiate_zeros(cotangents[0]), segments, **params), None]


sum_segments_p = Kernel("sum_segments", _sum, is_job=True)
read_segments_p = Kernel("read_segments", _read, is_job=True)

for _kernel, _other in (sum_segments_p, read_segments_p), (read_segments_p, sum_segments_p):
    ad.primitive_jvps[_kernel] = partial(_jvp, _kernel)
    ad.primitive_transposes[_kernel] = partial(_transpose, _other)
