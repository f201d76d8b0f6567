"""The wrapped and the plain version of random programs agree, and the wrapped one is sparse."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tensorflow_lite_py as tfl
from tests.support import assert_close, integers, temporaries

HEIGHT, WIDTH = 64, 3
MODES = ["clip", "fill", "promise_in_bounds"]


def get(x, ids, mode):
    return x.at[ids].get(mode=mode, **({"fill_value": 0.5} if mode == "fill" else {}))


def gradient(table, ids, mode):
    return jax.grad(lambda t: (get(t, ids, mode) ** 2).sum() / 2)(table)


def summed_in_scan(a, b, ids, mode):
    return lax.scan(lambda total, i: (total + gradient(b, i, mode), None), a, ids.reshape(2, -1))[0]


def decayed_in_scan(a, b, ids, mode):
    def body(total, i):
        return total / 2 + gradient(b, i, mode), jnp.isnan(total).any()

    return lax.scan(body, a, ids.reshape(2, -1))[0]


# Each maps two tables, some ids and a gather mode to a table. The inputs are small multiples of
# 1/4, so sums are exact in any order, and comparisons cannot flip on a rounding.
EXACT = [
    lambda a, b, i, m: a + b,
    lambda a, b, i, m: a - b,
    lambda a, b, i, m: a * b,
    lambda a, b, i, m: -a,
    lambda a, b, i, m: a + 1,
    lambda a, b, i, m: a * i[0],
    lambda a, b, i, m: a * jnp.arange(WIDTH),
    lambda a, b, i, m: a * jnp.arange(HEIGHT)[:, None],
    lambda a, b, i, m: abs(a) ** 2,
    lambda a, b, i, m: jnp.sign(a),
    lambda a, b, i, m: jnp.maximum(a, b),
    lambda a, b, i, m: jnp.minimum(a, -0.25),
    lambda a, b, i, m: jnp.clip(a, -1, 1),
    lambda a, b, i, m: jax.nn.relu(a),
    lambda a, b, i, m: jnp.where(a > 0, a, b),
    lambda a, b, i, m: jnp.where(a == 0, b, a),
    lambda a, b, i, m: jnp.where(i[0] > 20, a, b),
    lambda a, b, i, m: jnp.where(i[1] > 20, a + b, a),
    lambda a, b, i, m: jnp.where(jnp.isfinite(a / b), a, 2.0),
    lambda a, b, i, m: jnp.where(a / (i[0] % 2) >= 0, 0.0, b),
    lambda a, b, i, m: (a.astype(jnp.float16) + b).astype(jnp.float16).astype(jnp.float32),
    lambda a, b, i, m: a.astype(jnp.int32).astype(jnp.float32),
    lambda a, b, i, m: a * b.max() + a * b.min(),
    lambda a, b, i, m: a * b.max(0),
    lambda a, b, i, m: a * jnp.sign(b.sum()),
    lambda a, b, i, m: a + b.sum(1, keepdims=True),
    lambda a, b, i, m: a * (b >= 0).all() + b * (a < 0).any(1)[:, None],
    lambda a, b, i, m: a[:, i[:WIDTH] % WIDTH],
    lambda a, b, i, m: a[::-1],
    lambda a, b, i, m: a + b[:, :1],
    lambda a, b, i, m: jnp.where(i[0] > 20, b[:, :1] + a, b[:, :1]),
    lambda a, b, i, m: a * jnp.isfinite((0 * (1 / b)).sum()),
    lambda a, b, i, m: a.reshape(HEIGHT, 1, WIDTH).squeeze(1),
    lambda a, b, i, m: a.at[i].add(get(b, i[::-1], m), mode=m),
    lambda a, b, i, m: jnp.zeros_like(a).at[i, 1].add(1.0, mode=m),
    lambda a, b, i, m: lax.dynamic_update_index_in_dim(a, b[i[1]], i[0], 0),
    lambda a, b, i, m: lax.cond(i[0] > 20, lambda: a, lambda: gradient(b, i, m)),
    lambda a, b, i, m: lax.switch(i[1] % 3, [lambda: a + b, lambda: jnp.zeros_like(a), lambda: a]),
    lambda a, b, i, m: jax.checkpoint(jax.jit(jnp.multiply))(a, b),
    lambda a, b, i, m: gradient(a, i, m),
    lambda a, b, i, m: a * (lax.bitcast_convert_type(b + 0.125, jnp.uint32) >> 31),
    summed_in_scan,
    decayed_in_scan,
]
# These round, so they come last.
FINAL = [
    lambda a, b: a,
    lambda a, b: jnp.exp(-abs(a)),
    lambda a, b: jnp.cos(a) * b,
    lambda a, b: a / b,
    lambda a, b: a / jnp.linalg.norm(b),
    lambda a, b: a * lax.rsqrt(abs(b) + 0.1),
]


def random_program(rng):
    def program(table, other, id_sets):
        values = [gradient(table, ids, rng.choice(MODES)) for ids in id_sets]
        values = [table, other, *values, *values]
        for _ in range(7):
            a, b = rng.choice(values[-5:]), rng.choice(values)
            result = rng.choice(EXACT)(a, b, rng.choice(id_sets), rng.choice(MODES))
            values.append(jnp.clip(result, -64, 64) if rng.random() < 0.3 else result)
        last = rng.choice(FINAL)(values[-1], rng.choice(values))
        picked = rng.choice(values[6:])
        return (
            last,
            table - rng.choice(values[6:]),
            get(rng.choice(values[6:]), id_sets[0], rng.choice(MODES)),
            (picked.max(), picked.min(0), (picked != 0).sum(), jnp.sign(picked).sum(0)),
        )

    return program


@pytest.mark.parametrize("seed", range(40))
def test_wrapped_equals_plain_wherever_that_is_finite(seed):
    plain = jax.jit(random_program(random.Random(seed)))
    wrapped = jax.jit(tfl.row_sparse(random_program(random.Random(seed))))
    rng = np.random.default_rng(seed)
    for _ in range(6):
        table, other = rng.integers(-6, 7, (2, HEIGHT, WIDTH)).astype(np.float32) / 4
        pool = [-HEIGHT - 1, -1, 0, HEIGHT - 1, HEIGHT, 500, *rng.integers(0, HEIGHT, 4)]
        arguments = table, other, list(rng.choice(pool, (2, 4)).astype(np.int32))
        results = (jax.tree.leaves(function(*arguments)) for function in (wrapped, plain))
        for actual, expected in zip(*results, strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            finite = np.isfinite(expected)
            np.testing.assert_allclose(
                np.asarray(actual)[finite], np.asarray(expected)[finite], 1e-4, 1e-5
            )


@pytest.mark.parametrize("index", range(len(EXACT)))
def test_each_op_on_backgrounds_of_zero_and_of_one(index):
    def program(table, ids):
        a, b = gradient(table, ids, "clip"), gradient(table, ids[::-1] + 1, "clip")
        results = (EXACT[index](a + shift, b + shift, ids, "clip") - shift for shift in (0, 1))
        return [table - result for result in results]

    arguments = integers(0, 13, HEIGHT, WIDTH) / 4 - 1.5, jnp.array([30, 2, 30, 7])
    expected = jax.jit(program)(*arguments)
    for actual, plain in zip(jax.jit(tfl.row_sparse(program))(*arguments), expected, strict=True):
        assert_close(actual[np.isfinite(plain)], plain[np.isfinite(plain)])


# Each maps two row-sparse tables to another.
KEEP_SPARSE = [
    lambda a, b, i, m: a + b,
    lambda a, b, i, m: a - b,
    lambda a, b, i, m: a * (b + 1),
    lambda a, b, i, m: -a * i[0] / 8192,
    lambda a, b, i, m: a * jnp.arange(WIDTH),
    lambda a, b, i, m: a * (jnp.arange(len(a)) % 3)[:, None],
    lambda a, b, i, m: jnp.tanh(abs(a) ** 2),
    lambda a, b, i, m: jnp.maximum(a, b),
    lambda a, b, i, m: jnp.clip(a, -1, 1),
    lambda a, b, i, m: jnp.where(i[0] > 20, a, b),
    lambda a, b, i, m: a * lax.rsqrt(b * b + 0.1),
    lambda a, b, i, m: a / (1 + jnp.linalg.norm(b) + b.max()),
    lambda a, b, i, m: a + b.sum(1, keepdims=True),
    lambda a, b, i, m: a.astype(jnp.float16).astype(jnp.float32),
    lambda a, b, i, m: a.at[i].add(get(b, i[::-1], m), mode=m),
    lambda a, b, i, m: lax.cond(i[0] > 20, lambda: a, lambda: gradient(b, i, m)),
    lambda a, b, i, m: jax.checkpoint(jax.jit(jnp.multiply))(a, b),
    summed_in_scan,
]


def random_step(rng, first):
    def step(table, id_sets):
        values = [gradient(table, ids, rng.choice(MODES)) for ids in id_sets]
        for op in first, *rng.choices(KEEP_SPARSE, k=3):
            a, b, ids = values[-1], rng.choice(values), rng.choice(id_sets)
            values.append(op(a, b, ids, rng.choice(MODES)))
        return table - values[-1]

    return step


@pytest.mark.parametrize("seed", range(len(KEEP_SPARSE)))
def test_a_step_of_sparse_ops_never_holds_a_table(seed):
    table = integers(seed, 13, 2**16, WIDTH) / 4 - 1.5
    arguments = table, list(integers(seed, 40, 2, 4))

    def versions():
        plain, twin = (random_step(random.Random(seed), KEEP_SPARSE[seed]) for _ in range(2))
        return plain, tfl.row_sparse(twin)

    plain, wrapped = (temporaries(step, *arguments, donate=0) for step in versions())
    assert wrapped < table.nbytes / 20 < table.nbytes <= plain
    plain, wrapped = (jax.jit(step)(*arguments) for step in versions())
    assert_close(wrapped, plain, 1e-3, 1e-5)
