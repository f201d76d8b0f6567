"""Loading the library, doing without it, and what needs a process of its own."""

import os
import platform
import runpy
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import tensorflow_lite_py as tfl
from tensorflow_lite_py.kernels.backends.cpu import _build, _library, backend
from tests.recommender_step import make_step, random_tables, triples
from tests.support import assert_close, needs_cpu

pytestmark = needs_cpu


@pytest.fixture
def explained(monkeypatch):
    """The last line of a report, with the library loaded afresh."""
    monkeypatch.delenv("TFL_KERNELS", raising=False)
    monkeypatch.setattr(backend, "load_library", _library.load_library.__wrapped__)
    monkeypatch.setattr(_library, "open_library", _library.open_library.__wrapped__)

    def last_line():
        table, ids = jnp.arange(9.0), jnp.array([2])
        assert jax.jit(lambda: tfl.embedding_lookup(table, ids))().tolist() == [2]
        return str(tfl.explain(tfl.embedding_lookup, table, ids)).splitlines()[-1]

    return last_line


@pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "c++")), reason="needs a compiler")
def test_installing_built_the_library(explained):
    assert explained().startswith("Row kernels: native C++")


def test_the_environment_can_force_the_plain_forms(explained, monkeypatch):
    monkeypatch.setenv("TFL_KERNELS", "plain")
    assert explained() == "Row kernels: plain JAX, because TFL_KERNELS=plain is set."
    monkeypatch.setenv("TFL_KERNELS", "plane")
    with pytest.raises(ValueError, match="TFL_KERNELS must be 'plain' or unset, got 'plane'"):
        explained()


def test_a_missing_or_broken_library_is_explained(explained, monkeypatch, tmp_path):
    monkeypatch.setattr(_library, "library_path", lambda _: tmp_path / "library.so")
    assert "plain JAX, because the C++ library was not built. Install a C++" in explained()
    (tmp_path / "library.so").write_bytes(b"built for another machine")
    assert "plain JAX, because the C++ library does not load (" in explained()


def test_a_stale_or_refused_library_is_explained(native, explained, monkeypatch):
    def refuse(*_, **__):
        raise jax.errors.JaxRuntimeError("incompatible API version")

    monkeypatch.setattr(jax.ffi, "register_ffi_target", refuse)
    assert "plain JAX, because this JAX refuses the C++ library (incompatible" in explained()
    monkeypatch.setattr(_library, "source_digest", lambda: "edited since")
    assert "does not load (it was built from other sources)" in explained()


@pytest.mark.parametrize(("machine", "count"), [("AMD64", 3), ("amd64", 3), ("arm64", 1)])
def test_every_name_for_x86_gets_the_wide_vectors(monkeypatch, machine, count):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert len(runpy.run_path(_build.__file__)["INSTRUCTIONS"]) == count


def test_the_portable_build_serves_if_it_is_the_only_one(native, explained, monkeypatch, tmp_path):
    (tmp_path / "portable").symlink_to(_build.library_path("portable"))
    monkeypatch.setattr(_library, "library_path", tmp_path.joinpath)
    assert "native C++ (portable)" in explained()


def python(script, *arguments, **environment):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | environment, check=True, stdout=subprocess.PIPE
    ).stdout


def test_an_exported_step_runs_without_this_library(tmp_path):
    def step(users, items, batch):
        params, tx = {"users": users, "items": items}, optax.adagrad(0.1)
        return make_step(jax.value_and_grad, tx)(params, tx.init(params), batch)[0]["items"]

    arguments = *random_tables(5000).values(), triples(1, 100, 50)[0]
    exported = jax.export.export(jax.jit(tfl.row_sparse(step, strict=True)))(*arguments)
    (tmp_path / "step").write_bytes(exported.serialize())
    np.savez(tmp_path / "arguments", *arguments)
    script = """
import os, sys, jax, numpy as np
os.chdir(sys.argv[1])
step = jax.export.deserialize(bytearray(open("step", "rb").read()))
np.save("result", step.call(*np.load("arguments.npz").values()))
assert "tensorflow_lite_py" not in sys.modules
"""
    python(script, tmp_path)
    assert_close(np.load(tmp_path / "result.npy"), step(*arguments))


def test_any_number_of_threads_gives_the_same_bits(native):
    script = """
import hashlib, os, jax, numpy as np, optax, tensorflow_lite_py as tfl
rng, tx = np.random.default_rng(0), tfl.optimizers.lazy(optax.adam(0.1))
# Some products are subnormal, so every thread has to flush alike.
table = (rng.normal(size=(20_000, 32)) * 10.0 ** rng.integers(-39, 1, (20_000, 1))).astype("f4")
ids = rng.zipf(1.1, (4096, 5)) % len(table)

@jax.jit
def step(table, weights):
    bags = tfl.embedding_bag(table, ids, weights)
    gradient = tfl.IndexedSlices(bags, ids[:, 0], table.shape)
    updates, state = tx.update(gradient, tx.init(table))
    narrow, rounding = table[:, :2].astype("bfloat16"), tfl.optimizers.stochastic_rounding(tx)
    rows = bags.reshape(-1, 2)[: ids.size].astype(narrow.dtype)
    gradient = tfl.IndexedSlices(rows, ids.ravel(), narrow.shape)
    rounded, _ = rounding.update(gradient, rounding.init(narrow), narrow)
    return bags, table + updates, state, rounded.values

results = jax.tree.leaves(step(table, rng.random(ids.shape, "f4")))
print(hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in results)).hexdigest())
print(len(os.listdir("/proc/self/task")) if os.path.isdir("/proc/self") else os.environ["NPROC"])
"""
    (few, few_threads), (many, many_threads) = (python(script, NPROC=n).split() for n in "17")
    assert few == many and int(few_threads) < int(many_threads)


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps_rollup"), reason="reads Linux's counts")
@pytest.mark.parametrize("steps_before_the_fork", [0, 4])
def test_a_table_stays_shared_with_a_forked_worker(native, steps_before_the_fork):
    script = """
import os, sys, time, jax, jax.numpy as jnp, tensorflow_lite_py as tfl
table, ids = jnp.ones((2**20, 64)).block_until_ready(), jnp.arange(128) * 8191
step = jax.jit(lambda t: t + tfl.IndexedSlices(t[ids], ids, t.shape), donate_argnums=0)
step = step.lower(table).compile()

def train(steps):
    global table
    for _ in range(steps):
        table = step(table).block_until_ready()
        time.sleep(0.3)  # pages are moved twice a second at most

train(int(sys.argv[1]))
read, write = os.pipe()
if not os.fork():
    os.close(write), os.read(read, 1), os._exit(0)
train(4)
print(*(x.split()[1] for x in open("/proc/self/smaps_rollup") if x.startswith("Shared_Dirty:")))
"""
    assert int(python(script, steps_before_the_fork)) > 256 * 1024
