"""Turns a state's leaves into arrays that Orbax stores whole, and those back into leaves."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..variables._variable import cell_of, is_variable

_MOST_AXES = 32  # TensorStore's limit


def check_savable(name: str, leaf: Any) -> None:
    import tensorstore

    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise TypeError(f"{name!r} is a ShapeDtypeStruct, which has no values to save.")
    if isinstance(leaf, int) and not -(2**63) <= leaf < 2**64:
        raise ValueError(f"{name!r} does not fit 64 bits. Save it as an array of its words.")
    if isinstance(leaf, int | float) or is_key(leaf) or 0 in leaf.shape:
        return
    if len(leaf.shape) > _MOST_AXES:
        raise ValueError(f"{name!r} has more than {_MOST_AXES} axes. Reshape it.")
    try:
        tensorstore.dtype(leaf.dtype.name)
    except ValueError:
        raise TypeError(
            f"{name!r} is of dtype {leaf.dtype}, which a checkpoint cannot hold. Cast it to a "
            "usual type of number, or view it as unsigned integers."
        ) from None


def savable(value: Any) -> Any:
    value = jax.random.key_data(value) if is_key(value) else value
    # Orbax takes an array of one process alone only from the host; process 0's is saved.
    is_global = isinstance(value, jax.Array) and len(value.sharding.device_set) > 1
    if is_global and (jax.process_count() == 1 or not value.is_fully_addressable):
        return value
    value = np.asarray(value)
    # NumPy takes any byte but 0 for True. TensorStore writes it, and then refuses to read it.
    return np.asarray(value.view(np.uint8) != 0) if value.dtype == bool else value


def is_key(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def stays_on_host(leaf: Any) -> bool:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf.sharding is None and not jax_can_hold(leaf)
    return isinstance(leaf, int | float | np.ndarray | np.generic)


def jax_can_hold(leaf: Any) -> bool:
    """JAX cuts 64 bits to 32 with no error, unless `jax_enable_x64` is on."""
    dtype = leaf.dtype
    return is_key(leaf) or (dtype.isnative and jax.dtypes.canonicalize_dtype(dtype) == dtype)


def stored_type(leaf: Any) -> Any:
    """The shape and dtype that Orbax sees."""
    if is_key(leaf):
        return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
    return leaf


def sharding_of(leaf: object) -> jax.sharding.Sharding | None:
    """Where the restored value belongs, or None if that is not fixed."""
    if is_variable(leaf):
        cell = cell_of(leaf)
        if not cell.placement.stores_value:
            return None
        return cell.placement.sharding or (sharding_of(cell.array) if cell.has_value else None)
    return getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None


def like(leaf: Any, value: Any, saved_shape: tuple[int, ...]) -> Any:
    """What Orbax read, as the kind of thing that `leaf` is."""
    if isinstance(leaf, int | float):
        return type(leaf)(value.item())
    if leaf.shape != saved_shape:
        value = _over_first_rows(leaf, value, saved_shape[0])
    elif value is None:  # Orbax stores no empty array
        value = np.zeros((stored := stored_type(leaf)).shape, stored.dtype)
    if stays_on_host(leaf):
        value = np.asarray(value, leaf.dtype)
        return value[()] if isinstance(leaf, np.generic) else value
    value = jax.device_put(value, sharding_of(leaf))
    return jax.random.wrap_key_data(value, dtype=leaf.dtype) if is_key(leaf) else value


def _over_first_rows(leaf: Any, value: Any, count: int) -> Any:
    current = leaf.value if is_variable(leaf) else leaf
    current = jax.random.key_data(current) if is_key(leaf) else current
    if value is None:
        return current
    if isinstance(value, np.ndarray):
        return np.concatenate([value, np.asarray(current)[count:]])
    is_saved = np.arange(len(value)).reshape(-1, *[1] * (value.ndim - 1)) < count
    return jax.jit(jnp.where, out_shardings=value.sharding)(is_saved, value, current)
