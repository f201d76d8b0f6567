import functools

import jax
import pytest

from tensorflow_lite_py.kernels.backends import BACKENDS
from tensorflow_lite_py.kernels.backends.cpu import _library, backend
from tensorflow_lite_py.kernels.backends.cpu._build import INSTRUCTIONS


def use(monkeypatch, library):
    """Takes effect on each function that is jitted from here on."""
    monkeypatch.setattr(backend, "load_library", lambda: library)


@pytest.fixture
def native():
    library = _library.load_library()
    if library.target is None or jax.default_backend() != "cpu":
        pytest.skip("needs the native kernels")
    return library


@pytest.fixture
def without_library(monkeypatch):
    use(monkeypatch, _library.Library(None, "plain JAX, because a test says so"))


@pytest.fixture
def as_accelerator(monkeypatch):
    """The CPU runs what a GPU or a TPU would."""
    monkeypatch.delitem(BACKENDS, "cpu")


@pytest.fixture(params=[*INSTRUCTIONS, "without_library", "as_accelerator"])
def every_form(request, monkeypatch):
    """Each build of the library that this processor can run, and none. Whether there is one."""
    if request.param not in INSTRUCTIONS:
        request.getfixturevalue(request.param)
        return False
    best = request.getfixturevalue("native").target
    if not any(name in best for name in [*INSTRUCTIONS][request.param_index :]):
        pytest.skip(f"this processor lacks {request.param}")
    use(monkeypatch, _registered(request.param))
    return True


@pytest.fixture(params=["native", "without_library"])
def either_form(request):
    """Whether it is the native one."""
    request.getfixturevalue(request.param)
    return request.param == "native"


@functools.cache
def _registered(instructions):
    return _library.register(instructions)
