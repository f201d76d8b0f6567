"""The files of one step: Zarr arrays, laid out as Orbax reads them, and patches of changed rows.

An uncompressed chunk's file is just its bytes. They are moved directly, because Orbax would copy a
host array whole, and TensorStore each block. TensorStore reads parts of chunks, and old formats.
"""

import errno
import functools
import hashlib
import io
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import IO, Any, NamedTuple

import jax
import numpy as np

from ._boxes import Box, Shape, all_of, overlap, shape_of, within
from ._folders import names_in
from ._manifests import Saved

ARRAYS, PRINTS = "arrays", "prints"
_LARGE = 3 * 2**20  # bytes: a full chunk of a table, and no patch of one
_MOST_CACHED = 2**30  # bytes. A smaller array stays in the page cache once read, for other readers.


def tensorstore() -> ModuleType:
    try:
        import tensorstore
    except ImportError as error:
        raise ImportError("Checkpoints need Orbax: pip install orbax-checkpoint.") from error
    return tensorstore


def size_of(folder: Path) -> int:
    found = (x for x in os.walk(folder) if os.path.basename(x[0]) != "manifest")
    return sum(os.path.getsize(f"{path}/{name}") for path, _, names in found for name in names)


def flush(path: Path) -> None:
    """A power cut would lose what is only in the page cache."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # nothing here to flush
                raise
        finally:
            os.close(descriptor)


def write_block(path: Path, shape: Shape, chunk: Shape, block: Box, values: np.ndarray) -> None:
    """`block` is one run of a chunk. Unless it is the first, that must have been written."""
    path.mkdir(parents=True, exist_ok=True)
    if not any(x.start for x in block):
        dtype = values.dtype.str if values.dtype.isbuiltin != 2 else values.dtype.name
        facts = {"zarr_format": 2, "shape": shape, "chunks": chunk, "dtype": dtype, "order": "C"}
        facts |= dict.fromkeys(["compressor", "filters", "fill_value"])
        _write(path / ".zarray", json.dumps(facts).encode())
    name, start = place_of(block, chunk)
    size = values.itemsize
    _write(path / name, _bytes_of(values), start * size, math.prod(chunk) * size)


def place_of(block: Box, chunk: Shape) -> tuple[str, int]:
    """The file that a block starts in, and how many elements come before it there."""
    cells = [divmod(x.start, size) for x, size in zip(block, chunk, strict=True)]
    start = sum(at * math.prod(chunk[axis + 1 :]) for axis, (_, at) in enumerate(cells))
    return ".".join(str(cell) for cell, _ in cells) or "0", start


def _write(path: Path, data: Any, start: int = 0, size: int = 0) -> None:
    """Process 0's small files wait for the commit, which flushes them together."""
    with path.open("r+b" if start else "wb") as file:
        file.seek(start)
        file.write(data)
        file.flush()
        if len(data) < size:
            file.truncate(size)
        if len(data) > _LARGE or jax.process_index():
            flush(path)
        if len(data) > _LARGE:
            _uncache(file)


def _uncache(file: IO[bytes]) -> None:
    """Taking fresh pages for a whole state can be slower than the disk."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _bytes_of(values: np.ndarray) -> memoryview:
    return values.ravel().view(np.uint8).data


def list_for_orbax(folder: Path, keys: list[str]) -> None:
    leaf = {"value_metadata": {"value_type": "np.ndarray", "skip_deserialize": False}}
    tree = {str((x,)): {"key_metadata": [{"key": x, "key_type": 2}]} | leaf for x in keys}
    if tree:
        text = json.dumps({"tree_metadata": tree, "use_ocdbt": False, "use_zarr3": False})
        (folder / ARRAYS / "_METADATA").write_text(text)
        (folder / ARRAYS / "commit_success.txt").touch()


class StoredArray:
    """A value that was written whole, or its fingerprints."""

    def __init__(self, saved: Saved, plane: str) -> None:
        self._path, self._is_plain = saved.folder / plane / saved.key, saved.version > 2
        name = "uint32" if saved.dtype.startswith("key<") else saved.dtype
        self.dtype = np.dtype(name if plane == ARRAYS else np.uint64).newbyteorder("=")
        if self._is_plain:  # opening it takes as long as all else that a small array needs
            facts = json.loads((self._path / ".zarray").read_bytes())
            self.shape, self.chunk = tuple(facts["shape"]), tuple(facts["chunks"])
        else:
            self.shape = self.store.shape
            self.chunk = self.store.chunk_layout.read_chunk.shape or ()
        if 0 in self.chunk or (plane == ARRAYS and self.shape[: len(saved.shape)] != saved.shape):
            raise ValueError(f"{self._path} has the shape {self.shape}, in chunks of {self.chunk}")

    @functools.cached_property
    def store(self) -> Any:
        files: dict[str, Any] = {"driver": "file", "path": f"{self._path.parent}/"}
        if not self._is_plain and "manifest.ocdbt" in names_in(self._path.parent):
            files = {"driver": "ocdbt", "base": files}
        spec = {"driver": "zarr", "kvstore": files, "fill_missing_data_reads": False}
        return tensorstore().open(spec | {"path": self._path.name}, dtype=self.dtype.name).result()

    def read(self, block: Box, out: np.ndarray) -> None:
        if self._is_plain and shape_of(block) == self.chunk and out.flags.c_contiguous:
            with (self._path / place_of(block, self.chunk)[0]).open("rb") as file:
                if file.readinto(_bytes_of(out)) != out.nbytes:
                    raise ValueError(f"{file.name} is cut short")
                if math.prod(self.shape) * self.dtype.itemsize > _MOST_CACHED:
                    _uncache(file)
        else:
            source = self.store[within(all_of(self.shape), block)]
            tensorstore().array(out, copy=False, write=True).write(source).result()


class ChangedRows(NamedTuple):
    rows: tuple[Any, ...]
    columns: tuple[Any, ...]
    values: np.ndarray


def apply(patches: Iterable[ChangedRows], array: np.ndarray) -> None:
    for rows, columns, values in patches:
        array[*rows, *columns] = values


def write_patch(
    folder: Path, box: Box, rows: Sequence[Any], planes: dict[str, Any]
) -> dict[str, Any]:
    """Takes some rows of `box`, in order, and returns what the manifest says of them."""
    tight = tuple(range(x.min(), x.max() + 1) for x in rows)
    rows = [x - part.start for x, part in zip(rows, tight, strict=True)]
    gaps = np.diff(np.ravel_multi_index(rows, shape_of(tight)), prepend=0)
    np.save(head := io.BytesIO(), gaps.astype(np.min_scalar_type(gaps.max())))
    parts = [x[part.start : part.stop] for x, part in zip(box, tight, strict=False)]
    listed: dict[str, Any] = {"box": [[x.start, x.stop] for x in (*parts, *box[len(rows) :])]}
    (folder / "patches").mkdir(exist_ok=True)
    for plane, values in planes.items():
        data = head.getvalue() + _bytes_of(values)
        listed[plane] = f"{jax.process_index()}-{hashlib.sha256(data).hexdigest()}"
        _write(folder / "patches" / listed[plane], data)
    return listed


def patch_bytes(saved: Saved, name: str) -> bytes:
    data = (path := saved.folder / "patches" / name).read_bytes()
    if not name.endswith(hashlib.sha256(data).hexdigest()):
        raise ValueError(f"{path} does not match the checksum in its name")
    return data


def patches(steps: Iterable[Saved], plane: str, box: Box, dtype: np.dtype) -> Iterator[ChangedRows]:
    """What those steps changed within `box`, in order, for an array that holds just that."""
    for saved in steps:
        for listed in saved.changes["patches"]:
            part, axes = tuple(range(*x) for x in listed["box"][: len(box)]), saved.changes["axes"]
            if not all(common := overlap(part, box)):
                continue
            file = io.BytesIO(data := patch_bytes(saved, listed[plane]))
            rows = np.unravel_index(np.load(file).cumsum(dtype=np.int64), shape_of(part[:axes]))
            values = np.frombuffer(data, dtype, offset=file.tell())
            values = values.reshape(-1, *shape_of(part[axes:]))
            rows = tuple(x + (part[i].start - box[i].start) for i, x in enumerate(rows))
            if common != part:
                inside = np.all([(x >= 0) & (x < len(box[i])) for i, x in enumerate(rows)], 0)
                rows = tuple(x[inside] for x in rows)
                values = values[inside, *within(part[axes:], common[axes:])]
            if len(values):
                yield ChangedRows(rows, within(box[axes:], common[axes:])[:-1], values)
