"""Any function as one op, which `row_sparse` does not look into and `checkify` does not check."""

from collections.abc import Callable
from typing import Any

import jax

from ..._arrays import Arrays, PyTree, vary_alike
from ._kernel import Kernel


def call_opaque(
    function: Callable[..., PyTree], table: jax.Array | None, *args: PyTree, explained: bool = False
) -> PyTree:
    """`function(place, *args)`, which may close over no traced value.

    `table` is among `args`. If lowering finds it split by rows, `place` is a `Spread` over the same
    axes; otherwise, and for types and derivatives, it is None. `explain` reads what is `explained`.
    """
    leaves, given = jax.tree.flatten(args)
    position = next((i for i, x in enumerate(leaves) if x is table), None)

    def on_leaves(*arrays: jax.Array, place: Any = None) -> PyTree:
        return function(place, *jax.tree.unflatten(given, arrays))

    body, made = jax.make_jaxpr(on_leaves, return_shape=True)(*(leaves := vary_alike(*leaves)))
    results = opaque_p(*leaves, function=on_leaves, table=position, body=explained and body)
    return jax.tree.unflatten(jax.tree.structure(made), results)


def _call(*arrays: jax.Array, function: Any, place: Any = None, **_: object) -> Arrays:
    return jax.tree.leaves(function(*arrays, place=place))


opaque_p = Kernel("opaque", _call)
