import pickle
import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl
from tests.support import MIB, assert_close, integers, normal, struct, temporaries

both_widths = pytest.mark.parametrize("bits", [8, 4])
LARGEST = np.finfo(np.float32).max


def bytes_of(quantized):
    (leaf,) = jax.tree.leaves(quantized)
    return np.asarray(leaf)


def read_as_documented(packed, bits, width):
    scale, offset = np.float64(packed[:, -8:].copy().view("<f4").T[..., None])
    codes = packed[:, :-8] if bits == 8 else np.c_[packed[:, :-8] % 16, packed[:, :-8] // 16]
    return np.float32(offset + scale * (codes[:, :width] - (2**bits - 1) / 2))


@both_widths
@pytest.mark.parametrize("row", [(), (2,), (7,), (3, 11)])
def test_every_number_is_within_half_a_step(bits, row):
    rng = np.random.default_rng(0)
    sizes, shifts = 10.0 ** rng.integers(-30, 30, (300, 1)), rng.choice([0, 0, 5, -1e4], (300, 1))
    flat = np.float32((rng.normal(size=(300, np.prod(row, dtype=int))) + shifts) * sizes)
    quantized = tfl.quantize_table(flat.reshape(300, *row), bits)
    assert quantized.shape == quantized.dequantize().shape == (300, *row)
    assert bytes_of(quantized).shape == (300, -(-flat.shape[1] * bits // 8) + 8)
    found = np.reshape(quantized.dequantize(), flat.shape)
    step = np.ptp(flat, 1, keepdims=True) / (2**bits - 1)
    assert (abs(found - flat) <= 0.501 * step + np.spacing(abs(flat))).all()
    assert_close(found, read_as_documented(bytes_of(quantized), bits, flat.shape[1]), 0, 0)


@both_widths
def test_constant_rows_are_exact_and_huge_ranges_stay_finite(bits):
    constant = np.float32([0, 0.1, -7, 1e-37, LARGEST, -LARGEST])[:, None].repeat(3, 1)
    assert_close(tfl.quantize_table(constant, bits).dequantize(), constant, 0, 0)
    ends = np.random.default_rng(0).uniform(-1, 1, (500, 1))
    huge = np.float32(np.r_[np.c_[ends, ends**0, ends], [[-1, 0.3, 1], [0, 0, 1]]] * LARGEST)
    for table in np.float64(huge), np.float64(-huge):
        error = abs(np.float64(tfl.quantize_table(table, bits).dequantize()) - table).max(1)
        assert (error <= np.ptp(table, 1) / (2**bits - 1) / 2 + 1e-4 * LARGEST).all()


@both_widths
def test_a_least_number_of_zero_stays_zero(bits):
    table = np.maximum(normal(0, 50, 9), 0)
    assert not np.asarray(tfl.quantize_table(table, bits).dequantize())[table == 0].any()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_tables_are_quantized_as_their_float32_values(dtype):
    table = normal(0, 20, 5).at[0, :2].set([6e4, -6e4]).astype(dtype)
    narrow, wide = map(tfl.quantize_table, (table, table.astype(jnp.float32)))
    np.testing.assert_array_equal(bytes_of(narrow), bytes_of(wide))
    assert tfl.embedding_lookup(narrow, 0).dtype == narrow.dequantize().dtype == jnp.float32


@both_widths
def test_a_row_keeps_its_bytes_wherever_it_is(bits):
    table = normal(0, 37, 19)
    whole, part = (tfl.quantize_table(x, bits) for x in (table, tfl.Variable(table[30:3:-1])))
    np.testing.assert_array_equal(bytes_of(whole)[30:3:-1], bytes_of(part))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e39])
def test_a_row_that_is_not_finite_raises_or_in_an_export_reads_as_nan(value, x64):
    table, jitted = np.ones((4, 3)), jax.jit(tfl.quantize_table)
    jitted(table)
    table[2, 1] = value
    with pytest.raises(ValueError, match="Row 2 of table holds NaN"):
        tfl.quantize_table(table)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="Row 2 of table holds NaN"):
        jax.block_until_ready(jitted(table))
    exported = jax.export.deserialize(jax.export.export(jitted)(table).serialize())
    expected = np.where(np.arange(4)[:, None] == 2, np.nan, table)
    assert_close(tfl.embedding_lookup(exported.call(table), np.arange(4)), expected)


def on_a_mesh(function, kind=AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("a",), (kind,))
    return lambda table: jax.jit(function)(tfl.distribute.shard_table(table, mesh))


@pytest.mark.parametrize(
    "wrap",
    [
        tfl.function,
        lambda f: jax.jit(tfl.row_sparse(f)),
        lambda f: lambda x: jax.vmap(f)(np.stack([np.ones_like(x), x])),
        lambda f: lambda x: jax.lax.map(f, x[None]),
        on_a_mesh,
        partial(on_a_mesh, kind=AxisType.Auto),
    ],
)
def test_a_row_that_is_not_finite_raises_however_it_is_traced(wrap):
    table, quantize = np.ones((4, 3), "f4"), wrap(tfl.quantize_table)
    assert (read_as_documented(bytes_of(quantize(table)).reshape(-1, 11), 8, 3) == 1).all()
    table[2, 1] = np.inf
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="Row 2 of table holds NaN"):
        jax.block_until_ready(quantize(table))


@pytest.mark.parametrize(
    ("table", "bits", "error", "message"),
    [
        (np.ones((2, 2)), 2, ValueError, "bits must be 8 or 4"),
        (np.ones((2, 2)), 8.0, ValueError, "bits must be 8 or 4"),
        (np.ones((2, 2), int), 8, TypeError, "must hold floats"),
        (np.ones((2, 2), complex), 8, TypeError, "must be real"),
        (np.ones((2, 0)), 8, ValueError, "not empty"),
        (1.0, 8, ValueError, r"must be \[rows, ...\]"),
        (tfl.QuantizedTable(None, 8, ()), 4, TypeError, "quantized already"),
    ],
)
def test_bad_arguments(table, bits, error, message):
    with pytest.raises(error, match=message):
        tfl.quantize_table(table, bits)


def reads(table, ids, weights):
    bag = partial(tfl.embedding_bag, table, padding_id=-1)
    return [
        tfl.embedding_lookup(table, ids, padding_id=-1),
        tfl.embedding_lookup(table, ids, padding_id=-1, max_norm=1.0),
        bag(ids),
        tfl.top_k(weights[:, :1].repeat(table.shape[1], 1), table, 2)
        if table.shape[2:] == ()
        else 0,
        bag(ids, weights, combiner="mean"),
        bag(ids, combiner="max"),
        bag(ids[:, 0], segment_ids=abs(ids[:, 1]) % 3, num_segments=4, combiner="sqrtn"),
    ]


@pytest.mark.parametrize(("bits", "row"), [(8, (2, 3)), (4, (5,))])
def test_lookups_and_bags_read_the_dequantized_table(bits, row):
    quantized = tfl.quantize_table(normal(0, 9, *row), bits)
    ids, weights = integers(1, 11, 8, 3) - 1, normal(2, 8, 3)
    assert {-1, 9} <= set(ids.ravel().tolist())  # padding, and a wrong id

    @jax.jit
    def with_others(table, ids):
        mapped = [jax.vmap(partial(tfl.embedding_bag, table))(ids, x) for x in (weights, None)]
        empty = tfl.embedding_bag(table, ids[:, :0]), tfl.embedding_lookup(table, ids[:0])
        return reads(table, ids, weights), mapped, empty

    assert_close(with_others(quantized, ids), with_others(quantized.dequantize(), ids))
    with pytest.raises(ValueError, match=r"outside \[0, 9\)"):
        tfl.embedding_lookup(quantized, 9)


def by_tape(loss):
    def gradient(x):
        with tfl.GradientTape() as tape:
            tape.watch(x)
            total = loss(x)
        return tape.gradient(total, x)

    return gradient


@pytest.mark.parametrize("grad", [jax.grad, tfl.grad, by_tape])
def test_the_table_has_no_gradient_but_weights_do(grad):
    table, ids, weights = normal(0, 9, 4), integers(1, 9, 2, 3), normal(2, 2, 3)
    quantized = tfl.quantize_table(table)

    def loss(table, weights=weights):
        return tfl.embedding_bag(table, ids, weights).sum()

    with pytest.raises(TypeError, match="uint8"):
        grad(loss)(quantized)
    for wrap in partial, jax.jit:
        with pytest.raises((TypeError, ValueError), match="quantize_table has no gradient"):
            grad(wrap(lambda x: loss(tfl.quantize_table(x)) + x.sum()))(table)
    for wrap in jax.jit, tfl.function:  # whose only results are bytes
        with pytest.raises(TypeError, match="quantize_table has no gradient"):
            grad(partial(lambda f, x: loss(f(x)) + x.sum(), wrap(tfl.quantize_table)))(table)
    frozen = grad(lambda x: loss(tfl.quantize_table(jax.lax.stop_gradient(x))) + x.sum())
    assert_close(frozen(table), np.ones((9, 4)))
    assert_close(grad(partial(loss, quantized))(weights), quantized.dequantize()[ids].sum(2))
    best = quantized.dequantize()[tfl.top_k(table, quantized, 1)[1][:, 0]]
    assert_close(grad(lambda queries: tfl.top_k(queries, quantized, 1)[0].sum())(table), best)


@both_widths
def test_neither_quantizing_nor_reading_holds_a_table_of_floats(bits):
    table, quantize = struct(2**20, 64), partial(tfl.quantize_table, bits=bits)
    assert temporaries(quantize, table) < 16 * MIB
    assert temporaries(quantize, table.update(dtype=jnp.bfloat16)) < 16 * MIB
    ids = struct(64, 3, dtype=jnp.int32)
    assert temporaries(reads, jax.eval_shape(quantize, table), ids, struct(64, 3)) < 64 * MIB


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_on_a_mesh(kind):
    mesh, table = jax.make_mesh((4,), ("a",), (kind,)), normal(0, 4000, 6)
    shard, quantize = partial(tfl.distribute.shard_table, mesh=mesh), tfl.quantize_table
    whole = quantize(table, 4)
    for split in shard(whole), shard(lambda: quantize(table, 4)), quantize(shard(table), 4):
        np.testing.assert_array_equal(bytes_of(split), bytes_of(whole))
        assert jax.tree.leaves(split)[0].addressable_shards[0].data.shape == (1000, 11)
    by_column = jax.device_put(table[:8, :4], NamedSharding(mesh, P(None, "a")))
    assert_close(quantize(by_column, 4).dequantize(), quantize(table[:8, :4], 4).dequantize())
    assert_close(split.dequantize(), whole.dequantize(), 0, 0)

    ids = integers(1, 4000, 8, 3).at[0, 0].set(-1).at[1, 1].set(4000)
    batch = ids, normal(2, 8, 3)
    expected = jax.jit(reads)(whole.dequantize(), *batch)
    for spec in P("a"), P():
        arguments = split, *jax.device_put(batch, NamedSharding(mesh, spec))
        program = jax.jit(reads).lower(*arguments).compile()
        assert_close(program(*arguments), expected)
        assert not re.search(r"\[4000,", program.as_text())


def test_an_export_takes_one_or_holds_one_for_any_batch_size():
    quantized, ids = tfl.quantize_table(normal(0, 9, 5), 4), integers(1, 9, 6, 2)

    def model(table, ids):
        return tfl.top_k(tfl.embedding_bag(table, ids), table, 2), tfl.embedding_lookup(table, ids)

    any_ids = struct(*jax.export.symbolic_shape("n, 2"), dtype=jnp.int32)
    for function, given in (model, [quantized]), (partial(model, quantized), []):
        saved = jax.export.export(jax.jit(function))(*given, any_ids).serialize()
        found = jax.export.deserialize(saved).call(*given, ids)
        assert_close(found, model(quantized.dequantize(), ids))


def test_a_checkpoint_restores_one_and_refuses_another_layout_of_as_many_bytes(tmp_path):
    def blank(width, bits):
        return jax.eval_shape(lambda: {"t": tfl.quantize_table(jnp.zeros((6, width)), bits)})

    quantized = tfl.quantize_table(normal(0, 6, 8), 4)
    tfl.save_checkpoint(tmp_path, 0, {"t": quantized})
    state = tfl.restore_checkpoint(tmp_path, blank(8, 4))
    assert_close(state["t"].dequantize(), quantized.dequantize(), 0, 0)
    for other in blank(4, 8), blank(7, 4):
        with pytest.raises(ValueError, match="t/int4x8"):
            tfl.restore_checkpoint(tmp_path, other)


def test_stored_tables_keep_their_meaning_and_their_names():
    stored = pickle.loads((Path(__file__).parents[1] / "stored/quantized_v1.pickle").read_bytes())
    tables = {
        "int8x3": [[0, 255, 17], [-100, 27.5, -99], [2.5] * 3],
        "int4x5": [[0, 15, 3, 9, 14], [-8, -0.5, -1, -7, -4.5], [2.5] * 5],
    }
    for quantized, bits, (name, table) in zip(stored, (8, 4), tables.items(), strict=True):
        assert quantized.dequantize().tolist() == table
        ((path, _),) = jax.tree.leaves_with_path(quantized)
        assert jax.tree_util.keystr(path, simple=True) == name
        np.testing.assert_array_equal(
            bytes_of(tfl.quantize_table(table, bits)), bytes_of(quantized)
        )
