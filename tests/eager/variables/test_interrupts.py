"""Ctrl-C, and JAX's own checks, leave every Variable wholly before or wholly after a step.

INTERRUPTS sets how many are sent to each kind of step.
"""

import contextlib
import functools
import os
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tensorflow_lite_py as tfl

COUNT = int(os.environ.get("INTERRUPTS", 25))
IDS = jnp.arange(256)


def interrupt(seconds, step, first=lambda: None):
    """Calls `first`, then `step` over and over, until a timer runs Ctrl-C's handler."""
    previous, deadline = signal.signal(signal.SIGALRM, signal.default_int_handler), time.time() + 1

    def keep_stepping():  # in Python 3.13.0, a signal at a loop's jump escapes its frame's `try`
        while time.time() < deadline:  # Python drops an interrupt that lands in a destructor
            step()

    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        first()
        keep_stepping()
    except (KeyboardInterrupt, ValueError) as error:
        assert "KeyboardInterrupt" in repr(error)  # a JAX op may wrap it in a ValueError
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def training():
    """A step, and what it adds 1 to."""
    table, bias = variables = [tfl.Variable(jnp.zeros((20_000, 16))), tfl.Variable(0.0)]
    optimizer = tfl.Optimizer(tfl.optimizers.lazy(optax.sgd(lambda _: 1.0)))
    gradients = tfl.grad(lambda both: -both[0][IDS].sum() - both[1])(variables)
    step = lambda: optimizer.apply_gradients(zip(gradients, variables, strict=True))  # noqa: E731
    return step, lambda: [table[0, 0], table[255, 15], bias, *optimizer.variables]


def compiled(donate):
    step, counts = training()
    return tfl.function(step, donate=donate), counts


def raw_adagrad():
    var, accum = tfl.Variable(jnp.zeros((20_000, 1))), tfl.Variable(jnp.zeros((20_000, 1)))
    ones = jnp.ones((256, 1))
    step = lambda: tfl.sparse_apply_adagrad(var, accum, 0.0, ones, IDS)  # noqa: E731
    return step, lambda: [accum[0, 0], accum[255, 0] + var[0, 0]]


def loading():
    with tfl.VariableStore() as store:
        a, b = (tfl.get_variable(name, initializer=0.0) for name in "ab")
    return lambda: store.load(dict.fromkeys("ab", a + 1)), lambda: [a, b]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "make", [lambda: compiled(True), lambda: compiled(False), training, raw_adagrad, loading]
)
def test_an_interrupt_leaves_whole_steps(make, tmp_path):
    step, counts = make()
    step(), step()
    for seconds in np.random.default_rng(0).uniform(0.0005, 0.01, COUNT):
        interrupt(seconds, step)
        assert len({count.item() for count in counts()}) == 1
    tfl.save_checkpoint(tmp_path, 0, counts())
    assert counts()[0] > 2


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_save_can_be_repeated_right_after_an_interrupt(tmp_path):
    table = tfl.Variable(jnp.zeros((1000, 64)))
    tfl.save_checkpoint(tmp_path, 0, table)
    for step, seconds in enumerate(np.random.default_rng(0).uniform(0.002, 0.02, COUNT // 5), 1):
        save = functools.partial(tfl.save_checkpoint, tmp_path, step, table, keep=1)
        interrupt(seconds, lambda: None, first=save)
        table.assign(jnp.full(table.shape, float(step % 2)))  # every other one finds other values
        with contextlib.suppress(FileExistsError):  # the save returned before the interrupt came
            save()
            assert tfl.restore_checkpoint(tmp_path, table.value)[0, 0] == step % 2
        assert os.listdir(tmp_path) == [str(step)]


def test_a_save_that_is_interrupted_finishes_and_can_be_repeated(tmp_path, monkeypatch):
    rename = os.rename

    def interrupted(*args, **kwargs):
        os.kill(os.getpid(), signal.SIGINT)
        rename(*args, **kwargs)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "rename", interrupted)
        tfl.save_checkpoint(tmp_path, 1, 1.0)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert tfl.restore_checkpoint(tmp_path, 0.0) == 1
    tfl.save_checkpoint(tmp_path, 1, 2.0)
    assert tfl.restore_checkpoint(tmp_path, 0.0) == 2
    with pytest.raises(FileExistsError):
        tfl.save_checkpoint(tmp_path, 1, 3.0)


@pytest.mark.parametrize(("check", "bad"), [(jax.debug_nans, np.nan), (jax.debug_infs, np.inf)])
def test_a_step_that_fails_a_check_changes_nothing(check, bad):
    v, optimizer = tfl.Variable(jnp.ones(3)), tfl.Optimizer(optax.sgd(1.0))
    rows = tfl.IndexedSlices(jnp.array([bad]), [1], (3,))
    dense = rows.to_dense()
    for write in lambda: optimizer.apply_gradients([(dense, v)]), lambda: v.scatter_add(rows):
        with check(True), pytest.raises(FloatingPointError):
            write()
        assert v.tolist() == [1, 1, 1]
