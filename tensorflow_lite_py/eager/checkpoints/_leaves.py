"""Turns a state's leaves into arrays that TensorStore stores whole, and those back into leaves."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...sparse._sealed import is_sealed as is_key
from ...stores._records import Records
from ..variables._variable import cell_of, is_variable
from . import _boxes as boxes
from ._boxes import Box, Shape, all_of, box_at, chunk_of, cut, row_axes, shape_of, within
from ._buffers import Fill, in_jax, in_numpy, reused
from ._processes import in_threads
from ._storage import tensorstore

_MOST_AXES = 32  # TensorStore's limit
# Fingerprints of shorter rows would add over an eighth, and a smaller array's are not worth a file.
_LEAST_ROW_BYTES, _LEAST_ELEMENTS = 64, 2**14


def check_savable(name: str, leaf: Any) -> None:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError(f"{name!r} is a ShapeDtypeStruct, which has no values.")
    if isinstance(leaf, int) and not -(2**63) <= leaf < 2**64:
        raise ValueError(f"{name!r} does not fit 64 bits. Save it as an array of its words.")
    if isinstance(leaf, int | float) or is_key(leaf) or 0 in leaf.shape:
        return
    if len(leaf.shape) > _MOST_AXES:
        raise ValueError(f"{name!r} has more than {_MOST_AXES} axes. Reshape it.")
    try:
        tensorstore().dtype(leaf.dtype.name)
    except ValueError:
        raise TypeError(
            f"{name!r} is of dtype {leaf.dtype}, which a checkpoint cannot hold. Cast it to a "
            "usual type of number, or view it as unsigned integers."
        ) from None


class Held(NamedTuple):
    """What this process holds of a value, in NumPy. On a CPU, that takes no copy."""

    shape: Shape
    dtype: np.dtype
    shard_shape: Shape
    shards: dict[Box, np.ndarray]

    @classmethod
    def of(cls, value: Any, with_replicas: bool = False) -> "Held":
        """Without replicas, one process holds each shard, and process 0 any local value."""
        value = jax.random.key_data(value) if is_key(value) else value
        is_first = with_replicas or jax.process_index() == 0
        if not isinstance(value, jax.Array):
            value = value if isinstance(value, Records) else np.asarray(value)
            shards = {all_of(value.shape): value} if is_first else {}
            return cls(value.shape, value.dtype.newbyteorder("="), value.shape, shards)
        shards = {
            box_at(x.index, value.shape): np.asarray(x.data)
            for x in value.addressable_shards
            if (with_replicas or x.replica_id == 0) and (is_first or not value.is_fully_addressable)
        }
        return cls(value.shape, value.dtype, value.sharding.shard_shape(value.shape), shards)

    @property
    def axes(self) -> int:
        return row_axes(self.shape)

    @property
    def chunk(self) -> Shape:
        is_narrow = math.prod(self.shard_shape[self.axes :]) < 8  # each row takes working memory
        return chunk_of(self.shard_shape, self.axes, boxes.BLOCK // (8 if is_narrow else 1))

    @property
    def has_prints(self) -> bool:
        row = self.shape[self.axes :]
        is_wide = math.prod(row) * self.dtype.itemsize >= _LEAST_ROW_BYTES
        is_split = row != self.shard_shape[self.axes :]
        return is_wide and not is_split and math.prod(self.shape) >= _LEAST_ELEMENTS

    def blocks(self) -> list[tuple[Box, Box]]:
        """Pairs of a shard and a block within it."""
        return [(box, x) for box in self.shards if all(box) for x in cut(box, self.chunk)]

    def read(self, box: Box, block: Box) -> np.ndarray:
        return plain(self.shards[box][within(box, block)])

    def copy_shard(self, box: Box, out: np.ndarray) -> None:
        blocks = cut(box, self.chunk) if all(box) else []
        in_threads(lambda x: np.copyto(out[within(box, x)], self.read(box, x)), blocks)


def copied(values: list[Held]) -> tuple[list[Held], np.ndarray]:
    """Values that no step can donate or change, and the memory that they lie in."""
    sizes = [math.prod(shape_of(box)) * x.dtype.itemsize for x in values for box in x.shards]
    *starts, size = np.cumsum([0, *(x + -x % 64 for x in sizes)]).tolist()
    memory, offsets = reused(size), iter(starts)

    def copy(held: Held, box: Box) -> np.ndarray:
        held.copy_shard(box, out := np.ndarray(shape_of(box), held.dtype, memory, next(offsets)))
        return out

    return [x._replace(shards={box: copy(x, box) for box in x.shards}) for x in values], memory


def plain(block: np.ndarray) -> np.ndarray:
    """With one pattern of bits for each value, as TensorStore gives it back."""
    block = np.asarray(block, block.dtype.newbyteorder("="))
    if block.dtype in (jnp.int2, jnp.int4):  # the spare bits of their bytes may hold anything
        return block.astype(np.int8).astype(block.dtype)
    # NumPy takes any byte but 0 for True. TensorStore writes it, and then refuses to read it.
    return np.asarray(block.view(np.uint8) != 0) if block.dtype == bool else block


def stays_on_host(leaf: Any) -> bool:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.sharding is None and not jax_can_hold(leaf)
    return isinstance(leaf, int | float | np.ndarray | np.generic)


def jax_can_hold(leaf: Any) -> bool:
    """JAX cuts 64 bits to 32 with no error, unless `jax_enable_x64` is on."""
    dtype = leaf.dtype
    return is_key(leaf) or (dtype.isnative and jax.dtypes.canonicalize_dtype(dtype) == dtype)


def sharding_of(leaf: object) -> jax.sharding.Sharding | None:
    """Where the restored value belongs, or None if that is not fixed."""
    if is_variable(leaf):
        cell = cell_of(leaf)
        if not cell.placement.stores_value:
            return None
        return cell.placement.sharding or (sharding_of(cell.array) if cell.has_value else None)
    return getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None


def built(leaf: Any, shape: Shape, dtype: np.dtype, fill: Fill) -> Any:
    """A new array, held where `leaf` is."""
    if stays_on_host(leaf):
        return in_numpy(all_of(shape), dtype, fill)
    return in_jax(shape, dtype, sharding_of(leaf), fill)


def like(leaf: Any, value: Any) -> Any:
    """What was read, as the kind of thing that `leaf` is."""
    if isinstance(leaf, Records):
        return leaf
    if isinstance(leaf, int | float):
        return type(leaf)(value.item())
    if value is None and 0 not in leaf.shape:  # it has grown from no rows
        return leaf.value if is_variable(leaf) else leaf
    if value is None:  # no empty array is stored
        value = (jnp if is_key(leaf) else np).zeros(leaf.shape, leaf.dtype)
    elif is_key(leaf):
        value = jax.random.wrap_key_data(value, dtype=leaf.dtype)
    if stays_on_host(leaf):
        value = np.asarray(value, leaf.dtype)
        return value[()] if isinstance(leaf, np.generic) else value
    return jax.device_put(value, sharding_of(leaf))
