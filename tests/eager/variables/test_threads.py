"""No thread waits for a Variable while it holds another, except in the one order."""

import threading

import jax
import jax.numpy as jnp
import optax
import pytest

import tensorflow_lite_py as tfl


class Scaled:
    def __init__(self, scale):
        self.init, self.compute = lambda: 0.0, lambda total: total
        self.update = lambda total: total + scale


def is_free(variable):
    """Whether another thread could update it now."""
    thread = threading.Thread(
        target=variable.assign_add, args=[jnp.zeros(variable.shape)], daemon=True
    )
    thread.start(), thread.join(10)
    return not thread.is_alive()


IDS = jnp.zeros((1, 1), int)


@pytest.mark.parametrize(
    ("value", "use"),
    [
        (IDS, tfl.embedding_lookup),
        (1.0, lambda table, spy: tfl.embedding_lookup(table, IDS, max_norm=spy)),
        ([[1.0]], lambda table, spy: tfl.embedding_bag(table, IDS, spy)),
        ([0], lambda table, spy: tfl.embedding_bag(table, IDS[0], segment_ids=spy)),
        (1, lambda table, spy: table[:spy]),
        (
            1.0,
            lambda table, spy: tfl.Optimizer(
                optax.GradientTransformation(lambda _: spy.value, 0)
            ).build([table]),
        ),
    ],
)
def test_other_variables_are_read_while_the_table_is_not_held(value, use):
    table, spy, free = tfl.Variable(jnp.ones((2, 2))), tfl.Variable(value), []
    stored = spy._cell.stored
    spy._cell.stored = lambda: (free.append(is_free(table)), stored())[1]
    use(table, spy)
    assert free and all(free)


def test_a_metric_that_reads_a_variable_loses_no_update():
    scale = tfl.Variable(1.0)
    metric = tfl.StreamingMetric(Scaled(scale))
    steps = [
        metric.update,
        metric.update,
        tfl.function(lambda: (scale.assign(1.0), metric.update())),
    ]
    threads = [
        threading.Thread(target=lambda f=f: [f() for _ in range(100)], daemon=True) for f in steps
    ]
    [thread.start() for thread in threads], [thread.join(60) for thread in threads]
    assert not any(thread.is_alive() for thread in threads)
    assert metric.result() == 300


@pytest.mark.parametrize("size", [2, 1000])  # XLA runs a large program on a thread of its own
def test_a_callback_that_reads_its_functions_variable_raises(size):
    v, errors = tfl.Variable(jnp.ones((size, size))), []

    def callback(_):
        try:
            v.numpy()
        except RuntimeError as error:
            errors.append(str(error))

    step = tfl.function(lambda: (jax.debug.callback(callback, (v @ v).sum()), v.assign_add(v)))
    (thread := threading.Thread(target=lambda: (step(), step()), daemon=True)).start()
    thread.join(60)
    assert len(errors) == 2 and "as an argument" in errors[0]
    assert v[0, 0] == 4
