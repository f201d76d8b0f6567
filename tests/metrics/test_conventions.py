"""AUC, Mean and the ranking metrics carry their states as precision does."""

import pickle

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from sklearn.metrics import roc_auc_score

import tensorflow_lite_py as tfl
from tests.support import assert_close

RNG = np.random.default_rng(0)
VALUES, LABELS = np.float32(RNG.integers(0, 9, 16) / 8), RNG.integers(0, 2, 16)
WEIGHTS, TARGETS = np.float32(RNG.random(16)), RNG.integers(0, 40, 16)
CASES = {
    "AUC": ((VALUES, LABELS), roc_auc_score(LABELS, VALUES, sample_weight=WEIGHTS)),
    "Mean": ((VALUES,), np.average(VALUES, weights=WEIGHTS)),
    "MRR": ((np.tile(np.arange(40), (16, 1)), TARGETS), np.average(1 / (TARGETS + 1), 0, WEIGHTS)),
}


@pytest.fixture(params=CASES)
def case(request):
    batch, expected = CASES[request.param]
    return getattr(tfl.metrics, request.param)(default_weights=2), (*batch, WEIGHTS), expected


def test_merge_reset_and_pickle(case):
    metric, batch, expected = case
    halves = [metric.update(metric.init(), *(x[i::2] for x in batch)) for i in (0, 1)]
    metric, state = pickle.loads(pickle.dumps((metric, metric.merge(*halves))))
    assert_close(metric.compute(state), expected)
    assert metric.compute(metric.reset(state)) == 0


def test_a_batch_that_is_split_over_devices(case):
    metric, batch, expected = case

    @jax.shard_map(in_specs=P("i"), out_specs=P())
    def by_psum(*batch):
        return metric.compute(jax.lax.psum(metric.update(metric.init(), *batch), "i"))

    with jax.set_mesh(jax.make_mesh((2,), ("i",))):
        values = jax.jit(lambda x: [by_psum(*x), metric(*x)])(jax.device_put(batch, P("i")))
    assert_close(values, [expected] * 2)


@pytest.mark.parametrize("case", ["AUC"], indirect=True)  # the others have precision's state
def test_streaming_on_replicas_and_through_a_checkpoint(case, tmp_path):
    metric, batch, expected = case
    strategy = tfl.distribute.MirroredStrategy()
    with strategy.scope():
        streaming = tfl.StreamingMetric(metric)
    strategy.run(streaming.update, *batch)
    tfl.save_checkpoint(tmp_path, 1, {"metric": streaming})
    tfl.restore_checkpoint(tmp_path, {"metric": (restored := tfl.StreamingMetric(metric))})
    assert_close([streaming.result(), restored.result()], [expected] * 2)


def test_the_default_names_under_which_stores_keep_their_states():
    m = tfl.metrics
    metrics = m.AUC(), m.Mean(), m.NDCG(), m.MRR(), m.MeanAveragePrecision()
    metrics += m.GroupedPrecision(), m.GroupedRecall(), m.PrecisionAtK(2), m.RecallAtK(3)
    assert [metric.name for metric in metrics] == [
        *("auc", "mean", "ndcg", "mrr", "mean_average_precision"),
        *("grouped_precision", "grouped_recall", "precision_at_2", "recall_at_3"),
    ]
    assert m.RecallAtK(3, name="mine").name == "mine"


def test_mean_takes_booleans_and_refuses_what_it_would_spoil():
    mean = tfl.metrics.Mean()
    assert mean([[True, False], [True, True]]) == 0.75
    with pytest.raises(TypeError, match="real numbers"):
        mean([1j])
    with pytest.raises(ValueError, match="does not fit"):
        mean(np.array([2**40]))


def test_compute_given_a_batch_says_so(case):
    metric, batch, _ = case
    for arguments in batch, batch[:1]:
        with pytest.raises(TypeError, match=r"only a state.*call the metric itself"):
            metric.compute(*arguments)
