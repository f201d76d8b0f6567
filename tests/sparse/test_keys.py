"""Keys and their hashes are a stored format. The samples here must never change."""

from collections import deque

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import tensorflow_lite_py as tfl

BIG, PADDING = 2**62 + 1, 2**64 - 1


def numbers(ids):
    keys = tfl.id_keys(ids)
    assert keys.dtype == np.uint32
    return (keys[..., 0].astype(np.uint64) << np.uint64(32) | keys[..., 1]).tolist()


def test_text_has_the_key_that_b2sum_gives():
    """From `printf TEXT | b2sum -l 64`."""
    assert numbers(["007", "7", "", "é猫", b"7"]) == [
        0x492A8021FCEC81BD,
        0xE75017CACE788F82,
        0xE4A6A0577479B2B4,
        0xE0F4263415D8EBBC,
        0xE75017CACE788F82,
    ]


def test_an_integer_is_its_own_key():
    given = [0, 7, 2**40 + 5, 2**64 - 2, -(2**63), -1]
    assert numbers(given) == [0, 7, 2**40 + 5, 2**64 - 2, 2**63, PADDING]
    for dtype in np.int8, np.int32, np.int64:
        assert numbers(np.array([[7], [-2]], dtype)) == [[7], [2**64 - 2]]
    assert numbers(jnp.array([7])) == [7] and tfl.id_keys(7).tolist() == [0, 7]
    assert tfl.id_keys([]).shape == (0, 2) and tfl.id_keys(np.empty((0, 3), str)).shape == (0, 3, 2)


@pytest.mark.parametrize(
    "column",
    [
        lambda x: np.array(x, object),
        lambda x: np.ma.array([x[0], x[0]], mask=[False, True]),
        pd.array,
        lambda x: pd.Series(pd.array(x)),
        lambda x: pd.Series(pd.array(x)).astype("category"),
        lambda x: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(x))),
        pa.array,
        lambda x: pa.chunked_array([x]),
    ],
)
def test_a_gap_in_a_column_is_padding_and_costs_the_others_no_digit(column):
    assert numbers(column([BIG, None])) == [BIG, PADDING]
    assert numbers(column(["007", None])) == [*numbers(["007"]), PADDING]


@pytest.mark.parametrize(
    "rows",
    [
        pd.DataFrame({"a": pd.array([BIG, None], "Int64"), "dtype": np.uint64([2**63 + 1, 7])}),
        pd.DataFrame({"a": pd.Categorical([BIG, None]), "b": np.uint64([2**63 + 1, 7])}),
        pa.table({"a": [BIG, None], "b": np.uint64([2**63 + 1, 7])}),
        [np.ma.array(np.uint64([BIG, 2**63 + 1])), np.ma.array([5, 7], mask=[True, False])],
        [memoryview(np.uint64([BIG, 2**63 + 1])), pa.array([None, 7])],
        [(np.array(BIG), np.uint64(2**63 + 1)), deque([np.ma.masked, pa.scalar(7)])],
    ],
)
def test_tables_and_nested_containers_keep_their_digits_and_gaps(rows):
    assert numbers(rows) == [[BIG, 2**63 + 1], [PADDING, 7]]


@pytest.mark.parametrize("kind", [bytearray, memoryview, pa.py_buffer, pa.scalar, np.bytes_])
def test_bytes_of_any_kind_are_one_id(kind):
    ids, expected = [kind(b"007"), kind(b"")], numbers(["007", ""])
    assert numbers(ids) == [numbers(x) for x in ids] == expected
    assert numbers(pd.Series(ids, dtype=object)) == expected


def test_text_beside_numbers_leaves_them_numbers():
    assert numbers([7, "7", float("nan")]) == [7, *numbers(np.array(["7"])), PADDING]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (np.array([1.0]), "Floats lose digits"),
        (pd.Series([1, None]), "Int64"),
        ([True], "strings or integers"),
        (np.array([1], "datetime64[ns]"), "strings or integers"),
        ([np.array([1], "datetime64[ns]")], "strings or integers"),
        (pd.DataFrame({"a": [1], "b": [2.0]}), "Floats lose digits"),
        ([np.ones((2, 1), int), np.ones((2, 2), int)], "ragged"),
        ([2**64], "with str"),
        (np.array([PADDING], np.uint64), "with str"),
        ([["a"], ["b", "c"]], "ragged"),
    ],
)
def test_what_cannot_be_a_key_is_refused(ids, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tfl.id_keys(ids)


def test_misuse_is_explained():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(tfl.id_keys)(3)
    for raw in ["a"], np.array([[1, 2]]):
        with pytest.raises(TypeError, match="id_keys"):
            tfl.hash_ids(raw, 10)
    for rows, seed in (0, 0), (2**31, 0), (1, -1):
        with pytest.raises(ValueError, match="must be from"):
            tfl.hash_ids(tfl.id_keys([1]), rows, seed=seed)


def documented_hash(key, rows, seed):
    """As docs/raw-ids.md gives it."""
    high, low = divmod(key, 2**32)
    for turn in 1, 2, 3, 4:
        x = (low + seed * 0x2C1B3C6D + turn * 0x9E3779B1) % 2**32
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        high, low = low, high ^ x ^ x >> 16
    return (low if low < 2**32 // rows * rows else high) % rows


@pytest.mark.parametrize(("rows", "seed"), [(1024, 0), (3 * 2**29, 2**32 - 1)])
def test_hashes_are_as_documented(rows, seed):
    ids = [*range(20), 2**40 + 5, 2**64 - 2]
    expected = [documented_hash(key, rows, seed) for key in ids]
    assert tfl.hash_ids(tfl.id_keys([*ids, None]), rows, seed=seed).tolist() == [*expected, -1]


@pytest.mark.parametrize("stride", [1, 2**32, 2**32 + 1])
def test_regular_ids_spread_evenly_and_seeds_are_independent(stride):
    keys = tfl.id_keys(np.arange(2**16) * stride)
    first, second = (np.asarray(tfl.hash_ids(keys, 32, seed=seed)) for seed in (0, 1))
    assert 0.8 < np.bincount(first * 32 + second, minlength=1024).var() / 64 < 1.2  # as Poisson's
