"""A bound on any step's speed: a C loop that only reads and writes the step's rows."""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Contender
from benchmarks.work import Work


def c_loop(work: Work) -> Contender:
    with tempfile.TemporaryDirectory() as folder:
        flags = "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", "-o", f"{folder}/limit.so"
        source = Path(__file__).with_suffix(".c")
        subprocess.run([os.environ.get("CC", "cc"), source, *flags], check=True)
        touch = ctypes.CDLL(flags[-1]).touch
    touch.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64]
    arrays = [[_aligned(table.rows * table.width) for _ in range(2)] for table in work.tables]

    def run(ids: list[np.ndarray]) -> None:
        for spec, (table, sums), own in zip(work.tables, arrays, ids, strict=True):
            touch(table.ctypes.data, sums.ctypes.data, spec.width, own.ctypes.data, own.size)

    return Contender(run, lambda call: (work.ids(call),))


def _aligned(size: int) -> np.ndarray:
    """On a cache line, as XLA's arrays are. NumPy asks for huge pages by itself."""
    array = np.ones(size + 16, np.float32)
    return array[-array.ctypes.data % 64 // 4 :][:size]
