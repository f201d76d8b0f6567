"""`sparse_apply_adagrad` on Variables."""

from functools import partial

import jax
from jax.typing import ArrayLike

from ..optimizers._apply_adagrad import apply_rows, apply_to, checked
from .variables._access import update_in_place, writing
from .variables._variable import Variable, cells_of


@apply_to.register
def _apply_to_variables(
    var: Variable, accum: object, update_slots: bool, *given: ArrayLike
) -> tuple[Variable, Variable]:
    if not isinstance(accum, Variable) or accum is var:
        raise TypeError("var is a Variable, so accum must be another Variable, of the same shape.")
    cells, operands = cells_of([var, accum]), checked(var, accum, *given)
    with writing(cells, operands):
        update_in_place(cells, _apply, *operands, update_slots)
    return var, accum


@partial(jax.jit, donate_argnums=0, static_argnums=5)
def _apply(tables: list[jax.Array], *operands: ArrayLike) -> tuple[jax.Array, jax.Array]:
    return apply_rows(*tables, *operands)
