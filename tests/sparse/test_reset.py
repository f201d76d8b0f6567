"""A reset row is that row of `init(height)`, which here is simply run whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from jax.nn import initializers
from jax.sharding import AxisType

import tensorflow_lite_py as tfl
from tests.support import MIB, assert_close, import_nnx, normal, struct, temporaries

HEIGHT, KEY = 1000, random.key(0)
ROWS = np.array([900, -1, 1, 0, 999, 900])
PRETRAINED, TALLER = normal(0, HEIGHT, 4), normal(1, HEIGHT + 5, 4)
LATE = np.float32(np.arange(HEIGHT)[:, None] > 500) * np.ones(4, np.float32)


def drawn(n):
    return random.normal(KEY, (n, 4))


COMPUTED = {
    "normal": drawn,
    "16 bits": lambda n: random.uniform(KEY, (n, 4), jnp.bfloat16),
    "Glorot": lambda n: initializers.glorot_normal()(KEY, (n, 4)),
    "scaled by the height": jax.jit(lambda n: drawn(n) / jnp.sqrt(n), static_argnums=0),
    "a padding row": lambda n: drawn(n).at[0].set(0),
    "two padding rows": lambda n: drawn(n).at[:2].set(jnp.arange(8.0).reshape(2, 4)),
    "the last row": lambda n: drawn(n).at[-1, 2].add(5),
    "listed rows": lambda n: drawn(n).at[jnp.array([900, 1])].set(jnp.eye(2, 4)),
    "a column": lambda n: jnp.hstack([drawn(n), jnp.ones((n, 1))]).at[:, 0].set(0),
    "positions": lambda n: jnp.sin(jnp.arange(n)[:, None] * jnp.arange(4)),
    "unit rows": lambda n: drawn(n) / jnp.linalg.norm(drawn(n), axis=1, keepdims=True),
    "projected": lambda n: drawn(n) @ jnp.arange(8.0).reshape(4, 2),
    "transposed": lambda n: random.normal(KEY, (4, n)).T,
    "flat": lambda n: random.normal(KEY, (4 * n,)).reshape(n, 4),
    "a key for each row": lambda n: jax.vmap(lambda k: random.normal(k, (4,)))(
        random.split(KEY, n)
    ),
    "tiled": lambda n: jnp.tile(jnp.arange(4.0), (n, 1)),
    "nnx": lambda n: import_nnx().Embed(n, 4, rngs=import_nnx().Rngs(0)),
}
KEPT = {
    "pretrained": lambda n: PRETRAINED[:n],
    "taller": lambda n: 2 * TALLER[:n] + drawn(n),
    "NumPy's": lambda n: np.random.default_rng(0).normal(size=(n, 4)) / n**0.5,
    "alike at first": lambda n: LATE[:n],
}
BY_ALL_ROWS = {
    "orthogonal": lambda n: initializers.orthogonal()(KEY, (n, 4)),
    "centred": lambda n: drawn(n) - drawn(n).mean(0),
    "a running sum": lambda n: drawn(n).cumsum(0),
    "sorted": lambda n: drawn(n).sort(0),
    "reversed": lambda n: drawn(n)[::-1],
    "shuffled": lambda n: drawn(n)[jnp.arange(n) // 2],
    "joined": lambda n: jnp.vstack([jnp.zeros((1, 4)), drawn(n - 1)]),
    "overwritten": lambda n: jax.lax.dynamic_update_slice(drawn(n), jnp.zeros((1, 4)), (0, 0)),
    "dealt out": lambda n: random.normal(KEY, (4, n)).reshape(n, 4),
    "a loop": lambda n: jax.lax.scan(lambda total, x: (total + x,) * 2, jnp.zeros(4), drawn(n))[1],
}


def assert_resets(init, rows):
    start = jax.jit(lambda: init(HEIGHT))()
    used, is_reset = jax.tree.map(lambda x: x + 1, start), np.isin(np.arange(HEIGHT), rows)
    expected = jax.tree.map(lambda x, y: np.where(is_reset, x.T, y.T).T, start, used)
    assert_close(jax.jit(lambda *given: tfl.reset_rows(*given, init))(used, rows), expected)


@pytest.mark.parametrize("name", COMPUTED | KEPT)
def test_a_row_gets_its_own_start(name):
    assert_resets((COMPUTED | KEPT)[name], ROWS)


def test_a_traced_key_does_not_leak():
    def reset(table, key):
        return tfl.reset_rows(table, ROWS, lambda n: random.normal(key, (n, 4)))

    with jax.checking_leaks():
        assert_close(jax.jit(reset)(PRETRAINED, KEY)[900], drawn(HEIGHT)[900])


def test_64_bit_draws():
    with jax.enable_x64():
        assert_resets(drawn, ROWS)


@pytest.mark.parametrize("count", [0, 1, HEIGHT, 2 * HEIGHT])
def test_any_number_of_ids(count):
    assert_resets(lambda n: (KEPT["pretrained"](n), jnp.zeros(n)), np.resize(ROWS, count))


@pytest.mark.parametrize("name", BY_ALL_ROWS)
def test_a_row_that_needs_the_others_raises(name):
    with pytest.raises(ValueError, match=r"without the others.*start\[:height\]"):
        tfl.reset_rows(jnp.zeros((HEIGHT, 4)), ROWS, BY_ALL_ROWS[name])


def test_gradients_pass_through_the_rows_that_stay_and_those_that_are_stored():
    def total(table, stored):
        return tfl.reset_rows(table, ROWS, lambda n: 2 * stored[:n] + drawn(n)).sum()

    is_reset = np.isin(np.arange(HEIGHT), ROWS)[:, None] * np.ones(4)
    gradients = jax.grad(jax.jit(total), (0, 1))(PRETRAINED, PRETRAINED)
    assert_close(gradients, (1 - is_reset, 2 * is_reset))


def test_padding_costs_no_row():
    def reset(table, rows):
        return tfl.reset_rows(table, rows, lambda n: random.normal(KEY, (n, 256)))

    rows = np.full(2**16, -1, np.int32)  # a row for each would take 64 MiB
    assert temporaries(reset, struct(10**6, 256), rows, donate=0) < 8 * MIB


def test_it_costs_the_rows():
    def reset(tables, stored, rows):
        def init(n):
            return [make(n) for make in makers] + [stored[:n], np.zeros((n, 4), np.float32)]

        return tfl.reset_rows(tables, rows, init)

    makers = [COMPUTED[name] for name in ("Glorot", "a padding row", "positions")]
    shapes = [struct(10**6, 4)] * 5, struct(10**6 + 1, 4), ROWS
    assert temporaries(reset, *shapes, donate=0) < MIB
    assert len(jax.jit(reset).lower(*shapes).as_text()) < MIB  # no table is a constant


@pytest.mark.parametrize("axis", [AxisType.Explicit, AxisType.Auto])
def test_a_table_that_init_shards(axis):
    def init(n):
        return tfl.distribute.shard_table(lambda: drawn(n).at[0].set(0), mesh)

    mesh = jax.make_mesh((2,), ("x",), (axis,))
    with jax.set_mesh(mesh):
        table = jax.jit(lambda table: tfl.reset_rows(table, ROWS, init))(init(HEIGHT) + 1)
    assert_close(np.asarray(table)[900], drawn(HEIGHT)[900])


def test_leaves_pair_by_their_paths():
    def init(n):
        return {"table": jnp.zeros(n), "sums": jnp.full(n, 0.5)}

    ones = jnp.ones(3)
    for tree in (ones, ones), {"table": ones, "totals": ones}:
        with pytest.raises(ValueError, match="same containers"):
            tfl.reset_rows(tree, [2], init)
    result = tfl.reset_rows({"table": tfl.Variable(ones), "sums": tfl.Variable(ones)}, [2], init)
    assert (result["table"].tolist(), result["sums"].tolist()) == ([1, 1, 0], [1, 1, 0.5])
    with pytest.raises(ValueError, match="no more or fewer"):
        tfl.reset_rows(jnp.ones(9), [2], lambda n: jnp.zeros(n + 1))
