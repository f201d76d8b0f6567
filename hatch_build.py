"""Builds the C++ row kernels into the wheel. Without a compiler, the wheel is pure Python."""

import runpy
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags


class RowKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        kernels = runpy.run_path(
            str(Path(self.root, "tensorflow_lite_py/kernels/backends/cpu/_build.py"))
        )
        try:
            libraries = kernels["build"]()
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The row kernels will run as plain JAX, not C++: {error}")
            return
        if version == "editable":  # it loads the library from where it was built
            return
        for library in libraries:
            build_data["force_include"][str(library)] = library.relative_to(self.root).as_posix()
        build_data["pure_python"] = False
        # Loaded by ctypes, so one wheel serves every Python.
        build_data["tag"] = f"py3-none-{platform_tag()}"


def platform_tag() -> str:
    """The closest that pip accepts here. Only an audit of the library could promise manylinux."""
    return next(tag for tag in platform_tags() if not tag.startswith(("manylinux", "musllinux")))
