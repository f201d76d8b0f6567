"""Boxes within an array: a device's shard, a file's chunk, or what the two have in common."""

import itertools
import math
from typing import Any

Box = tuple[range, ...]
Shape = tuple[int, ...]

BLOCK = 2**22  # the most elements that a thread works on at once, and that one file holds


def row_axes(shape: Shape) -> int:
    """How many axes number the rows: those up to the longest. The others lie within a row."""
    return shape.index(max(shape)) + 1 if shape else 0


def box_at(index: Any, shape: Shape) -> Box:
    return tuple(range(size)[part] for part, size in zip(index, shape, strict=True))


def all_of(shape: Shape) -> Box:
    return tuple(map(range, shape))


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def overlap(a: Box, b: Box) -> Box:
    pairs = zip(a, b, strict=True)
    return tuple(range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in pairs)


def within(outer: Box, box: Box) -> tuple[Any, ...]:
    """The index of `box` in an array that holds `outer`. The dots keep a scalar an array."""
    pairs = zip(outer, box, strict=True)
    return *(slice(x.start - at.start, x.stop - at.start) for at, x in pairs), ...


def chunk_of(shape: Shape, axes: int, most: int) -> Shape:
    """A shape of at most `most` elements, or one row, that cuts the first `axes` about evenly."""
    chunk = list(shape)
    for axis in range(axes):
        fits = max(most // math.prod(shape[axis + 1 :]), 1)
        chunk[axis] = math.ceil(shape[axis] / math.ceil(shape[axis] / fits))
    return tuple(chunk)


def cut(box: Box, chunk: Shape) -> list[Box]:
    """The parts of `box` in each cell of a grid that starts at the array's corner."""
    cells = [
        [range(start, start + size) for start in range(x.start // size * size, x.stop, size)]
        for x, size in zip(box, chunk, strict=True)
    ]
    return [overlap(box, cell) for cell in itertools.product(*cells)] if all(box) else []
