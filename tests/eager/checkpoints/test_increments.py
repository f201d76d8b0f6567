"""An increment holds the rows that changed and misses none, and `since` reads no more."""

import os
import shutil
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tensorflow_lite_py as tfl
from tensorflow_lite_py.eager.checkpoints import _boxes, _buffers, _writing
from tests.distribute.two_processes import run_in_two_processes
from tests.eager.checkpoints.states import bits, manifest_of, placed, size_of

HERE = Path(__file__).parent


def table_at(step):
    table = np.arange(1024 * 16, dtype="f4").reshape(1024, 16)
    table[:step] = -1
    return table


def save(run, *steps, **options):
    for step in steps:
        tfl.save_checkpoint(run, step, table_at(step), incremental=True, **options)


def assert_holds(run, step):
    assert bits(tfl.restore_checkpoint(run, table_at(0), step)) == bits(table_at(step))


def steps_in(run):
    return sorted(map(int, os.listdir(run)))


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((20_000, 32), 0, "f4"),
        ((40_000, 32), 0, "i1"),
        ((3, 10_000, 16), 1, "f4"),
        ((2, 200_000), 1, "u4"),
        ((400_000,), 0, "f4"),
    ],
)
@pytest.mark.parametrize("devices", [0, 4])
def test_a_hundredth_of_the_rows_takes_a_fiftieth_of_the_bytes(
    tmp_path, shape, axis, dtype, devices
):
    rng = np.random.default_rng(0)
    table = rng.integers(100, size=shape).astype(dtype)
    tfl.save_checkpoint(tmp_path, 0, placed(table, devices, axis))
    table.swapaxes(0, axis)[rng.choice(shape[axis], shape[axis] // 100, replace=False)] += 1
    tfl.save_checkpoint(tmp_path, 1, placed(table, devices, axis), incremental=True)
    assert table.nbytes / 100 < size_of(tmp_path / "1") < table.nbytes / 50
    assert bits(tfl.restore_checkpoint(tmp_path, 0 * table)) == bits(table)


@pytest.mark.parametrize("width", [1, 2, 256])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.float64])
def test_no_pattern_of_changed_bits_is_missed(tmp_path, width, dtype):
    size = np.dtype(dtype).itemsize
    sign, rng = 1 << 8 * size - 1, np.random.default_rng(0)
    old = rng.integers(sign, size=(8192, width), dtype=f"u{size}")
    old[0], old[1] = 0, np.array(np.nan, dtype).view(old.dtype)
    new = old.copy()
    new[0] ^= sign  # -0.0
    new[1] ^= 1  # another NaN
    new[[2, 3]] = old[[3, 2]]
    new[4], new[5] = old[4, ::-1], np.roll(old[5], 1)
    new[6, [x.bit_count() % 2 == 0 for x in range(width)]] ^= sign  # defeats any polynomial
    new[7:1000, :2] ^= sign
    new[1000:4000, :2] ^= sign | sign >> 16  # which MurmurHash3's mixer hardly spreads
    tfl.save_checkpoint(tmp_path, 0, old.view(dtype))
    tfl.save_checkpoint(tmp_path, 1, new.view(dtype), incremental=True)
    assert manifest_of(tmp_path / "1")["needs"] == [0]
    assert bits(tfl.restore_checkpoint(tmp_path, old.view(dtype))) == bits(new)
    state = old.view(dtype) if size == 8 else jnp.array(old.view(dtype))
    assert bits(tfl.restore_checkpoint(tmp_path, state, since=0, donate=True)) == bits(new)


@pytest.mark.parametrize("dtype", [bool, np.int8, jnp.bfloat16, np.float32, np.complex64])
def test_a_checksum_is_its_formula_however_the_array_is_split(tmp_path, dtype, monkeypatch):
    def mix(x):
        for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
            x = (x ^ x >> shift) * factor % 2**32
        return x

    def draw(number, turn):
        return mix((mix(number) + turn * 0x9E3779B1) % 2**32) | 1

    monkeypatch.setattr(_boxes, "BLOCK", 20)
    array = np.random.default_rng(0).normal(0, 9, (2, 8, 4)).astype(dtype)
    rows = array.reshape(16, -1).view(f"u{min(array.itemsize, 4)}").tolist()
    low, high = (
        sum(
            draw(r, 4 + half) * draw(c, 2 + half) * mix(word ^ draw(c, 1))
            for r, row in enumerate(rows)
            for c, word in enumerate(row)
        )
        % 2**32
        for half in (0, 1)
    )
    tfl.save_checkpoint(tmp_path, 0, [array, *(placed(array, 2, axis) for axis in range(4))])
    checksums = [x["checksum"] for x in manifest_of(tmp_path / "0")["entries"]]
    assert checksums == [f"{high:08x}{low:08x}"] * 5


def test_chains_are_bounded_and_keep_spares_what_they_need(tmp_path):
    save(tmp_path, *range(18), keep=2)
    assert steps_in(tmp_path) == list(range(18))
    assert_holds(tmp_path, 16)
    save(tmp_path, 18, keep=2)
    assert steps_in(tmp_path) == [17, 18]
    assert_holds(tmp_path, 18)
    save(tmp_path, 400, 800, keep=1)  # which together change over half of the rows
    assert steps_in(tmp_path) == [800]


def test_a_rollback_may_delete_the_old_runs_steps(tmp_path):
    save(tmp_path, 10, 20, 30)
    assert_holds(tmp_path, 10)
    save(tmp_path, 11)
    shutil.rmtree(tmp_path / "20"), shutil.rmtree(tmp_path / "30")
    assert_holds(tmp_path, 11)
    assert bits(tfl.restore_checkpoint(tmp_path, table_at(30), since=30)) == bits(table_at(11))


def flip(file):
    file.write_bytes(file.read_bytes()[:-1] + b"?")


def replace(run):
    shutil.rmtree(run / "3")
    tfl.save_checkpoint(run, 3, table_at(9), incremental=True)


@pytest.mark.parametrize(
    ("damage", "sound"),
    [
        (lambda run: shutil.rmtree(run / "3"), 2),
        (lambda run: [flip(x) for x in run.glob("3/patches/*")], 2),
        (lambda run: flip(run / "3/manifest/metadata"), 2),
        (lambda run: flip(run / "1/arrays/0/0.0"), 0),
        (replace, 3),
    ],
)
def test_a_broken_link_names_a_whole_step_and_is_not_built_on(tmp_path, damage, sound):
    for step in 0, 1:
        tfl.save_checkpoint(tmp_path, step, table_at(step))
    save(tmp_path, 2, 3, 4)
    damage(tmp_path)
    with pytest.raises(ValueError, match=f"nothing was restored. Step {sound} is whole"):
        assert_holds(tmp_path, 4)
    save(tmp_path, 5, keep=1)
    assert_holds(tmp_path, 5)


def test_a_step_that_has_lost_a_file_is_not_built_on(tmp_path):
    save(tmp_path, 0, 1)
    (tmp_path / "0/arrays/0/0.0").unlink()
    save(tmp_path, 2)
    assert_holds(tmp_path, 2)


def test_an_increment_whose_base_goes_meanwhile_is_not_committed(tmp_path, monkeypatch):
    save(tmp_path, 0)
    write = _writing.write
    monkeypatch.setattr(_writing, "write", lambda *x: (write(*x), shutil.rmtree(tmp_path / "0")))
    with pytest.raises(FileNotFoundError, match="Save again"):
        save(tmp_path, 1)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_goes_on_from_an_earlier_format(tmp_path, version):
    shutil.copytree(HERE / f"checkpoint_format_{version}", tmp_path, dirs_exist_ok=True)
    state = tfl.restore_checkpoint(tmp_path, {"epoch": 0}, partial=True)
    for step in 2, 3:
        tfl.save_checkpoint(tmp_path, step, {"epoch": step, "t": table_at(step)}, incremental=True)
    assert manifest_of(tmp_path / "3")["needs"] == [2]
    assert tfl.restore_checkpoint(tmp_path, state, partial=True, since=1) == {"epoch": 3}
    for step in 1, 3:
        with pytest.raises(ValueError, match="state is not step 1"):
            tfl.restore_checkpoint(tmp_path, {"epoch": 9}, step, partial=True, since=1)


def sample_at(step):
    table = (np.arange(256 * 64) % 101).astype("i1").reshape(256, 64)
    keys = np.arange(24, dtype="u4").reshape(2, 12)
    table[[7 * step, 255 - step]], keys[:, step] = -1, 99
    return {"table": table, "keys": keys, "step": step}


def test_the_sample_of_format_3_still_opens_and_is_built_on(tmp_path):
    shutil.copytree(HERE / "checkpoint_format_3", tmp_path, dirs_exist_ok=True)
    assert bits(tfl.restore_checkpoint(tmp_path, sample_at(0))) == bits(sample_at(3))
    assert bits(tfl.restore_checkpoint(tmp_path, sample_at(1), since=1)) == bits(sample_at(3))
    tfl.save_checkpoint(tmp_path, 4, sample_at(3), incremental=True)
    assert not (tmp_path / "4/patches").exists()
    assert manifest_of(tmp_path / "4")["needs"] == [3, 2, 1]


@pytest.mark.parametrize("devices", [0, 1, 4])
@pytest.mark.parametrize("donate", [False, True])
def test_since_reads_only_what_changed_even_past_a_whole_step(tmp_path, devices, donate):
    save(tmp_path, 0, 400, 500, 600, 601)
    assert manifest_of(tmp_path / "601")["needs"] == [600]
    old = tfl.restore_checkpoint(tmp_path, placed(table_at(0), devices), 400)
    for arrays in tmp_path.glob("*/arrays"):
        shutil.rmtree(arrays)
    new = tfl.restore_checkpoint(tmp_path, old, since=400, donate=donate)
    assert (new.min(), bits(new)) == (-1, bits(table_at(601)))
    assert getattr(new, "sharding", None) == getattr(old, "sharding", None)
    assert (not devices or old.is_deleted()) if donate else bits(old) == bits(table_at(400))
    assert bits(tfl.restore_checkpoint(tmp_path, new, since=601)) == bits(new)


def test_donated_arrays_are_written_in_place_and_tied_ones_are_not(tmp_path):
    for step in 0, 1:
        tfl.save_checkpoint(tmp_path, step, [table_at(step)] * 3, incremental=True)
    own, tied = jnp.asarray(table_at(0)) + 0, jnp.asarray(table_at(0)) + 0
    address = own.unsafe_buffer_pointer()
    new = tfl.restore_checkpoint(tmp_path, [own, tied, tied], since=0, donate=True)
    assert (new[0].unsafe_buffer_pointer(), new[0].committed) == (address, False)
    assert bits(new) == bits([table_at(1)] * 3)
    with pytest.raises(ValueError, match="donate needs since"):
        tfl.restore_checkpoint(tmp_path, new, donate=True)


def test_a_state_that_is_not_that_step_raises_and_stays(tmp_path):
    save(tmp_path, 0, 1, 2)
    elsewhere = table_at(1)
    elsewhere[900, 3] = 0
    restored = tfl.restore_checkpoint(tmp_path, jnp.asarray(table_at(0)), 0)
    for state, since in (elsewhere, 1), (restored, 1), (restored, 2), (restored, 9):
        before = bits(state)
        with pytest.raises(ValueError, match=f"state is not step {since}"):
            tfl.restore_checkpoint(tmp_path, state, since=since, donate=True)
        assert bits(state) == before
    with pytest.raises(TypeError, match="no values"):
        tfl.restore_checkpoint(tmp_path, jax.ShapeDtypeStruct((1024, 16), "f4"), since=1)


def test_a_damaged_update_is_not_applied_in_part(tmp_path):
    for step in 0, 1:
        tfl.save_checkpoint(tmp_path, step, [table_at(step), table_at(2 * step)], incremental=True)
    (patch,) = manifest_of(tmp_path / "1")["entries"][1]["changes"]["patches"]
    flip(tmp_path / "1/patches" / patch["arrays"])
    state = [table_at(0), table_at(0)]
    with pytest.raises(ValueError, match="Step 0 is whole"):
        tfl.restore_checkpoint(tmp_path, state, since=0, donate=True)
    assert bits(state) == bits([table_at(0)] * 2)


def test_variables_optimizers_and_vocabularies_are_followed(tmp_path):
    vocabulary = tfl.Vocabulary(1024, min_count=2)

    def model():
        table, optimizer = tfl.Variable(table_at(0), name="t"), tfl.Optimizer(optax.adagrad(0.1))
        optimizer.build([table])
        return [table, optimizer, vocabulary.init(), jax.random.key(0)]

    trainer, server = model(), model()
    tfl.save_checkpoint(tmp_path, 0, trainer)
    rows = tfl.IndexedSlices(jnp.ones((2, 16)), [3, 9], (1024, 16))
    trainer[1].apply_gradients([(rows, trainer[0])])
    trainer[2:] = vocabulary.update(trainer[2], tfl.id_keys([5, 5, 6]))[2], jax.random.key(1)
    tfl.save_checkpoint(tmp_path, 1, trainer, incremental=True)
    assert size_of(tmp_path / "1") < size_of(tmp_path / "0") / 20
    read_before = server[0].value
    server = tfl.restore_checkpoint(tmp_path, server, since=0, donate=True)
    new, expected = (bits([x[0], x[1].variables, x[2]]) for x in (server, trainer))
    assert (new, server[3], bits(read_before)) == (expected, trainer[3], bits(table_at(0)))


@pytest.mark.parametrize("width", [4, 64])
def test_a_mapped_array_is_never_held_whole(tmp_path, width, monkeypatch):
    monkeypatch.setattr(_boxes, "BLOCK", 2**15)
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    table = np.memmap(tmp_path / "table", ">f4", "w+", shape=(2**22 // width, width))
    save(tmp_path / "imports", 0)
    tracemalloc.start()
    for step in 0, 1:
        table[::100] = step
        tfl.save_checkpoint(tmp_path / "run", step, table, incremental=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.nbytes / 3
    assert bits(tfl.restore_checkpoint(tmp_path / "run", table)) == bits(table)


TOGETHER = """
import os, numpy as np, pytest, tensorflow_lite_py as tfl
from tensorflow_lite_py.eager.checkpoints import _boxes, _storage

_boxes.BLOCK = 1000  # so that shards meet within files
mesh = jax.make_mesh((4,), ("rows",))
whole = jax.NamedSharding(mesh, jax.P())
table = tfl.distribute.shard_table(np.zeros((1028, 16), "f4"), mesh)
rows = np.arange(1028)[:, None] % 100

@jax.jit(donate_argnums=0, out_shardings=table.sharding)
def train(table, step):
    return table + (rows == step) + 0 * table.sum()

tfl.save_checkpoint("run", 0, [table, 0])
served = tfl.restore_checkpoint("run", [jax.ShapeDtypeStruct((1028, 16), "f4", sharding=whole), 0])
split = tfl.restore_checkpoint("run", [table, 0])
for step in 1, 2, 3:
    table = train(table, step)
    tfl.save_checkpoint("run", step, [table, step], incremental=True, wait=False)
served = tfl.restore_checkpoint("run", served, since=0)
split = tfl.restore_checkpoint("run", split, since=0, donate=True)
assert served[0].sum() == split[0].sum() == 3 * 11 * 16 and (split[0] == table).all()
with pytest.raises(ValueError, match="is not step 2"):
    tfl.restore_checkpoint("run", [table, 2], since=2)

tfl.save_checkpoint("few", 0, table)
served = tfl.restore_checkpoint("few", table)
for step in 1, 2:  # which change the rows of process 0 alone
    few = table + step * (np.arange(1028)[:, None] == 0)
    tfl.save_checkpoint("few", step, few, incremental=True)
    served = tfl.restore_checkpoint("few", served, since=step - 1, donate=step == 2)
    assert (served == few).all()

if jax.process_index() == 1:
    _storage.write_block = lambda *_: 1 / 0
with pytest.raises(ZeroDivisionError):
    tfl.save_checkpoint("run", 4, [table, 4], wait=False).result()
"""


def test_two_processes_save_increments_in_the_background_and_fail_together(tmp_path):
    run_in_two_processes(TOGETHER, tmp_path, devices_each=2)
    run = tmp_path / "run"
    assert steps_in(run) == [0, 1, 2, 3]
    assert manifest_of(run / "3")["needs"] == [2, 1, 0]
    table, step = tfl.restore_checkpoint(run, [np.zeros((1028, 16), "f4"), 0])
    assert step == 3
    assert (table == np.isin(np.arange(1028) % 100, [1, 2, 3])[:, None]).all()


def test_a_damaged_value_hides_no_change_from_a_follower(tmp_path):
    old, new = np.zeros(8, "u1"), np.uint8([0] * 7 + [ord("?")])
    tfl.save_checkpoint(tmp_path, 0, old)
    flip(tmp_path / "0/arrays/0/0")
    tfl.save_checkpoint(tmp_path, 1, new, incremental=True)
    assert bits(tfl.restore_checkpoint(tmp_path, old, since=0)) == bits(new)


def addresses(array):
    return [x.data.unsafe_buffer_pointer() for x in array.addressable_shards]


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("least_bytes", [0, 2**22])
def test_the_first_step_after_a_restore_copies_nothing(tmp_path, devices, least_bytes, monkeypatch):
    monkeypatch.setattr(_buffers, "_WORTH_COMPILING", least_bytes)
    for step in 0, 1:
        tfl.save_checkpoint(tmp_path, step, [table_at(step)] * 3, incremental=True)
    template = [jnp.asarray(table_at(0)), *(placed(table_at(0), devices, x) for x in (0, 2))]
    for since in None, 0:
        state = tfl.restore_checkpoint(tmp_path, template, since=since)
        for array, given in zip(state, template, strict=True):
            assert (array.sharding, array.committed) == (given.sharding, given.committed)
            before = addresses(array)
            array = jax.jit(jnp.negative, donate_argnums=0)(array)
            assert (addresses(array), bits(array)) == (before, bits(-table_at(1)))


@pytest.mark.parametrize(
    "dtype", [bool, jnp.int4, jnp.float4_e2m1fn, jnp.float8_e5m2, "f2", "f8", "i8", "c16"]
)
def test_every_kind_of_dtype_is_followed(tmp_path, dtype, monkeypatch):
    monkeypatch.setattr(_buffers, "_WORTH_COMPILING", 0)
    values = np.random.default_rng(0).normal(0, 2**40 if dtype == "i8" else 2, (256, 64))
    old, new = values.astype(dtype), values.astype(dtype)
    new[3], new[4] = old[200], np.zeros((), dtype)
    with jax.enable_x64(True):
        for step, table in enumerate([old, new]):
            tfl.save_checkpoint(tmp_path, step, jnp.array(table), incremental=True)
        for options in {}, {"since": 0}, {"since": 0, "donate": True}:
            restored = tfl.restore_checkpoint(tmp_path, jnp.array(old), **options)
            assert (restored.dtype, np.array_equal(restored, new)) == (new.dtype, True)


@pytest.mark.parametrize("step", [25, 35])
def test_an_increment_needs_no_step_that_a_rollback_left_behind(tmp_path, step):
    save(tmp_path, 10, 20, 30)
    assert_holds(tmp_path, 10)
    save(tmp_path, step)
    shutil.rmtree(tmp_path / "20"), shutil.rmtree(tmp_path / "30")
    assert_holds(tmp_path, step)


def test_since_is_checked_after_keep_has_deleted_that_step(tmp_path):
    save(tmp_path, 0, 400, 600, keep=1)
    tfl.save_checkpoint(tmp_path, 601, table_at(601))
    assert steps_in(tmp_path) == [600, 601]
    with pytest.raises(ValueError, match="state is not step 400"):
        tfl.restore_checkpoint(tmp_path, table_at(0), since=400)
    assert bits(tfl.restore_checkpoint(tmp_path, table_at(400), since=400)) == bits(table_at(601))


def test_a_step_of_which_nothing_is_known_is_followed_by_reading_whole(tmp_path):
    for step in 0, 1:
        tfl.save_checkpoint(tmp_path, step, table_at(step), keep=1)
    for state in table_at(0), table_at(9):
        assert bits(tfl.restore_checkpoint(tmp_path, state, since=0)) == bits(table_at(1))


@pytest.mark.parametrize("later", [{"a": np.ones(3)}, {"a": np.ones(2), "b": np.ones(2)}])
def test_a_state_of_other_shapes_or_names_is_not_that_step(tmp_path, later):
    tfl.save_checkpoint(tmp_path, 0, {"a": np.ones(2)})
    tfl.save_checkpoint(tmp_path, 1, later, incremental=True)
    with pytest.raises(ValueError, match=r"state does not match \S+0, so"):
        tfl.restore_checkpoint(tmp_path, later, since=0)


def test_an_array_is_not_donated_from_under_its_alias(tmp_path):
    for step in 0, 1:
        tfl.save_checkpoint(tmp_path, step, [table_at(step), table_at(0)] * 2, incremental=True)
    array, host = jnp.asarray(table_at(0)) + 0, table_at(0)
    state = [array, jax.device_put(array, jax.devices()[0]), host, host[:]]
    new = tfl.restore_checkpoint(tmp_path, state, since=0, donate=True)
    assert bits(new) == bits([table_at(1), table_at(0)] * 2)
