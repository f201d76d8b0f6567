"""What may stand for a table's floats: a Variable, or rows of 8-bit or 4-bit numbers."""

import json
import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial, singledispatch
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .. import kernels
from .._arrays import as_floats, promoting


@singledispatch
def borrowed(table: Any) -> AbstractContextManager[Any]:
    """The table's array, for the length of a block. A Variable gives its own, without a copy.

    It is locked meanwhile. Two locks could deadlock, so read any other Variable beforehand.
    """
    return nullcontext(table)


@dataclass(frozen=True, eq=False)
class QuantizedTable:
    """What `quantize_table` returns. It reads as float32, and has no gradient."""

    packed: jax.Array  # the pytree's one leaf: bytes, with a row for each of the table's
    bits: int
    row_shape: tuple[int, ...]

    dtype = np.dtype(np.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the table."""
        return self.packed.shape[0], *self.row_shape

    def __len__(self) -> int:
        return self.shape[0]

    @jax.jit
    @promoting()
    def dequantize(self) -> jax.Array:
        """The whole table in float32, just as lookups read it."""
        rows = kernels.decode_rows(self.packed, self.bits, math.prod(self.row_shape))
        return rows.reshape(self.shape)


Table = jax.Array | QuantizedTable


def _flatten(table: QuantizedTable) -> tuple[Any, Any]:
    # Checkpoints keep this name, and so refuse to read the bytes as those of another layout.
    name = "x".join([f"int{table.bits}", *map(str, table.row_shape)])
    return [(jax.tree_util.DictKey(name), table.packed)], (table.bits, *table.row_shape)


jax.tree_util.register_pytree_with_keys(
    QuantizedTable, _flatten, lambda x, leaves: QuantizedTable(next(iter(leaves)), x[0], x[1:])
)
jax.export.register_pytree_node_serialization(
    QuantizedTable,
    serialized_name="tensorflow_lite_py.QuantizedTable",
    serialize_auxdata=lambda layout: json.dumps(layout).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
)


def quantize_table(table: ArrayLike, bits: int = 8) -> QuantizedTable:
    """Rounds each row to one of `2**bits` even steps, from its least number to its greatest.

    A row takes 8 more bytes for its own scale and offset, so one that does not change keeps its
    bytes. A row that is not finite raises, under `jit` too. In an export, it reads as NaN.

    Args:
        table: `[rows, ...]` floats. It may be a Variable, or split over devices.
        bits: 8 or 4.

    Returns:
        A table for `embedding_lookup`, `embedding_bag`, `top_k`, `shard_table` and checkpoints.

    >>> quantized = tfl.quantize_table(jnp.array([[0.0, 7.2, 15.0]]), bits=4)
    >>> tfl.embedding_lookup(quantized, 0).tolist()
    [0.0, 7.0, 15.0]
    """
    if not isinstance(bits, int | np.integer) or bits not in (4, 8):
        raise ValueError(f"bits must be 8 or 4, and static under jit; got {bits!r}.")
    if isinstance(table, QuantizedTable):
        raise TypeError("table is quantized already. Pass the floats that it was made from.")
    with borrowed(table) as table:
        if jnp.iscomplexobj(table := as_floats(table, "table")):
            raise TypeError(f"table must be real, got {table.dtype}.")
        if table.ndim == 0 or 0 in table.shape:
            raise ValueError(f"table must be [rows, ...] and not empty, got shape {table.shape}.")
        packed, first_wrong = _encode(table, int(bits))
    if isinstance(first_wrong, jax.core.Tracer):
        (packed,) = kernels.refuse_row_p(packed, first_wrong)
    else:
        kernels.refuse_row(first_wrong)
    return QuantizedTable(packed, int(bits), table.shape[1:])


@partial(jax.custom_jvp, nondiff_argnums=(1,))
@partial(jax.jit, static_argnums=1)
@promoting()
def _encode(table: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
    """The bytes, and the first row that is not finite, or else `MAX_HEIGHT`."""
    if split := kernels.sharding_of(table):  # a row's numbers have to be together
        table = jax.sharding.reshard(table, split.update(spec=jax.P(split.spec[0])))
    packed = kernels.encode_rows(table.reshape(len(table), -1).astype(jnp.float32), bits)
    is_wrong = jnp.isnan(packed[:, -4:].view(jnp.float32)[:, 0])
    return packed, jnp.where(is_wrong, jnp.arange(len(table)), kernels.MAX_HEIGHT).min()


class QuantizedGradientError(TypeError):
    """A tape raises this at once, because it could not follow the bytes to their readers."""


@_encode.defjvp
def _refuse_gradient(*_: object) -> NoReturn:
    raise QuantizedGradientError(
        "quantize_table has no gradient. Train the float table, and quantize it to serve; to "
        "freeze it, pass jax.lax.stop_gradient(table)."
    )


def sum_bags(table: Table, ids: jax.Array, weights: jax.Array | None) -> jax.Array:
    """`kernels.sum_bags`, for either kind of table."""
    if not isinstance(table, QuantizedTable):
        return kernels.sum_bags(table, ids, weights)
    weights = jnp.float32(1) if weights is None else weights
    (sums,) = kernels.sum_quantized_bags_p(
        table.packed, ids, weights, bits=table.bits, width=math.prod(table.row_shape)
    )
    return sums.reshape(ids.shape[:-1] + table.row_shape)
