"""Loads the C++ library, or finds out why the plain forms have to serve."""

import ctypes
import functools
import os
from typing import NamedTuple

import jax

from tensorflow_lite_py.kernels._build import LIBRARY, source_digest

_REINSTALL = "Install a C++17 compiler, then reinstall this package"


class Library(NamedTuple):
    target: str | None  # the name under which XLA calls it
    description: str


@functools.cache
def load_library() -> Library:
    if os.environ.get("TFL_KERNELS") == "plain":
        return _plain("TFL_KERNELS=plain is set")
    if choice := os.environ.get("TFL_KERNELS"):
        raise ValueError(f"TFL_KERNELS must be 'plain' or unset, got {choice!r}.")
    if not LIBRARY.exists():
        return _plain(f"the C++ library was not built. {_REINSTALL}")
    try:
        library = ctypes.CDLL(str(LIBRARY))
    except OSError as error:
        return _plain(f"the C++ library does not load ({error}). {_REINSTALL}")
    library.tfl_source_digest.restype = ctypes.c_char_p
    if (digest := library.tfl_source_digest().decode()) != source_digest():
        return _plain(f"the C++ library was built from other sources. {_REINSTALL}")
    instructions = "avx2" if library.tfl_has_avx2() else "portable"
    # With the digest in its name, a cached program never meets a library that reads it differently.
    target = f"tfl_launch_{digest}"
    handler = jax.ffi.pycapsule(getattr(library, f"tfl_launch_{instructions}"))
    try:
        jax.devices("cpu")  # until XLA's CPU client exists, a refusal would be put off
        jax.ffi.register_ffi_target(target, handler, platform="cpu")
    except RuntimeError as error:
        return _plain(f"this JAX refuses the C++ library ({error}). {_REINSTALL}")
    return Library(target, f"native C++ ({instructions}), for what runs on one device")


def _plain(reason: str) -> Library:
    return Library(None, f"plain JAX, because {reason}")
