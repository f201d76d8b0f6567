import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import checkify
from jax.test_util import check_grads

import tensorflow_lite_py as tfl
from tests.support import assert_close, integers, is_sparse, normal

TABLE = normal(0, 12, 3)
COMBINERS = ["sum", "mean", "sqrtn"]


def numpy_bags(table, ids, weights, combiner):
    bags = np.zeros((len(ids), table.shape[1]))
    for bag, bag_ids, bag_weights in zip(bags, ids, weights, strict=True):
        shares = bag_weights[bag_ids >= 0]
        if len(shares):
            total = {"sum": 1, "mean": shares.sum(), "sqrtn": np.linalg.norm(shares)}[combiner]
            bag[:] = shares @ table[bag_ids[bag_ids >= 0]] / total
    return bags


@given(st.sampled_from(COMBINERS), st.integers(0, 2**31))
def test_padded_and_ragged_bags_match_numpy(combiner, seed):
    rng = np.random.default_rng(seed)
    ids = np.where(rng.random((5, 4)) < 0.6, -1, rng.integers(0, 12, (5, 4)))
    weights = rng.uniform(0.1, 2, ids.shape).astype(np.float32)
    options = {"combiner": combiner, "padding_id": -1}
    expected = numpy_bags(np.asarray(TABLE), ids, weights, combiner)
    assert_close(tfl.embedding_bag(TABLE, ids, weights, **options), expected)
    order = rng.permutation(ids.size)
    flat_ids, flat_weights = ids.ravel()[order], weights.ravel()[order]
    ragged = tfl.embedding_bag(TABLE, flat_ids, flat_weights, segment_ids=order // 4, **options)
    assert_close(ragged, expected)
    unweighted = numpy_bags(np.asarray(TABLE), ids, np.ones(ids.shape), combiner)
    assert_close(tfl.embedding_bag(TABLE, ids, **options), unweighted)


@pytest.mark.parametrize("combiner", COMBINERS)
def test_bag_gradients_match_finite_differences(combiner, x64):
    ids = np.array([[1, 1, -1], [-1, -1, -1], [3, 0, 11]])
    table, weights = normal(0, 12, 3, dtype=float), 1 + abs(normal(1, 3, 3, dtype=float))

    @jax.jit
    def loss(table, weights):
        return jnp.sin(
            tfl.embedding_bag(table, ids, weights, combiner=combiner, padding_id=-1)
        ).sum()

    check_grads(loss, (table, weights), order=1)
    gradients = jax.jit(tfl.grad(loss, (0, 1)))(table, weights)
    assert is_sparse(gradients[0])
    assert_close(gradients, jax.grad(loss, (0, 1))(table, weights))


@pytest.mark.parametrize("padding_id", [-1, 0, 12])
def test_padding_reads_zeros_and_touches_no_row(padding_id):
    table, ids = TABLE.at[0].set(jnp.nan), jnp.array([padding_id, 5])
    assert_close(
        tfl.embedding_lookup(table, ids, padding_id=padding_id), jnp.stack([0 * TABLE[5], TABLE[5]])
    )
    gradient = tfl.grad(lambda t: tfl.embedding_lookup(t, ids, padding_id=padding_id).sum())(table)
    assert gradient.indices.tolist() == [12, 5]


def test_traced_ids_out_of_range_read_nan_and_are_reported():
    def lookup(ids):
        return tfl.embedding_lookup(TABLE, ids, padding_id=-1)

    checked = jax.jit(checkify.checkify(lookup, checkify.index_checks))
    for wrong in -2, 12:
        error, rows = checked(jnp.array([wrong, 3]))
        assert "out-of-bounds" in error.get()
        assert np.isnan(rows[0]).all()
        assert_close(rows[1], TABLE[3])
    assert checked(jnp.array([-1, 3]))[0].get() is None


def test_max_norm_scales_only_the_long_rows():
    table = jnp.array([[3.0, 4.0], [0.3, 0.4], [0.0, 0.0]])
    rows = tfl.embedding_lookup(table, [[0, 1, 2]], max_norm=1.0)
    assert_close(rows, np.array([[[0.6, 0.8], [0.3, 0.4], [0, 0]]]))
    gradient = tfl.grad(lambda t: tfl.embedding_lookup(t, [0, 2], max_norm=5).sum())(table)
    assert_close(gradient.values, np.array([[0.16, -0.12], [1, 1]]))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_long_bags_of_narrow_floats_sum_in_float32(dtype):
    ids = integers(0, 3, 4096)
    for bags in (
        tfl.embedding_bag(jnp.ones((3, 1), dtype), ids[None]),
        tfl.embedding_bag(jnp.ones((3, 1), dtype), ids, segment_ids=0 * ids),
    ):
        assert (bags.dtype, bags.tolist()) == (dtype, [[4096]])


def test_narrow_ids_reach_only_their_own_row():
    table = jnp.arange(1000.0)
    assert tfl.embedding_lookup(table, np.uint8([255]), padding_id=-1).tolist() == [255]
    assert tfl.embedding_lookup(table, np.uint32([7]), padding_id=-1).tolist() == [7]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tfl.embedding_lookup(TABLE, [12]), ValueError, r"ids holds 12, outside \[0, 12\)"),
        (lambda: tfl.embedding_lookup(TABLE, [-1]), ValueError, "never wrap"),
        (lambda: tfl.embedding_lookup(TABLE, [1.0]), TypeError, "ids must hold integers"),
        (lambda: tfl.embedding_lookup(TABLE, [1], max_norm=-1), ValueError, "max_norm"),
        (lambda: tfl.embedding_bag(TABLE, [[1]], combiner="median"), ValueError, "combiner"),
        (lambda: tfl.embedding_bag(TABLE, [[1]], [1.0]), ValueError, "weights"),
        (lambda: tfl.embedding_bag(TABLE, [1], segment_ids=[0, 1]), ValueError, "one length"),
        (
            lambda: tfl.embedding_bag(TABLE, [1], segment_ids=[2], num_segments=2),
            ValueError,
            "segment_ids holds 2",
        ),
        (
            lambda: jax.jit(lambda s: tfl.embedding_bag(TABLE, [1], segment_ids=s))(jnp.array([0])),
            ValueError,
            "pass num_segments",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("ids", [[[1, 2], [3]], ["7"], None, [1, None], [2**70], np.array([b"a"])])
def test_ids_that_are_no_array_of_integers_are_refused_by_name(ids):
    table = jnp.ones((8, 2))
    for use, name in [
        (lambda: tfl.embedding_lookup(table, ids), "ids"),
        (lambda: tfl.IndexedSlices(table[:1], ids, (8, 2)), "indices"),
        (lambda: tfl.metrics.GroupedPrecision()([[1]], ids), "targets"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"^{name} "):
            use()


@pytest.mark.parametrize("shard", [tfl.Variable, jnp.asarray])
def test_a_list_of_tables_is_refused(shard):
    with pytest.raises(TypeError, match="list of tables"):
        tfl.embedding_lookup([shard(np.ones((2, 2)))], [0])


def as_segments(ids):
    """The same bags, flat and in another order."""
    rows, columns = (x.T.ravel() for x in np.indices(ids.shape))
    return ids[rows, columns], {"segment_ids": rows, "num_segments": len(ids)}


@pytest.mark.parametrize("layout", [lambda ids: (ids, {}), as_segments])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_max_bags_give_the_gradient_to_the_first_maximum(layout, dtype):
    table = np.array([[-1, -5], [-1, -2], [-3, -np.inf], [np.nan, 0]], np.float32)
    ids, bags = layout(np.array([[1, 0, 1], [-1, 2, -1], [-1, -1, -1], [0, 3, 0]]))

    def maxima(table):
        return tfl.embedding_bag(table, ids, combiner="max", padding_id=-1, **bags)

    table = jnp.asarray(table, dtype)
    assert maxima(table).dtype == dtype
    assert_close(jax.jit(maxima)(table), np.array([[-1, -2], [-3, -np.inf], [0, 0], [np.nan, 0]]))
    gradient = tfl.grad(lambda table: maxima(table).sum(), sparse=True)(table)
    assert gradient.to_dense().tolist() == [[0, 0], [1, 1], [1, 1], [1, 1]]


@pytest.mark.parametrize("combiner", [*COMBINERS, "max"])
def test_max_norm_applies_to_each_row_of_a_bag(combiner):
    ids = np.array([[1, 5, -1], [7, 7, 2], [-1, -1, -1]])

    def bags(table, ids=ids, **options):
        return tfl.embedding_bag(table, ids, combiner=combiner, padding_id=-1, **options)

    def shrunk(table):
        return table * jnp.minimum(1, 1.2 / jnp.linalg.norm(table, axis=1, keepdims=True))

    flat, segments = as_segments(ids)
    expected = bags(shrunk(TABLE))
    assert not np.allclose(bags(TABLE), expected)
    assert_close(bags(TABLE, flat, max_norm=1.2, **segments), expected)
    assert_close(
        tfl.value_and_grad(lambda t: jnp.sin(bags(t, max_norm=1.2)).sum(), sparse=True)(TABLE),
        jax.value_and_grad(lambda t: jnp.sin(bags(shrunk(t))).sum())(TABLE),
    )


def test_max_bags_at_the_edges():
    def maxima(ids, **options):
        return tfl.embedding_bag(TABLE, ids, combiner="max", **options)

    assert maxima(np.zeros((2, 0), int)).tolist() == [[0, 0, 0]] * 2
    assert np.isnan(jax.jit(maxima)(np.array([[1, 99]]))).all()
    with pytest.raises(ValueError, match="takes no weights"):
        maxima([[1]], weights=[[1.0]])


@pytest.mark.parametrize("combiner", COMBINERS)
@pytest.mark.parametrize("form", ["padded", "padded with max_norm", "ragged with max_norm"])
def test_a_masked_bag_adds_nothing_to_any_gradient(combiner, form):
    """After the first bag: an empty one, a wrong id, wrong weights, and weights near 0."""
    ids = np.array([[1, 2], [-1, -1], [3, 12], [4, 5], [6, 7], [0, 8]])
    weights = np.float32([[1, 2], [np.nan, np.inf], [1, 1], [np.nan, 1], [1, np.inf], [1e-30, 0]])

    def loss(table, weights, max_norm, ids):
        options = {"combiner": combiner, "padding_id": -1}
        if "max_norm" in form:
            options["max_norm"] = max_norm
        if "ragged" in form:  # with a spare slot that is in no bag
            options |= {"segment_ids": jnp.arange(ids.size + 1) // 2, "num_segments": len(ids)}
            ids, weights = jnp.append(ids, 9), jnp.append(weights, np.nan)
        bags = tfl.embedding_bag(table, ids, weights, **options)
        return jnp.sin(bags[0]).sum(), bags

    slopes, table = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True)), TABLE.at[0].set(0)
    actual, bags = slopes(table, weights, 0.5, ids)
    (of_table, of_weights, of_norm), _ = slopes(table, weights[:1], 0.5, ids[:1])
    assert all(np.isfinite(x).all() for x in actual)
    assert_close(actual, (of_table, np.pad(of_weights, [(0, 5), (0, 0)]), of_norm))
    assert np.isnan(bags).all(1).tolist() == [False, False, True, True, True, False]


@pytest.mark.parametrize("limit", [0.0, 0.5, np.inf])
def test_a_masked_row_leaves_no_nan_under_max_norm(limit):
    def loss(table, max_norm, ids):
        rows = tfl.embedding_lookup(table, ids, padding_id=-1, max_norm=max_norm)
        return rows[0].sum(), rows

    slopes = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
    (of_table, of_limit), rows = slopes(TABLE.at[0].set(0), limit, np.array([1, -1, 0, 12]))
    assert np.isfinite(of_table).all() and np.isnan(rows).all(1).tolist() == [0, 0, 0, 1]
    assert_close(of_limit, TABLE[1].sum() / np.linalg.norm(TABLE[1]) * (limit < np.inf))


def test_masked_ids_are_not_read():
    with pytest.raises(TypeError, match="filled"):
        tfl.embedding_lookup(TABLE, np.ma.array([1, 2], mask=[False, True]))
