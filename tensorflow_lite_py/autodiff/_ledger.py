"""What the pass saw and did, kept for `explain`."""

from typing import NamedTuple

from tensorflow_lite_py.autodiff._forms import Site, Value


class Related(NamedTuple):
    """`result` was computed from `source`, and has as many rows."""

    result: Value
    source: Value


class Lookup(NamedTuple):
    table: Value
    slots: int


class Touched(NamedTuple):
    """A row-sparse value with this many slots was made."""

    value: Value
    slots: int


class DenseWork(NamedTuple):
    value: Value
    site: Site


class TooSmall(NamedTuple):
    value: Value
    slots: int


class Written(NamedTuple):
    """Rows were written into `table`, which is in place only if it was donated."""

    table: Value


class ReachedLazy(NamedTuple):
    """`optimizers.lazy` was given this gradient as a dense array."""

    gradient: Value


Entry = Related | Lookup | Touched | DenseWork | TooSmall | Written | ReachedLazy
