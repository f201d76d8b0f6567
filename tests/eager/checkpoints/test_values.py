"""A value is restored whole, or refused before anything is written. Growing keeps the weights."""

import enum
import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl
from tensorflow_lite_py.distribute import interleave_ids, shard_table
from tensorflow_lite_py.eager.checkpoints import _boxes
from tests.eager.checkpoints.states import bits, placed

GRID = np.arange(12).reshape(3, 4)
WIDE = [np.array([2**40 + 5, -1]), np.array([2**63 + 1, 0], "u8"), np.array([0.1, 1e300])]
WIDE += [np.array([0.1j, 1])]
Phase = enum.IntEnum("Phase", "WARM MAIN")


def mesh_of(count, axis_type=AxisType.Explicit):
    return Mesh(jax.devices("cpu")[:count], "x", axis_types=(axis_type,))


def test_odd_arrays_and_numbers_come_back_as_they_were(tmp_path):
    dtypes = [*"?bBhHiIlLefdFD", ">u4", ">i2", ">f8", ">c8", jnp.int4, jnp.float8_e4m3fn]
    arrays = [(GRID % 7).astype(dtype) for dtype in dtypes] + WIDE
    arrays += [GRID.T, GRID[::-1, ::2], np.broadcast_to(3.0, (4, 5)), np.array(7, ">u4")]
    arrays += [np.frombuffer(bytes(range(9)), "f4", offset=1), np.zeros((0, 2), ">f4")]
    arrays += [np.uint8([2, 0]).view(bool), np.uint8([0x0F, 0xFF, 0x71]).view(jnp.int4)]
    np.save(tmp_path / "mapped.npy", GRID)
    arrays += [np.load(tmp_path / "mapped.npy", mmap_mode="r")]
    numbers = [2**63 + 1, -(2**63), np.float64(0.1), np.uint64(2**63), np.True_, Phase.MAIN]
    no_keys = jax.random.split(jax.random.key(0), 0)
    tfl.save_checkpoint(tmp_path, 0, (arrays, numbers, no_keys))
    blank = [np.zeros(x.shape, x.dtype) for x in arrays], [type(x)(1) for x in numbers], no_keys
    new_arrays, new_numbers, new_keys = tfl.restore_checkpoint(tmp_path, blank)
    assert [(x.dtype, x.tolist()) for x in new_arrays] == [(x.dtype, x.tolist()) for x in arrays]
    assert [(type(x), x) for x in new_numbers] == [(type(x), x) for x in numbers]
    assert (new_keys.shape, new_keys.dtype) == ((0,), no_keys.dtype)


def test_orbax_reads_the_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr(_boxes, "BLOCK", 20)  # so that shards meet within files, and one is short
    values = np.arange(2 * 14 * 8).reshape(2, 14, 8) % 4
    dtypes = [*"?bHlefdF", jnp.bfloat16, jnp.int4, jnp.float8_e5m2, jnp.float8_e4m3fn]
    state = [*map(values.astype, dtypes), np.float32(3)]
    state += [placed(np.float32(values), 2, axis) for axis in range(3)]
    tfl.save_checkpoint(tmp_path, 0, state)
    found = ocp.PyTreeCheckpointer().restore(tmp_path / "0/arrays")
    found = [found[str(i)] for i in range(len(state))]
    assert ([x.dtype for x in found], bits(found)) == ([x.dtype for x in state], bits(state))


def test_any_value_grows_from_any_height_inside_a_mesh(tmp_path):
    old, new = (jax.random.split(jax.random.key(x), x) for x in (2, 4))
    tall = np.arange(2**21, dtype="f4")
    tfl.save_checkpoint(tmp_path, 0, [old, jnp.ones(0), tall, old[:0]])
    template = [new, jnp.ones(2), jnp.ones(2**21 + 1), new]
    with jax.set_mesh(mesh_of(2)):
        state = tfl.restore_checkpoint(tmp_path, template, partial=True)
    assert (state[0] == jnp.concatenate([old, new[2:]])).all() and (state[3] == new).all()
    assert bits(state[1:3]) == bits([np.ones(2, "f4"), np.append(tall, np.float32(1))])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.ma.masked_equal([1, 2], 2), "MaskedArray"),
        (GRID.view(type("Metres", (np.ndarray,), {})), "Metres"),
        *((np.zeros(2, x), "dtype") for x in ["U2", "S3", "O", "M8[s]", "i4,f4", jnp.uint4]),
        (2**64, "64 bits"),
        (np.zeros((1,) * 33), "axes"),
        (jax.ShapeDtypeStruct((2,), "f4"), "no values"),
    ],
)
def test_what_could_not_be_restored_is_refused(tmp_path, value, message):
    with pytest.raises((TypeError, ValueError), match=f"'odd'.*{message}"):
        tfl.save_checkpoint(tmp_path / "run", 0, {"fine": 1.0, "odd": value})
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("value", [*WIDE, np.array([1, 2], ">u4")], ids=lambda x: str(x.dtype))
def test_no_template_cuts_a_value(tmp_path, value):
    tfl.save_checkpoint(tmp_path, 0, value)
    restored = tfl.restore_checkpoint(tmp_path, jax.ShapeDtypeStruct((2,), value.dtype))
    assert (restored.dtype, restored.tolist()) == (value.dtype, value.tolist())
    rows = [NamedSharding(mesh_of(count), P("x")) for count in (1, 2)]
    templates = [jax.ShapeDtypeStruct((2,), value.dtype, sharding=x) for x in rows]
    if value.dtype.isnative:
        with jax.enable_x64(True):
            templates += [jnp.zeros(2, value.dtype), tfl.Variable(np.zeros_like(value))]
            for template in templates:
                assert tfl.restore_checkpoint(tmp_path, template).tolist() == value.tolist()
    for template in templates:
        with pytest.raises(ValueError, match="JAX cannot hold"):
            tfl.restore_checkpoint(tmp_path, template)


def test_a_big_endian_table_grows(tmp_path):
    tfl.save_checkpoint(tmp_path, 0, np.array([1, 2], ">u4"))
    grown = tfl.restore_checkpoint(tmp_path, np.full(3, 9, ">u4"), partial=True)
    assert (grown.dtype, grown.tolist()) == (">u4", [1, 2, 9])


def test_an_interleaved_table_grows_with_its_weights(tmp_path):
    table = np.zeros(1000, "f4")
    table[interleave_ids(np.arange(1000), 1000)] = np.arange(1000)  # each id's weight is the id
    tfl.save_checkpoint(tmp_path, 0, table)
    grown = tfl.restore_checkpoint(tmp_path, shard_table(-jnp.ones(1500), mesh_of(4)), partial=True)
    rows = np.asarray(interleave_ids(np.arange(1500), 1000))
    assert np.asarray(grown)[rows].tolist() == [*range(1000), *[-1] * 500]
    assert len(set(rows)) == 1500


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_hashed_table_grows_on_a_mesh_as_the_manual_says(axis_type):
    manual = (Path(__file__).parents[3] / "docs/eager-checkpoints.md").read_text()
    (recipe,) = re.findall(r"```python\n(rows, factor.*?)```", manual, re.DOTALL)
    exec(recipe, names := {"jax": jax, "jnp": jnp, "optax": optax, "tfl": tfl})
    table = shard_table(np.arange(2000, dtype="f4").reshape(1000, 2), mesh_of(4, axis_type))
    grown = names["split"](table)
    assert grown.sharding.is_equivalent_to(table.sharding, 2)
    keys = tfl.id_keys([*range(50_000), None])
    old, new = np.asarray(tfl.hash_ids(keys, 1000)), np.asarray(names["rows_of"](keys))
    np.testing.assert_array_equal(np.asarray(grown)[new[:-1]], np.asarray(table)[old[:-1]])
    assert (new[-1], len(set(new[:-1]))) == (-1, 3000)
