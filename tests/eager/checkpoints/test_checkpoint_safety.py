"""A save that returns can be restored, and a restore that returns gives what was saved.

DAMAGES sets how many damaged checkpoints are tried.
"""

import json
import os
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, Mesh

import tensorflow_lite_py as tfl
from tests.support import normal


def flip_a_bit(data, at, rng):
    return data[:at] + bytes([data[at] ^ 1 << rng.integers(8)]) + data[at + 1 :]


def zero_a_block(data, at, _):
    return data[:at] + bytes(len(data[at : at + 512])) + data[at + 512 :]


@pytest.mark.filterwarnings("ignore:Step 1")
@pytest.mark.parametrize("incremental", [False, True])
def test_damage_is_noticed_or_harmless(tmp_path, incremental):
    state = {"table": np.asarray(normal(0, 1000, 32)), "sums": np.full(900, 0.1), "step": 7}
    before = state | {"table": state["table"] * (np.arange(1000) % 3 > 0)[:, None]}
    before["sums"] = np.where(np.arange(900) % 7, 0.1, 0)
    tfl.save_checkpoint(root := tmp_path, 0, before)
    tfl.save_checkpoint(root, 1, state, incremental=incremental)
    files = sorted(p for p in (root / "1").rglob("*") if p.is_file() and p.stat().st_size)
    rng, noticed = np.random.default_rng(0), 0
    damages = [flip_a_bit, zero_a_block, lambda data, at, _: data[:at], None]
    for trial in range(count := int(os.environ.get("DAMAGES", 72)) // 2):
        largest = max(files, key=os.path.getsize)
        file = largest if trial % 3 == 0 else files[rng.integers(len(files))]
        data, damage = file.read_bytes(), damages[trial % 4]
        file.write_bytes(damage(data, rng.integers(len(data)), rng)) if damage else file.unlink()
        try:
            restored = tfl.restore_checkpoint(root, before, since=0 if trial % 5 == 0 else None)
        except ValueError as error:
            assert "nothing was restored" in str(error) or "format" in str(error)
            noticed += 1
        else:
            np.testing.assert_equal(restored, state)
        file.write_bytes(data)
    print(f"{noticed} of {count} raised, and the others restored the saved values")
    assert noticed >= count // 3


@pytest.mark.parametrize(
    "name", ["layers=[64,32]", "a*b?", "{x} 50% #1", "données", "a:b", "x.orbax-checkpoint-tmp-1"]
)
def test_any_folder_name_will_do(tmp_path, name):
    tfl.save_checkpoint(tmp_path / name, 1, {"x": jnp.arange(3.0)})
    assert tfl.latest_checkpoint(tmp_path / name) == 1
    assert tfl.restore_checkpoint(tmp_path / name, {"x": jnp.zeros(3)})["x"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("url", ["made-up://bucket/run", Path("made-up://bucket/run")])
def test_a_url_is_refused(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for call in [
        lambda: tfl.save_checkpoint(url, 1, 1.0),
        lambda: tfl.restore_checkpoint(url, 1.0),
        lambda: tfl.latest_checkpoint(url),
    ]:
        with pytest.raises(ValueError, match="is a URL"):
            call()
    assert not os.listdir()


def test_a_resume_that_would_lose_steps_says_so(tmp_path):
    (tmp_path / "ckpt-1.data-00000-of-00001").touch()
    with pytest.warns(UserWarning, match="TensorFlow"):
        assert tfl.latest_checkpoint(tmp_path) is None
    for step in 1, 2:
        tfl.save_checkpoint(tmp_path, step, 1.0)
    shutil.rmtree(tmp_path / "2" / "manifest")
    with pytest.warns(UserWarning, match="Step 2"):
        assert tfl.latest_checkpoint(tmp_path) == 1
    with pytest.raises(ValueError, match="damaged"):
        tfl.restore_checkpoint(tmp_path, 0.0)


def test_keep_deletes_only_older_whole_steps(tmp_path):
    (tmp_path / "0").mkdir(), (tmp_path / "notes").mkdir()
    for step in 8, 9, 10:
        tfl.save_checkpoint(tmp_path, step, 1.0, keep=2)
    assert sorted(os.listdir(tmp_path)) == ["0", "10", "9", "notes"]
    with pytest.raises(ValueError, match="keep must be 1 or more"):
        tfl.save_checkpoint(tmp_path, 11, 1.0, keep=0)
    tfl.save_checkpoint(tmp_path, 3, 1.0, keep=1)
    assert sorted(os.listdir(tmp_path)) == ["0", "10", "3", "9", "notes"]


@pytest.mark.parametrize("axis_type", [None, AxisType.Auto, AxisType.Explicit])
def test_partial_restores_a_grown_table_and_its_optimizer_state(tmp_path, axis_type):
    def model(table):
        if axis_type:
            mesh = Mesh(jax.devices("cpu")[:4], "x", axis_types=(axis_type,))
            table = tfl.distribute.shard_table(table, mesh)
        table, optimizer = tfl.Variable(table, name="t"), tfl.Optimizer(optax.adagrad(1.0, 9.0))
        optimizer.build([table])
        return {"table": table, "optimizer": optimizer}

    old, new = model(jnp.ones((4, 1))), model(jnp.full((12, 1), 5.0))
    old["optimizer"].variables[0].assign(jnp.full((4, 1), 2.0))
    tfl.save_checkpoint(tmp_path, 0, old | {"head": jnp.ones(3)})
    with pytest.raises(ValueError, match="partial=True"):
        tfl.restore_checkpoint(tmp_path, new)
    tfl.restore_checkpoint(tmp_path, new, partial=True)
    assert new["table"].numpy().ravel().tolist() == [1] * 4 + [5] * 8
    assert new["optimizer"].variables[0].numpy().ravel().tolist() == [2] * 4 + [9] * 8
    assert new["table"].value.sharding == old["table"].value.sharding


@pytest.mark.parametrize(
    "state",
    [
        {"table": jnp.ones((3, 2))},
        {"table": jnp.ones((5, 3))},
        {"table": jax.ShapeDtypeStruct((5, 2), jnp.float32)},
        {"other": 1.0},
    ],
)
def test_partial_allows_nothing_else(tmp_path, state):
    tfl.save_checkpoint(tmp_path, 0, {"table": jnp.ones((4, 2))})
    with pytest.raises(ValueError, match="does not match"):
        tfl.restore_checkpoint(tmp_path, state, partial=True)


def test_indexed_slices_that_were_saved_with_other_advice_in_their_dtype(tmp_path):
    tfl.save_checkpoint(tmp_path, 1, tfl.IndexedSlices(jnp.array([3.0]), [1], (2,)))
    manifest = json.loads((path := tmp_path / "1/manifest/metadata").read_text())
    (indices,) = (entry for entry in manifest["entries"] if entry["name"] == "indices")
    indices["dtype"] = (
        "key<indices of an IndexedSlices: wrap stock optax transforms in "
        "tfl.optimizers.sparse(...), or call .to_dense()>"
    )
    path.write_text(json.dumps(manifest))
    restored = tfl.restore_checkpoint(tmp_path, tfl.IndexedSlices(jnp.zeros(1), [0], (2,)))
    assert restored.to_dense().tolist() == [0, 3]
