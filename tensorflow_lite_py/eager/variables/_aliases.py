"""Arrays that share their memory, so that donating one deletes them all."""

from typing import Any

import jax

# Looking at one live array takes about as long as copying this much.
_BYTES_PER_LOOK = 4096
_WORTH_LOOKING = 256 * _BYTES_PER_LOOK


def alias_of(array: Any) -> jax.Array:
    """A new object, on the same memory. The constructor is told to skip its checks."""
    return type(array)(array.aval, array.sharding, _pieces(array), array.committed, True)


def is_worth_sparing(array: jax.Array) -> bool:
    """Whether to look for aliases before copying it. Processes might not find the same."""
    is_plain = not jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)
    return is_plain and array.nbytes >= _WORTH_LOOKING and array.is_fully_addressable


def may_have_alias(array: jax.Array) -> bool:
    """A weak reference would not do: `device_put` makes an alias that outlives its source."""
    pieces = _pieces(array)
    live = next(iter(array.devices())).client.live_arrays()
    if len(live) * _BYTES_PER_LOOK > array.nbytes:
        return True
    own, shapes = {id(array), *map(id, pieces)}, (array.shape, pieces[0].shape)
    others = [x for x in live if x.shape in shapes and id(x) not in own]
    try:
        return any(_addresses(x) & _addresses(array) for x in others)
    except RuntimeError:  # another thread has donated one, or the device shows no addresses
        return True


def _pieces(array: jax.Array) -> list[jax.Array]:
    is_whole = array.sharding.num_devices == 1
    return [array] if is_whole else [x.data for x in array.addressable_shards]


def _addresses(array: jax.Array) -> set[int]:
    return {x.unsafe_buffer_pointer() for x in _pieces(array)}
