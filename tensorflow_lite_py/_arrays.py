"""Argument checks and dtype rules that every op shares."""

import contextlib
import math
import operator
import reprlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

PyTree = Any
Arrays = Sequence[jax.Array]
ArrayFunction = Callable[..., Arrays]
IsLeaf = Callable[[Any], bool] | None
AxisNames = frozenset[Hashable]

_ON_HOST = np.ndarray, np.generic


def concrete(value: object) -> np.ndarray | None:
    """The value on the host, or None while it is being traced."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return None
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return None
    return np.asarray(value)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype, skew: int = 0) -> np.ndarray:
    """On a CPU, XLA borrows an aligned array, and copies one that is 8 bytes askew."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + 64, np.uint8)
    return room[(skew - room.ctypes.data) % 64 :][:size].view(dtype).reshape(shape)


def is_array(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def is_inexact(value: object) -> bool:
    """Whether an array, or its type, holds floats or complex numbers, so can have a gradient."""
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.inexact)


def as_values(tree: PyTree) -> PyTree:
    """The tree with each Variable read: a Variable is a pytree, whose one leaf is its value."""
    return jax.tree.map(lambda leaf: leaf, tree)


@contextlib.contextmanager
def promoting() -> Iterator[None]:
    """For arithmetic that mixes ranks or dtypes on purpose, however strict JAX is set to be."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def summing_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The dtype that sums run in: floats widen to at least float32."""
    if any(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes):
        dtypes = tuple(jnp.float32 if np.dtype(d).itemsize < 4 else d for d in dtypes)
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)


def widen(x: jax.Array) -> jax.Array:
    return x.astype(summing_dtype(x.dtype))


def squared_magnitude(x: jax.Array) -> jax.Array:
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


def as_floats(value: ArrayLike, name: str) -> jax.Array:
    array = value if isinstance(value, jax.Array) else jnp.asarray(value)
    if not is_inexact(array):
        raise TypeError(
            f"{name} must hold floats, got {array.dtype}. Cast it with .astype(jnp.float32)."
        )
    return array


def check_real(array: Any, name: str) -> Any:
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(
            f"{name} must hold real floats, got {array.dtype}. Cast it with .astype(jnp.float32)."
        )
    return array


def fits(value: object) -> bool:
    """False for NumPy integers that JAX would wrap round, in narrowing them to 32 bits."""
    if not isinstance(value, _ON_HOST) or value.dtype.kind not in "iu" or value.itemsize < 8:
        return True
    if 0 <= int(np.bitwise_or.reduce(value, None)) < 2**31:  # the usual case, in one pass
        return True
    narrow = jax.dtypes.canonicalize_dtype(value.dtype)
    return narrow == value.dtype or bool((value.astype(narrow) == value).all())


def check_unmasked(value: object, name: str) -> None:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise TypeError(
            f"{name} has masked entries. Fill them in, as with .filled(-1) for padding."
        )


def check_fits(value: Any, name: str) -> None:
    """Refuses what JAX would change in silence, beyond rounding a float."""
    check_unmasked(value, name)
    if not fits(value):
        narrow = jax.dtypes.canonicalize_dtype(value.dtype)
        raise ValueError(
            f"{name} holds {np.extract(value.astype(narrow) != value, value)[0]}, which does not "
            f"fit {narrow}. Turn on jax_enable_x64 or, if they are ids, use tfl.id_keys."
        )


def check_arguments_fit(args: PyTree, kwargs: PyTree, is_leaf: IsLeaf = None) -> None:
    for kind, tree in ("args", args), ("kwargs", kwargs):
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_leaf):
            check_fits(leaf, kind + jax.tree_util.keystr(path))


def as_ids(value: ArrayLike, name: str) -> jax.Array:
    """Integer ids of at least 32 bits. Refuses ids that JAX would silently truncate."""
    check_unmasked(value, name)
    try:
        host = None if isinstance(value, jax.Array) else concrete(value)
    except ValueError as error:
        raise ValueError(
            f"{name} is ragged. Pad its rows to one length, or flatten it and pass segment_ids."
        ) from error
    if host is not None:
        if host.size == 0 and not isinstance(value, np.ndarray):
            host = host.astype(np.int32)  # NumPy takes `[]` for floats
        if host.dtype.kind in "OSUT":
            raise TypeError(
                f"{name} must be an array of integers of up to 64 bits, got {reprlib.repr(value)}. "
                "Map raw ids to rows with tfl.id_keys, then tfl.hash_ids or a tfl.Vocabulary."
            )
        check_fits(value := host, name)
    ids = jnp.asarray(value)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(
            f"{name} must hold integers, got {ids.dtype}. Cast it with .astype(jnp.int32)."
        )
    return ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids


def as_int(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(
            f"{name} must be an integer that is not traced, got {value!r}. Under jit, close over "
            "it or mark it static."
        ) from None


def as_key(key: Any) -> jax.Array:
    if (dtype := getattr(key, "dtype", None)) == jnp.uint32 and key.ndim:
        key = jax.random.wrap_key_data(key)
    elif dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        given = repr(key) if dtype is None else f"an array of {dtype}"
        raise TypeError(f"key must be a JAX random key, got {given}. Pass jax.random.key(...).")
    if key.ndim:
        raise ValueError(f"key must be a single key, got shape {key.shape}. Use jax.vmap for more.")
    return key


def as_size(value: int, name: str, most: int) -> int:
    if not 0 < (size := as_int(value, name)) <= most:
        raise ValueError(f"{name} must be from 1 to {most}, got {size}.")
    return size


def check_not_negative(value: object, name: str, nan_ok: bool = False) -> None:
    host = concrete(value)
    if host is None:
        return
    if not (jnp.issubdtype(host.dtype, jnp.floating) or host.dtype.kind in "biu"):
        raise TypeError(f"{name} must be a real number, got {value!r}.")
    if (wrong := host < 0 if nan_ok else ~(host >= 0)).any():
        raise ValueError(f"{name} must be 0 or more, got {host[wrong].flat[0]}.")


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, goal) for size, goal in pairs)


def varying_axes(x: ArrayLike) -> AxisNames:
    """The `shard_map` axes over which `x` may differ."""
    return jax.typeof(x).manual_axis_type.varying


def vary_over(x: jax.Array, axes: AxisNames) -> jax.Array:
    missing = axes - varying_axes(x)
    return jax.lax.pcast(x, tuple(missing), to="varying") if missing else x


def vary_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Gives the arrays one `shard_map` type, as raw primitives and custom VJPs require."""
    axes = frozenset().union(*map(varying_axes, arrays))
    return [vary_over(x, axes) for x in arrays]


def is_compiling() -> bool:
    """Whether ops are being staged, as under `jit`, and not run."""
    return isinstance(jax.lax.iota(jnp.int32, 0), jax.core.Tracer)


@jax.custom_batching.custom_vmap
def batch_max(x: jax.Array) -> jax.Array:
    """The scalar itself or, under `vmap`, the largest in the batch: one condition for all.

    Otherwise a `cond` runs both branches, and a loop chooses between whole arrays at each turn.
    """
    return x


batch_max.def_vmap(lambda _, __, x: (batch_max(x.max(0, initial=x.dtype.type(0))), False))
