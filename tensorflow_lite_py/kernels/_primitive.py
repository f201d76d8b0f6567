"""A primitive that is defined by a plain JAX function, and may be compiled as something else.

The fast forms cannot be differentiated or batched, and they drop padding as out of range, which
`checkify` would report. So they are put in only at lowering. Derivatives and `vmap` use the plain
form, and `checkify` sees neither.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching

from tensorflow_lite_py._arrays import promoting, vary_alike

Form = Callable[..., Sequence[jax.Array]]


class Kernel(core.Primitive):
    """`plain(*arrays, **params)` gives a list of arrays. `types` finds their types quicker."""

    multiple_results = True

    def __init__(self, name: str, plain: Form, types: Form | None = None) -> None:
        super().__init__(f"tfl_{name}")
        self.plain = plain
        self.def_impl(self._run)
        self.def_abstract_eval(
            lambda *avals, **params: trace_form(types or plain, avals, params).out_avals
        )
        ad.primitive_jvps[self] = self._jvp
        ad.primitive_transposes[self] = self.transpose_plain
        batching.fancy_primitive_batchers[self] = self.batch_plain

    def __call__(self, *arrays: Any, **params: Any) -> list[jax.Array]:
        return self.bind(*vary_alike(*arrays), **params)

    def reached(self, inputs: Sequence[bool], **params: Any) -> list[bool] | None:
        """Which results depend on the marked operands, or None if all do."""
        return None

    def transpose_plain(self, cotangents: Sequence[Any], *arrays: Any, **params: Any) -> list[Any]:
        linear = [i for i, x in enumerate(arrays) if ad.is_undefined_primal(x)]
        function = self._plain_of(linear, arrays, params)
        transposed = jax.linear_transpose(function, *(arrays[i].aval for i in linear))
        found = transposed(list(map(ad.instantiate_zeros, cotangents)))
        return list(map(dict(zip(linear, found, strict=True)).get, range(len(arrays))))

    def batch_plain(
        self, axis: Any, arrays: Sequence[Any], dims: Sequence[int | None], **params: Any
    ) -> tuple[Any, Any]:
        if all(dim is None for dim in dims):
            results = self.bind(*arrays, **params)
            return results, [None] * len(results)
        reached = self.reached([dim is not None for dim in dims], **params)
        out_dims = reached and tuple(0 if flag else None for flag in reached)
        plain = self._plain_of(range(len(arrays)), arrays, params)
        results = jax.vmap(lambda *x: tuple(plain(*x)), tuple(dims), out_dims or 0)(*arrays)
        return results, out_dims or [0] * len(results)

    def _jvp(self, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        moves = [not isinstance(tangent, ad.Zero) for tangent in tangents]
        moving = [i for i, flag in enumerate(moves) if flag]
        results, function = self.bind(*primals, **params), self._plain_of(moving, primals, params)
        _, slopes = jax.jvp(function, [primals[i] for i in moving], [tangents[i] for i in moving])
        reached = self.reached(moves, **params) or [True] * len(results)
        return results, [
            slope if flag and slope.dtype != jax.dtypes.float0 else zero_tangent(result)
            for result, slope, flag in zip(results, slopes, reached, strict=True)
        ]

    def _plain_of(self, positions: Sequence[int], arrays: Sequence[Any], params: Any) -> Form:
        """The plain form as a function of the operands at `positions`, with the others held."""

        def function(*chosen: Any) -> list[jax.Array]:
            given = dict(zip(positions, chosen, strict=True))
            operands = [given.get(i, x) for i, x in enumerate(arrays)]
            with settings_for(operands):
                return list(self.plain(*operands, **params))

        return function

    def _run(self, *arrays: Any, **params: Any) -> Sequence[jax.Array]:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            with promoting():
                return self.plain(*arrays, **params)
        return _compiled(self, tuple(params.items()), *arrays)


@partial(jax.jit, static_argnums=(0, 1))
def _compiled(kernel: Kernel, params: tuple[tuple[str, Any], ...], *arrays: Any) -> Any:
    # On finding a NaN, `jax.debug_nans` calls this again with no `jit` around it.
    traced = isinstance(arrays[0], jax.core.Tracer)
    with promoting():
        return (kernel.bind if traced else kernel.plain)(*arrays, **dict(params))


def zero_tangent(array: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def settings_for(operands: Sequence[Any]) -> ExitStack:
    """A form is traced after its caller has returned, perhaps out of a block that set these."""
    stack = ExitStack()
    stack.enter_context(promoting())
    if any(x.dtype != jax.dtypes.canonicalize_dtype(x.dtype) for x in operands):
        stack.enter_context(jax.enable_x64())
    return stack


def trace_form(form: Form, avals: Sequence[Any], params: dict[str, Any]) -> core.ClosedJaxpr:
    with settings_for(avals):
        return jax.make_jaxpr(partial(form, **params))(*avals)
