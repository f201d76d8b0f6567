"""Quantized bags and `top_k` in every form, against NumPy. `make sanitize` runs this file too."""

import jax
import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tensorflow_lite_py as tfl
from tensorflow_lite_py import kernels
from tests.kernels.test_forms import Case, assert_same
from tests.kernels.test_library import python
from tests.ops.test_top_k import by_sorting

WIDTHS = st.sampled_from([1, 2, 7, 16, 33, 62, 130])


def run(is_native, function, *arrays):
    lowered = jax.jit(function).lower(*arrays)
    assert ("tfl_launch" in lowered.as_text()) == is_native
    return lowered.compile()(*arrays)


def exact_table(rng, height, width, bits):
    """Bytes of any codes, and the numbers that they stand for: few bits, so that sums are exact."""
    codes = rng.integers(0, 2**bits, (height, width + width % 2))
    lines = np.float32(np.c_[rng.choice([0, 0.5, 1], height), rng.integers(-3, 4, height)])
    lines[rng.random(height) < 0.01, 1] = np.nan
    halves = np.hsplit(codes, 2)
    packed = codes[:, :width] if bits == 8 else halves[0] + 16 * halves[1]
    numbers = lines[:, 1:] + lines[:, :1] * (codes[:, :width] - (2**bits - 1) / 2)
    return np.c_[np.uint8(packed), lines.view(np.uint8)], np.float32(numbers)


@settings(max_examples=8)
@given(st.sampled_from([1, 37]), WIDTHS, st.sampled_from([4, 8]), st.sampled_from([1, 3, 50]))
@example(3000, 71, 4, 200)  # enough for several threads
def test_quantized_bags(every_form, height, width, bits, size):
    case = Case(height, 0, (), "float32", width)
    (packed, table), ids = exact_table(case.rng(), height, width, bits), case.ids(4, 5, size)
    ids = ids.at[1:].set(ids[1:].view("u4") % (height + 1))  # or every long bag would be NaN
    rows = np.r_[table, [[0] * width, [np.nan] * width]][np.minimum(ids.view("u4"), height + 1)]

    def bags(*arrays):
        return kernels.sum_quantized_bags_p(*arrays, bits=bits, width=width)

    for weights in np.float32(1), np.float32(case.rng().integers(-4, 5, ids.shape) / 2):
        expected = np.float32((rows * weights[..., None]).sum(2))
        assert_same(run(every_form, bags, packed, ids, weights), expected)


@settings(max_examples=5)
@given(
    count=st.sampled_from([1, 2, 17, 70]),
    height=st.sampled_from([1, 7, 1500]),
    width=WIDTHS,
    k=st.sampled_from([1, 5, 1500]),
    kind=st.sampled_from(["float32", "bfloat16", "float16", 4, 8]),
    masks=st.sampled_from([0, 1, 2]),
)
@example(count=530, height=900, width=3, k=2, kind="float32", masks=2)  # blocks and parts
@example(count=4, height=3000, width=5, k=3, kind="float32", masks=1)  # one vector of queries
@example(count=1, height=9000, width=17, k=9, kind=4, masks=1)
@example(count=9, height=2000, width=40, k=3, kind=8, masks=0)
def test_top_k(every_form, count, height, width, k, kind, masks):
    case = Case(height, 0, (width,), kind, count + width)
    k, rng = min(k, height), case.rng()
    if isinstance(kind, str):
        table = floats = case.floats(height)
    else:
        packed, floats = exact_table(rng, height, width, kind)
        table = tfl.QuantizedTable(packed, kind, (width,))
    queries = case.floats(count, dtype="float32").at[1::4].set(0)
    exclude = np.c_[case.ids(count, 3), by_sorting(queries, floats, k)[1][:, ::2]]
    allowed = rng.random((count, height)[-masks:]) < 0.3 if masks else None

    def search(queries, table, exclude, allowed):
        return tfl.top_k(queries, table, k, exclude=exclude, allowed=allowed)

    scores, ids = by_sorting(queries, floats, k, exclude, allowed if masks else True)
    found = run(every_form, search, queries, table, exclude, allowed)
    assert_same(found, (np.float32(scores), np.int32(ids)))


def test_any_number_of_threads_gives_the_same_bits(native):
    script = """
import zlib, jax, numpy as np, tensorflow_lite_py as tfl
table = np.random.default_rng(0).standard_normal((20_000, 24), np.float32)

@jax.jit
def serve(table):
    quantized = tfl.quantize_table(table)
    bags = tfl.embedding_bag(quantized, np.arange(20_000).reshape(-1, 20))
    return bags, *tfl.top_k(bags, table, 9), *tfl.top_k(bags[0], quantized, 9)

print([zlib.crc32(np.asarray(x)) for x in serve(table)])
"""
    assert python(script, NPROC="1") == python(script, NPROC="7")
