"""The reference is a dense table with a row for every key, or NumPy's own counting."""

import errno
import os
import resource
import signal
import subprocess
import sys
import threading
import tracemalloc
from collections import Counter
from functools import cache as memoized
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorflow_lite_py as tfl
from tensorflow_lite_py.autodiff._caches import CACHES
from tensorflow_lite_py.stores import _guard, _row_store
from tensorflow_lite_py.stores._records import Records
from tests.support import assert_close, import_nnx

EVERY_KEY = tfl.id_keys([f"key {i}" for i in range(150)])
OPTIMIZERS = {
    "adagrad": optax.chain(optax.clip_by_global_norm(1.0), optax.adagrad(0.1)),
    "lazy adamw": optax.adamw(0.1),
    "lazy momentum": optax.sgd(0.1, 0.9),
    "row-wise": tfl.optimizers.sparse_adagrad(0.1, rowwise=True),
    "lazy ftrl": tfl.optimizers.ftrl(0.1),
    "rounding": tfl.optimizers.stochastic_rounding(tfl.optimizers.lazy(optax.adam(0.01))),
    "rounding inside": tfl.optimizers.lazy(tfl.optimizers.stochastic_rounding(optax.adam(0.01))),
}


@pytest.fixture(autouse=True)
def forget_every_store():
    yield
    CACHES.clear()


@memoized
def model(name, lazy=True):
    """Two tables that share their keys, and a dense weight that has no rows."""
    tx = OPTIMIZERS[name]

    def init(height, key):
        table = jax.random.normal(key, (height, 5), jnp.bfloat16 if "round" in name else float)
        params = {"table": table, "bias": jnp.zeros(height), "scale": jnp.ones(5)}
        return params, tx.init(params)

    def step(cache, ids):
        def loss(params):
            rows, bias = (
                tfl.embedding_lookup(params[x], ids, padding_id=-1) for x in ("table", "bias")
            )
            return jnp.sin(rows * params["scale"] + bias[:, None]).sum()

        updates, state = tx.update(jax.grad(loss)(cache[0]), cache[1], cache[0])
        return optax.apply_updates(cache[0], updates), state

    return init, jax.jit(tfl.row_sparse(step, lazy=lazy and "lazy" in name), donate_argnums=0)


def stream(seed, steps):
    return np.minimum(np.random.default_rng(seed).zipf(1.2, (steps, 8)), 10**6) % 151 - 1


def keys_of(numbers):
    return np.where(numbers[..., None] < 0, tfl.id_keys(None), EVERY_KEY[numbers])


def train(store, cache, step, batches):
    for numbers in batches:
        ids, cache = store.fetch(cache, keys_of(numbers))
        cache = step(cache, ids)
    return cache


def bits(tree):
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(tree)]


def counter(rows, **options):
    store = tfl.RowStore(lambda height, key: jnp.zeros(height), rows, **options)
    return store, store.init()


def count(store, cache, words):
    ids, cache = store.fetch(cache, tfl.id_keys(words))
    return cache.at[ids[ids >= 0]].add(1)


def counts(store, cache, words):
    return store.read(cache, tfl.id_keys(words)).tolist()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_weights_do_not_depend_on_the_cache(name, tmp_path):
    (init, step), results, batches = model(name), [], stream(len(name), 80)
    for rows, folder in (8, tmp_path), (37, None), (400, None):
        with tfl.RowStore(init, rows, folder=folder) as store:
            dense = store.read(cache := store.init(), EVERY_KEY)
            results.append(store.read(train(store, cache, step, batches), EVERY_KEY))
    for numbers in batches:
        dense = step(dense, numbers)
    assert bits(results[0]) == bits(results[1]) == bits(results[2]) == bits(dense)


calls = st.lists(
    st.tuples(
        st.sampled_from(["step", "step", "step", "prefetch", "write", "save", "restore", "items"]),
        st.lists(st.integers(-1, 40), max_size=7),
    ),
    max_size=25,
)


@settings(max_examples=15)
@given(calls, st.sampled_from([1, 4, 9]), st.booleans())
def test_no_order_of_calls_reads_or_saves_a_stale_row(tmp_path_factory, calls, rows, on_disk):
    folder, expected, saved = tmp_path_factory.mktemp("run"), Counter(), []
    store, cache = counter(rows, folder=folder / "rows" if on_disk else None)
    for call, words in calls:
        distinct = sorted(set(words) - {-1})
        if call == "prefetch":
            store.prefetch(tfl.id_keys(words))
        if call in ("step", "prefetch") and len(distinct) > rows:
            with pytest.raises(ValueError, match=f"{len(distinct)} distinct keys.* holds {rows}"):
                count(store, cache, words)
        elif call in ("step", "prefetch"):
            cache = count(store, cache, words)
            expected.update(x for x in words if x != -1)
        elif call == "write":
            cache = store.write(cache, tfl.id_keys([*distinct, -1]), np.full(len(distinct) + 1, 9))
            dict.update(expected, dict.fromkeys(distinct, 9))
        elif call == "save":
            options = {"incremental": True, "wait": len(words) % 2 == 0}
            tfl.save_checkpoint(folder, len(saved), store.contents(cache), **options)
            saved.append(expected.copy())
        elif call == "restore" and saved:
            step = len(words) % len(saved)
            cache = tfl.restore_checkpoint(folder, store.contents(cache), step)
            expected = saved[step].copy()
        elif call == "items":
            listed = (zip(k[:, 1].tolist(), x.tolist()) for k, x in store.items(cache, 3))  # noqa: B905
            assert sorted(x for part in listed for x in part) == sorted(expected.items())
    assert counts(store, cache, range(41)) == [expected[x] for x in range(41)]
    assert len(store) == len(expected)


def test_many_keys_keep_their_rows_as_the_store_grows():
    store, cache = counter(6000)
    words = np.random.default_rng(0).integers(0, 2**17, (40, 5000)) << 37
    for batch in words:
        store.prefetch(tfl.id_keys(batch))
        cache = count(store, cache, batch)
    distinct, expected = np.unique(words, return_counts=True)
    assert counts(store, cache, distinct) == expected.tolist()
    assert len(store) == len(distinct) and store.hits + store.misses == words.size


def test_prefetch_reads_in_the_background_and_only_once(monkeypatch):
    store, cache = counter(3)
    cache = count(store, count(store, cache, ["a", "b"]), ["c", "d"])
    read, may_read, readers = Records.read, threading.Event(), []

    def slow_read(*args):
        readers.append(threading.current_thread())
        return may_read.wait(60) and read(*args)

    monkeypatch.setattr(Records, "read", slow_read)
    store.prefetch(tfl.id_keys(["a"]))
    may_read.set()
    cache = count(store, cache, ["a"])
    assert len(readers) == 1 and threading.current_thread() not in readers
    assert counts(store, cache, list("abcd")) == [2, 1, 1, 1]


def test_a_key_in_use_stays_cached_and_counts_as_a_hit():
    store, cache = counter(16)
    for i in range(100):
        cache = count(
            store, cache, ["hot", "hot", f"cold {i}", None] if i % 3 == 0 else [f"cold {i}"]
        )
    assert (store.hits, store.misses, len(store)) == (2 * 34 - 1, 101, 101)


def test_a_new_row_follows_from_the_seed_and_the_key_alone():
    def first(words, **options):
        store = tfl.RowStore(lambda n, key: jax.random.normal(key, (n, 64)), **options)
        ids, cache = store.fetch(store.init(), tfl.id_keys(words))
        return np.asarray(cache)[ids]

    rows = first(np.arange(3000) << 20, cache_rows=3000)
    assert abs(rows.mean()) < 0.01 and abs(rows.std() - 1) < 0.01
    assert len(np.unique(rows, axis=0)) == 3000
    assert (first([7, 2999 << 20], cache_rows=5)[1] == rows[2999]).all()
    assert (first([0], cache_rows=5, seed=2**40) != rows[0]).all()


def test_keys_and_ids_may_be_any_tree():
    store, cache = counter(8)
    keys = {"bags": jnp.asarray(tfl.id_keys([["a", "b"], ["c", None]])), "one": tfl.id_keys("b")}
    ids, cache = store.fetch(cache, keys)
    assert ids["one"].shape == () and ids["one"] == ids["bags"][0, 1] and ids["bags"][1, 1] == -1
    assert store.read(cache, keys["bags"]).shape == (2, 2) and len(store) == 3


@pytest.mark.parametrize("on_disk", [False, True])
def test_rows_of_any_type_keep_their_bits(on_disk, tmp_path):
    kinds = {"bool": (3,), "int8": (), "bfloat16": (2, 3), "complex64": (2,), "uint32": (70,)}
    rng, keys = np.random.default_rng(0), tfl.id_keys(range(30))
    rows = {k: rng.uniform(-1, 2, (30, *x)).clip(0).astype(jnp.dtype(k)) for k, x in kinds.items()}
    store = tfl.RowStore(
        lambda n, _: {k: jnp.zeros((n, *x), k) for k, x in kinds.items()},
        4,
        folder=tmp_path / "rows" if on_disk else None,
    )
    with jax.transfer_guard("disallow"):
        cache = store.write(store.init(), keys, rows)
        for step, batch in enumerate(np.split(keys, 10)):
            cache = store.fetch(cache, batch)[1]
            if step < 2:
                tfl.save_checkpoint(tmp_path, step, store.contents(cache), incremental=True)
        assert bits(jax.device_get(store.read(cache, keys))) == bits(rows)
    assert bits(store.read(tfl.restore_checkpoint(tmp_path, store.contents(cache)), keys)) == bits(
        rows
    )


def test_an_nnx_model_is_a_cache():
    nnx = import_nnx()
    store = tfl.RowStore(lambda n, key: nnx.Embed(n, 4, rngs=nnx.Rngs(key)), 3)
    cache = store.init()
    start = store.read(cache, EVERY_KEY[:1]).embedding[...]
    for keys in EVERY_KEY[[0, 1, 2, 3, 4, 0], None]:
        ids, cache = store.fetch(cache, keys)
        cache.embedding[ids] *= 2
    assert (cache(ids) == 4 * start).all()


def test_a_cache_may_be_split_over_devices():
    init, step = model("adagrad")
    mesh, results = jax.make_mesh((4,), ("devices",)), []
    for split in False, True:
        cache = (store := tfl.RowStore(init, 40)).init()
        if split:
            specs = jax.tree.map(lambda x: jax.P("devices") if len(x) == 40 else jax.P(), cache)
            cache = jax.tree.map(
                lambda x, y: jax.device_put(x, jax.NamedSharding(mesh, y)), cache, specs
            )
        results.append(store.read(cache := train(store, cache, step, stream(0, 30)), EVERY_KEY))
    assert len(cache[0]["table"].addressable_shards[0].data) == 10
    assert_close(*results)


def test_nothing_is_compiled_from_batch_to_batch(caplog):
    init, step = model("adagrad")
    store = tfl.RowStore(init, 37)
    cache = train(store, store.init(), step, stream(0, 2))
    with jax.log_compiles():
        train(store, cache, step, stream(1, 70))
    assert not caplog.records


@pytest.mark.parametrize("name", ["lazy adamw", "lazy momentum"])
def test_a_dense_optimizer_raises_at_once_and_its_rows_can_be_read(name, tmp_path):
    init, step = model(name)
    store = tfl.RowStore(init, 37)
    cache = train(store, store.init(), step, stream(0, 20))
    ids, cache = store.fetch(cache, EVERY_KEY[:8])
    cache = model(name, lazy=False)[1](cache, ids)
    for call in (
        lambda: store.read(cache, EVERY_KEY),
        lambda: store.fetch(cache, EVERY_KEY[:1]),
        lambda: tfl.save_checkpoint(tmp_path, 0, store.contents(cache)),
    ):
        with pytest.raises(ValueError, match="Make the optimizer lazy"):
            call()
    assert (store.read(cache, EVERY_KEY[:8])[0]["table"] == cache[0]["table"][ids]).all()


def test_an_optimizer_that_reads_every_row_raises_but_a_logged_norm_does_not():
    def train(tx, grad, wrap):
        def step(table, state):
            updates, state = tx.update(grad(lambda x: x[ids].sum())(table), state, table)
            return optax.apply_updates(table, updates), state, jnp.linalg.norm(table)

        with tfl.RowStore(lambda n, key: (x := jnp.ones((n, 4)), tx.init(x)), 50) as store:
            ids, cache = store.fetch(store.init(), EVERY_KEY[:2])
            return jax.jit(wrap(step))(*cache)[0][ids]

    for by_grad, lazily in (True, tfl.optimizers.lazy), (False, lambda tx: tx):
        route = (
            (tfl.grad, lambda f: f) if by_grad else (jax.grad, partial(tfl.row_sparse, lazy=True))
        )
        assert_close(train(lazily(optax.adam(0.25)), *route), np.full((2, 4), 0.75))
        for tx in optax.lamb(0.1), optax.lars(0.1), optax.fromage(0.1):
            with pytest.raises(ValueError, match="works row by row"):
                train(lazily(tx), *route)


@pytest.mark.parametrize(
    "repeat",
    [
        lambda step, x: step(x),
        lambda step, x: jax.lax.cond(x[0, 0] > 0, step, lambda x: x, x),
        lambda step, x: jax.lax.fori_loop(0, 2, lambda _, x: step(x), x),
        lambda step, x: jax.lax.while_loop(lambda x: x[0, 0] > 0, step, x),
    ],
    ids=["once", "cond", "scan", "while"],
)
def test_a_norm_or_a_mean_of_the_cache_is_found_in_any_body(repeat):
    def trace(tx):
        def step(table):
            gradient = jax.grad(lambda x: jnp.sin(x[np.arange(2)]).mean())(table)
            return table + tx.update(gradient, tx.init(table), table)[0]

        return jax.eval_shape(tfl.row_sparse(partial(repeat, step)), cache)

    store, cache = wide_store(None, 50, 4)
    with store:
        assert trace(optax.clip_by_global_norm(1.0)).shape == (50, 4)
        for tx in optax.scale_by_trust_ratio(), optax.clip_by_block_rms(1.0):
            with pytest.raises(ValueError, match="works row by row"):
                trace(tx)


def test_a_step_that_strays_to_one_row_raises():
    store, cache = counter(1000)
    early, cache = store.fetch(cache, tfl.id_keys(["a"]))
    _, cache = store.fetch(cache, tfl.id_keys(["b"]))
    with pytest.raises(ValueError, match="in one call"):
        store.fetch(cache.at[early].add(1), tfl.id_keys(["c"]))


def test_a_step_that_starts_to_stray_late_is_found():
    store, cache = counter(8)
    for i in range(520):
        cache = count(store, cache, [0, 1, 2, i % 5 + 3])
    with pytest.raises(ValueError, match="did not give"):
        for _ in range(66):  # 32 keys for each row, and far from a power of two
            ids, cache = store.fetch(cache, tfl.id_keys([3, 4, 5, 6]))
            cache = cache.at[min(set(range(7)) - set(ids.tolist()))].add(1)


def test_a_constraint_on_the_whole_table_is_no_stray():
    store = tfl.RowStore(lambda n, key: 3 * jax.random.normal(key, (n, 4)), 16)
    cache = store.init()
    start = store.read(cache, EVERY_KEY[:40])
    for keys in np.split(EVERY_KEY[:40], 10):
        cache = store.fetch(cache, keys)[1].clip(0, 1)
    assert (store.read(cache, EVERY_KEY[:40]) == start.clip(0, 1)).all()


def test_a_stale_cache_raises_and_the_right_one_goes_on(tmp_path):
    store, cache = counter(3)
    cache = count(store, cache, ["a", "b"])
    donated, copied = cache, jnp.copy(cache)
    cache = count(store, cache, ["c", "d"])
    for wrong in donated, copied, counter(3)[1]:
        for call in store.fetch, store.read, lambda x, keys: store.write(x, keys, np.ones(1)):
            with pytest.raises(ValueError, match="stale"):
                call(wrong, tfl.id_keys(["e"]))
        with pytest.raises(ValueError, match="stale"):
            tfl.save_checkpoint(tmp_path, 0, store.contents(wrong))
    assert counts(store, count(store, cache, ["a"]), list("abcde")) == [2, 1, 1, 1, 0]
    assert len(store) == 4


def test_a_dense_average_that_starts_late_raises_at_once():
    store = tfl.RowStore(lambda n, key: (jnp.zeros(n), jnp.zeros(n)), 100)
    cache = store.init()
    for keys in EVERY_KEY[:10]:  # until no audit is due
        _, cache = store.fetch(cache, keys)
    with pytest.raises(ValueError, match="did not give"):
        store.fetch((cache[0], (cache[0] + cache[1]) / 2), EVERY_KEY[0])


def test_one_cache_is_audited_once_however_often_it_is_read(monkeypatch):
    store, cache = counter(8)
    cache = count(store, count(store, cache, [0]), range(5))
    audited, audit = [], _guard._fingerprints
    monkeypatch.setattr(_guard, "_fingerprints", lambda x: audited.append(x) or audit(x))
    assert len(list(store.items(cache, 1))) == 5 and len(audited) == 1
    with pytest.raises(ValueError, match="did not give"):
        store.read(cache.at[6].add(1), EVERY_KEY)


@pytest.mark.parametrize("call", ["fetch", "write"])
def test_ctrl_c_loses_no_row(call, tmp_path, monkeypatch):
    def interrupted(*args):
        tables = put(*args)
        signal.raise_signal(signal.SIGINT)
        return tables

    store, cache = counter(4)
    cache, put = count(store, cache, list("aab")), _row_store.put
    with monkeypatch.context() as patch:
        patch.setattr(_row_store, "put", interrupted)
        for keys in tfl.id_keys([["c", "d"], ["c", "e"]]):
            with pytest.raises(KeyboardInterrupt):
                getattr(store, call)(cache, keys, *[np.zeros(2)] * (call == "write"))
    tfl.save_checkpoint(tmp_path, 0, store.contents(cache))
    assert counts(store, count(store, cache, ["a"]), list("abc")) == [3, 1, 0]
    with pytest.raises(ValueError, match="stale"):
        count(store, cache, ["a"])
    cache = tfl.restore_checkpoint(tmp_path, store.contents(cache))
    assert counts(store, cache, list("abc")) == [2, 1, 0]


@pytest.mark.parametrize("failing", ["_tables.CacheLayout.new_rows", "_tables._put"])
def test_a_fetch_that_the_device_refuses_changes_nothing(failing, monkeypatch):
    store, cache = counter(3)
    cache = count(store, cache, list("aab"))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(f"tensorflow_lite_py.stores.{failing}", lambda *_: 1 / 0)
        count(store, cache, list("cd"))
    assert len(store) == 2
    assert counts(store, count(store, cache, list("ac")), list("abcd")) == [3, 1, 1, 0]


def test_a_full_disk_raises_and_loses_nothing(tmp_path):
    store, cache = counter(2000, folder=tmp_path)
    cache = count(store, cache, range(1000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))
    try:
        with pytest.raises(OSError, match="make room and call again") as error:
            count(store, cache, range(500, 2400))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.value.errno == errno.EFBIG and len(store) == 1000
    cache = count(store, cache, range(500, 2400))
    assert counts(store, cache, range(2400)) == [1] * 500 + [2] * 500 + [1] * 1400


@pytest.mark.parametrize(
    ("init", "message"),
    [
        (lambda n, key: jnp.zeros(3), "at least one table"),
        (lambda n, key: jnp.zeros((n + 1, 2)), "only the first axis"),
        (lambda n, key: (jnp.zeros(n), jnp.zeros((2, n))), "only the first axis"),
        (lambda n, key: np.random.default_rng(0).normal(size=(n, 2)), "the same for every key"),
        (lambda n, key: jax.random.normal(key, (n, 2)).at[0].set(0), "the same for every key"),
    ],
)
def test_an_init_that_cannot_make_a_keys_rows_raises(init, message):
    with pytest.raises(ValueError, match=message):
        tfl.RowStore(init, 8).init()


def test_it_runs_without_jit_and_cuts_no_integer():
    store, keys = tfl.RowStore(lambda n, key: jnp.zeros(n, int), 2), tfl.id_keys(["a"])
    with jax.disable_jit():
        cache = count(store, store.write(store.init(), keys, np.array([6.0])), ["a"])
    for wrong in 2**40, 0.5:
        with pytest.raises(ValueError, match=f"holds {wrong}"):
            store.write(cache, keys, np.array([wrong]))
    assert counts(store, cache, ["a"]) == [7]


def test_misuse_names_its_fix(tmp_path):
    store, cache = counter(4)
    cache, keys = count(store, cache, ["a"]), tfl.id_keys(["a", "a"])
    tfl.save_checkpoint(tmp_path, 0, store.contents(cache))
    for call, message in [
        (lambda: store.fetch(cache, np.arange(2)), "id_keys"),
        (lambda: store.fetch(cache, ["a"]), "id_keys"),
        (lambda: store.fetch((cache, cache), keys), "like the tree from init"),
        (lambda: jax.jit(store.fetch)(cache, keys), "outside jit"),
        (lambda: jax.jit(lambda: store.fetch(cache, keys))(), "outside jit"),
        (lambda: store.write(cache, keys, np.ones(2)), "twice"),
        (lambda: store.write(cache, keys, np.ones(3)), "shapes"),
        (store.init, "nowhere else"),
        (lambda: tfl.save_checkpoint(tmp_path, 1, [cache]), r"store.contents\(cache\)"),
        (lambda: tfl.save_checkpoint(tmp_path, 1, [store]), r"store.contents\(cache\)"),
        (lambda: tfl.restore_checkpoint(tmp_path, store.contents(cache), since=0), "since out"),
    ]:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            call()
    assert counts(store, cache, ["a"]) == [1]
    store.close()
    with pytest.raises(RuntimeError, match="closed"):
        store.read(cache, keys)


def wide_store(folder, rows=100, width=256):
    store = tfl.RowStore(lambda n, key: jnp.zeros((n, width)), rows, folder=folder)
    return store, store.init()


def size_of(folder):
    return sum(x.stat().st_size for x in folder.rglob("*") if x.is_file())


def test_checkpoints_cost_the_changed_rows_and_do_not_hold_the_table(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorflow_lite_py.eager.checkpoints._boxes.BLOCK", 2**16)
    store, cache = wide_store(tmp_path / "rows")
    values = np.random.default_rng(0).random((30_000, 256), np.float32)
    cache = store.write(cache, tfl.id_keys(range(30_000)), values)
    other, blank = wide_store(tmp_path / "other", 7)
    tracemalloc.start()
    tfl.save_checkpoint(tmp_path, 0, store.contents(cache), wait=False).result()
    cache = count(store, cache, range(29_950, 30_050))
    tfl.save_checkpoint(tmp_path, 1, store.contents(cache), incremental=True)
    cache = tfl.restore_checkpoint(tmp_path, other.contents(blank))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 3 and size_of(tmp_path / "1") < values.nbytes / 100
    values = np.pad(values, [(0, 50), (0, 0)])
    values[-100:] += 1
    assert (np.concatenate([x for _, x in other.items(cache)]) == values).all()


def test_a_failed_restore_changes_nothing(tmp_path):
    store, cache = wide_store(None)
    cache = count(store, cache, range(90))
    tfl.save_checkpoint(tmp_path, 0, {"words": store.contents(cache)})
    cache = count(store, cache, range(50, 140))
    narrow, blank = wide_store(None, width=3)
    with pytest.raises(ValueError, match=r"float32\[0, 256\]"):
        tfl.restore_checkpoint(tmp_path, {"words": narrow.contents(blank)})
    largest = max((x for x in tmp_path.rglob("*") if x.is_file()), key=lambda x: x.stat().st_size)
    largest.write_bytes(b"\1" * largest.stat().st_size)
    with pytest.raises(ValueError, match="checksum"):
        tfl.restore_checkpoint(tmp_path, {"words": store.contents(cache)})
    assert [x[0] for x in counts(store, cache, [0, 50, 139])] == [1, 2, 1]


def test_a_restore_deletes_its_own_stores_cache_and_no_other(tmp_path):
    (store, cache), (other, blank) = counter(4), counter(4)
    tfl.save_checkpoint(tmp_path, 0, store.contents(cache := count(store, cache, ["a"])))
    tfl.restore_checkpoint(tmp_path, other.contents(blank))
    assert blank.is_deleted()
    assert counts(other, tfl.restore_checkpoint(tmp_path, other.contents(cache)), ["a"]) == [1]
    assert counts(store, cache, ["a"]) == [1]


def test_a_partial_restore_does_not_take_one_table_for_another(tmp_path):
    def contents(names):
        store = tfl.RowStore(lambda n, key: {x: jnp.zeros(n, jnp.bfloat16) for x in names}, 2)
        return store.contents(store.fetch(store.init(), EVERY_KEY[0])[1])

    tfl.save_checkpoint(tmp_path, 0, {"words": contents("ab"), "more": np.zeros((0, 2))})
    tfl.restore_checkpoint(tmp_path, {"words": contents("ab")}, partial=True)
    with pytest.raises(ValueError, match="'words/cache/a' is in the checkpoint"):
        tfl.restore_checkpoint(tmp_path, {"words": contents("b")}, partial=True)


def test_empty_batches_and_an_empty_store(tmp_path):
    store, cache = counter(2, folder=tmp_path / "rows")
    for step, words in enumerate([[], [None], ["a"], []]):
        store.prefetch(keys := tfl.id_keys(words))
        cache = count(store, store.write(cache, keys, np.ones(len(words))), words)
        tfl.save_checkpoint(tmp_path, step, store.contents(cache), incremental=True, keep=1)
        cache = tfl.restore_checkpoint(tmp_path, store.contents(cache))
        assert counts(store, cache, words) == [2 * bool(x) for x in words]
    assert len(store) == 1


def sample_store(rows):
    def init(height, key):
        table = jax.random.bits(key, (height, 2), jnp.uint8).astype(jnp.bfloat16)
        tx = tfl.optimizers.stochastic_rounding(optax.sgd(0.1))
        return {"table": table, "seen": jnp.zeros(height, jnp.int8), "state": tx.init(table)}

    return tfl.RowStore(init, rows)


def test_a_stored_store_opens():
    """It had the seed 3. Step 1 counted "tea" again, and first saw "oat"."""
    store, folder = sample_store(2), Path(__file__).parents[1] / "stored/row_store_v1"
    cache = tfl.restore_checkpoint(folder, store.contents(store.init()))
    rows = store.read(cache, tfl.id_keys(["tea", 2**40, "oat", "new"]))
    assert len(store) == 3 and rows["seen"].tolist() == [2, 1, 1, 0]
    for (high, low), row in zip(
        tfl.id_keys(["tea", 2**40, "oat", "new"]), rows["table"], strict=True
    ):
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(3), low), high)
        assert row.tolist() == jax.random.bits(key, (2,), jnp.uint8).tolist()


CHILD = """
import sys
from tests.stores.test_row_store import *
init, step = model("lazy adamw")
store = tfl.RowStore(init, 20, folder=sys.argv[1] + "/rows", seed=5)
cache = store.init()
for number, batches in enumerate(np.split(stream(0, 60), 4)[:3]):
    tfl.save_checkpoint(sys.argv[1], number, [store.contents(cache)], incremental=True)
    cache = train(store, cache, step, batches)
print("trained", flush=True)
sys.stdin.read()
"""


def test_a_killed_run_resumes_to_the_same_bits_and_had_its_folder_alone(tmp_path):
    init, step = model("lazy adamw")
    whole = tfl.RowStore(init, 37, seed=5)
    expected = whole.read(train(whole, whole.init(), step, stream(0, 60)), EVERY_KEY)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[2]}
    with subprocess.Popen([sys.executable, "-c", CHILD, tmp_path], **pipes) as child:
        assert child.stdout.readline() == b"trained\n"
        with pytest.raises(RuntimeError, match="Another RowStore"):
            tfl.RowStore(init, 37, folder=tmp_path / "rows")
        os.kill(child.pid, signal.SIGKILL)
    assert size_of(tmp_path / "rows") == 0
    store = tfl.RowStore(init, 37, folder=tmp_path / "rows")
    (cache,) = tfl.restore_checkpoint(tmp_path, [store.contents(store.init())])
    cache = train(store, cache, step, stream(0, 60)[30:])
    assert bits(store.read(cache, EVERY_KEY)) == bits(expected)
