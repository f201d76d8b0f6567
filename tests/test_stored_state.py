"""State that an earlier release stored still loads, by path, and still means the same."""

import gzip
import json
import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tensorflow_lite_py as tfl
from tensorflow_lite_py.distribute import MirroredStrategy
from tests.support import assert_close

STORED = json.loads((Path(__file__).parent / "stored/states_v1.json").read_text())


def restored(name, template):
    leaves, structure = jax.tree.flatten_with_path(template)
    stored = {path: jnp.array(x["value"], x["dtype"]) for path, x in STORED[name].items()}
    expected = {jax.tree_util.keystr(path): (x.shape, x.dtype) for path, x in leaves}
    assert {path: (x.shape, x.dtype) for path, x in stored.items()} == expected
    return jax.tree.unflatten(structure, [stored[path] for path in expected])


@pytest.mark.parametrize("rowwise", [False, True])
def test_adagrad(rowwise):
    """Stored after one step from 0, with a gradient of [3, 3] on row 1."""
    tx = tfl.optimizers.sparse_adagrad(lambda count: 1.0 + count, 0.0, 0.0, rowwise=rowwise)
    state = restored("rowwise" if rowwise else "adagrad", tx.init({"table": jnp.zeros((2, 2))}))
    updates, _ = tx.update({"table": jnp.full((2, 2), 4.0)}, state)
    assert_close(updates["table"], -2 * np.array([[1, 1], [0.8, 0.8]]))


def test_ftrl():
    """Stored after one step from 0 to -1, with a gradient of 3."""
    tx, weight = tfl.optimizers.ftrl(1.0, initial_accumulator_value=0.0), -jnp.ones(1)
    updates, _ = tx.update(jnp.full(1, 4.0), restored("ftrl", tx.init(weight)), weight)
    assert_close(updates, np.array([-4 / 5]))


def test_stochastic_rounding():
    """Stored after one gradient of 3."""
    tx, weight = tfl.optimizers.stochastic_rounding(optax.trace(1.0)), jnp.ones(1, jnp.bfloat16)
    updates, state = tx.update(weight, restored("rounding", tx.init(weight)), weight)
    assert (updates.tolist(), state.step) == ([4], 2)


def test_metric():
    """Stored after 70,000 hits among 140,000 predictions, then one more hit of weight 10,000.5."""
    metric = tfl.metrics.GroupedPrecision()
    state = metric.update(restored("metric", metric.init()), [[1]], [[2]])
    assert_close(metric.compute(state), 80_000.5 / 150_001.5, 2e-7, 0)


def test_vocabulary():
    """Stored after the batch below, in which every key but the last comes twice."""
    vocabulary, (stored, state) = (
        tfl.Vocabulary(100, min_count=2),
        unpickled("vocabulary_v1.pickle"),
    )
    assert stored == vocabulary
    assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state)] == [
        *(".step", ".table.keys", ".table.last_seen"),
        *(".candidates.table.keys", ".candidates.table.last_seen", ".candidates.counts"),
    ]
    keys = tfl.id_keys(["007", "é猫", 2**40 + 5, 5, "once"])
    rows = vocabulary.lookup(state, keys)
    assert state.table.keys.T[rows[:4]].tolist() == keys[:4].tolist() and rows[4] == -1
    later, fresh, _ = vocabulary.update(state, keys)
    assert later[:4].tolist() == rows[:4].tolist() and (fresh >= 0).tolist() == [0, 0, 0, 0, 1]


def test_a_vocabulary_with_keys_in_their_second_buckets():
    vocabulary, state, rows = unpickled("vocabulary_v2.pickle")
    keys = tfl.id_keys(np.arange(90))
    assert (rows // 32 != tfl.hash_ids(keys, 96, seed=0x766F6361) // 32).any() and rows.min() >= 0
    assert vocabulary.lookup(state, keys).tolist() == rows.tolist()


def unpickled(name):
    stored = (Path(__file__).parent / "stored" / name).read_bytes()
    return pickle.loads(gzip.decompress(stored) if name.endswith(".gz") else stored)


def test_auc_keeps_its_buckets():
    """Stored after a negative at each of these probabilities, with weights of 1 to 9."""
    probabilities = np.float32([0, 1e-30, 1e-6, 0.01, 0.3, 0.5, 0.9, 0.99999, 1])
    metric, state = unpickled("metrics_v1.pickle.gz")["auc"]
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, metric.init())
    for below, probability in enumerate(probabilities):
        value = metric.compute(metric.update(state, [probability], [1]))
        assert_close(value, (sum(range(below + 1)) + (below + 1) / 2) / 45)


def test_auc_keeps_its_sketch(tmp_path):
    """Stored after a negative at each of five neighbouring floats, with weights of 1 to 5."""
    for metric, state, centre in unpickled("auc_v2.pickle.gz"):
        tfl.save_checkpoint(tmp_path / str(centre), 0, state)
        state = tfl.restore_checkpoint(tmp_path / str(centre), metric.init())
        for below in range(5):
            score = np.float32(centre) + below * abs(np.spacing(np.float32(centre)))
            value = metric.compute(metric.update(state, [score], [1]))
            assert_close(value, (sum(range(below + 1)) + (below + 1) / 2) / 15)


@pytest.mark.parametrize("name", ["mean", "ndcg", "mrr", "mean_average_precision"])
def test_means_over_rows(name):
    """Stored after three rows of value 1, then one of value 0 and weight 0.5."""
    metric, state = unpickled("metrics_v1.pickle.gz")[name]
    state = metric.update(state, *([0] if name == "mean" else [[[1]], [[2]]]))
    assert_close(metric.compute(state), 3 / 4.5)


def test_pickles_of_the_public_objects():
    stored = unpickled("objects_v1.pickle")
    variable = stored["variable"]
    assert (variable.tolist(), variable.name, variable.trainable) == ([1, 2], "v", False)
    assert stored["slices"].to_dense().tolist() == [0, 7, 0]
    assert stored["metric"].compute(stored["metric state"]) == 0.5
    assert stored["adagrad state"].sum_of_squares.tolist() == [9, 9]
    assert stored["reduction"] is tfl.distribute.Reduction.MEAN


def test_pickles_of_variables_on_replicas():
    """Stored on 16 devices, which are more than there are here."""
    stored = unpickled("replicas_v1.pickle")
    MirroredStrategy().run(lambda x: [v.assign_add(x[0]) for v in stored[:2]], jnp.arange(8.0))
    local_sum, mirrored_mean, table = stored
    assert (local_sum, mirrored_mean) == (5 + 28, 5 + 3.5)
    assert (local_sum.trainable, mirrored_mean.trainable) == (False, True)
    assert table.tolist() == list(range(16))


def test_pickles_of_a_store_and_what_it_holds():
    """Stored after one hit among two targets, with a weight of 2."""
    stored = unpickled("eager_v1.pickle")
    store, streaming = stored["store"], stored["streaming"]
    assert [v.tolist() for v in store.collection("biases")] == [[1, 2]]
    assert [loss.tolist() for loss in store.regularization_losses()] == [[1, 2]]
    store.collection("metric_updates")[0]([[0.9, 0.1]], [[0, -1]])
    assert_close(streaming.result(), 2 / 3)
    with store:
        assert tfl.get_variable("layer/bias") is store.variables["layer/bias"]
        drawn = tfl.get_variable("new", shape=(2,))
    with tfl.VariableStore(seed=3):
        assert drawn.tolist() == tfl.get_variable("new", shape=(2,)).tolist()
    assert stored["reuse"] is tfl.Reuse.CREATE_NEW_ONLY
    assert stored["getter"].reduction is tfl.distribute.Reduction.SUM
    assert "3 of 100" in str(stored["report"])


def test_pickles_of_an_optimizer_and_a_function():
    """Stored after one step from 10, by a transform that subtracts the sum of all gradients."""
    stored = unpickled("training_v1.pickle")
    stored["optimizer"].apply_gradients([(2.0, stored["variable"])])
    assert stored["variable"] == 10 - 1 - 3
    assert stored["function"](-2.0) == 2


def test_pickles_that_name_the_packages_of_eager_mode():
    variable, local, function, report = unpickled("objects_v2.pickle")
    assert (variable.tolist(), local, function(-2.0)) == ([1, 2], 5, 2)
    assert (local.trainable, report.tables[0].rows) == (False, 100)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("autodiff._explain", "explain"),
        ("eager._checkpoint", "save_checkpoint"),
        ("eager._checkpoint_folders", "latest_checkpoint"),
        ("eager._tape", "GradientTape"),
    ],
)
def test_a_pickled_reference_to_a_public_name(module, name):
    assert pickle.loads(f"ctensorflow_lite_py.{module}\n{name}\n.".encode()) is getattr(tfl, name)


def test_pickles_that_name_the_public_packages():
    """The metric was stored after it saw 1 and 2."""
    mirrored, slices, metric, state, clip = unpickled("objects_v3.pickle")
    assert (mirrored.tolist(), slices.to_dense().tolist()) == ([1, 2], [0, 7, 0])
    assert (metric.compute(state), clip) == (1.5, tfl.clip_by_norm)


def test_an_old_pickle_outlives_a_move(monkeypatch):
    monkeypatch.delattr("tensorflow_lite_py.eager.variables._variable.Variable")
    stored = b"ctensorflow_lite_py.eager.variables._variable\nVariable\n."
    assert pickle.loads(stored) is tfl.Variable


def test_a_new_pickle_of_a_public_object_names_no_private_module():
    metric, slices = tfl.metrics.AUC(), tfl.IndexedSlices([1.0], [0], (2,))
    objects = tfl.Variable(1.0), slices, metric, metric.init(), tfl.Vocabulary(8), tfl.clip_by_norm
    modules = re.findall(rb"tensorflow_lite_py[\w.]*", pickle.dumps(objects, 0))
    assert set(modules) == {b"tensorflow_lite_py", b"tensorflow_lite_py.metrics"}


def test_a_constraint_and_a_metrics_collections():
    """Stored with `abs` as the constraint, and after the metric saw 1 and 2."""
    stored = unpickled("eager_v2.pickle")
    tfl.Optimizer(optax.sgd(1.0)).apply_gradients([(np.float32([4, 1]), stored["variable"])])
    assert stored["variable"].tolist() == [3, 1]
    assert (stored["metric"]([6.0]), stored["metric"].values_collections) == (3, ("mine",))
