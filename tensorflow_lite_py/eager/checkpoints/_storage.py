"""The files of one step: Zarr arrays, laid out as Orbax reads them, and patches of changed rows.

Orbax's own writer copies host arrays whole, so TensorStore, which lies under it, gets the blocks.
"""

import errno
import hashlib
import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np

from ._boxes import Box, Shape, all_of, overlap, shape_of, within
from ._folders import names_in
from ._manifests import Saved

ARRAYS, PRINTS = "arrays", "prints"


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


def new_array(path: Path, shape: Shape, dtype: Any, chunk: Shape) -> Any:
    """Compression would gain little on floats, and take several times as long."""
    files = _files(path, is_large=path.parent.name == ARRAYS and shape != chunk)
    spec = {"driver": "zarr", "kvstore": files, "store_data_equal_to_fill_value": True}
    spec["metadata"] = {"shape": shape, "chunks": chunk, "compressor": None}
    mode = {"open": True, "assume_metadata": True} if jax.process_index() else {"create": True}
    return tensorstore().open(spec, dtype=np.dtype(dtype).name, **mode).result()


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
        files: dict[str, Any] = _files(self._path)
        if not self._is_plain and "manifest.ocdbt" in names_in(self._path.parent):
            files = {"driver": "ocdbt", "base": _files(self._path.parent), "path": saved.key}
        spec = {"driver": "zarr", "kvstore": files, "fill_missing_data_reads": False}
        if plane == ARRAYS and not saved.dtype.startswith("key<"):
            spec["dtype"] = np.dtype(saved.dtype).name
        self._store = store = tensorstore().open(spec).result()
        self.shape, self.dtype = store.shape, store.dtype.numpy_dtype
        self.chunk = store.chunk_layout.read_chunk.shape or ()
        if plane == ARRAYS and self.shape[: len(saved.shape)] != saved.shape:
            raise ValueError(f"{self._path} has the shape {self.shape}")

    def read(self, block: Box, out: np.ndarray) -> None:
        if self._is_plain and shape_of(block) == self.chunk and out.flags.c_contiguous:
            # The file is these very bytes, and TensorStore would copy them twice.
            name = ".".join(str(x.start // len(x)) for x in block) or "0"
            with (self._path / name).open("rb") as file:
                if file.readinto(out.reshape(-1).view(np.uint8).data) != out.nbytes:
                    raise ValueError(f"{file.name} is cut short")
        else:
            source = self._store[within(all_of(self.shape), block)]
            tensorstore().array(out, copy=False, write=True).write(source).result()


class ChangedRows(NamedTuple):
    """New values for some rows: `array[(*rows, *columns)] = values`."""

    rows: tuple[Any, ...]
    columns: tuple[Any, ...]
    values: np.ndarray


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
        data = head.getvalue(), values.reshape(-1).view(np.uint8).data
        (checksum := hashlib.sha256(data[0])).update(data[1])
        listed[plane] = f"{jax.process_index()}-{checksum.hexdigest()}"
        with (folder / "patches" / listed[plane]).open("wb") as file:
            file.writelines(data)
        if jax.process_index():
            flush(folder / "patches" / listed[plane])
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


def _files(folder: Path, is_large: bool = False) -> dict[str, Any]:
    """Process 0's small files wait for the commit, which flushes them together."""
    at_once = is_large or jax.process_index() > 0
    return {"driver": "file", "path": f"{folder}/", "file_io_sync": at_once}
