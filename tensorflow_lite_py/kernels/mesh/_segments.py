"""Segments whose slots are split over devices. Each device is home to a run of the segments.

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
from ._shards import Shards
from ._spread import Spread, automatic_mesh


def sum_segments(rows: jax.Array, segments: jax.Array, count: int) -> jax.Array:
    """`jax.ops.segment_sum`. Its result is split like the segments, if their count divides."""
    if (place := _place_of(rows, segments, count)) is None or count % place.devices:
        return jax.ops.segment_sum(unsplit(rows), unsplit(segments), count)
    ids = pad_out_of_range(saturate_ids(segments, count), count)
    return segments_p(split_like(rows, ids), ids, count=count, place=place, reads=False)[0]


def largest_in_segment(rows: jax.Array, segments: jax.Array, count: int) -> jax.Array:
    """For each slot, its segment's maximum. Split like the segments, and with no derivative."""
    if (place := _place_of(rows, segments, count)) is None:
        whole = unsplit(segments)
        return split_like(jax.ops.segment_max(unsplit(rows), whole, count)[whole], segments)
    shards, split = Shards(-(-count // place.devices), place.axes), jax.P(place.axes)

    @jax.shard_map(mesh=place.mesh, in_specs=split, out_specs=split, check_vma=False)
    def on_device(rows: jax.Array, segments: jax.Array) -> jax.Array:
        lowest = jax.ops.segment_max(rows[:0], segments[:0], shards.own)  # of no rows yet
        best = shards.write(lambda x, i, own: x.at[i].max(own), lowest, segments, rows)
        return shards.ask(lambda i: [best[i]], segments)[0]

    return on_device(split_like(rows, segments), saturate_ids(segments, count))


def _place_of(rows: jax.Array, segments: jax.Array, count: int) -> Spread | None:
    aval = jax.typeof(segments)
    mesh = automatic_mesh(aval, jax.typeof(rows))
    place = Spread(mesh or aval.sharding.mesh, mesh.axis_names if mesh else axes_of(aval), True)
    is_static = all(isinstance(n, int) and n for n in (count, aval.size))
    return place if place.axes and is_static and aval.size % place.devices == 0 else None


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
