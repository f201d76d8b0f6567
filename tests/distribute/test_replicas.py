"""Each kind of Variable: how it is stored, written inside `run`, read outside, and saved."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

import tensorflow_lite_py as tfl
from tensorflow_lite_py.distribute import (
    MirroredStrategy,
    MirroredVariableGetter,
    Reduction,
    ReductionVariableGetter,
    ReplicaLocalVariableGetter,
    shard_table,
)
from tests.distribute.two_processes import run_in_two_processes

SHARES = np.array([1.0, 2.0, 4.0, 9.0], np.float32)
REDUCED = [(Reduction.SUM, 16), (Reduction.MEAN, 4), (Reduction.FIRST, 1)]


def strategy_of(count):
    return MirroredStrategy(Mesh(jax.devices("cpu")[:count], "replicas"))


def on_each_device(variable):
    return [shard.data.tolist() for shard in variable._cell.array.addressable_shards]


@pytest.mark.parametrize(("reduction", "reduced"), REDUCED)
def test_a_mirrored_write_is_reduced_then_applied(reduction, reduced):
    strategy = strategy_of(4)
    with strategy.scope(reduction):
        assigned, added, rows = (tfl.Variable([10.0]) for _ in range(3))

    def write(x):
        rows.scatter_add(tfl.IndexedSlices(x, [0], (1,)))
        assigned.assign(x)
        return added.assign_add(x)

    assert strategy.run(write, SHARES).tolist() == [[10 + reduced]] * 4
    assert on_each_device(assigned) == [[reduced]] * 4
    assert added.tolist() == rows.tolist() == [10 + reduced]
    assert on_each_device(added.assign([3.0])) == [[3]] * 4


def test_mirrored_copies_cannot_come_to_differ():
    strategy = strategy_of(4)
    with strategy.scope():
        v, accum = tfl.Variable([1.0], name="shared"), tfl.Variable([1.0])
    for write in [v.assign, lambda x: tfl.sparse_apply_adagrad(v, accum, 1.0, x, [0])]:
        with pytest.raises(ValueError, match="different values to Variable 'shared'"):
            strategy.run(lambda x, write=write: write(x), SHARES)
    strategy.run(lambda: v.assign(3 * v))
    assert on_each_device(v) == [[3]] * 4


@pytest.mark.parametrize(("reduction", "reduced"), REDUCED)
def test_a_replica_local_write_is_local_and_a_read_outside_is_reduced(reduction, reduced):
    strategy = strategy_of(4)
    with strategy.replica_local_scope(reduction):
        v = tfl.Variable([10.0])
    starts = [10, 0, 0, 0] if reduction is Reduction.SUM else [10] * 4
    assert (on_each_device(v), v.shape, v.trainable) == ([[[x]] for x in starts], (1,), False)
    add = tfl.function(lambda x: strategy.run(v.assign_add, x))
    program = add.lower(SHARES).compile().as_text()
    assert not any(word in program for word in ("all-reduce", "all-gather", "collective"))
    assert add(SHARES).ravel().tolist() == (starts + SHARES).tolist()
    assert v.tolist() == tfl.function(lambda: v + 0)().tolist() == [10 + reduced]
    assert v.assign_add([1.0]).tolist() == [11 + reduced]
    assert tfl.function(lambda: v.assign([7.0]))().tolist() == v.tolist() == [7]


@pytest.mark.parametrize(("before", "after"), [(8, 2), (2, 1), (1, 4)])
def test_checkpoints_hold_the_value_on_any_device_count(tmp_path, before, after):
    def make(strategy, start):
        with strategy.scope():
            mirrored = tfl.Variable(float(start))
        with strategy.replica_local_scope(Reduction.SUM):
            total = tfl.Variable(start)
        with strategy.replica_local_scope(Reduction.MEAN):
            return [mirrored, total, tfl.Variable(float(start))]

    old, new = strategy_of(before), strategy_of(after)
    saved, restored = make(old, 3), make(new, 0)
    old.run(lambda x: (saved[1].assign_add(x.sum()), saved[2].assign(x.mean())), jnp.arange(8))
    tfl.save_checkpoint(tmp_path, 0, saved)
    assert tfl.restore_checkpoint(tmp_path, [jnp.zeros(()), jnp.int32(0), jnp.zeros(())]) == [
        3,
        31,
        3.5,
    ]
    tfl.restore_checkpoint(tmp_path, restored)
    assert [v.item() for v in restored] == [3, 31, 3.5]
    assert on_each_device(restored[1]) == [[31]] + [[0]] * (after - 1)


def test_mean_refuses_integers():
    strategy = strategy_of(2)
    for scope in strategy.scope, strategy.replica_local_scope:
        with scope(Reduction.MEAN), pytest.raises(TypeError, match="'count' in int32"):
            tfl.Variable(1, name="count")


def test_metrics_count_per_replica():
    strategy = strategy_of(2)
    with strategy.scope():
        metric = tfl.StreamingMetric(tfl.metrics.GroupedPrecision())

    def count(predictions, targets):
        metric.update(predictions, targets)
        return metric.result()

    assert strategy.run(count, np.array([[1], [2]]), np.array([1, 3])).tolist() == [0.5, 0.5]
    metric.update([[1], [1]], [1, 1])
    assert metric.result() == 0.75
    strategy.run(metric.reset)
    assert metric.result() == 0


def test_a_metric_whose_states_do_not_add_up_is_refused():
    class Largest:
        init = staticmethod(lambda: 0.0)
        update = merge = staticmethod(jnp.maximum)
        compute = staticmethod(lambda state: state)

    with strategy_of(2).scope(), pytest.raises(ValueError, match="not sums"):
        tfl.StreamingMetric(Largest())


def test_reduction_getters_can_be_subclassed_and_stacked():
    class StatisticsStayLocal(ReductionVariableGetter):
        def __call__(self, name, *, trainable, **options):
            kind = MirroredVariableGetter if trainable else ReplicaLocalVariableGetter
            return kind(self.reduction)(name, trainable=trainable, **options)

    def tens(name, *, underlying_getter, **options):
        return underlying_getter(name, **options | {"initializer": [10]})

    strategy, total = strategy_of(4), ReplicaLocalVariableGetter(Reduction.SUM)
    with (
        tfl.VariableStore(),
        strategy.scope(),
        tfl.variable_scope("a", getter=tens),
        tfl.variable_scope("b", getter=StatisticsStayLocal(Reduction.FIRST)),
    ):
        weight, statistic = tfl.get_variable("weight"), tfl.get_variable("first", trainable=False)
        count = tfl.get_variable("count", getter=total)
    results = strategy.run(lambda x: [v.assign_add(x) for v in (weight, statistic, count)], SHARES)
    assert [x.ravel().tolist() for x in results] == [[11] * 4, [11, 12, 14, 19], [11, 2, 4, 9]]
    assert [(v.item(), v.trainable) for v in (weight, statistic, count)] == [
        (11, True),
        (11, False),
        (26, False),
    ]
    with pytest.raises(TypeError, match="abstract"):
        ReductionVariableGetter(Reduction.SUM)
    with pytest.raises(TypeError, match=r"Reduction\.SUM"):
        MirroredVariableGetter("total")


PROCESS = """
import jax.numpy as jnp, numpy as np, optax, tensorflow_lite_py as tfl

strategy, optimizer = tfl.distribute.MirroredStrategy(), tfl.Optimizer(optax.sgd(1.0))
with strategy.scope():
    weights = tfl.Variable(jnp.ones(3))
with strategy.replica_local_scope(tfl.distribute.Reduction.SUM):
    seen = tfl.Variable(5)
rows = np.arange(8, dtype=np.float32)
table = tfl.Variable(tfl.distribute.shard_table(rows, strategy.mesh))
state = [weights, seen, table, tfl.distribute.shard_table(-rows, strategy.mesh), jnp.int32(7)]

def step(ids):
    with tfl.GradientTape() as tape:
        loss = jnp.sum(weights[ids] ** 2)
    optimizer.apply_gradients([(tape.gradient(loss, weights), weights)])
    seen.assign_add(len(ids))

ids = np.array([0, 0, 1, 0], np.int32)
strategy.run(step, ids)
tfl.save_checkpoint("saved", 1, state)
strategy.run(step, ids)
table.assign(2 * table)
state = tfl.restore_checkpoint("saved", state)
strategy.run(step, ids)
tfl.save_checkpoint("saved", 2, state)
"""


def test_two_processes_train_save_and_restore(tmp_path):
    run_in_two_processes(PROCESS, tmp_path, devices_each=2)
    strategy = strategy_of(8)
    with strategy.replica_local_scope(Reduction.SUM):
        seen = tfl.Variable(0)
    table = shard_table(np.zeros(8, np.float32), strategy.mesh)
    state = [tfl.Variable(jnp.zeros(3)), seen, tfl.Variable(table), table, jnp.int32(0)]
    restored = [x.tolist() for x in tfl.restore_checkpoint(tmp_path / "saved", state)]
    # A step multiplies a weight that is looked up n times by 1 - 2n.
    assert restored == [[25, 1, 1], 13, list(range(8)), list(range(0, -8, -1)), 7]
