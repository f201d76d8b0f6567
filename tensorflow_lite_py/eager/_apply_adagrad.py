"""`sparse_apply_adagrad` on Variables."""

from functools import partial
from typing import Any

import jax

from tensorflow_lite_py.eager._variable import Variable, update_in_place, writing
from tensorflow_lite_py.optimizers._apply_adagrad import apply_rows, apply_to, checked


@apply_to.register
def _apply_to_variables(
    var: Variable,
    accum: Any,
    lr: Any,
    grad: Any,
    indices: Any,
    update_slots: bool,
    use_locking: bool,
    epsilon: Any,
) -> tuple[Variable, Variable]:
    del use_locking  # a donated buffer cannot be shared, so every update takes the locks
    if not isinstance(accum, Variable) or accum is var:
        raise TypeError("var is a Variable, so accum must be another Variable, of the same shape.")
    lr, grad, indices, epsilon = jax.tree.map(lambda read: read, (lr, grad, indices, epsilon))
    grad, ids = checked(var, accum, lr, grad, indices, epsilon)
    with writing([var, accum], lr, grad, ids, epsilon) as frame:
        update_in_place([var, accum], frame, _apply, lr, grad, ids, epsilon, bool(update_slots))
    return var, accum


@partial(jax.jit, donate_argnums=0, static_argnums=5)
def _apply(tables: list[jax.Array], *operands: Any) -> tuple[jax.Array, jax.Array]:
    return apply_rows(*tables, *operands)
