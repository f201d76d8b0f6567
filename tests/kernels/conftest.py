import ctypes

import jax
import pytest

from tensorflow_lite_py.kernels import _library, _lowering
from tensorflow_lite_py.kernels._build import LIBRARY


def use(monkeypatch, library):
    """Takes effect on each function that is jitted from here on."""
    monkeypatch.setattr(_lowering, "load_library", lambda: library)


@pytest.fixture(scope="session")
def fastest_library():
    library = _library.load_library()
    if library.target is None or jax.default_backend() != "cpu":
        pytest.skip("needs the native kernels")
    return library


@pytest.fixture(scope="session")
def portable_library(fastest_library):
    """What a processor without vector extensions runs."""
    handler = jax.ffi.pycapsule(ctypes.CDLL(str(LIBRARY)).tfl_launch_portable)
    jax.ffi.register_ffi_target("tfl_launch_portable", handler, platform="cpu")
    return _library.Library("tfl_launch_portable", "native C++ (portable)")


@pytest.fixture
def native(fastest_library):
    pass


@pytest.fixture
def without_library(monkeypatch):
    use(monkeypatch, _library.Library(None, "plain JAX, because a test says so"))


@pytest.fixture(params=["fastest", "portable", "xla"])
def every_form(request, monkeypatch):
    """Whether the form is a native one."""
    if request.param == "xla":
        request.getfixturevalue("without_library")
    else:
        use(monkeypatch, request.getfixturevalue(f"{request.param}_library"))
    return request.param != "xla"
