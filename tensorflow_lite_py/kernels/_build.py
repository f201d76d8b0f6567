"""Compiles the C++ library. The installer runs this file, so it imports nothing of the package.

By hand, with any further compiler flags: `python tensorflow_lite_py/kernels/_build.py -Werror`.
"""

import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

SOURCES = Path(__file__).parent / "cpu"
LIBRARY = SOURCES / "library.so"

_FLAGS = (
    *("-std=c++17", "-O3", "-shared", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"),
    "-ffp-contract=off",  # every processor rounds alike
    *("-fno-math-errno", "-fno-trapping-math"),  # or roots and comparisons are not vectorised
)


def source_digest() -> str:
    files = sorted(path for path in SOURCES.iterdir() if path.suffix in (".cc", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


def build(*flags: str) -> None:
    """Raises an `OSError` if there is no compiler, and a `CalledProcessError` if it fails."""
    jaxlib = find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        raise FileNotFoundError("jaxlib, which holds XLA's headers, is not installed.")
    # Built aside and then moved, because a running program may have the old file mapped.
    with tempfile.TemporaryDirectory(dir=SOURCES) as scratch:
        built = Path(scratch, LIBRARY.name)
        command = [
            *shlex.split(os.environ.get("CXX", "c++")),
            *_FLAGS,
            *flags,
            f'-DTFL_SOURCE_DIGEST="{source_digest()}"',
            *("-isystem", str(Path(jaxlib.origin).parent / "include")),
            *(str(SOURCES / "library.cc"), "-o", str(built)),
        ]
        subprocess.run(command, check=True)
        built.replace(LIBRARY)


if __name__ == "__main__":
    build(*sys.argv[1:])
