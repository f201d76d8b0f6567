import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import metrics as sklearn

from tensorflow_lite_py.metrics import MRR, NDCG, MeanAveragePrecision
from tests.support import MIB, assert_close, struct, temporaries


@jax.jit
def all_three(*batch):
    return [kind()(*batch) for kind in (NDCG, MRR, MeanAveragePrecision)]


def in_python(ranked, targets):
    wanted, shown = {i for i in targets if i >= 0}, [i for i in ranked if i >= 0]
    ranks = np.sort([shown.index(i) + 1 for i in wanted if i in shown])
    if not len(ranks):
        return 0, 0, 0
    ideal = np.arange(min(len(wanted), len(ranked))) + 1
    return (
        sum(1 / np.log2(1 + ranks)) / sum(1 / np.log2(1 + ideal)),
        1 / ranks[0],
        sum((hit + 1) / rank for hit, rank in enumerate(ranks)) / len(wanted),
    )


@pytest.mark.parametrize(("k", "width"), [(4, 40), (40, 3)])
def test_padding_and_repeats_match_python(k, width):
    for rng in map(np.random.default_rng, range(10)):
        ranked, targets = (rng.integers(-8, 25, (2, 6, n)) for n in (k, width))
        targets[0, 0], weights = -1, rng.random((2, 6))
        rows = list(map(in_python, ranked.reshape(12, k).tolist(), targets.reshape(12, width)))
        expected = np.average(rows, 0, (weights * (targets >= 0).any(-1)).ravel())
        assert_close(all_three(ranked, targets, weights), list(expected))


def test_matches_scikit_learn():
    rng = np.random.default_rng(0)
    scores, relevant = rng.random((20, 30)), rng.random((20, 30)) < 0.3
    ranked, targets = np.argsort(-scores), np.where(relevant, np.arange(30), -1)
    assert_close(NDCG()(ranked[:, :5], targets), sklearn.ndcg_score(relevant, scores, k=5))
    expected = sklearn.average_precision_score(relevant, scores, average="samples")
    assert_close(MeanAveragePrecision()(ranked, targets), expected)
    only = rng.integers(0, 30, 20)
    expected = sklearn.label_ranking_average_precision_score(np.eye(30)[only], scores)
    assert_close(MRR()(ranked, only), expected)


@pytest.mark.parametrize("shapes", [((0, 3), (0, 2)), ((2, 0), (2, 2)), ((2, 40), (2, 0))])
def test_nothing_to_count_gives_0(shapes):
    assert all_three(*(np.zeros(shape, int) for shape in shapes)) == [0, 0, 0]


def test_wide_rows_build_no_cross_product():
    ids = struct(16, 1000, dtype=jnp.int32), struct(16, 10_000, dtype=jnp.int32)
    assert temporaries(NDCG(), *ids) < 4 * MIB


def test_scores_are_not_taken_for_ids():
    with pytest.raises(TypeError, match="predictions must hold integers"):
        NDCG()([[0.9, 0.1]], [[0]])
