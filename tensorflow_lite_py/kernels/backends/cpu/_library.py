"""Loads the C++ library, or finds out why the plain forms have to serve."""

import ctypes
import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax

from ._build import library_path, source_digest

_REINSTALL = "Install a C++17 compiler, then reinstall this package"


class Library(NamedTuple):
    target: str | None  # the name under which XLA calls it
    description: str


@functools.cache
def load_library() -> Library:
    if isinstance(opened := open_library(), str):
        return _plain(opened)
    try:
        return register(Path(opened._name).stem)
    except jax.errors.JaxRuntimeError as error:
        return _plain(f"this JAX refuses the C++ library ({error}). {_REINSTALL}")


@functools.cache
def open_library() -> ctypes.CDLL | str:
    """The best build for this processor, or why there is none."""
    if os.environ.get("TFL_KERNELS") == "plain":
        return "TFL_KERNELS=plain is set"
    if choice := os.environ.get("TFL_KERNELS"):
        raise ValueError(f"TFL_KERNELS must be 'plain' or unset, got {choice!r}.")
    if not library_path("portable").exists():
        return f"the C++ library was not built. {_REINSTALL}"
    try:
        best = _text(_open("portable").tfl_best_instructions)
        return _open(best if library_path(best).exists() else "portable")
    except OSError as error:
        return f"the C++ library does not load ({error}). {_REINSTALL}"


def register(instructions: str) -> Library:
    # With the digest in its name, a cached program never meets a library that reads it differently.
    target = f"tfl_launch_{instructions}_{source_digest()}"
    jax.devices("cpu")  # until XLA's CPU client exists, a refusal would be put off
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(_open(instructions).tfl_launch), "cpu")
    return Library(target, f"native C++ ({instructions}), within each device")


def _open(instructions: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(library_path(instructions)))
    if _text(library.tfl_source_digest) != source_digest():
        raise OSError("it was built from other sources")
    return library


def _text(function: Any) -> str:
    function.restype = ctypes.c_char_p
    return function().decode()


def _plain(reason: str) -> Library:
    return Library(None, f"plain JAX, because {reason}")
