"""The migration page's recipe and its table of optimizers, beside live Keras on TensorFlow.

Keras has one backend in a process, so TensorFlow's side runs in its own, as it does for users.
"""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tensorflow_lite_py as tfl

PAGE = (Path(__file__).parents[2] / "docs" / "migration.md").read_text()
DATA, *OUR_BLOCKS = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
*THEIR_BLOCKS, EXPORT = re.findall(r'^```python title="TensorFlow"\n(.*?)^```', PAGE, re.S | re.M)
OPTIMIZERS = re.findall(r"^\| `(.*)` \| `(.*)` \| `(\[.*\])` \|$", PAGE, re.MULTILINE)

# Both sides run this. Small gradients bring out where each optimizer puts its epsilon.
SHARED = """
import keras
lr, start = 0.05, np.float32(rng.normal(size=(2, 3, 4)))
gradients = np.float32(rng.normal(size=(6, 2, 3, 4)) * [1, 1e-2, 1e-4, 1e-7])
schedule = keras.optimizers.schedules.CosineDecay(1e-3, 5, warmup_target=0.01, warmup_steps=3)
layers = [keras.layers.Embedding(100, 8), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
model = keras.Sequential([keras.Input((), dtype="int32"), *layers])
"""
TENSORFLOW = """
def export(name, **state):
    tf.train.Checkpoint(**state).save("tf_run/" + name)
    exec({export!r}.replace("tf_run.npz", name), dict(globals()))

def finish(name, variables):
    np.savez(name + "_end", *(v.numpy() for v in variables))

for ids, targets in batches[10:]:
    step(ids, targets)
finish("page", [table, head])

for row, code in enumerate({settings!r}):
    variables, optimizer = list(map(tf.Variable, start)), eval("keras.optimizers." + code)
    for number, own in enumerate(gradients):
        if number == 3:
            export(str(row), a=variables[0], b=variables[1], optimizer=optimizer)
        optimizer.apply_gradients(zip(map(tf.constant, own), variables))
    finish(str(row), variables)

optimizer = keras.optimizers.RMSprop(schedule)
for number, (ids, targets) in enumerate(batches[:4]):
    if number == 2:
        model.save_weights("model.weights.h5")
        export("model", model=model, optimizer=optimizer)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(ids, training=True) - targets) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
finish("model", model.variables)

repeated = tf.IndexedSlices(tf.constant([3.0, 4.0]), tf.constant([0, 0]), (1,))
squares = []
for gradient in repeated, tf.convert_to_tensor(repeated):
    optimizer = keras.optimizers.Adam(beta_2=0.0)
    optimizer.apply_gradients([(gradient, tf.Variable([0.0]))])
    squares.append(optimizer.variables[-1])
finish("squares", squares)
"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The names that the page's code leaves, in a folder that holds what TensorFlow saved."""
    folder = tmp_path_factory.mktemp("migration")
    rest = TENSORFLOW.format(export=EXPORT, settings=[row[0] for row in OPTIMIZERS])
    (folder / "theirs.py").write_text("\n".join([DATA, *THEIR_BLOCKS, EXPORT, SHARED, rest]))
    environment = os.environ | {"KERAS_BACKEND": "tensorflow"}
    with contextlib.chdir(folder):
        subprocess.run([sys.executable, "theirs.py"], env=environment, check=True, timeout=300)
        exec("\n".join([DATA, *OUR_BLOCKS, SHARED]), names := {})
    return names | {"folder": folder, "load": lambda name: dict(np.load(folder / f"{name}.npz"))}


def assert_ends_alike(variables, theirs):
    for ours, expected in zip(variables, theirs.values(), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-5)


# One test, so that only one worker starts TensorFlow.
def test_the_page(page, subtests):
    load, load_slots = page["load"], page["load_slots"]

    with subtests.test("the loop, moved halfway"):
        assert_ends_alike([page["table"], page["head"]], load("page_end"))

    assert len(OPTIMIZERS) == 7
    for row, (name, code, slots) in enumerate(OPTIMIZERS):
        with subtests.test(name):
            saved, optimizer = load(row), tfl.Optimizer(eval(code, page))
            variables = [tfl.Variable(x, name=n) for n, x in zip("ab", page["start"], strict=True)]
            for own in page["gradients"]:
                optimizer.apply_gradients(zip(own, variables, strict=True))
            assert_ends_alike(variables, load(f"{row}_end"))

            load_slots(optimizer, [v.assign(saved[v.name]) for v in variables], eval(slots), saved)
            for own in page["gradients"][3:]:
                optimizer.apply_gradients(zip(own, variables, strict=True))
            assert_ends_alike(variables, load(f"{row}_end"))

    with subtests.test("another order"), pytest.raises(AssertionError, match="Check the order"):
        load_slots(optimizer, [v.assign(saved[v.name]) for v in variables[::-1]], [], saved)

    with subtests.test("a Keras model, with a schedule"):
        model = page["model"]
        model.load_weights(page["folder"] / "model.weights.h5")
        variables = tfl.keras_variables(model)
        optimizer = tfl.Optimizer(optax.rmsprop(page["schedule"], eps=1e-7))
        load_slots(optimizer, variables, ["nu"], load("model"))
        for ids, targets in page["batches"][2:4]:
            with tfl.GradientTape() as tape:
                loss = jnp.mean((model(ids, training=True) - targets) ** 2)
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        assert_ends_alike(model.get_weights(), load("model_end"))

    with subtests.test("Keras squares each duplicate"):
        assert [x.item() for x in load("squares_end").values()] == [3**2 + 4**2, (3 + 4) ** 2]
