"""Every entry of the table of elementwise ops, against what JAX computes."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.interpreters import ad

import tensorflow_lite_py as tfl
from tensorflow_lite_py._jaxprs import bind
from tensorflow_lite_py.autodiff._forms import Background
from tensorflow_lite_py.autodiff.rules._backgrounds import ELEMENTWISE, after_elementwise
from tensorflow_lite_py.kernels import round_at_random_p

FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-30, 1e30, np.inf, -np.inf, np.nan]
VALUES = {"f": FLOATS, "V": FLOATS, "c": [0, 1 + 2j], "i": [0, 1, -1, 2, -7, 2**31 - 1, -(2**31)]}
VALUES |= {"u": [0, 1, 3, 255], "b": [False, True]}
DTYPES = list(map(np.dtype, [jnp.float32, jnp.bfloat16, jnp.float16, "c8", "i4", "u1", bool]))
ONLY_OF_ZEROS = lax.real_p, lax.imag_p, lax.complex_p

# Other primitives are run by the function of their name in `lax`.
CALLS = {
    "add_any": [lambda x, y: x if x.dtype == bool else ad.add_jaxvals(x, y)],
    "and": [lax.bitwise_and],
    "or": [lax.bitwise_or],
    "xor": [lax.bitwise_xor],
    "not": [lax.bitwise_not],
    "convert_element_type": [lambda x, d=d: lax.convert_element_type(x, d) for d in DTYPES],
    "integer_pow": [lambda x, y=y: lax.integer_pow(x, y) for y in (0, 2, 3, -1, -2)],
    "reduce_precision": [lambda x: lax.reduce_precision(x, 5, 2)],
    "tfl_round_at_random": [
        lambda x: round_at_random_p(x, *[np.zeros(1, "u4")] * 2, dtype=np.dtype("f2"))
    ],
    "select_n": [lambda which, x, y: lax.select_n(which > 0, x, y)],
}


def equations_of(primitive):
    """One for each call and dtype that JAX takes, with as many operands as it needs."""
    calls = CALLS.get(primitive.name) or [getattr(lax, primitive.name)]
    # Only some of XLA's emitters clamp complex numbers and booleans.
    dtypes = [x for x in DTYPES if x.kind not in "cb" or primitive is not lax.clamp_p]
    if primitive in (lax.complex_p, lax.conj_p):  # JAX may trace complex numbers that XLA lacks
        dtypes = [x for x in dtypes if x.itemsize != 2]
    for call, dtype, arity in itertools.product(calls, dtypes, (1, 2, 3)):
        try:
            equations = jax.make_jaxpr(call)(*[np.zeros(1, dtype)] * arity).eqns
        except (TypeError, ValueError, AssertionError, AttributeError):
            continue
        yield from (eqn for eqn in equations[-1:] if eqn.primitive is primitive)


def values_of(dtype):
    with np.errstate(all="ignore"):
        return list(np.array(VALUES[dtype.kind]).astype(dtype))


def agrees(fill, actual):
    """Zeros and their signs must be exact. The last digit of a sine need not."""
    if fill.dtype != actual.dtype or not jnp.issubdtype(fill.dtype, jnp.floating):
        return fill.dtype == actual.dtype and (fill == actual or fill != fill)
    fill, actual, eps = float(fill), float(actual), float(jnp.finfo(fill.dtype).eps)
    same_sign = np.isnan(actual) or np.signbit(fill) == np.signbit(actual)
    return same_sign and np.isclose(fill, actual, max(4 * eps, 4e-6), 0, equal_nan=True)


@pytest.mark.parametrize("primitive", ELEMENTWISE, ids=str)
@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_what_is_worked_out_on_scalars_is_what_jax_computes(primitive):
    equations, wrong, folded = list(equations_of(primitive)), [], 0
    assert equations
    for eqn in equations:
        cases = list(itertools.product(*(values_of(x.aval.dtype) for x in eqn.invars)))
        columns = map(np.array, zip(*cases, strict=True))
        results = np.asarray(bind(eqn, list(map(jnp.array, columns)))[0])
        for operands, actual in zip(cases, results, strict=True):
            backgrounds = [Background(fills=(np.asarray(x),), uniform=True) for x in operands]
            if fills := after_elementwise(eqn, backgrounds).fills:
                folded += 1
                if not any(agrees(fill, actual) for fill in fills):
                    wrong.append((str(eqn), operands, fills, actual))
    assert wrong == []
    assert bool(folded) == (ELEMENTWISE[primitive] is not None or primitive in ONLY_OF_ZEROS)


@pytest.mark.parametrize("primitive", ELEMENTWISE, ids=str)
def test_the_op_works_row_by_row(primitive):
    """Summed over a table, it must count the touched rows and the background rightly."""
    eqn = next(equations_of(primitive))

    def function(table, ids):
        gradient = jax.grad(lambda t: (t[ids] ** 2).sum())(table)
        shifts = [1.5 if primitive is lax.acosh_p else 0.25, 0.5, 2.0]
        operands = [
            (gradient + x).astype(v.aval.dtype) for v, x in zip(eqn.invars, shifts, strict=False)
        ]
        (result,) = bind(eqn, operands)
        return result[jnp.arange(4)], result.real.astype(float).sum()

    arguments = jnp.linspace(0.05, 0.15, 128).reshape(64, 2), jnp.array([1, 3, 3])
    wrapped = jax.jit(tfl.row_sparse(function))(*arguments)
    for actual, expected in zip(wrapped, jax.jit(function)(*arguments), strict=True):
        np.testing.assert_allclose(np.asarray(actual, complex), np.asarray(expected, complex), 1e-5)
