"""Every compiled form gives what the plain form does. `make sanitize` runs this file too."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax

from tensorflow_lite_py import kernels
from tensorflow_lite_py.kernels import Term
from tensorflow_lite_py.kernels.backends.cpu import _loops
from tensorflow_lite_py.kernels.backends.cpu._instructions import TRANSLATIONS
from tensorflow_lite_py.kernels.fusion._slotwise import ELEMENTWISE
from tensorflow_lite_py.kernels.primitives import _merge, _queue, _rows

DTYPES = "float32", "bfloat16", "float16"
INT32 = np.iinfo(np.int32)


class Case:
    """Values are small multiples of a quarter, so that sums are exact in any order."""

    def __init__(self, height, slots, row, dtype, seed=0):
        self.height, self.slots, self.row, self.dtype, self.seed = height, slots, row, dtype, seed

    def __repr__(self):
        return f"Case({vars(self)})"

    def floats(self, count, row=None, dtype=None):
        values = self.rng().integers(-8, 9, (count, *(self.row if row is None else row))) / 4
        odd = self.rng().random(values.shape) < 0.01
        values[odd] = self.rng().choice([np.nan, np.inf, -np.inf, -0.0], odd.sum())
        return jnp.asarray(values, dtype or self.dtype)

    def ids(self, *shape, distinct=False):
        """Popular rows, the first and last, padding, and wrong ids of every size."""
        ids = (self.rng().zipf(1.3, shape) * 7919 - 7920) % self.height
        if distinct:
            _, firsts = np.unique(ids, return_index=True)
            ids = np.where(np.isin(np.arange(len(ids)), firsts), ids, self.height)
        odd = self.rng().random(shape) < 0.15
        choices = [self.height] * 4 + [-1, -self.height, self.height + 1, INT32.min, INT32.max]
        ids[odd] = self.rng().choice(choices, odd.sum())
        return jnp.asarray(ids, jnp.int32)

    def rng(self):
        self.seed += 1
        return np.random.default_rng(self.seed)


def cases(test):
    drawn = st.builds(
        Case,
        height=st.sampled_from([1, 2, 37, 3000]),
        slots=st.sampled_from([1, 2, 17, 65, 700]),
        row=st.sampled_from([(), (1,), (2,), (3,), (4,), (16,), (2, 20), (64,), (300,)]),
        dtype=st.sampled_from(DTYPES),
        seed=st.integers(0, 2**20),
    )
    test = example(Case(50, 0, (4,), "float32"))(test)
    test = example(Case(50, 9, (0,), "float32"))(test)
    test = example(Case(30_000, 3000, (40,), "bfloat16"))(test)  # enough for several threads
    test = example(Case(30_000, 9000, (2,), "float32"))(test)  # and narrow
    return settings(max_examples=6)(given(drawn)(test))


def assert_same(actual, expected, rtol=0):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (e.shape, e.dtype)
        with np.errstate(invalid="ignore"):  # signalling NaNs
            np.testing.assert_allclose(np.asarray(a, np.float64), np.asarray(e, np.float64), rtol)


def check(is_native, kernel, *arrays, **params):
    lowered = jax.jit(lambda *arrays: kernel(*arrays, **params)).lower(*arrays)
    assert ("tfl_launch" in lowered.as_text()) == (is_native and all(x.size for x in arrays))
    assert_same(lowered.compile()(*arrays), jax.jit(partial(kernel.plain, **params))(*arrays))


@cases
def test_lookups(every_form, case):
    table, ids = case.floats(case.height), case.ids(case.slots)
    check(every_form, _rows.take_rows_p, table, ids)
    check(every_form, kernels.look_up_p, table, ids[None], mode="fill")
    check(every_form, kernels.look_up_p, table, ids, mode="clip")


@cases
def test_bags(every_form, case):
    table, ids = case.floats(case.height), case.ids(case.slots, 1, 3)
    check(every_form, kernels.sum_bags_p, table, ids)
    check(every_form, kernels.sum_bags_p, table, ids, case.floats(case.slots, (1, 3), "float32"))


@cases
def test_grouping(every_form, case):
    if case.slots:
        for height in case.height, kernels.MAX_HEIGHT:
            check(every_form, _merge.group_ids_p, case.ids(case.slots), height=height)
    else:
        assert kernels.group_ids(case.ids(0), case.height).ids.shape == (0,)


@cases
def test_queues(native, case):
    if case.slots:
        homes, devices = case.ids(case.slots), min(case.height, 64)
        for capacity in 1, case.slots + 1:
            check(True, _queue.queue_p, homes, devices=devices, capacity=capacity)


def sum_arguments(case):
    weights = case.floats(3 * case.slots, (), "float32") if case.dtype == "float32" else None
    terms = [Term(case.floats(case.slots)), Term(case.floats(case.slots), weights, 3)]
    params = {"layout": ((1, False), (3, weights is not None)), "count": case.height}
    return [case.ids(4 * case.slots), *jax.tree.leaves(terms)], params


@cases
def test_sums(every_form, case):
    arrays, params = sum_arguments(case)
    check(every_form, _merge.sum_rows_p, *arrays, **params)


@cases
def test_tables_that_share_a_launch_keep_their_own_sums(as_accelerator, case):
    def merge(ids, rows, height):
        distinct, owners = kernels.group_ids(ids, height)
        return distinct, kernels.sum_rows(owners, [Term(rows)], len(ids))

    heights, rows = [case.height, 5, case.height + 1], [case.row, (2,), case.row]
    ids = [case.ids(case.slots + i) for i in range(3)]
    gradients = [case.floats(len(x), row) for x, row in zip(ids, rows, strict=True)]
    merge_all = kernels.fuse(lambda *x: list(map(merge, *x, heights)))
    with jax.disable_jit():
        expected = merge_all(ids, gradients)
    assert_same(jax.jit(merge_all)(ids, gradients), expected)


@pytest.mark.parametrize("stride", [0, 1, 2**16, 104_729])
def test_the_first_slot_owns_an_id_and_gets_its_sum(every_form, stride):
    """Three tables this tall do not fit one range of 32-bit keys."""
    ids = (np.random.default_rng(0).zipf(1.1, 20_000) % 3000 * stride).astype(np.int32)
    _, first, inverse, counts = np.unique(ids, True, True, True)

    def merge(ids):
        owners = kernels.group_ids(ids, kernels.MAX_HEIGHT).owners
        return owners, kernels.sum_rows(owners, [Term(jnp.ones(len(ids)))], len(ids))

    for owners, sums in jax.jit(kernels.fuse(lambda x: list(map(merge, x))))([ids] * 3):
        np.testing.assert_array_equal(owners, first[inverse])
        np.testing.assert_array_equal(sums, np.bincount(first, counts, len(ids)))


@cases
def test_writes(every_form, case):
    table, ids = case.floats(case.height), case.ids(case.slots, distinct=True)
    if case.slots:
        check(every_form, _rows.set_rows_p, table, ids, case.floats(case.slots))
        check(every_form, kernels.add_rows_p, table, ids, case.floats(case.slots, dtype="f4") / 3)
    else:
        assert_same(kernels.set_rows(table, ids, table[:0]), table)


def fused_and_plain(is_native, function, *arrays):
    """The function as one launch and nothing else of its size, and one plain op at a time."""
    traced = jax.jit(kernels.fuse(function)).trace(*arrays)
    if all(x.size for x in arrays):
        last = traced.jaxpr.eqns[-1]
        assert last.primitive is kernels.launch_p and len(last.params["jobs"]) == 1
        assert ("tfl_launch" in traced.lower().as_text()) == is_native
    with jax.disable_jit():
        expected = function(*arrays)
    return traced.lower().compile()(*arrays), expected


@cases
def test_a_whole_update(every_form, case):
    def update(table, state, ids, gradient, rate, by_column):
        ids, owners = kernels.group_ids(ids, case.height)
        sums = kernels.sum_rows(owners, [Term(gradient)], len(ids))
        norms = kernels.take_rows(state, ids) + abs(sums).sum(tuple(range(1, sums.ndim)))
        steps = jnp.where(kernels.per_row(norms > 1, sums), sums * rate, by_column)
        return (
            kernels.add_rows(table, ids, steps),
            kernels.set_rows(state, ids, norms),
            kernels.zero_padding(ids, steps.astype(case.dtype), case.height),
        )

    arrays = case.floats(case.height), case.floats(case.height, (), "float32")
    arrays += case.ids(case.slots), case.floats(case.slots), jnp.float32(0.5), case.floats(1)[0]
    assert_same(*fused_and_plain(every_form, update, *arrays))


@pytest.mark.parametrize("test", [test_bags, test_sums, test_a_whole_update])
@pytest.mark.parametrize("case", [Case(37, 65, (2, 5), "float32"), Case(3000, 700, (), "float32")])
def test_long_work_runs_in_loops(without_library, monkeypatch, test, case):
    monkeypatch.setattr(_loops, "_LONG", 1)
    test.hypothesis.inner_test(False, case)


@cases
def test_rounding_at_random_has_the_same_draws(every_form, case):
    def update(table, ids, x, rows, columns):
        results = (
            kernels.round_at_random_p(x, rows, columns, dtype=jnp.dtype(dtype))[0]
            for dtype in DTYPES[1:]
        )
        return [kernels.set_rows(table + i, ids, rows) for i, rows in enumerate(results)]

    def bits(*shape):
        return case.rng().integers(0, 2**32, shape, np.uint32)

    x = bits(case.slots, *case.row).view(np.float32)
    x = np.where(bits(*x.shape) % 2, x, case.rng().normal(0, 1e-3, x.shape).astype(np.float32))
    salts = bits(case.slots, *[1] * len(case.row)), bits(1, *case.row)
    arrays = case.floats(case.height, dtype="float32"), case.ids(case.slots, distinct=True), x
    assert_same(*fused_and_plain(every_form, update, *map(jnp.asarray, (*arrays, *salts))))


ARITHMETIC = {
    lax.add_p: lax.add,
    jax.extend.core.primitives.add_jaxvals_p: jax.interpreters.ad.add_jaxvals,
    lax.sub_p: lax.sub,
    lax.mul_p: lax.mul,
    lax.div_p: lax.div,
    lax.max_p: lax.max,
    lax.min_p: lax.min,
    lax.clamp_p: lambda x, y: lax.clamp(y, x, jnp.full_like(x, 2)),
    lax.neg_p: lambda x, y: -x,
    lax.abs_p: lambda x, y: abs(x),
    lax.sign_p: lambda x, y: 1 / lax.sign(x),  # shows the sign of a zero
    lax.sqrt_p: lambda x, y: lax.sqrt(x),
    lax.rsqrt_p: lambda x, y: lax.rsqrt(x),
    lax.square_p: lambda x, y: lax.square(x),
    lax.integer_pow_p: lambda x, y: jnp.where(y > 0, x**3, jnp.where(y < 0, x**-2, x**0)),
    lax.lt_p: lax.lt,
    lax.gt_p: lax.gt,
    lax.le_p: lax.le,
    lax.ge_p: lax.ge,
    lax.eq_p: lax.eq,
    lax.ne_p: lax.ne,
    lax.is_finite_p: lambda x, y: lax.is_finite(x),
    lax.and_p: lambda x, y: (x > 0) & (y > 0),
    lax.or_p: lambda x, y: (x > 0) | (y > 0),
    lax.not_p: lambda x, y: ~(x > y),
    lax.select_n_p: lambda x, y: jnp.where(x > 1, x, y),
}


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_instruction_at_the_edges(every_form, dtype):
    assert {*ARITHMETIC, kernels.round_at_random_p} == TRANSLATIONS.keys() == ELEMENTWISE
    edges = np.array([0.0, -0.0, 1, -1, 0.3, -2.7, 3, np.inf, -np.inf, np.nan])
    x, y = (jnp.asarray(grid, dtype) for grid in np.meshgrid(edges, edges))

    def every_op(x, y, ids):
        results = [op(x, y).astype(dtype) for op in ARITHMETIC.values()]
        return [kernels.set_rows(jnp.zeros_like(x), ids, rows) for rows in results]

    assert not _left_to_xla(every_op, x, y, jnp.arange(len(x)))
    fused, plain = fused_and_plain(every_form, every_op, x, y, jnp.arange(len(x)))
    assert_same(fused, plain, rtol=2 * float(jnp.finfo(dtype).eps))


def _left_to_xla(function, *arrays):
    equations = jax.make_jaxpr(kernels.fuse(function))(*arrays).eqns
    return {eqn.primitive for eqn in equations} & ARITHMETIC.keys()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_all_16_bits_are_read_and_rounded_as_numpy_does(every_form, dtype):
    narrow = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype)).reshape(-1, 16)
    with np.errstate(all="ignore"):
        wide = narrow.astype(np.float32)
        wide[abs(wide) < 2.0**-100] = 0  # XLA flushes subnormal float32
        ties = wide / 2 + np.roll(wide, 1) / 2
        wide = np.concatenate([wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        expected = wide.astype(dtype)
    ids = jnp.arange(len(wide))

    @jax.jit
    @kernels.fuse
    def round_and_widen(table, wide):
        table = kernels.set_rows(table, ids, wide)
        return table, kernels.sum_bags(table, ids[:, None], None)

    found = round_and_widen(np.zeros_like(expected), wide)
    assert_same(found, (expected, expected.astype(np.float32)))


def test_an_operand_that_is_also_written_is_read_as_it_was(every_form):
    table, ids = jnp.arange(4096.0 * 16).reshape(4096, 16), jnp.arange(4096)[::-1]

    @jax.jit(donate_argnums=0)
    @kernels.fuse
    def reverse(table):
        return kernels.set_rows(table, ids, table), kernels.add_rows(table, ids, table)

    expected = table[::-1], table + table[::-1]
    assert_same(reverse(table + 0), expected)
    assert_same(
        jax.jit(lambda t: kernels.set_rows(t, ids, t), donate_argnums=0)(table), expected[0]
    )


def test_rows_beyond_two_billion_elements(native):
    height, width = 2**25 + 8, 64
    ids = jnp.array([height - 1, 3, 2**25, height], jnp.int32)
    rows = jnp.arange(1, 5, dtype=jnp.float16)[:, None].repeat(width, 1)

    @jax.jit
    def write_and_read(ids, rows):
        table = kernels.set_rows(jnp.zeros((height, width), rows.dtype), ids, rows)
        table = kernels.add_rows(table, ids, rows)
        by_xla = _rows.gather(table, ids[:3])
        return by_xla, kernels.look_up(table, ids), kernels.sum_bags(table, ids, None)

    by_xla, found, bag = (x[..., -1].tolist() for x in write_and_read(ids, rows))
    assert (by_xla, found, bag) == ([2, 4, 6], [2, 4, 6, 0], 12)
