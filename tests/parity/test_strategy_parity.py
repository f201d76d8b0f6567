"""Each cell of the replica table, beside `tf.distribute.MirroredStrategy` on two devices.

TensorFlow's devices are fixed when it starts, so its side runs in a process of its own.
"""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

import tensorflow_lite_py as tfl
from tensorflow_lite_py.distribute import MirroredStrategy, Reduction

TENSORFLOW = """
import json, tensorflow as tf

tf.config.set_visible_devices([], "GPU")
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

def shares(*values):
    return strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(values[context.replica_id_in_sync_group])
    )

def local(x):
    return [part.numpy().tolist() for part in strategy.experimental_local_results(x)]

results = {}
for name, theirs in ("SUM", "SUM"), ("MEAN", "MEAN"), ("FIRST", "ONLY_FIRST_REPLICA"):
    for kind, when in ("mirrored", "ON_WRITE"), ("local", "ON_READ"):
        with strategy.scope():
            v = tf.Variable(
                [0.0],
                trainable=False,
                aggregation=tf.VariableAggregation[theirs],
                synchronization=tf.VariableSynchronization[when],
            )
        strategy.run(lambda x: v.assign(x), (shares([1.0], [4.0]),))
        strategy.run(lambda x: v.assign_add(x), (shares([2.0], [16.0]),))
        inside = local(strategy.run(lambda: v + 0))
        saved = tf.train.load_variable(
            tf.train.Checkpoint(v=v).write(name + kind), "v/.ATTRIBUTES/VARIABLE_VALUE"
        )
        outside = v.numpy().tolist()
        v.assign(tf.constant([6.0]))
        results[name + kind] = [inside, outside, saved.tolist(), v.numpy().tolist()]

with strategy.scope():
    loose = tf.Variable(0.0)
    total = tf.Variable(
        5,
        trainable=False,
        aggregation=tf.VariableAggregation.SUM,
        synchronization=tf.VariableSynchronization.ON_READ,
    )
strategy.run(loose.assign, (shares(1.0, 4.0),))
created = total.numpy().item()
total.assign(tf.constant(7))
results["differences"] = [local(loose), created, total.numpy().item()]

with strategy.scope():
    table = tf.Variable([1.0, 2.0, 3.0])
    optimizer = tf.compat.v1.train.AdagradOptimizer(0.5)

def step(ids):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.gather(table, ids) ** 2)
    gradient = tape.gradient(loss, table)
    optimizer.apply_gradients([(gradient, table)])
    return loss, tf.convert_to_tensor(gradient)

for _ in range(2):
    loss, gradient = strategy.run(step, (shares([0, 2], [2, 2]),))
reduced = [strategy.reduce(how, loss, None).numpy().tolist() for how in ("SUM", "MEAN")]
results["training"] = [local(gradient), reduced, table.numpy().tolist()]
each = strategy.run(tf.identity, (shares([[1.0, 2.0], [4.0, 8.0]], [[0.0, 1.0], [3.0, 9.0]]),))
results["by name"] = [strategy.num_replicas_in_sync] + [
    strategy.reduce(how, each, axis).numpy().tolist() for how in ("sum", "MEAN") for axis in (0, 1)
]
json.dump(results, open("results.json", "w"))
"""


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tensorflow")
    subprocess.run([sys.executable, "-c", TENSORFLOW], cwd=directory, check=True, timeout=300)
    return json.loads((directory / "results.json").read_text())


@pytest.fixture
def strategy():
    return MirroredStrategy(Mesh(jax.devices("cpu")[:2], "replicas"))


@pytest.mark.parametrize("kind", ["mirrored", "local"])
@pytest.mark.parametrize("reduction", Reduction)
def test_writes_reads_and_saved_values(theirs, strategy, tmp_path, reduction, kind):
    with (strategy.scope if kind == "mirrored" else strategy.replica_local_scope)(reduction):
        v = tfl.Variable([0.0], trainable=False)
    strategy.run(v.assign, jnp.array([1.0, 4.0]))
    strategy.run(v.assign_add, jnp.array([2.0, 16.0]))
    inside = strategy.run(lambda: v + 0)
    tfl.save_checkpoint(tmp_path, 0, v)
    saved = tfl.restore_checkpoint(tmp_path, jnp.zeros(1))
    ours = [inside.tolist(), v.tolist(), saved.tolist(), v.assign([6.0]).tolist()]
    assert ours == theirs[reduction.name + kind]


def test_reductions_by_name_and_along_an_axis(theirs, strategy):
    each = strategy.run(lambda x: x, jnp.array([[1.0, 2], [4, 8], [0, 1], [3, 9]]))
    ours = [strategy.reduce(how, each, axis).tolist() for how in ("sum", "MEAN") for axis in (0, 1)]
    assert [strategy.num_replicas_in_sync, *ours] == theirs["by name"]


def test_the_documented_differences(theirs, strategy):
    assert theirs["differences"] == [[1, 4], 10, 6]
    with strategy.scope():
        loose = tfl.Variable(0.0)
    with pytest.raises(ValueError, match="different values"):
        strategy.run(lambda x: loose.assign(x[0]), jnp.array([1.0, 4.0]))
    with strategy.replica_local_scope(Reduction.SUM):
        total = tfl.Variable(5)
    assert [int(total), int(total.assign(7))] == [5, 7]


def test_gradients_are_per_replica_and_the_optimizer_sums_them(theirs, strategy):
    with strategy.scope():
        table = tfl.Variable([1.0, 2.0, 3.0])
        optimizer = tfl.Optimizer(optax.adagrad(0.5, eps=0.0))

    def step(ids):
        with tfl.GradientTape() as tape:
            loss = jnp.sum(table[ids] ** 2)
        gradient = tape.gradient(loss, table)
        optimizer.apply_gradients([(gradient, table)])
        return loss, gradient.to_dense()

    for _ in range(2):
        loss, gradient = strategy.run(step, jnp.array([0, 2, 2, 2]))
    reduced = [strategy.reduce(how, loss) for how in (Reduction.SUM, Reduction.MEAN)]
    for ours, expected in zip([gradient, reduced, table], theirs["training"], strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-5)
