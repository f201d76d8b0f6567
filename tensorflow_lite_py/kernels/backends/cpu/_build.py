"""Compiles the C++ library. The installer runs this file, so it imports nothing of the package.

By hand, with any further compiler flags: `python path/to/_build.py -Werror`.
"""

import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

SOURCES = Path(__file__).parent / "native"

# The library is built once for each of these, and picks one at run time.
INSTRUCTIONS: dict[str, tuple[str, ...]] = {"portable": ()}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTIONS["avx2"] = "-mavx2", "-mf16c"
    INSTRUCTIONS["avx512"] = (
        "-mavx512bw",
        "-mavx512dq",
        "-mavx512vl",
        "-mf16c",
        "-mprefer-vector-width=512",
    )

_FLAGS = (
    *("-std=c++17", "-O3", "-shared", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"),
    "-ffp-contract=off",  # every processor rounds alike
    *("-fno-math-errno", "-fno-trapping-math"),  # or roots and comparisons are not vectorised
)


def library_path(instructions: str) -> Path:
    return SOURCES / f"{instructions}.so"


def source_digest() -> str:
    files = sorted(path for path in SOURCES.iterdir() if path.suffix in (".cc", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


def build(*flags: str) -> list[Path]:
    """Raises an `OSError` if there is no compiler, and a `CalledProcessError` if it fails."""
    jaxlib = find_spec("jaxlib")
    if jaxlib is None or jaxlib.origin is None:
        raise FileNotFoundError("jaxlib, which holds XLA's headers, is not installed.")
    command = [
        *shlex.split(os.environ.get("CXX", "c++")),
        *_FLAGS,
        *flags,
        f'-DTFL_SOURCE_DIGEST="{source_digest()}"',
        *("-isystem", str(Path(jaxlib.origin).parent / "include")),
        str(SOURCES / "library.cc"),
    ]

    def compile_for(instructions: str) -> Path:
        # Built aside and then moved, because a running program may have the old file mapped.
        with tempfile.TemporaryDirectory(dir=SOURCES) as scratch:
            built = Path(scratch, "library.so")
            subprocess.run([*command, *INSTRUCTIONS[instructions], "-o", built], check=True)
            return built.replace(library_path(instructions))

    with ThreadPoolExecutor() as pool:
        return list(pool.map(compile_for, INSTRUCTIONS))


if __name__ == "__main__":
    build(*sys.argv[1:])
