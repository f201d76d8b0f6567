"""Reads raw ids as 64-bit numbers, a whole column at a time. It needs no pandas and no Arrow."""

import itertools
import reprlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import kernels

PADDING = np.uint64(2**64 - 1)
_SCALARS = str, bytes, int, float, type(None), np.floating
_MAX_AXES = 32  # a list that holds itself would have no end of them
_RAGGED = "ids is ragged. Pad its rows to one length with None, or use tfl.jagged_keys."


def numbers_of(ids: Any) -> np.ndarray:
    """uint64, in the shape of `ids`."""
    if (arrow := _as_arrow(ids)) is not None:
        return _of_arrow(arrow)
    if _kind(ids) in "iu":
        return _of_integers(ids)
    is_extension = not isinstance(getattr(ids, "dtype", None), np.dtype)
    column: Any = getattr(ids, "array", ids) if is_extension else None  # a pandas Series has one
    if type(column).__name__ == "IntegerArray":  # its public methods would make three copies
        return _of_integers(column._data, column._mask)
    if type(column).__name__ == "Categorical":
        return _decoded(column.categories, column.codes, column.codes < 0)
    if 0 in getattr(ids, "shape", ()) and not isinstance(ids, memoryview):
        return np.empty(ids.shape, np.uint64)
    if columns := _columns(ids):
        return np.stack(list(map(numbers_of, columns)), 1)
    return _of_nested(_plain(ids))


def unnested(lists: Any) -> tuple[np.ndarray, Any]:
    """The length of each list, and all their ids end to end. A missing list is empty."""
    if (column := _as_arrow(lists)) is not None and _is_arrow_list(column.type):
        import pyarrow as pa
        import pyarrow.compute as pc

        if type(column) in (pa.ListArray, pa.LargeListArray) and not column.null_count:
            ends = column.offsets.to_numpy()  # several times quicker for a small batch
            return ends[1:] - ends[:-1], column.values[ends[0] : ends[-1]]
        return np.asarray(pc.list_value_length(column).fill_null(0)), pc.list_flatten(column)
    if not isinstance(rows := _plain(lists), list | tuple):
        raise TypeError(
            f"lists must hold a list of ids for each example, got {reprlib.repr(rows)}."
        )
    if not set(map(type, rows)) <= {list, tuple}:
        rows = list(map(_as_list, rows))
    return _lengths(rows), list(itertools.chain.from_iterable(rows))


def _as_list(row: Any) -> Sequence[Any]:
    if isinstance(row := _plain(row), list | tuple):
        return row
    if _is_gap(type(row)) or row != row:
        return ()
    raise TypeError(
        f"lists must hold a list of ids for each example, got {reprlib.repr(row)} for one. Split "
        "a text into its ids first, or use tfl.id_keys for a column of single ids."
    )


def _kind(ids: Any) -> str:
    """That of its NumPy dtype, or of objects."""
    if not isinstance(dtype := getattr(ids, "dtype", None), np.dtype):
        return "O"
    if dtype.kind not in "iufOSUT":
        raise TypeError(f"ids must hold strings or integers, got {dtype}.")
    return dtype.kind


def _columns(table: Any) -> list[Any]:
    """Tables are read by columns, which may have no dtype in common but float."""
    if hasattr(type(table), "itercolumns"):
        return list(table.itercolumns())
    return [column for _, column in table.items()] if hasattr(type(table), "itertuples") else []


def _of_integers(values: Any, gaps: np.ndarray | None = None) -> np.ndarray:
    if isinstance(values, np.ma.MaskedArray):
        values, gaps = values.data, np.ma.getmaskarray(values)
    values = np.asarray(values)
    if values.dtype.kind == "u":
        _check_range(int(values.max(initial=0, where=True if gaps is None else ~gaps)))
    numbers = values.view(np.uint64) if values.dtype == np.int64 else values.astype(np.uint64)
    return _padded(numbers, gaps)


def _padded(numbers: np.ndarray, gaps: np.ndarray | None) -> np.ndarray:
    if gaps is None:
        return numbers
    ones = np.asarray(-gaps.view(np.int8)).astype(np.uint64)  # all 64 bits, for a gap
    return np.bitwise_or(ones, numbers, out=ones)


def _decoded(dictionary: Any, codes: np.ndarray, gaps: np.ndarray | None) -> np.ndarray:
    """A slice of a column keeps the whole column's dictionary, which may dwarf it."""
    if not len(dictionary):
        return np.full(len(codes), PADDING)
    if len(dictionary) <= len(codes):
        return _padded(numbers_of(dictionary).take(codes, mode="clip"), gaps)
    return _padded(numbers_of(dictionary.take(codes if gaps is None else codes * ~gaps)), gaps)


def _as_arrow(ids: Any) -> Any:
    """The Arrow column that it is, or that pandas keeps for it."""
    arrow = sys.modules.get("pyarrow")
    if arrow and isinstance(ids, arrow.Array | arrow.ChunkedArray):
        return ids
    is_wrapped = arrow and getattr(getattr(ids, "dtype", None), "storage", None) == "pyarrow"
    return getattr(ids, "array", ids).__arrow_array__() if is_wrapped else None


def _is_arrow_list(kind: Any) -> bool:
    return hasattr(kind, "value_field")


def _of_arrow(column: Any) -> np.ndarray:
    import pyarrow as pa

    kind, count = column.type, len(column)
    if not count:
        return np.empty(0, np.uint64)
    if _is_arrow_list(kind) and not column.null_count:
        return _stacked(*unnested(column))
    if isinstance(column, pa.ChunkedArray):
        return np.concatenate([_of_arrow(chunk) for chunk in column.chunks if len(chunk)])
    if pa.types.is_integer(kind):
        return _of_integers(_arrow_values(column, kind.to_pandas_dtype(), count), _gaps(column))
    if pa.types.is_dictionary(kind):
        codes = _arrow_values(column.indices, kind.index_type.to_pandas_dtype(), count)
        return _decoded(column.dictionary, codes, _gaps(column.indices))
    if kind in (pa.string_view(), pa.binary_view()) or pa.types.is_fixed_size_binary(kind):
        column = column.cast(kind := pa.large_binary())
    is_large = kind in (pa.large_string(), pa.large_binary())
    if not (is_large or kind in (pa.string(), pa.binary())):
        return _of_nested(column.to_pylist())
    offsets = _arrow_values(column, np.int64 if is_large else np.int32, count + 1)
    return _padded(
        kernels.hash_texts(memoryview(column.buffers()[2] or b""), offsets), _gaps(column)
    )


def _arrow_values(array: Any, dtype: type, count: int) -> np.ndarray:
    return np.frombuffer(array.buffers()[1], dtype, array.offset + count)[array.offset :]


def _gaps(array: Any) -> np.ndarray | None:
    if not array.null_count:
        return None
    start, skipped = divmod(array.offset, 8)
    is_valid = np.frombuffer(array.buffers()[0], np.uint8, offset=start)
    return np.unpackbits(is_valid, count=skipped + len(array), bitorder="little")[skipped:] == 0


def _stacked(lengths: np.ndarray, ids: Any, depth: int = 0) -> np.ndarray:
    if lengths.min() != lengths.max():
        raise ValueError(_RAGGED)
    numbers = _of_nested(ids, depth) if isinstance(ids, list) else numbers_of(ids)
    return numbers.reshape(len(lengths), lengths[0], *numbers.shape[1:])


def _lengths(items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(map(len, items), np.int64, len(items))


def _of_nested(items: Any, depth: int = 0) -> np.ndarray:
    """Python's own values. NumPy would lose masks and wide integers."""
    if not isinstance(items, list | tuple):
        return _of_nested([items]).reshape(())
    try:
        return _of_texts(items)
    except TypeError:
        kinds = set(map(type, items))
    if not all(issubclass(x, (*_SCALARS, list, tuple)) or _is_gap(x) for x in kinds):
        kinds = set(map(type, items := list(map(_plain, items))))
    if any(nested := [issubclass(kind, list | tuple) for kind in kinds]):
        if not all(nested) or depth > _MAX_AXES:
            raise ValueError(_RAGGED)
        return _stacked(*unnested(items), depth + 1)
    if len(kinds) == 1:
        return _of_one_kind(items, *kinds)
    numbers, objects = np.empty(len(items), np.uint64), np.fromiter(items, object, len(items))
    labels = np.fromiter(map(id, map(type, items)), np.uintp, len(items))
    for kind in kinds:
        chosen = labels == id(kind)
        numbers[chosen] = _of_one_kind(objects[chosen].tolist(), kind)
    return numbers


def _of_one_kind(items: Sequence[Any], kind: type) -> np.ndarray:
    if issubclass(kind, str):
        return _of_texts(items)
    if issubclass(kind, bytes):
        return _hashed(b"".join(items), _lengths(items))
    if issubclass(kind, int) and kind is not bool:
        try:
            return _of_integers(np.array(items, np.int64))
        except OverflowError:
            _check_range(min(items), max(items))
            return (np.array(items, object) % 2**64).astype(np.uint64)
    is_float = issubclass(kind, float | np.floating)
    if _is_gap(kind) or (is_float and np.isnan(items).all()):
        return np.full(len(items), PADDING)
    wrong = next(x for x in items if not is_float or x == x)
    remedy = "Floats lose digits: read the column as text, or as pandas' Int64."
    raise TypeError(
        f"ids must hold strings or integers, got {reprlib.repr(wrong)}. "
        + (remedy if is_float else "Convert it with str.")
    )


def _of_texts(texts: Sequence[str]) -> np.ndarray:
    """Raises a `TypeError` for anything else."""
    data = "\0".join(texts).encode()
    ends = np.flatnonzero(np.frombuffer(data, np.uint8) == 0)
    if len(ends) != len(texts) - 1:  # a text holds a NUL of its own
        return _of_one_kind(list(map(str.encode, texts)), bytes)
    return _hashed(data.replace(b"\0", b""), np.diff(ends, prepend=-1, append=len(data)) - 1)


def _hashed(data: bytes, lengths: np.ndarray) -> np.ndarray:
    return kernels.hash_texts(data, np.concatenate([[0], lengths.cumsum()]))


def _is_gap(kind: type) -> bool:
    return kind.__name__ in ("NoneType", "NAType")


def _plain(item: Any) -> Any:
    """A list in place of any container, and Python's own value in place of any scalar."""
    if isinstance(item, (*_SCALARS, list, tuple)):
        return item
    is_view_of_bytes = isinstance(item, memoryview) and item.format in "Bbc" and item.ndim == 1
    if is_view_of_bytes or isinstance(item, bytearray) or hasattr(type(item), "to_pybytes"):
        return bytes(item)
    if columns := _columns(item):
        return list(zip(*map(_plain, columns), strict=True))
    _kind(item)
    for method in "tolist", "as_py":
        if hasattr(type(item), method):
            return _plain(getattr(item, method)())
    if hasattr(type(item), "to_pylist"):
        return item.to_pylist()
    if hasattr(item, "__array__"):
        return _plain(np.asarray(item))
    return list(item) if isinstance(item, Sequence) else item


def _check_range(*numbers: int) -> None:
    for number in numbers:
        if not -(2**63) <= number < 2**64 - 1:
            raise ValueError(
                f"ids holds {number}, outside [-2**63, 2**64 - 1). Convert all the ids with str."
            )
