import functools
import gc
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share one GPU
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_default_matmul_precision", "highest")

# CI compiles with XLA's older emitters, which are quicker. A program that a test compiles by hand,
# to look at its buffers or its kernels, has to be the one that users get.
if "xla_cpu_use_fusion_emitters=false" in os.environ.get("XLA_FLAGS", ""):
    jax.stages.Lowered.compile = functools.partialmethod(
        jax.stages.Lowered.compile, compiler_options={"xla_cpu_use_fusion_emitters": True}
    )

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The examples take longest, so they start first and the other workers share out the rest."""
    items.sort(key=lambda item: item.path.parent.name != "examples")


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would walk all that was imported."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def as_accelerator(monkeypatch):
    """The CPU runs what a GPU or a TPU would."""
    from tensorflow_lite_py.kernels.backends import BACKENDS

    jax.clear_caches()
    monkeypatch.delitem(BACKENDS, "cpu")
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def compile_quickly(request):
    """LLVM's optimiser takes most of the suite's time, and changes no buffer or fusion.

    It stays on for tests marked `rounding`, and in the examples' own processes.
    """
    tests_rounding = request.node.get_closest_marker("rounding")
    on_cpu = jax.default_backend() == "cpu"
    jax.config.update("jax_disable_most_optimizations", on_cpu and not tests_rounding)
