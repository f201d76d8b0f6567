"""A whole back end: it writes rows one at a time, and leaves all else to the plain forms."""

from jax import lax

from tensorflow_lite_py.kernels.backends.base import Backend
from tensorflow_lite_py.kernels.fusion._launch import one_by_one
from tensorflow_lite_py.kernels.fusion._program import RowProgram

PROGRAMS = []


class RowByRow(Backend):
    @classmethod
    def describe(cls):
        return "row by row"

    def launch(self, *arrays, jobs):
        PROGRAMS.extend(x for x in map(RowProgram.of, jobs) if x and x.written)
        return one_by_one(*arrays, jobs=jobs)

    def add_rows(self, table, ids, rows):
        def add(i, table):
            return table.at[ids[i]].add(rows[i], mode="drop")

        return [lax.fori_loop(0, len(ids), add, table)]
