import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorflow_lite_py.metrics import GroupedPrecision, GroupedRecall, PrecisionAtK, RecallAtK
from tests.support import MIB, assert_close, struct, temporaries

PRECISION = GroupedPrecision()


def with_python_sets(predictions, targets, weights, label_id=None):
    """Returns precision and recall."""
    hits = predicted = wanted = 0.0
    for row in zip(predictions, targets, weights, strict=True):
        p, t = ({i for i in ids if i >= 0 and label_id in (None, i)} for ids in row[:2])
        hits, predicted, wanted = (
            hits + row[2] * len(p & t),
            predicted + row[2] * len(p),
            wanted + row[2] * len(t),
        )
    return hits / (predicted or 1), hits / (wanted or 1)


@given(
    st.integers(0, 2**31),
    st.sampled_from([(3, 5), (5, 70), (70, 3), (40, 50), (2, 0)]),
    st.sampled_from([None, None, 2]),
)
def test_matches_python_sets(seed, widths, label_id):
    rng = np.random.default_rng(seed)
    predictions, targets = (rng.integers(-2, max(widths), (2, 6, width)) for width in widths)
    weights, defaults = rng.random((2, 6)), rng.random(6)
    values = []
    for kind in GroupedPrecision, GroupedRecall:
        metric = kind(default_weights=defaults, label_id=label_id)
        state = metric.init()
        for batch in zip(predictions, targets, weights, strict=True):
            state = metric.update(state, *batch)
        values.append(metric.compute(state))
    rows = map(np.concatenate, (predictions, targets, weights * defaults))
    assert_close(tuple(values), with_python_sets(*rows, label_id))


@given(st.integers(0, 2**31), st.sampled_from(["float32", "int32"]))
def test_at_k_matches_a_stable_sort(seed, dtype):
    rng = np.random.default_rng(seed)
    choices = [np.nan, -np.inf, -0.0, 0.0, 1, np.inf] if dtype == "float32" else [-(2**31), 0, 1]
    scores = rng.choice(choices, (9, 8)).astype(dtype)
    targets, exclude = rng.integers(-1, 10, (9, 3)), rng.integers(-1, 9, (9, 7))
    order = np.argsort(-np.where(np.isnan(scores), -np.inf, scores), kind="stable")
    left = [[i for i in row if i not in out][:4] for row, out in zip(order, exclude, strict=True)]
    for top, excluded in (left, exclude), (order[:, :4], None):
        values = tuple(
            kind(4)(scores, targets, exclude=excluded) for kind in (PrecisionAtK, RecallAtK)
        )
        assert_close(values, with_python_sets(top, targets, np.ones(9)))


def test_at_k_over_many_chunks_of_integer_scores():
    rng = np.random.default_rng(0)
    scores = rng.integers(0, [[1], [3], [255]], (3, 70_001), np.uint8)
    order = np.argsort(-scores.astype(int), kind="stable")
    assert RecallAtK(5)(scores, order[:, 1:10:2], exclude=order[:, :10:2]) == 1


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_exclude_takes_no_memory_to_speak_of(dtype):
    scores, ids = struct(1024, 10**6, dtype=dtype), struct(1024, 100, dtype=jnp.int32)
    plain = temporaries(lambda x, ids: RecallAtK(10)(x, ids[:, 0]), scores, ids)
    excluding = temporaries(lambda x, ids: RecallAtK(10)(x, ids[:, 0], exclude=ids), scores, ids)
    assert excluding - 4 * MIB < plain < 160 * MIB  # the scores alone take 2 or 4 GB


def test_narrow_scores_are_copied_only_once():
    assert temporaries(RecallAtK(10), struct(256, 10_001), struct(256, dtype=jnp.int32)) < 12 * MIB


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (([[1, 1, 2]], [[1]]), 0.5),
        (([[2, -1]], [[1, -1]]), 0),
        (([[1, 2], [3, 4]], [2, 9]), 0.25),
        (([[[1, 2]], [[3, 4]]], [[2], [9]], [[3], [1]]), 0.375),
        (([[1], [2]], [[1], [3]], [[3], [1]]), 0.75),
        (([[1]], [[1]], 0), 0),
        ((np.zeros((0, 3), int), np.zeros((0, 2), int)), 0),
        ((np.uint8([[255, 1]]), np.int64([[255, -1]])), 0.5),
        ((np.uint32([[2**32 - 1, 1]]), np.int32([[-1, 1]])), 0.5),
    ],
)
def test_edges(arguments, expected):
    assert PRECISION(*arguments) == expected


def test_settings_and_life_cycle():
    metric = PrecisionAtK(1, default_weights=np.array([1.0, 3.0]))
    assert (metric.name, metric.label_id, PRECISION.name) == (
        "precision_at_1",
        None,
        "grouped_precision",
    )
    assert metric.weights.tolist() == [1, 3]
    state = jax.jit(metric.update)(metric.init(), jnp.eye(2), jnp.array([0, 0]))
    assert metric.compute(state) == 0.25
    assert (
        metric.compute(metric.merge(state, metric.update(metric.init(), jnp.eye(2), [0, 1])))
        == 0.625
    )
    assert metric.compute(metric.reset(state)) == 0
    assert GroupedPrecision(label_id=7)([[1]], [[7]]) == 0


def exact_counts(state):
    return [sum(int(limb) << 16 * place for place, limb in enumerate(row)) for row in state.limbs]


def test_counts_stay_exact_past_2_to_the_32_and_under_psum():
    state = one = PRECISION.update(PRECISION.init(), [[1, 2, 3]], [[1]])
    for _ in range(40):
        state = PRECISION.merge(PRECISION.merge(state, state), one)
    assert exact_counts(state) == [2**41 - 1, 3 * (2**41 - 1)]
    summed = jax.vmap(lambda _: jax.lax.psum(state, "i"), out_axes=None, axis_name="i")(
        jnp.ones(1000)
    )
    assert exact_counts(PRECISION.merge(summed, one)) == [
        n * (1000 * (2**41 - 1) + 1) for n in (1, 3)
    ]
    assert_close(PRECISION.compute(summed), 1 / 3)


def test_weighted_sums_do_not_stall():
    state = PRECISION.update(PRECISION.init(), [[1]], [[2]], 2.0**25)
    hit = jnp.ones((1, 1), int)
    state = jax.lax.fori_loop(0, 2**16, lambda _, s: PRECISION.update(s, hit, hit, 1.0), state)
    assert_close(PRECISION.compute(state), 1 / (2**9 + 1), 1e-6, 0)


@pytest.mark.parametrize("metric", [PRECISION, GroupedRecall()])
@pytest.mark.parametrize("width", [30, 100])
def test_wide_rows_build_no_cross_product(metric, width):
    ids = struct(16, width, dtype=jnp.int32), struct(16, 10_000, dtype=jnp.int32)
    assert temporaries(metric.update, metric.init(), *ids) < 4 * MIB


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_vmap_over_a_mesh_axis(kind):
    mesh = jax.make_mesh((2,), ("i",), (kind,))
    batch = np.float32([[[1, 2, 3]], [[3, 2, 1]]]), np.array([[2], [2]])
    mapped = jax.vmap(RecallAtK(1), spmd_axis_name="i" if mesh.auto_axes else None)
    values = jax.jit(mapped)(*jax.device_put(batch, jax.NamedSharding(mesh, jax.P("i"))))
    assert values.tolist() == [1, 0]


def test_wide_ids(x64):
    assert PRECISION([[2**32 + 1, 5]], [[1, 5]]) == 0.5


def test_a_traced_negative_weight_gives_nan():
    assert np.isnan(jax.jit(PRECISION)(jnp.array([[1]]), jnp.array([[1]]), -1.0))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: PRECISION([1, 2], [1, 2]), ValueError, r"x\[None\]"),
        (lambda: PRECISION([[1]], [[1], [2]]), ValueError, "targets must have a row"),
        (lambda: PRECISION([[1.0]], [[1]]), TypeError, "predictions must hold integers"),
        (lambda: PRECISION([[1]], np.array([[2**32 + 1]])), ValueError, "jax_enable_x64"),
        (lambda: PRECISION([[1]], [[1]], [1.0, 2.0]), ValueError, "weights must be a scalar or"),
        (lambda: PRECISION([[1]], [[1]], -1), ValueError, "weights must be 0 or more"),
        (lambda: GroupedPrecision(label_id=-1), ValueError, "label_id"),
        (lambda: PrecisionAtK(0), ValueError, "k must be"),
        (lambda: PrecisionAtK(3)([[0.1, 0.2]], [0]), ValueError, "Lower k"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
