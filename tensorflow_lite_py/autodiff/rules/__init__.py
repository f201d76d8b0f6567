"""What the pass does with each primitive. Importing a module here registers its rules."""

from jax import lax
from jax.extend.core import primitives

from ... import kernels
from ..._primitives import ADDS, CALLS, PSUMS, RELABELS
from . import _arithmetic, _calls, _kernels, _lookups, _loops, _reductions, _shapes
from ._registry import RULES

# These alone decide whether `tfl.grad` gives an IndexedSlices. Programs rely on that type, so the
# list does not grow.
GRADIENT_RULES = {
    primitive: RULES[primitive]
    for primitive in (
        *(*ADDS, *PSUMS, *RELABELS, lax.broadcast_in_dim_p, lax.convert_element_type_p),
        *(lax.scatter_add_p, lax.dynamic_update_slice_p, lax.cond_p, lax.scan_p),
        *(primitives.jit_p, *CALLS, primitives.remat_p),
        *(kernels.add_rows_p, kernels.set_rows_p, kernels.launch_p, kernels.spread_bags_p),
    )
}
