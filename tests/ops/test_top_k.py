import math
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl
from tests.kernels.conftest import without_library  # noqa: F401
from tests.support import MIB, assert_close, is_sparse, normal, struct, temporaries


def by_sorting(queries, table, k, exclude=None, allowed=True):
    allowed = np.broadcast_to(allowed, (len(queries), len(table)))
    with np.errstate(invalid="ignore"):
        products = np.float64(queries) @ np.float64(table).T
    scores, ids = np.full((len(queries), k), -np.inf), np.full((len(queries), k), -1)
    for row, own in enumerate(products):
        order = np.argsort(-np.where(np.isnan(own), -np.inf, own), kind="stable")
        order = order[allowed[row, order]]
        order = order[~np.isin(order, [] if exclude is None else exclude[row])][:k]
        scores[row, : len(order)], ids[row, : len(order)] = own[order], order
    return scores, ids


def awkward(seed, height):
    """Small integers, whose products are exact and tie often, with NaN and infinities."""
    rng = np.random.default_rng(seed)
    table, queries = np.float32(rng.integers(-40, 40, (height, 2))), rng.integers(-2, 3, (8, 2))
    table[rng.integers(0, height, 4), 0] = np.nan, np.inf, -np.inf, -0.0
    queries = np.float32(queries)
    queries[:3] = [0, 0], [np.nan, 1], [1, 1]
    return queries, table


@pytest.mark.usefixtures("without_library")
def test_matches_a_stable_sort_over_chunks_and_blocks_that_do_not_divide():
    queries, table = awkward(0, 70_001)
    table[[0, 46_650, 70_000]] = 50  # at the ends, and where the last two chunks overlap
    exclude = np.c_[by_sorting(queries, table, 5)[1][:, [3, 3, 4]], [[-1, 70_001]] * 8]
    copies = np.arange(299) % 8
    found = tfl.top_k(queries[copies], table, 6, exclude=exclude[copies])
    assert_close(found, tuple(x[copies] for x in by_sorting(queries, table, 6, exclude)), 0, 0)


@pytest.mark.parametrize(("height", "k", "excluded"), [(8, 5, 7), (333, 3, 0)])
def test_ties_nan_infinities_and_too_few_rows(height, k, excluded):
    for seed in range(30):
        queries, table = awkward(seed, height)
        exclude = np.random.default_rng(seed).integers(-2, 9, (8, excluded))
        found = tfl.top_k(queries, table, k, exclude=exclude)
        assert_close(found, by_sorting(queries, table, k, exclude), 0, 0)


@pytest.mark.parametrize("masks", [(), (2, 4), (2, 1), (4,)])
def test_allowed_rows_for_all_queries_or_for_each(masks):
    for seed, share in enumerate([0, 0.02, 0.05, 0.1, 0.5, 1] * 3):
        (queries, table), rng = awkward(seed, 90), np.random.default_rng(seed)
        allowed, exclude = rng.random((*masks, 90)) < share, rng.integers(-1, 90, (2, 4, 9))
        found = tfl.top_k(queries.reshape(2, 4, 2), table, 5, exclude=exclude, allowed=allowed)
        each = np.broadcast_to(allowed, (2, 4, 90)).reshape(8, 90)
        expected = by_sorting(queries, table, 5, exclude.reshape(8, 9), each)
        assert_close(found, tuple(x.reshape(2, 4, 5) for x in expected), 0, 0)


@pytest.mark.usefixtures("without_library")
def test_a_few_allowed_rows_far_down_a_tall_table():
    queries, table = awkward(0, 70_001)
    table[[40_000, 70_000], 1] = np.nan, -np.inf
    allowed = np.random.default_rng(0).random((8, 70_001)) < 4e-5
    allowed[:, [40_000, 70_000]] = True
    copies = np.arange(299) % 8
    found = tfl.top_k(queries[copies], table, 6, allowed=allowed[copies])
    assert_close(
        found, tuple(x[copies] for x in by_sorting(queries, table, 6, None, allowed)), 0, 0
    )


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize(("masks", "spec"), [((), P("a")), ((8,), P("b", "a")), ((8,), P())])
def test_allowed_rows_on_a_mesh(kind, masks, spec):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    for seed in range(5):
        queries, table = awkward(seed, 14)
        allowed = np.random.default_rng(seed).random((*masks, 14)) < 0.4
        shardings = [NamedSharding(mesh, x) for x in (P("b"), P("a"), spec)]
        *split, mask = jax.device_put([queries, table, allowed], shardings)
        found = tfl.top_k(*split, 5, allowed=mask)
        assert_close(found, by_sorting(queries, table, 5, None, allowed), 0, 0)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float64])
def test_ranks_in_at_least_float32_and_keeps_the_dtype(dtype, x64):
    small = 2.0**-40 if dtype == jnp.float64 else 2.0**-13
    table = np.array([[1, 0], [1, small], [1, 2 * small]], dtype)
    scores, ids = tfl.top_k(np.ones(2, dtype), table, 2, exclude=[2**32 + 2, 1])
    assert (scores.dtype, ids.dtype, ids.tolist()) == (dtype, jnp.int32, [2, 0])


def test_leading_axes_vmap_and_shared_exclusions():
    queries, table, exclude = normal(0, 2, 3, 4), normal(1, 9, 4), np.array([[[0, 1, 2]]])

    @jax.jit
    def both(queries):
        one = partial(tfl.top_k, table=table, k=2, exclude=exclude[0])
        by_table = jax.vmap(lambda *x: one(x[0], table=x[1]))(queries, jnp.stack([table] * 2))
        return tfl.top_k(queries, table, 2, exclude=exclude), jax.vmap(one)(queries), by_table

    expected = by_sorting(np.reshape(queries, (6, 4)), table, 2, [exclude] * 6)
    assert_close(both(queries), (tuple(x.reshape(2, 3, 2) for x in expected),) * 3)
    assert jax.eval_shape(lambda: tfl.top_k(queries[:0], table, 2))[1].shape == (0, 3, 2)


def test_scores_have_the_gradient_of_a_lookup_for_variables_too():
    queries, table = np.float32([[1, 2], [3, -1]]), np.float32([[1, 0], [0, 1], [-5, -5]])
    expected = [table[[1, 0]], np.float32([queries[1], queries[0], [0, 0]])]
    gradients = jax.jit(tfl.grad(lambda *x: tfl.top_k(*x, 1)[0].sum(), (0, 1)))(queries, table)
    assert_close(list(gradients), expected)
    assert is_sparse(gradients[1])

    variables = [tfl.Variable(queries), tfl.Variable(table)]
    with tfl.GradientTape() as tape:
        total = tfl.top_k(*variables, 1)[0].sum()
    assert_close(tape.gradient(total, variables), expected)
    search = tfl.function(lambda: tfl.top_k(*variables, 1)[1])
    assert search().tolist() == [[1], [0]]
    variables[1].assign(-table)
    assert search().tolist() == [[2], [2]]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.usefixtures("without_library")
def test_memory_follows_neither_the_table_nor_the_batch(dtype):
    count, height = (1024, 10**6) if dtype == jnp.float32 else (10_000, 10**7)
    queries, table = struct(count, 32, dtype=dtype), struct(height, 32, dtype=dtype)
    exclude = struct(count, 100, dtype=jnp.int32)

    def search(queries, table, exclude, allowed):
        return tfl.top_k(queries, table, 100, exclude=exclude, allowed=allowed)

    allowed = struct(count, height, dtype=bool) if dtype == jnp.float32 else None
    assert temporaries(search, queries, table, exclude, allowed) < 128 * MIB


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_sharded_table_stays_where_it_is(kind):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind))
    search = jax.jit(lambda *x: tfl.top_k(*x[:2], 5, exclude=x[2]))
    for seed in range(10):
        queries, table = awkward(seed, 12)  # so each shard has fewer than k rows
        exclude = np.random.default_rng(seed).integers(-1, 13, (8, 12))
        split = jax.device_put(queries, NamedSharding(mesh, P("b")))
        found = search(split, tfl.distribute.shard_table(table, mesh), exclude)
        assert_close(found, by_sorting(queries, table, 5, exclude), 0, 0)
    if kind == AxisType.Explicit:
        assert found[1].sharding.is_equivalent_to(split.sharding, 2)

    table = jax.ShapeDtypeStruct((10**7, 2), "float32", sharding=NamedSharding(mesh, P(("a", "b"))))
    program = search.lower(split, table, exclude).compile().as_text()
    moved = re.findall(r"= (.*) (?:all-\w+|all-to-all|collective-permute)[\w-]*\(", program)
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(moved))
    assert 0 < max(math.prod(map(int, x.split(","))) for x in shapes) <= 4 * 8 * 5


def test_queries_that_are_split_by_a_mesh_or_by_shard_map():
    queries, table = awkward(0, 9)
    search = partial(tfl.top_k, k=3)
    by_hand = jax.shard_map(search, in_specs=(P("i"), P()), out_specs=P("i"))
    with jax.set_mesh(jax.make_mesh((2,), ("i",))):
        both = jax.jit(lambda *x: (search(*x), by_hand(*x)))(jax.device_put(queries, P("i")), table)
    assert_close(both, (by_sorting(queries, table, 3),) * 2, 0, 0)


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"k": 0}, ValueError, "k must be from 1"),
        ({"k": 5}, ValueError, "table's 4 rows"),
        ({"k": 1.5}, TypeError, "k must be an integer that is not traced"),
        ({"table": np.ones(3)}, ValueError, r"table must be \[rows, width\]"),
        ({"table": np.ones((4, 3), int)}, TypeError, "table must hold floats"),
        ({"queries": np.ones((2, 3), complex)}, TypeError, "queries must hold real floats"),
        ({"queries": np.ones((3, 2))}, ValueError, r"queries must be \[..., 3\]"),
        ({"exclude": [0, 1, 2]}, ValueError, r"exclude\[None\]"),
        ({"exclude": np.ones((2, 4), bool)}, TypeError, "exclude must hold integers"),
        ({"exclude": np.array([0, 2**32])}, ValueError, "does not fit"),
        ({"allowed": [0, 1, 1, 0]}, TypeError, "allowed must hold a bool"),
        ({"allowed": [True]}, ValueError, r"shape \(4,\), or \(2, 4\)"),
        ({"allowed": np.ones((3, 4), bool)}, ValueError, "a bool for each of the table's rows"),
    ],
)
def test_bad_arguments(changed, error, message):
    with pytest.raises(error, match=message):
        tfl.top_k(**{"queries": np.ones((2, 3)), "table": np.ones((4, 3)), "k": 1} | changed)
