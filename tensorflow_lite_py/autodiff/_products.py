"""Products with a one-hot or a BCOO matrix, and so their gradients, as gathers and scatters."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Atom
from jax.extend.core import JaxprEqn

from .._arrays import concrete
from .._drafts import Draft
from .._jaxprs import avals_of, in_aval, out_aval
from .._primitives import RELABELS
from ..kernels import per_row

Array = jax.Array


def one_hot(draft: Draft, atom: Atom) -> tuple[Atom, int] | None:
    """If it is `ids == arange(n)` along an axis: those ids, and that axis."""
    while (eqn := draft.maker(atom)) and eqn.primitive in (lax.convert_element_type_p, *RELABELS):
        atom = eqn.invars[0]
    if not (eqn and eqn.primitive is lax.eq_p and jnp.issubdtype(in_aval(eqn).dtype, jnp.integer)):
        return None
    for ids, numbers in eqn.invars, eqn.invars[::-1]:
        axis, shape = _counted_axis(draft, numbers), avals_of([ids])[0].shape
        if axis is not None and shape[axis : axis + 1] == (1,):
            return ids, axis
    return None


def one_hot_product(eqn: JaxprEqn, side: int, axis: int, ids: Array, dense: Array) -> Array:
    shape = in_aval(eqn, side).shape
    ids = jnp.broadcast_to(ids.squeeze(axis), shape[:axis] + shape[axis + 1 :])
    places = [*range(axis), ids, *range(axis, ids.ndim)]
    return _product(eqn, side, places, jnp.ones_like(ids, dense.dtype), dense)


def bcoo_product(eqn: JaxprEqn, data: Array, indices: Array, dense: Array) -> Array:
    shape, batch_axes = eqn.params["lhs_spinfo"].shape, indices.ndim - 2
    stored = *shape[:batch_axes], indices.shape[-2]
    indices = indices.astype(jnp.int32)
    indices += (indices < 0) * jnp.array(shape[batch_axes:], jnp.int32)
    columns = (jnp.broadcast_to(x, stored) for x in jnp.moveaxis(indices, -1, 0))
    return _product(eqn, 0, [*range(batch_axes), *columns], jnp.broadcast_to(data, stored), dense)


def _counted_axis(draft: Draft, atom: Atom) -> int | None:
    """The axis along which it is 0, 1, 2 and so on."""
    (aval,), eqn = avals_of([atom]), draft.maker(atom)
    if not isinstance(aval.size, int) or not 1 < aval.size <= jnp.iinfo(aval.dtype).max:
        return None
    if draft.constant(atom) is not None and (value := concrete(draft.constant(atom))) is not None:
        counts = aval.size in aval.shape and np.array_equal(value.ravel(), np.arange(aval.size))
        return aval.shape.index(aval.size) if counts else None
    if eqn and eqn.primitive is lax.broadcast_in_dim_p:
        axis = _counted_axis(draft, eqn.invars[0])
        return None if axis is None else eqn.params["broadcast_dimensions"][axis]
    is_iota = eqn and eqn.primitive is lax.iota_p and aval.shape[eqn.params["dimension"]] > 1
    return eqn.params["dimension"] if eqn and is_iota else None


def _product(
    eqn: JaxprEqn, side: int, places: Sequence[Array | int], data: Array, dense: Array
) -> Array:
    """A `dot_general` with a sparse array on that side, which holds `data` at these places.

    For each of its axes, a place is an array like `data`, or the axis of `data` that runs along it.
    """
    (summed, batched), aval = eqn.params["dimension_numbers"], out_aval(eqn)
    read, others = (*batched[side], *summed[side]), (*batched[1 - side], *summed[1 - side])
    written = [*batched[side], *(a for a in range(len(places)) if a not in read)]
    along = {a: x for a, x in enumerate(places) if isinstance(x, int)}
    ids = dict(enumerate(places))
    ids |= {a: lax.broadcasted_iota(jnp.int32, data.shape, x) for a, x in along.items()}

    rows = jnp.moveaxis(dense, others, range(len(read)))
    row_shape = rows.shape[len(read) :]
    if [*map(along.get, read)] != [*range(data.ndim)]:
        at = rows.at[*map(ids.get, read)]
        rows = at.get(mode="fill", fill_value=0, wrap_negative_indices=False)
    rows = jnp.broadcast_to(rows, data.shape + row_shape).astype(aval.dtype)
    rows *= per_row(data, rows).astype(aval.dtype)

    # A result lists the batch axes, and then the free ones of each side.
    free = range(len(batched[side]), len(written))
    placed = [a + side * len(row_shape) for a in free]
    if along.keys() >= {*written}:
        rows = jnp.moveaxis(rows, [along[a] for a in written], range(len(written)))
        result = rows.sum(range(len(written), data.ndim), aval.dtype)
    else:
        shape = [aval.shape[a] for a in (*range(free.start), *placed)]
        at = jnp.zeros_like(rows, shape=(*shape, *row_shape)).at[*map(ids.get, written)]
        result = at.add(rows, mode="drop", wrap_negative_indices=False)
    return jnp.moveaxis(result, free, placed)
