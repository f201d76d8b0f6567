"""A primitive that is defined by a plain JAX function, and may be compiled as something else.

The fast forms cannot be differentiated or batched, and they drop padding as out of range, which
`checkify` would report. So they are put in only at lowering. Derivatives and `vmap` use the plain
form, and `checkify` sees neither.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import compress
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import ad, batching

from ..._arrays import ArrayFunction, Arrays, promoting, vary_alike
from ..._splices import splice

Tangents = Sequence[jax.Array | ad.Zero]
KERNELS: list["Kernel"] = []


class Kernel(core.Primitive):
    """`plain(*arrays, **params)` gives a list of arrays. `types` finds their types quicker.

    A kernel that `is_job` is worth a place in a launch. XLA fuses any other into its neighbours.
    """

    multiple_results = True

    def __init__(
        self,
        name: str,
        plain: ArrayFunction,
        types: ArrayFunction | None = None,
        is_job: bool = False,
    ) -> None:
        super().__init__(f"tfl_{name}")
        self.method, self.plain, self.is_job = name, plain, is_job
        KERNELS.append(self)
        self.def_impl(self._run)
        self.def_abstract_eval(
            lambda *avals, **params: trace_form(types or plain, avals, params).out_avals
        )
        ad.primitive_jvps[self] = self._jvp
        ad.primitive_transposes[self] = self.transpose_plain
        batching.fancy_primitive_batchers[self] = self.batch_plain

    def __call__(self, *arrays: jax.Array | None, **params: Any) -> list[jax.Array]:
        """The last operands may be None, to leave them out."""
        return self.bind(*vary_alike(*(x for x in arrays if x is not None)), **params)

    def reached(self, inputs: Sequence[bool], **params: Any) -> list[bool] | None:
        """Which results depend on the marked operands, or None if all do."""
        return None

    def transpose_plain(self, cotangents: Tangents, *arrays: Any, **params: Any) -> list[Any]:
        is_linear = list(map(ad.is_undefined_primal, arrays))
        linear, function = self._plain_of(is_linear, arrays, params)
        transposed = jax.linear_transpose(function, *(x.aval for x in linear))
        _, in_place = splice([None] * len(arrays), is_linear)
        return in_place(transposed(list(map(ad.instantiate_zeros, cotangents))))

    def batch_plain(
        self, axis: object, arrays: Arrays, dims: Sequence[int | None], **params: Any
    ) -> tuple[Arrays, Sequence[int | None]]:
        if all(dim is None for dim in dims):
            results = self.bind(*arrays, **params)
            return results, [None] * len(results)
        reached = self.reached([dim is not None for dim in dims], **params)
        out_dims = reached and tuple(0 if flag else None for flag in reached)
        _, plain = self._plain_of([True] * len(arrays), arrays, params)
        results = jax.vmap(lambda *x: tuple(plain(*x)), tuple(dims), out_dims or 0)(*arrays)
        return results, out_dims or [0] * len(results)

    def _jvp(self, primals: Arrays, tangents: Tangents, **params: Any) -> tuple[Arrays, Tangents]:
        moves = [not isinstance(tangent, ad.Zero) for tangent in tangents]
        results = self.bind(*primals, **params)
        moving, function = self._plain_of(moves, primals, params)
        _, slopes = jax.jvp(function, moving, list(compress(tangents, moves)))
        reached = self.reached(moves, **params) or [True] * len(results)
        return results, [
            slope if flag and slope.dtype != jax.dtypes.float0 else zero_tangent(result)
            for result, slope, flag in zip(results, slopes, reached, strict=True)
        ]

    def _plain_of(
        self, chosen: Sequence[bool], arrays: Sequence[Any], params: dict[str, Any]
    ) -> tuple[list[Any], ArrayFunction]:
        """The chosen operands, and the plain form as a function of those alone."""
        varied, replace = splice(arrays, chosen)

        def function(*given: jax.Array) -> list[jax.Array]:
            with settings_for(operands := replace(given)):
                return list(self.plain(*operands, **params))

        return varied, function

    def _run(self, *arrays: jax.Array, **params: Any) -> Arrays:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            with promoting():
                return self.plain(*arrays, **params)
        return _compiled(self, tuple(params.items()), *arrays)


@partial(jax.jit, static_argnums=(0, 1))
def _compiled(kernel: Kernel, params: tuple[tuple[str, Any], ...], *arrays: jax.Array) -> Arrays:
    # On finding a NaN, `jax.debug_nans` calls this again with no `jit` around it.
    traced = isinstance(arrays[0], jax.core.Tracer)
    with promoting():
        return (kernel.bind if traced else kernel.plain)(*arrays, **dict(params))


def zero_tangent(array: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def settings_for(operands: Sequence[jax.Array | ShapedArray]) -> ExitStack:
    """A form is traced after its caller has returned, perhaps out of a block that set these."""
    stack = ExitStack()
    stack.enter_context(promoting())
    if any(
        x.dtype != jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
        for x in operands
    ):
        stack.enter_context(jax.enable_x64())
    return stack


def trace_form(
    form: ArrayFunction, avals: Sequence[ShapedArray], params: dict[str, Any]
) -> core.ClosedJaxpr:
    with settings_for(avals):
        return jax.make_jaxpr(partial(form, **params))(*avals)
