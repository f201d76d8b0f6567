"""Variables, an Optimizer, replicas, copies and checkpoints, in random order, beside NumPy."""

import copy
import pickle
import tempfile

import jax.numpy as jnp
import numpy as np
import optax
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import tensorflow_lite_py as tfl
from tensorflow_lite_py.distribute import MirroredStrategy, Reduction

RATE, MOMENTUM = 0.25, 0.5
batches = st.lists(st.integers(0, 5), min_size=8, max_size=8).map(np.array)


def train(model, ids, with_bias):
    table, bias = variables = model["table"], model["bias"]
    with tfl.GradientTape() as tape:
        loss = jnp.square(table[ids] + (bias if with_bias else 0)).sum() / 16
    model["optimizer"].apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
    model["seen"].assign_add(len(ids))


class Training(RuleBasedStateMachine):
    strategy = MirroredStrategy()
    compiled = staticmethod(tfl.function(train))

    def __init__(self):
        super().__init__()
        table, bias = np.arange(12.0).reshape(6, 2), np.ones(2)
        self.numbers = {"table": table, "bias": bias, "seen": 0}
        self.numbers |= {"table's trace": 0 * table, "bias's trace": 0 * bias}
        with self.strategy.scope():
            self.model = {
                name: tfl.Variable(self.numbers[name], name=name) for name in ("table", "bias")
            }
        optimizer = tfl.Optimizer(tfl.optimizers.lazy(optax.sgd(RATE, MOMENTUM)))
        optimizer.build(self.model.values())
        with self.strategy.replica_local_scope(Reduction.SUM):
            self.model |= {"optimizer": optimizer, "seen": tfl.Variable(0)}
        self.folder, self.saved, self.reads = tempfile.TemporaryDirectory(), [], []

    def teardown(self):
        self.folder.cleanup()

    @rule(ids=batches, with_bias=st.booleans(), how=st.sampled_from(["eager", "compiled", "run"]))
    def step(self, ids, with_bias, how):
        if how == "run":
            self.strategy.run(train, self.model, ids, with_bias)
        else:
            (train if how == "eager" else self.compiled)(self.model, ids, with_bias)
        numbers = self.numbers
        slopes = (numbers["table"][ids] + with_bias * numbers["bias"]) / 8
        steps = [("table", row, slopes[ids == row].sum(0)) for row in set(ids)]
        for name, at, gradient in steps + with_bias * [("bias", ..., slopes.sum(0))]:
            trace = numbers[f"{name}'s trace"]
            trace[at] = MOMENTUM * trace[at] + gradient
            numbers[name][at] -= RATE * trace[at]
        numbers["seen"] += len(ids)

    @rule(ids=batches)
    def add_rows(self, ids):
        self.model["table"].scatter_add(tfl.IndexedSlices(jnp.ones((8, 2)), ids, (6, 2)))
        np.add.at(self.numbers["table"], ids, 1)

    @rule()
    def read(self):
        self.reads.append((self.model["table"].value, self.numbers["table"].copy()))

    @rule()
    def go_on_with_a_copy(self):
        self.reads.append((self.model["table"], self.numbers["table"].copy()))
        self.model = copy.deepcopy(self.model)
        self.model["seen"] = pickle.loads(pickle.dumps(self.model["seen"]))

    @rule()
    def save(self):
        tfl.save_checkpoint(self.folder.name, len(self.saved), self.model, keep=2)
        self.saved.append(copy.deepcopy(self.numbers))

    @precondition(lambda self: self.saved)
    @rule(back=st.integers(1, 2))
    def restore(self, back):
        step = max(len(self.saved) - back, 0)
        tfl.restore_checkpoint(self.folder.name, self.model, step)
        self.numbers = copy.deepcopy(self.saved[step])

    @invariant()
    def agrees(self):
        traces = self.model["optimizer"].state[0].trace
        variables = self.model | {f"{name}'s trace": x for name, x in traces.items()}
        # Reading a copy leaves the Variable's own buffer to be updated in place.
        pairs = [(copy.copy(variables[name]), x) for name, x in self.numbers.items()]
        for actual, expected in pairs + self.reads:
            np.testing.assert_allclose(actual, expected, 1e-5, 1e-5)


TestTraining = Training.TestCase
TestTraining.settings = settings(max_examples=4, stateful_step_count=15)
