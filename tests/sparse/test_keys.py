"""Keys and their hashes are a stored format. The samples here must never change."""

import hashlib
import subprocess
import sys
from collections import deque

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import tensorflow_lite_py as tfl
from tests.support import assert_close, normal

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


def by_hashlib(item):
    if isinstance(item, int | None):
        return PADDING if item is None else item % 2**64
    text = item.encode() if isinstance(item, str) else item
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


def columns_of(values, kinds):
    """Every way to hold them, in the middle of a longer column."""
    longer = [*values[::-1][:11], *values, *values[:5]]
    middle = slice(min(11, len(values)), min(11, len(values)) + len(values))
    yield from (values, tuple(values), np.array(values, object), pd.Series(values, dtype=object))
    yield from (pd.array(longer)[middle], pd.Categorical(pd.array(longer))[middle])
    for kind in kinds:
        whole = pa.array(longer, kind)
        yield from (whole[middle], pd.Series(pd.arrays.ArrowExtensionArray(whole[middle])))
        yield pa.chunked_array([whole[:13], whole[:0], whole[13:]])[middle]
    for nulls in "mask", "encode":
        yield pa.array(longer, kinds[0]).dictionary_encode(nulls)[middle]


@pytest.mark.parametrize("seed", range(12))
def test_any_column_of_any_texts_has_the_keys_of_hashlib(seed):
    rng = np.random.default_rng(seed)
    letters = [*"ab é猫😀", "\0"][: [2, 6, 7][seed % 3]]
    lengths = rng.choice([0, 1, 7, 8, 30, 127, 128, 129, 256, 700], rng.choice([1, 9, 100]))
    texts = ["".join(letters[i] for i in rng.integers(0, len(letters), n)) for n in lengths]
    texts += [texts[0], None] * (seed % 2)
    kinds = pa.string(), pa.large_string(), pa.string_view(), pa.binary()
    for column in [*columns_of(texts, kinds), [x and x.encode() for x in texts]]:
        assert numbers(column) == list(map(by_hashlib, texts)), type(column)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64, np.uint64])
def test_any_column_of_integers_keeps_their_bits(dtype):
    limits = np.iinfo(dtype)
    ids = np.random.default_rng(0).integers(limits.min, limits.max, 40, dtype).tolist()
    for given in ids, [*ids, None], [None, ids[0]]:
        for column in columns_of(given, [pa.from_numpy_dtype(dtype)]):
            assert numbers(column) == list(map(by_hashlib, given)), type(column)


def test_it_needs_no_library_no_arrow_and_no_back_end(monkeypatch):
    program = """if True:
        import sys, jax, tensorflow_lite_py as tfl
        print(tfl.id_keys(["007", "", "007"]).tolist(), "pyarrow" in sys.modules)
        jax.config.update("jax_num_cpu_devices", 3)  # raises once a back end has started
    """
    monkeypatch.setenv("TFL_KERNELS", "plain")
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == f"{[[*divmod(by_hashlib(x), 2**32)] for x in ('007', '', '007')]} False\n"


BAGS = [["x"], ["a", None, "007"], [], None, ["a"], ["y"]]


@pytest.mark.parametrize(
    "column",
    [
        BAGS,
        pd.Series(BAGS),
        pa.array(BAGS),
        pa.array(BAGS).to_pandas(),
        pa.array(BAGS, pa.large_list_view(pa.string())),
        pa.chunked_array([BAGS[:2], BAGS[2:]]),
        pd.Series(pd.arrays.ArrowExtensionArray(pa.array(BAGS))),
        pa.array(BAGS, pa.list_(pa.dictionary(pa.int8(), pa.string()))),
        pa.ListArray.from_arrays(  # a null list may hide values
            [0, 1, 4, 4, 5, 6, 7],
            ["x", "a", None, "007", "hidden", "a", "y"],
            mask=pa.array([x is None for x in BAGS]),
        ),
    ],
)
def test_a_column_of_lists_becomes_keys_and_segments(column):
    keys, segments = tfl.jagged_keys(column[1:5], 6)
    assert keys.tolist() == tfl.id_keys(["a", None, "007", "a", None, None]).tolist()
    assert segments.tolist() == [0, 0, 0, 3, 4, 4] and segments.dtype == np.int32
    assert tfl.jagged_keys(column[:0], 1)[1].tolist() == [0]
    assert tfl.jagged_keys(column[2:4], 1)[0].tolist() == [[2**32 - 1] * 2]


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_jagged_keys_go_straight_to_a_bag(wrap):
    def bags(keys, segments):
        ids = tfl.hash_ids(keys, 10)
        return tfl.embedding_bag(table, ids, segment_ids=segments, num_segments=3, padding_id=-1)

    table, (a, b) = normal(0, 10, 2), tfl.hash_ids(tfl.id_keys([BIG, 7]), 10)
    expected = np.array([table[a] + table[b], [0, 0], table[b]])
    assert_close(wrap(bags)(*tfl.jagged_keys([[BIG, 7], [], np.array([7])], 5)), expected)


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ([[1, 2], [3]], "holds 3 ids, and capacity is 2"),
        (["ab"], "Split"),
        (pa.array(["ab"]), "Split"),
        (np.array([1, 2]), "id_keys"),
        ("ab", "a list of ids"),
        ([[[1], [2]]], "flat"),
        (pd.DataFrame({"a": [[1], [2]]}), "flat"),
        (pa.array([[1, None]]).to_pandas(), "Floats lose digits"),
    ],
)
def test_what_is_no_column_of_lists_is_refused(lists, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tfl.jagged_keys(lists, 2)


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
        pa.array([[BIG, 2**63 + 1], [None, 7]], pa.list_(pa.uint64(), 2)),
        np.ma.array(np.uint64([[BIG, 0], [2**63 + 1, 7]]), mask=[[0, 1], [0, 0]]).T,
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
        (pa.array([["a"], ["b", "c"]]), "jagged_keys"),
        (pa.array([1.5]), "Floats lose digits"),
        (pa.array([PADDING], pa.uint64()), "with str"),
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
