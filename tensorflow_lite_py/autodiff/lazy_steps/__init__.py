"""`row_sparse(step, lazy=True)`: the pass, on a step whose optimizer it has to find by itself."""

from ._lazy_interpreter import LazyInterpreter
