"""Any function as one op, which `row_sparse` does not look into and `checkify` does not check."""

from collections.abc import Callable

import jax

from ..._arrays import PyTree, vary_alike
from ._kernel import Kernel


def call_opaque(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """The function may close over no traced value. If it is jitted, it is traced only once."""
    leaves, given = jax.tree.flatten(args)

    def on_leaves(*arrays: jax.Array) -> PyTree:
        return function(*jax.tree.unflatten(given, arrays))

    leaves = vary_alike(*leaves)
    results = _opaque_p(*leaves, function=lambda *arrays: jax.tree.leaves(on_leaves(*arrays)))
    return jax.tree.unflatten(jax.tree.structure(jax.eval_shape(on_leaves, *leaves)), results)


_opaque_p = Kernel("opaque", lambda *arrays, function: function(*arrays))
