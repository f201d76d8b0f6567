import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl

HERE = Path(__file__).parent


def plain_tree():
    return {
        "floats": [jnp.array([1.5, -0.0, np.nan]), jnp.arange(3, dtype=jnp.bfloat16)],
        "a/b.c": jnp.array(True),
        "key": jax.random.key(7),
        "empty": jnp.zeros((0, 2)),
        "host": np.array([2**40, 1]),
        "numbers": (2**40, 0.1, True, np.float32(3), None),
        "optax": optax.adam(0.1).init(jnp.ones(2)),
    }


def bits(leaf):
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    return type(leaf), np.asarray(leaf).dtype, np.shape(leaf), np.asarray(leaf).tobytes()


def blank(leaf):
    if isinstance(leaf, jax.Array):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    return np.zeros_like(leaf) if isinstance(leaf, np.ndarray) else type(leaf)(0)


def test_a_plain_pytree_comes_back_bit_for_bit(tmp_path):
    tfl.save_checkpoint(tmp_path, 3, plain_tree())
    restored = tfl.restore_checkpoint(tmp_path, jax.tree.map(blank, plain_tree()))
    assert jax.tree.map(bits, restored) == jax.tree.map(bits, plain_tree())
    assert jnp.issubdtype(restored["key"].dtype, jax.dtypes.prng_key)
    assert not restored["a/b.c"].committed


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(("before", "after"), [(8, 2), (1, 4), (4, 1)])
def test_split_tables_restore_on_another_device_count(tmp_path, before, after, axis_type):
    def rows(count):
        return NamedSharding(Mesh(jax.devices("cpu")[:count], "x", axis_types=(axis_type,)), P("x"))

    table = np.arange(48, dtype=np.float32).reshape(16, 3)
    saved = jax.device_put(table, rows(before))
    tfl.save_checkpoint(tmp_path, 0, [saved, tfl.Variable(saved)])
    variable = tfl.Variable(jax.device_put(0 * table, rows(after)))
    abstract = jax.ShapeDtypeStruct(table.shape, table.dtype, sharding=rows(after))
    array, same = tfl.restore_checkpoint(tmp_path, [abstract, variable])
    assert same is variable
    for restored in array, variable.value:
        np.testing.assert_array_equal(restored, table)
        assert restored.sharding.is_equivalent_to(rows(after), 2)


def test_every_mismatch_is_reported_and_nothing_changes(tmp_path):
    saved = {name: tfl.Variable(jnp.ones(2)) for name in ("good", "shape", "dtype", "old")}
    tfl.save_checkpoint(tmp_path, 0, saved)
    state = {
        "good": tfl.Variable(jnp.zeros(2)),
        "shape": tfl.Variable(jnp.zeros(3)),
        "dtype": tfl.Variable(jnp.zeros(2, jnp.int32)),
        "new": tfl.Variable(0.0),
    }
    with pytest.raises(ValueError, match="nothing was restored") as raised:
        tfl.restore_checkpoint(tmp_path, state)
    for problem in [
        "'new' is not in the checkpoint",
        "'old' is in the checkpoint",
        "'shape' was saved as float32[2], but is float32[3]",
        "'dtype' was saved as float32[2], but is int32[2]",
    ]:
        assert problem in str(raised.value)
    assert state["good"].tolist() == [0, 0]


def test_a_damaged_checkpoint_changes_nothing(tmp_path):
    tfl.save_checkpoint(tmp_path, 0, [tfl.Variable([1.0]), tfl.Variable([2.0])])
    for data in (tmp_path / "0" / "arrays").glob("*/0"):
        data.write_bytes(b"")
    variables = [tfl.Variable([5.0]), tfl.Variable([6.0])]
    with pytest.raises(ValueError, match="is damaged"):
        tfl.restore_checkpoint(tmp_path, variables)
    assert [v.tolist() for v in variables] == [[5], [6]]


def test_an_optimizer_must_be_built_before_it_is_restored(tmp_path):
    v, optimizer = tfl.Variable([1.0], name="v"), tfl.Optimizer(optax.adam(0.1))
    optimizer.build([v])
    tfl.save_checkpoint(tmp_path, 0, {"optimizer": optimizer})
    with pytest.raises(ValueError, match=r"(?s)'optimizer/0/mu/v'.*build"):
        tfl.restore_checkpoint(tmp_path, {"optimizer": tfl.Optimizer(optax.adam(0.1))})


def test_the_latest_checkpoint_is_the_highest_whole_step(tmp_path):
    assert tfl.latest_checkpoint(tmp_path / "absent") is None
    with pytest.raises(FileNotFoundError, match="no whole checkpoint"):
        tfl.restore_checkpoint(tmp_path, 0.0)
    for step in 10, 9:
        tfl.save_checkpoint(tmp_path, step, float(step))
    (tmp_path / "11").mkdir()
    assert tfl.latest_checkpoint(tmp_path) == 10
    assert (tfl.restore_checkpoint(tmp_path, 0.0), tfl.restore_checkpoint(tmp_path, 0.0, 9)) == (
        10,
        9,
    )
    with pytest.raises(FileNotFoundError, match="step 11"):
        tfl.restore_checkpoint(tmp_path, 0.0, 11)
    with pytest.raises(FileExistsError, match="already saved"):
        tfl.save_checkpoint(tmp_path, 10, 1.0)


@pytest.mark.parametrize(
    ("step", "state", "error", "message"),
    [
        (-1, 0.0, ValueError, "0 or more"),
        (1.5, 0.0, TypeError, "step must be an integer"),
        (0, {"model": object()}, TypeError, r"state\['model'\] is a object"),
        (0, {"a": {"b": 1}, "a/b": 2}, ValueError, "'a/b'"),
    ],
)
def test_bad_input_saves_nothing(tmp_path, step, state, error, message):
    with pytest.raises(error, match=message):
        tfl.save_checkpoint(tmp_path, step, state)
    assert not list(tmp_path.iterdir())


def test_saving_inside_a_function_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match=r"outside tfl\.function"):
        tfl.function(lambda: tfl.save_checkpoint(tmp_path, 0, 1.0))()


@pytest.mark.parametrize("version", [1, 2])
def test_the_sample_of_each_format_still_opens(version):
    with tfl.VariableStore() as store, tfl.variable_scope("model"):
        weights = tfl.get_variable("weights", shape=(2,))
    metric = tfl.StreamingMetric(tfl.metrics.GroupedPrecision())
    optimizer = tfl.Optimizer(tfl.optimizers.sparse_adagrad(0.1))
    optimizer.build([weights])
    state = {"store": store, "metric": metric, "optimizer": optimizer, "epoch": 0}
    restored = tfl.restore_checkpoint(
        HERE / f"checkpoint_format_{version}", state | {"key": jax.random.key(0)}
    )
    # One step of rate 1 from [1, 2] with gradient [4, 0] and an accumulator of 9.
    np.testing.assert_allclose(weights, [0.2, 2.0], rtol=1e-6)
    assert optimizer.state.sum_of_squares["model/weights"].tolist() == [25, 9]
    assert (optimizer.state.count.item(), metric.result(), restored["epoch"]) == (1, 0.75, 4)
    assert restored["key"] == jax.random.key(7)


def test_a_later_format_is_refused(tmp_path):
    shutil.copytree(HERE / "checkpoint_format_1", tmp_path, dirs_exist_ok=True)
    manifest = tmp_path / "1" / "manifest" / "metadata"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 4}))
    with pytest.raises(ValueError, match=r"format 4.*Upgrade"):
        tfl.restore_checkpoint(tmp_path, {})


TRAINING = """
import os, signal, jax, jax.numpy as jnp, numpy as np, optax, tensorflow_lite_py as tfl

def train(directory, die_saving=None):
    with tfl.VariableStore() as store:
        table = tfl.get_variable("table", initializer=np.tri(20, 4, -3, dtype="f4"))
        head = tfl.get_variable("head", initializer=np.eye(4, 5, dtype="f4"))
        precision = tfl.StreamingMetric(tfl.metrics.PrecisionAtK(2))
    optimizer = tfl.Optimizer(tfl.optimizers.lazy(optax.adam(optax.linear_schedule(0.1, 0, 9))))
    optimizer.build([table, head])
    state = {"store": store, "optimizer": optimizer}

    @tfl.function
    def step(ids):
        with tfl.GradientTape() as tape:
            scores = table[ids] @ head
            loss = optax.softmax_cross_entropy_with_integer_labels(scores, ids % 5).mean()
        optimizer.apply_gradients(zip(tape.gradient(loss, [table, head]), [table, head]))
        precision.update(scores, ids % 5)

    done = tfl.latest_checkpoint(directory) or 0
    if done:
        tfl.restore_checkpoint(directory, state)
    for number in range(done + 1, 7):
        step(np.random.default_rng(number).integers(20, size=8, dtype=np.int32))
        if number == die_saving:  # after all is written, at the last moment before it counts
            rename = os.rename
            def rename_or_die(old, new, **options):
                if os.path.basename(new) == str(number):
                    os.kill(os.getpid(), signal.SIGKILL)
                rename(old, new, **options)
            os.rename = rename_or_die
        if number % 2 == 0:
            tfl.save_checkpoint(directory, number, state)
    return [v.numpy().tobytes() for v in [*store.variables.values(), *optimizer.variables]]
"""


def test_a_run_killed_while_saving_resumes_bit_for_bit(tmp_path):
    settings = {  # bits match only under the same compiler settings
        "PYTHONPATH": str(HERE.parents[2]),
        "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    }
    killed = subprocess.run(
        [sys.executable, "-c", TRAINING + "train('broken', die_saving=4)"],
        cwd=tmp_path,
        env=os.environ | settings,
        check=False,
        timeout=300,
    )
    assert killed.returncode == -signal.SIGKILL
    assert len(list((tmp_path / "broken").iterdir())) == 2  # step 2, and the remains of step 4
    assert tfl.latest_checkpoint(tmp_path / "broken") == 2
    exec(TRAINING, names := {})
    assert names["train"](tmp_path / "broken") == names["train"](tmp_path / "unbroken")
