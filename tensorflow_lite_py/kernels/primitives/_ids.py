"""Row ids. The kernels take int32 ids in `[0, height]`, where `height` marks a padding slot."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from ..._arrays import concrete
from ._sharding import MeshAxes, unsplit

MAX_HEIGHT = 2**31 - 2


def per_row(column: jax.Array, rows: jax.Array) -> jax.Array:
    """Shapes one value per row so that it broadcasts against `rows`."""
    return lax.expand_dims(column, range(column.ndim, rows.ndim))


def in_range(ids: jax.Array, height: int) -> jax.Array:
    return (ids >= 0) & (ids < height)


def is_padding(ids: jax.Array, padding_id: int) -> jax.Array:
    limits = jnp.iinfo(ids.dtype)
    if not limits.min <= padding_id <= limits.max:
        return jnp.zeros_like(ids, bool)
    return ids == jnp.array(padding_id, ids.dtype)


def saturate_ids(ids: jax.Array, height: int) -> jax.Array:
    """Narrows ids to int32. Those out of range stay out of range, on the same side."""
    if ids.dtype == jnp.int32:
        return ids
    ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
    lowest = 0 if jnp.issubdtype(ids.dtype, jnp.unsignedinteger) else -1
    return jnp.clip(ids, lowest, height + 1).astype(jnp.int32)


def pad_out_of_range(ids: jax.Array, height: int) -> jax.Array:
    return jnp.where(in_range(ids, height), ids, height)


def in_shard(ids: jax.Array, height: int, axes: MeshAxes) -> jax.Array:
    """Inside `shard_map`: ids into this device's `height` rows. All others become padding."""
    first = lax.axis_index(axes) * height
    return jnp.where((ids >= first) & (ids - first < height), ids - first, height)


@partial(jax.jit, static_argnames=("height", "padded"))
def usable(ids: jax.Array, height: int, padded: bool = True) -> jax.Array:
    """Ids to write at: wrong ones become padding. Without `padded`, `height` is a wrong id too."""
    _show_checkify(ids, height + padded)
    return pad_out_of_range(ids, height)


@partial(jax.jit, static_argnames=("height", "padding_id"))
def lookup_ids(ids: jax.Array, height: int, padding_id: int | None = None) -> jax.Array:
    """Ids to read at: `padding_id` becomes `height`, and wrong ones stay wrong."""
    narrow = saturate_ids(ids, height)
    padding = False if padding_id is None else is_padding(ids, padding_id)
    _show_checkify(jnp.where(padding, 0, narrow), height)
    return jnp.where(padding, height, jnp.where(narrow == height, height + 1, narrow))


def check_in_range(ids: object, name: str, height: int, padding_id: int | None = None) -> None:
    if (host := concrete(ids)) is None:
        return
    wrong = (host < 0) | (host >= height)
    if padding_id is not None:
        wrong &= host != padding_id
    if wrong.any():
        raise ValueError(
            f"{name} holds {host[wrong].flat[0]}, outside [0, {height}). Ids never wrap round: "
            "correct the id, make room for it, or mark it as padding."
        )


def _show_checkify(ids: jax.Array, limit: int) -> None:
    """`checkify` cannot see into a kernel, so it gets an empty read at the same ids to check."""
    if ids.size != 0:
        numbers = lax.GatherDimensionNumbers((0,), collapsed_slice_dims=(1,), start_index_map=(1,))
        ids = unsplit(ids)  # the empty table is made from them, so that `vmap` splits both alike
        lax.gather(lax.broadcast(ids.any(), (0, limit)), ids[..., None], numbers, (0, 1))
