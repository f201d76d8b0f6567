"""The device's side: those arrays of a cache that have a row for each slot."""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import kernels
from .._arrays import Arrays, PyTree
from ..optimizers._rounding import with_numbered_rows
from ._records import Rows

Init = Callable[[int, jax.Array], PyTree]

_BLOCK_BYTES = 2**18  # of new rows. Their count is fixed, so that a row's bits follow from its key.


class CacheLayout:
    """What `init` makes: which of its leaves are tables, and a new key's rows."""

    def __init__(self, init: Init, height: int) -> None:
        def make(height: int, seed: jax.Array, *words: jax.Array) -> PyTree:
            key = jax.random.wrap_key_data(seed, impl="threefry2x32")  # others vary under `vmap`
            key = reduce(jax.random.fold_in, words, key)
            numbers = jnp.full(height, jax.random.key_data(key)[0])
            return with_numbered_rows(init(height, key), numbers)

        def draw(seed: jax.Array, key: jax.Array) -> list[jax.Array]:
            return [x[0] for x in self._among(jax.tree.leaves(make(1, seed, *key)))]

        self.make, self._draw = jax.jit(partial(make, height)), jax.jit(jax.vmap(draw, (None, 0)))
        trees = [jax.eval_shape(partial(make, n), words_of(0)) for n in (1, 2, height)]
        one, two, self._types = (_types(jax.tree.leaves(x)) for x in trees)
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(trees[0])]
        # By name, so that the order of a tree's fields is no part of a checkpoint.
        self._chosen = [i for i in np.argsort(paths).tolist() if one[i] != two[i]]
        self.row = [np.zeros(shape[1:], dtype) for shape, dtype in self._among(one)]
        tall = [((height, *x.shape), x.dtype) for x in self.row if x.size]
        if not tall or tall != self._among(self._types):
            raise ValueError(
                "init(height, key) must make at least one table, and height may set only the first "
                f"axis of each. At a height of {height}, its arrays are {self._types}."
            )
        self.height, self.row_bytes = height, sum(x.nbytes for x in self.row)
        self.shapes = [shape for shape, _ in tall]

    def check_draws(self, cache: PyTree) -> None:
        """Keys that all start alike might never come apart."""
        _, drawn = next(self.new_rows(0, np.arange(2**18, dtype=np.uint64)))
        for table, rows in zip(self.tables_of(cache), map(np.asarray, drawn), strict=True):
            if (rows == rows[0]).all() and ((first := np.asarray(table[:3])) != first[0]).any():
                raise ValueError(
                    "init makes rows that differ, but init(1, key) is the same for every key. Draw "
                    "each row from key, and set chosen rows with RowStore.write."
                )

    def tables_of(self, cache: PyTree) -> list[jax.Array]:
        _check_on_host(leaves := jax.tree.leaves(cache))
        if _types(leaves) != self._types:
            raise ValueError(
                f"cache must be like the tree from init(), whose arrays are {self._types}, but has "
                f"{_types(leaves)}. Pass all of it, as the last step returned it."
            )
        return self._among(leaves)

    def renewed(self, cache: PyTree, is_own: Callable[[Arrays], bool]) -> list[jax.Array]:
        """New tables in place of the cache's, since the device may have no room for both."""
        old = [x for x in self._among(jax.tree.leaves(cache)) if isinstance(x, jax.Array)]
        shardings = [x.sharding if x.committed else None for x in old]
        for table in old if is_own(old) else ():  # another store's has rows that are nowhere else
            table.delete()
        return jax.device_put(self.tables_of(self.make(words_of(0))), shardings or None)

    def rows_in(self, tree: PyTree, shape: tuple[int, ...]) -> Rows:
        """The tables of a tree that has a row for each element of `shape`, as flat lists."""
        leaves, expected = jax.tree.leaves(tree), [shape + x.shape for x in self.row]
        if len(leaves) != len(self._types) or list(map(np.shape, self._among(leaves))) != expected:
            raise ValueError(f"rows must be a tree like read's, with tables of shapes {expected}.")
        pairs = zip(self._among(leaves), self.row, strict=True)
        return [_cast(np.asarray(x), y.dtype).reshape(-1, *y.shape) for x, y in pairs]

    def with_tables(self, tree: PyTree, tables: Any, other: Callable = lambda x: x) -> PyTree:
        leaves, new = jax.tree.leaves(tree), dict(zip(self._chosen, tables, strict=True))
        leaves = [new[i] if i in new else other(x) for i, x in enumerate(leaves)]
        return jax.tree.unflatten(jax.tree.structure(tree), leaves)

    def new_rows(self, seed: int, keys: np.ndarray) -> Iterator[tuple[slice, Arrays]]:
        """Blocks of one height, the last of which may reach beyond `keys`."""
        size = max(_BLOCK_BYTES // self.row_bytes // 16, 1) * 16
        for part in parts(len(keys), size):
            words = _padded(keys[part], size, 0).view(np.uint32).reshape(-1, 2)
            yield part, self._draw(words_of(seed), words)

    def _among(self, leaves: list[Any]) -> list[Any]:
        return [leaves[i] for i in self._chosen]


def words_of(seed: int) -> np.ndarray:
    return np.array(divmod(seed, 2**32), np.uint32)


def parts(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def transfer_size(count: int) -> int:
    """One of few, so that little is compiled."""
    return max(1 << (count - 1).bit_length(), 256)


def take(tables: Arrays, slots: np.ndarray) -> list[np.ndarray]:
    ids = _padded(slots.astype(np.int32), transfer_size(len(slots)), 0)
    _check_on_host(rows := _take(tables, ids))
    return [np.asarray(x)[: len(slots)] for x in rows]


def put(tables: Arrays, slots: np.ndarray, rows: Rows | Arrays) -> list[jax.Array]:
    """Donates the tables. Rows beyond those of `slots` are ignored."""
    return _put(tables, _padded(slots.astype(np.int32), len(rows[0]), len(tables[0])), rows)


@jax.jit
@kernels.fuse
def _take(tables: Arrays, ids: jax.Array) -> list[jax.Array]:
    return [kernels.take_rows(x, ids) for x in tables]


@jax.jit(donate_argnums=0)
@kernels.fuse
def _put(tables: Arrays, ids: jax.Array, rows: Arrays) -> list[jax.Array]:
    return [kernels.set_rows(x, ids, jnp.asarray(y)) for x, y in zip(tables, rows, strict=True)]


def _cast(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    cast = rows.astype(dtype, copy=False)
    if dtype.kind in "biu" and (cast != rows).any():
        raise ValueError(f"rows holds {rows[cast != rows][0]}, which its table of {dtype} cannot.")
    return cast


def _check_on_host(arrays: list[Any]) -> None:
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        raise TypeError("A RowStore works on the host. Call it between steps, outside jit.")


def _padded(values: np.ndarray, size: int, fill: int) -> np.ndarray:
    return np.concatenate([values, np.full(size - len(values), fill, values.dtype)])


def _types(leaves: list[Any]) -> list[tuple[Any, Any]]:
    return [(getattr(x, "shape", None), getattr(x, "dtype", None)) for x in leaves]
