import copy
import functools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh

import tensorflow_lite_py as tfl
from benchmarks.traffic import exchanged_bytes
from tensorflow_lite_py.distribute import MirroredStrategy, Reduction, all_reduce, shard_table
from tests.support import assert_close

RANDOM = np.random.default_rng(0)
START = [RANDOM.normal(size=shape).astype(np.float32) for shape in [(16, 4), (4, 5)]]
BATCHES = RANDOM.integers(0, 6, (3, 16), np.int32)  # so ids repeat across replicas
TX = optax.chain(optax.clip_by_global_norm(4.0), optax.adagrad(lambda step: 0.3 / (1 + step)))
DENSE_ADAMW = optax.adamw(0.1)


def strategy_of(count, axis_type=AxisType.Auto):
    return MirroredStrategy(Mesh(jax.devices("cpu")[:count], "replicas", axis_types=(axis_type,)))


def scores_and_loss(table, head, ids):
    scores = tfl.embedding_lookup(table, ids) @ head
    return scores, jnp.sum((scores - jax.nn.one_hot(ids % 5, 5)) ** 2)


@functools.cache
def on_one_device():
    """Plain JAX and optax, with the metric counted in NumPy."""

    @jax.jit
    def step(params, state, ids):
        loss, gradients = jax.value_and_grad(lambda p: scores_and_loss(*p, ids)[1])(params)
        updates, state = TX.update(gradients, state)
        return optax.apply_updates(params, updates), state, loss

    params, state, hits = START, TX.init(START), 0
    for ids in BATCHES:
        hits += np.sum((params[0][ids] @ params[1]).argmax(1) == ids % 5)
        params, state, loss = step(params, state, ids)
    return params, loss, hits / BATCHES.size


class Job:
    def __init__(self, strategy, start=START):
        with strategy.scope():
            self.variables = [tfl.Variable(x) for x in start]
            self.optimizer = tfl.Optimizer(TX)
            self.metric = tfl.StreamingMetric(tfl.metrics.PrecisionAtK(1))
        self.state = [self.variables, self.optimizer, self.metric]

    def step(self, ids):
        with tfl.GradientTape() as tape:
            scores, loss = scores_and_loss(*self.variables, ids)
        gradients = tape.gradient(loss, self.variables)
        self.optimizer.apply_gradients(zip(gradients, self.variables, strict=True))
        self.metric.update(scores, ids % 5)
        return loss

    def check(self):
        params, _, precision = on_one_device()
        for variable, expected in zip(self.variables, params, strict=True):
            np.testing.assert_allclose(variable, expected, atol=1e-5)
        np.testing.assert_allclose(self.metric.result(), precision, atol=1e-5)


@pytest.mark.parametrize(
    ("count", "axis_type", "compiler"),
    [
        (1, AxisType.Auto, lambda f: f),
        (2, AxisType.Explicit, tfl.function),
        (4, AxisType.Auto, tfl.function),
        (8, AxisType.Explicit, lambda f: f),
    ],
)
def test_training_equals_the_run_on_one_device(count, axis_type, compiler):
    strategy = strategy_of(count, axis_type)
    job = Job(strategy)
    step = compiler(lambda ids: strategy.reduce(Reduction.SUM, strategy.run(job.step, ids)))
    losses = [step(ids) for ids in BATCHES]
    job.check()
    np.testing.assert_allclose(losses[-1], on_one_device()[1], rtol=1e-5)
    assert strategy.num_replicas == len(job.variables[0].value.devices()) == count


def test_a_run_resumes_on_other_device_counts_and_with_a_split_table(tmp_path):
    for number, (count, ids) in enumerate(zip([8, 4, 2], BATCHES, strict=True)):
        strategy, split = strategy_of(count), count == 4
        job = Job(strategy, [shard_table(START[0], strategy.mesh), START[1]] if split else START)
        job.optimizer.build(job.variables)
        if number:
            tfl.restore_checkpoint(tmp_path, job.state)
        if split:
            tfl.function(job.step)(ids)
            for table in job.variables[0], job.optimizer.variables[0]:
                assert table.value.addressable_shards[0].data.shape == (4, 4)
        else:
            strategy.run(job.step, ids)
        tfl.save_checkpoint(tmp_path, number, job.state)
    job.check()


@pytest.mark.parametrize(("count", "axis_type"), [(2, AxisType.Explicit), (8, AxisType.Auto)])
def test_a_split_table_trains_beside_mirrored_weights(count, axis_type):
    strategy = strategy_of(count, axis_type)
    job = Job(strategy, [shard_table(START[0], strategy.mesh), START[1]])
    for ids in BATCHES:
        strategy.run(job.step, ids)
    job.check()
    for table in job.variables[0], job.optimizer.variables[0]:
        assert table.value.addressable_shards[0].data.shape == (16 // count, 4)


@pytest.mark.parametrize(
    "tx",
    [
        TX,
        tfl.optimizers.sparse_adagrad(0.1, rowwise=True),
        tfl.optimizers.lazy(optax.adam(0.1)),
        DENSE_ADAMW,
    ],
)
def test_a_tall_split_table_is_read_and_trained_as_a_mirrored_one_is(tx):
    def trained(place):
        with strategy.scope():
            table, optimizer = tfl.Variable(place(start)), tfl.Optimizer(tx)

        def step(ids):
            with tfl.GradientTape() as tape:
                bags = tfl.embedding_bag(table, ids, jnp.cos(ids), padding_id=7)
                total = table.value.max()
                loss = jnp.sin(bags * table[ids[:, 0]] + table[jnp.array([3, 49_999])].sum(0)).sum()
            optimizer.apply_gradients([(tape.gradient(loss, table), table)])
            return loss * total, tfl.embedding_lookup(table, ids + 1)  # of which one is wrong

        run = tfl.function(lambda ids: strategy.run(step, ids))
        results = jax.device_get([run(ids), run(ids[::-1]), table.value])
        return results, run.lower(ids).compile().memory_analysis().temp_size_in_bytes

    strategy, start = strategy_of(4), RANDOM.normal(size=(50_000, 4)).astype(np.float32)
    ids = np.array([[0, 7], [49_999, 0], [12_500, 12_499], [3, 3]] * 2, np.int32)
    results, temporaries = trained(lambda x: shard_table(x, strategy.mesh))
    assert_close(results, trained(jnp.asarray)[0], 1e-5, 1e-5)
    assert temporaries < start.nbytes / 10 or tx is DENSE_ADAMW


@pytest.mark.parametrize(
    ("tx", "axis_type"),
    [(TX, AxisType.Explicit), (tfl.optimizers.lazy(optax.adam(0.1)), AxisType.Auto)],
)
def test_a_replica_exchanges_only_its_share_of_a_split_tables_rows(tx, axis_type):
    def exchanged(count):
        strategy = strategy_of(count, axis_type)
        with strategy.scope():
            table = tfl.Variable(shard_table(np.zeros((400_000, 16), np.float32), strategy.mesh))
            variables, optimizer = [table, tfl.Variable(jnp.ones((16, 5)))], tfl.Optimizer(tx)

        def step(ids):
            with tfl.GradientTape() as tape:
                loss = scores_and_loss(*variables, ids)[1]
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

        optimizer.build(variables)
        run = tfl.function(lambda ids: strategy.run(step, ids))
        return exchanged_bytes(run.lower(np.zeros(1024 * count, np.int32)).compile())

    assert exchanged(8) < 1.3 * exchanged(4)  # gathering would take twice as much


def test_a_gradient_through_run_never_loses_a_split_tables_own_rule():
    def gradient(function):
        with tfl.GradientTape() as tape:
            read = strategy.run(lambda i: tfl.embedding_lookup(function(table.value), i), ids)
            total = read.sum()
        return tape.gradient(total, table)

    straight_through = jax.custom_jvp(lambda x: jnp.round(x))
    straight_through.defjvps(lambda tangent, *_: tangent)
    strategy, ids = strategy_of(2), np.array([0, 3])
    table = tfl.Variable(shard_table(np.ones(4, np.float32), strategy.mesh))
    assert_close(gradient(lambda x: 2 * x), np.array([2, 0, 0, 2]))
    with pytest.raises(ValueError, match="Take the gradient inside run"):
        gradient(straight_through)


def test_a_step_exchanges_rows_and_copies_no_table():
    strategy = strategy_of(4)
    job = Job(strategy, [np.ones((50_000, 4), np.float32), START[1]])
    compiled = tfl.function(lambda ids: strategy.run(job.step, ids)).lower(BATCHES[0]).compile()
    collectives = re.findall(r"= (.*?) all-(?:reduce|gather)\(", compiled.as_text())
    assert collectives and not any("50000" in shapes for shapes in collectives)
    memory, table_bytes = compiled.memory_analysis(), 50_000 * 4 * 4
    assert memory.temp_size_in_bytes < table_bytes / 10
    assert memory.output_size_in_bytes - memory.alias_size_in_bytes < table_bytes / 10


def by_tape(v, x):
    with tfl.GradientTape() as tape:
        loss = jnp.sum(v * x)
    return tape.gradient(loss, v)


def through_a_scan(v, x):
    with tfl.GradientTape() as tape:
        loss = jax.lax.map(lambda item: v * item, x).sum()
    return tape.gradient(loss, v)


def of_the_total(v, x):
    with tfl.GradientTape() as tape:
        loss = all_reduce(jnp.sum(v * x), Reduction.SUM, "replicas")
    return tape.gradient(loss, v)


@pytest.mark.parametrize(
    ("gradient_of", "per_replica"),
    [
        (by_tape, [1, 5]),
        (tfl.function(by_tape), [1, 5]),
        (through_a_scan, [1, 5]),
        (of_the_total, [1, 5]),
        (lambda v, x: jax.grad(lambda w: jnp.sum(w * x))(v), [6, 6]),
        (lambda v, x: all_reduce(by_tape(v, x), Reduction.SUM, "replicas"), [6, 6]),
    ],
)
def test_gradients_are_summed_exactly_once(gradient_of, per_replica):
    strategy, optimizer = strategy_of(2), tfl.Optimizer(optax.sgd(1.0))
    with strategy.scope(Reduction.MEAN):
        v = tfl.Variable(0.0)

    def step(x):
        optimizer.apply_gradients([(gradient := gradient_of(v, x), v)])
        return gradient

    assert strategy.run(step, jnp.arange(4.0)).tolist() == per_replica
    assert v == -6


def test_a_tape_can_enclose_a_run():
    strategy = strategy_of(2)
    with strategy.scope():
        v = tfl.Variable(3.0)

    def slope():
        with tfl.GradientTape() as tape:
            total = strategy.reduce(
                Reduction.SUM, strategy.run(lambda x: x * v * v, jnp.arange(4.0))
            )
        return tape.gradient(total, v)

    assert slope() == tfl.function(slope)() == 6 * 6


def test_arrays_are_split_and_the_rest_is_shared():
    strategy, v = strategy_of(2), tfl.Variable([1.0, 10.0])

    def f(batch, scale, variable, *, label):
        return {
            label: batch["x"] * scale * variable,
            "rows": tfl.IndexedSlices(*batch.values(), (3,)),
        }

    batch = {"x": np.arange(4.0), "y": np.array([0, 1, 1, 1])}
    result = strategy.run(f, batch, 2.0, v, label="out")
    assert result["out"].tolist() == [[0, 20], [4, 60]]
    reduced = {how: strategy.reduce(how, result) for how in Reduction}
    assert [x["out"].tolist() for x in reduced.values()] == [[4, 80], [2, 40], [0, 20]]
    assert reduced[Reduction.SUM]["rows"].to_dense().tolist() == [0, 6, 0]


def test_variables_can_be_made_by_the_first_run():
    strategy, traces = strategy_of(2), []

    def f(x):
        traces.append(x)
        return x + tfl.get_variable("bias", shape=(), initializer=jax.nn.initializers.ones)

    with tfl.VariableStore() as store:
        assert [strategy.run(f, jnp.ones(2)).tolist() for _ in range(3)] == [[[2], [2]]] * 3
    assert (len(traces), len(store.variables["bias"].value.devices())) == (2, 2)


def test_the_padding_that_the_error_shows_works():
    strategy, names = strategy_of(4), {"jnp": jnp, "x": jnp.ones((6, 3))}
    with pytest.raises(ValueError, match=r"args\[0\] has 6 rows.*4 replicas") as raised:
        strategy.run(jnp.sum, names["x"])
    exec("\n".join(line.strip() for line in str(raised.value).splitlines()[1:3]), names)
    sums = strategy.run(lambda x, weights: (weights @ (x + 1)).sum(), names["x"], names["weights"])
    assert strategy.reduce(Reduction.SUM, sums) == 36


def test_each_replica_draws_from_its_own_key():
    strategy, key = strategy_of(4), jax.random.key(3)
    masks = strategy.run(lambda k: jax.random.bernoulli(strategy.replica_key(k), 0.5, (64,)), key)
    assert len(np.unique(masks, axis=0)) == strategy.num_replicas_in_sync == 4
    np.testing.assert_array_equal(
        masks[2], jax.random.bernoulli(jax.random.fold_in(key, 2), 0.5, (64,))
    )


def test_a_reduction_over_examples_does_not_overflow():
    assert strategy_of(2).reduce("sum", jnp.full((2, 3), 200, jnp.uint8), axis=0) == 1200
    losses = jnp.full((2, 3), 6e4, jnp.float16)
    assert strategy_of(2).reduce("mean", losses, axis=-1) == losses[0, 0]


def test_misuse_is_explained():
    strategy, x = strategy_of(2), jnp.ones(2)
    table = tfl.Variable(shard_table(START[0], strategy.mesh))
    unscoped = tfl.StreamingMetric(tfl.metrics.GroupedPrecision())
    with strategy_of(4).scope():
        foreign = tfl.Variable(1.0)
    for call, error, message in [
        (lambda: strategy.run(lambda: table @ jnp.ones(4)), ValueError, "split over devices"),
        (lambda: strategy.run(lambda: table + 1), ValueError, "split over devices"),
        (lambda: strategy.run(lambda: foreign + 1), ValueError, "not this strategy's"),
        (lambda: strategy.run(lambda: unscoped.update([[1]], [[1]])), ValueError, "strategy.scope"),
        (lambda: strategy.run(lambda: tfl.Variable(jnp.ones(2))), TypeError, "Pass a function"),
        (lambda: strategy.run(lambda: tfl.GradientTape().watch(x * 1)), ValueError, "pcast"),
        (lambda: strategy.run(lambda: strategy.run(jnp.sum, x)), RuntimeError, "another run"),
        (lambda: jax.jit(lambda: strategy.run(jnp.sum, x))(), RuntimeError, "tfl.function"),
        (lambda: strategy.reduce(Reduction.SUM, jnp.ones(3)), ValueError, "2 replicas"),
        (lambda: strategy.reduce("max", x), TypeError, "Reduction.SUM"),
        (lambda: strategy.reduce("sum", x, axis=0), ValueError, "one replica's value"),
        (lambda: strategy.reduce("first", x[:, None], axis=0), ValueError, "SUM or the MEAN"),
        (lambda: strategy.replica_key(jax.random.key(0)), RuntimeError, "inside"),
        (lambda: MirroredStrategy(jax.make_mesh((1, 1), ("a", "b"))), ValueError, "one axis"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_keeps_its_devices_and_its_reduction(duplicate):
    mesh = Mesh(jax.devices()[2:4], "pair")
    strategy = MirroredStrategy(mesh)
    with strategy.replica_local_scope(Reduction.SUM):
        local = tfl.Variable(1.0)
    with strategy.scope(Reduction.MEAN):
        mirrored = tfl.Variable(1.0)
    table = tfl.Variable(tfl.distribute.shard_table(jnp.arange(4.0), mesh))
    twins = list(map(duplicate, [local, mirrored]))
    strategy.run(lambda x: [v.assign_add(x[0]) for v in twins], jnp.array([2.0, 4.0]))
    assert [*twins, local, mirrored] == [7, 4, 1, 1]
    assert duplicate(table).value.sharding == table.value.sharding


def test_a_sparse_transform_reads_its_learning_rate_from_a_variable():
    strategy = strategy_of(2)
    with strategy.scope():
        table, rate = tfl.Variable(jnp.zeros(40)), tfl.Variable(2.0, trainable=False)
    optimizer = tfl.Optimizer(tfl.optimizers.sparse_adagrad(lambda _: rate.value, 0.0, 0.0))

    def step(ids):
        with tfl.GradientTape() as tape:
            loss = table[ids].sum()
        optimizer.apply_gradients([(tape.gradient(loss, table), table)])

    strategy.run(step, jnp.array([0, 1]))
    rate.assign(3.0)
    strategy.run(step, jnp.array([2, 3]))
    assert table[:5].tolist() == [-2, -2, -3, -3, 0]
