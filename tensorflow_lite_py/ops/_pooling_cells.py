"""A grid of cells over NHWC images, and gathers from pixels to cells and back."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..kernels import computed_once, take_pixels

Combine = Callable[[jax.Array, jax.Array], jax.Array]
Offset = jax.Array | int

_UNROLLED_AREA = 25  # the most gathers that a fold writes out with no loop
_UNROLLED_RUN = 8  # the most that it writes out in the body of a loop
_LONGEST_LOOP = 64
_LARGEST_ONE_STAGE_AREA = 255  # positions in such a cell fit a byte


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cuts:
    """One axis, cut at `boundaries` whose gaps differ by at most one."""

    boundaries: jax.Array
    length: int = dataclasses.field(metadata={"static": True})
    overlapping: bool = dataclasses.field(metadata={"static": True})

    @property
    def count(self) -> int:
        return len(self.boundaries) - 1

    @property
    def starts(self) -> jax.Array:
        return self.boundaries[:-1]

    @property
    def widths(self) -> jax.Array:
        return jnp.minimum(self.boundaries[1:] + int(self.overlapping), self.length) - self.starts

    @property
    def widest(self) -> int:
        return min(-(-self.length // self.count) + self.overlapping, self.length)

    def members(self, offset: Offset) -> tuple[jax.Array, jax.Array | None]:
        """The index at `offset` in each cell, and which cells reach that far (None for all)."""
        if isinstance(offset, int) and offset < self.length // self.count:
            return self.starts + offset, None
        return self.starts + jnp.minimum(offset, self.widths - 1), offset < self.widths

    def holders(self) -> list[tuple[jax.Array, jax.Array | None]]:
        """Each index's cell; with overlap, also the cell before and where that holds it too."""
        opens_cell = jnp.zeros(self.length, jnp.int32).at[self.starts[1:]].set(1)
        cell = jnp.cumsum(opens_cell, dtype=jnp.int32)
        if not self.overlapping:
            return [(cell, None)]
        return [(cell, None), (cell - opens_cell, opens_cell == 1)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grid:
    rows: Cuts
    cols: Cuts

    @property
    def areas(self) -> jax.Array:
        return self.rows.widths[:, None, None] * self.cols.widths[:, None]

    @property
    def largest_area(self) -> int:
        return self.rows.widest * self.cols.widest

    def stages(self) -> list["Grid"]:
        """Grids to pool by in turn. Large cells go an axis at a time, to keep the loops short.

        Columns go first, so the first maximum of the stages is the first in row-major order.
        """
        if self.largest_area <= _LARGEST_ONE_STAGE_AREA:
            return [self]
        return [Grid(_uncut(self.rows.length), self.cols), Grid(self.rows, _uncut(self.cols.count))]

    def position(self, row_offset: Offset, col_offset: Offset) -> jax.Array:
        """Numbers the pixels of a cell in row-major order, in the narrowest type that will do."""
        position = jnp.minimum(row_offset * self.cols.widest + col_offset, self.largest_area)
        return position.astype(np.min_scalar_type(self.largest_area))

    def fold(
        self,
        combine: Combine,
        identity: float,
        x: jax.Array,
        term: Combine = lambda pixels, position: pixels,
        *,
        looped: bool = False,
    ) -> jax.Array:
        """Reduces `term(pixel, its position)` over each cell, with one shifted gather a position.

        `combine` is `jnp.add`, `jnp.maximum` or `jnp.minimum`. Past its end a cell repeats its last
        pixel, which only a sum needs to mask. On the CPU, gathering whole windows and reducing
        them is an order of magnitude slower. `looped` guarantees a loop, which XLA cannot fuse
        with the operations around it.
        """
        summing = combine is jnp.add

        def read(row_offset: Offset, col_offset: Offset) -> jax.Array:
            row, row_mask = self.rows.members(row_offset)
            col, col_mask = self.cols.members(col_offset)
            terms = term(take_pixels(x, row, col), self.position(row_offset, col_offset))
            return _masked(terms, row_mask, col_mask) if summing else terms

        height, width = self.rows.widest, self.cols.widest
        if self.largest_area <= _UNROLLED_AREA and not looped:
            offsets = itertools.product(range(height), range(width))
            return functools.reduce(combine, itertools.starmap(read, offsets))

        if looped and width <= _UNROLLED_RUN:
            height = max(height, 2)  # XLA inlines a loop of one step
        loop = functools.partial(_fold_range, combine, jnp.full_like(read(0, 0), identity))
        return loop(
            lambda row_offset: loop(functools.partial(read, row_offset), width, _UNROLLED_RUN),
            height,
            _UNROLLED_RUN if width == 1 and not looped else 1,
        )

    def spread(self, share: Combine) -> jax.Array:
        """For each pixel, the sum of `share(cell's row, cell's column)` over the cells it is in."""
        holders = itertools.product(self.rows.holders(), self.cols.holders())
        shares = (
            _masked(share(row, col), row_mask, col_mask)
            for (row, row_mask), (col, col_mask) in holders
        )
        return computed_once(functools.reduce(jnp.add, shares))


def _uncut(length: int) -> Cuts:
    return Cuts(jnp.arange(length + 1, dtype=jnp.int32), length, overlapping=False)


def _masked(x: jax.Array, row_mask: jax.Array | None, col_mask: jax.Array | None) -> jax.Array:
    """Selects instead of multiplying by zero, so that an inf or NaN stays in its own cells."""
    if row_mask is not None:
        x = jnp.where(row_mask[:, None, None], x, 0)
    if col_mask is not None:
        x = jnp.where(col_mask[:, None], x, 0)
    return x


def _fold_range(
    combine: Combine, empty: jax.Array, read: Callable[[Offset], jax.Array], count: int, unroll: int
) -> jax.Array:
    """Combines `read(0)` to `read(count - 1)`. It may read further, which must do no harm."""
    if count <= unroll:
        return functools.reduce(combine, map(read, range(count)))
    if unroll == 1 and count <= _LONGEST_LOOP:
        return lax.fori_loop(0, jnp.int32(count), lambda i, so_far: combine(so_far, read(i)), empty)
    # Nested short loops keep the rounding error of a long sum small.
    run = -(-count // -(-count // unroll)) if unroll > 1 else min(math.isqrt(count), _LONGEST_LOOP)

    def read_run(i: Offset) -> jax.Array:
        return _fold_range(combine, empty, lambda j: read(i * run + j), run, unroll)

    return _fold_range(combine, empty, read_run, -(-count // run), 1)
