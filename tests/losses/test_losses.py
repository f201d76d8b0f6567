"""The losses agree with NumPy, and keep their tables' gradients sparse on every route."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tensorflow_lite_py as tfl
from tensorflow_lite_py.losses import in_batch_softmax_loss, nce_loss, sampled_softmax_loss
from tests.support import MIB, assert_close, is_sparse, normal, struct, temporaries

ROWS, WIDTH = 40, 3
WEIGHTS, BIASES, INPUTS = normal(0, ROWS, WIDTH), normal(1, ROWS), normal(2, 4, WIDTH)
LABELS, SAMPLED = np.array([[7, 1], [2, 9], [7, 7], [39, 0]]), np.array([7, 30, 9, 7, 5])
PADDED = np.array([[7, 1], [-1, 9], [-1, -1], [39, -1]])
EXPECTED = np.linspace(0.05, 2, ROWS, dtype=np.float32)
KEY = jax.random.key(0)


def values_for(labels):
    return SAMPLED, np.where(labels < 0, 0, EXPECTED[labels]), EXPECTED[SAMPLED]


def by_numpy(loss, weights, biases, labels, inputs, remove_hits):
    weights, biases, inputs = (np.asarray(x, np.float64) for x in (weights, biases, inputs))
    results = []
    for own, vector in zip(labels.reshape(len(inputs), -1), inputs, strict=True):
        if not (own := own[own >= 0]).size:
            results.append(0)
            continue
        logits = weights @ vector + biases - np.log(EXPECTED)
        true, others = logits[own], logits[[i for i in SAMPLED if not (remove_hits and i in own)]]
        both = np.append(true, others)
        total = np.logaddexp(0, both).sum() if loss is nce_loss else np.logaddexp.reduce(both)
        results.append(total - true.mean())
    return np.array(results)


@pytest.mark.parametrize("loss", [sampled_softmax_loss, nce_loss])
@pytest.mark.parametrize(
    ("labels", "remove_hits"),
    [(LABELS, True), (LABELS[:, 0], False), (PADDED, True), (PADDED[:, 0], False)],
)
def test_values_are_numpy_s(loss, labels, remove_hits):
    for inputs in INPUTS, 300 * INPUTS:  # whose exponentials overflow
        arguments = WEIGHTS, BIASES, labels, inputs
        actual = loss(*arguments, values_for(labels), remove_accidental_hits=remove_hits)
        assert_close(actual, by_numpy(loss, *arguments, remove_hits), 1e-5, 1e-4)


def test_a_sample_of_every_class_gives_the_full_softmax():
    labels, everything = LABELS[:, 0], (np.arange(ROWS), np.ones(4), np.ones(ROWS))

    @jax.jit
    def both(*params):
        def ours(weights, inputs):
            return sampled_softmax_loss(weights, None, labels, inputs, everything).sum()

        def full(weights, inputs):
            return optax.softmax_cross_entropy_with_integer_labels(inputs @ weights.T, labels).sum()

        return tfl.value_and_grad(ours, (0, 1))(*params), jax.value_and_grad(full, (0, 1))(*params)

    assert_close(*both(WEIGHTS, INPUTS), atol=1e-5)


def test_nce_has_the_logistic_slope_and_curvature():
    def loss(x):
        return nce_loss(np.float32([[0], [1]]), None, 0, x[None], ([1], 1, [1]))

    x = np.float32([-200, -3, 0, 3, 200])
    p = 1 / (1 + np.exp(-np.float64(x)))
    assert_close(jax.jit(jax.vmap(jax.value_and_grad(jax.grad(loss))))(x), (p, p * (1 - p)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_floats_are_summed_in_float32(dtype):
    # Each dot product is past float16's range.
    weights, inputs = (250 + 2 * WEIGHTS).astype(dtype), jnp.full((4, WIDTH), 128, dtype)
    arguments = weights, BIASES.astype(dtype), LABELS, inputs
    actual = jax.jit(sampled_softmax_loss)(*arguments, values_for(LABELS))
    assert actual.dtype == dtype
    assert_close(actual, by_numpy(sampled_softmax_loss, *arguments, True), 1e-2)


def test_batch_axes_and_vmap_agree_and_a_traced_fault_spoils_its_own_example():
    labels, inputs = np.array([[7, -2], [ROWS, 39]]), INPUTS.reshape(2, 2, WIDTH)

    @jax.jit
    def both(labels, counts):
        def loss(labels, inputs, counts):
            return nce_loss(WEIGHTS, BIASES, labels, inputs, (SAMPLED, counts, EXPECTED[SAMPLED]))

        return loss(labels, inputs, counts), jax.vmap(loss)(labels, inputs, counts)

    first = by_numpy(nce_loss, WEIGHTS, BIASES, LABELS[:, 0], INPUTS, False)[0]
    expected = np.array([[first, np.nan], [np.nan, np.nan]])
    assert_close(both(labels, np.array([[EXPECTED[7], 1], [1, 0]])), (expected, expected))


def test_in_batch_values_are_numpy_s():
    ids, chances = np.array([3, 8, 3, 1, 8, 2]), np.array([5, 1, 5, 2**40, 1, 3])
    logits = np.asarray(INPUTS, np.float64) @ np.asarray(WEIGHTS[:6], np.float64).T
    plain = np.logaddexp.reduce(logits, 1) - logits.diagonal()
    assert_close(in_batch_softmax_loss(INPUTS, WEIGHTS[:6]), plain)

    logits -= np.log(chances)
    logits[0, 2] = logits[1, 4] = logits[2, 0] = -np.inf
    options = {"candidate_ids": ids, "candidate_probabilities": chances}
    actual = in_batch_softmax_loss(INPUTS, WEIGHTS[:6], **options)
    assert_close(actual, np.logaddexp.reduce(logits, 1) - logits.diagonal())


@pytest.mark.parametrize("loss", [sampled_softmax_loss, nce_loss])
@pytest.mark.parametrize("several", [False, True])
def test_a_masked_example_adds_nothing_to_any_gradient(loss, several):
    """After the first example: padding, an id with no count, a wrong id, and a wrong input."""
    sampler = tfl.sampling.Unigram(np.arange(ROWS))

    def first(weights, biases, inputs, labels):
        losses = loss(weights, biases, labels, inputs, sampler(KEY, labels, 5))
        return losses[:2].sum(), losses

    labels, inputs = np.array([7, -1, 0, ROWS, 7]), normal(3, 5, WIDTH).at[1::3].set(np.nan)
    padded = np.stack([np.full(5, -1), labels], 1) if several else labels
    slopes = jax.jit(jax.grad(first, (0, 1, 2), has_aux=True))
    actual, losses = slopes(WEIGHTS, BIASES, inputs, padded)
    (*of_tables, of_input), alone = slopes(WEIGHTS, BIASES, inputs[:1], labels[:1])
    assert all(np.isfinite(x).all() for x in actual)
    assert_close(actual, (*of_tables, np.pad(of_input, [(0, 4), (0, 0)])))
    assert_close(losses, np.array([alone[0], 0, np.nan, np.nan, np.nan]))


@pytest.mark.parametrize("form", ["a batch", "vmap", "vmap with a sample each"])
def test_a_lazy_step_moves_no_row_for_padding(form):
    def loss(table, labels):
        def one(labels, sampled):
            values = sampled, jnp.ones(labels.shape), jnp.ones(2)
            return nce_loss(table, None, labels, jnp.ones((*labels.shape, WIDTH)), values)

        if form == "vmap with a sample each":
            return jax.vmap(one)(labels, jnp.array([[5, 6], [8, 9]])).sum()
        return (jax.vmap(one, (0, None)) if form == "vmap" else one)(
            labels, jnp.array([5, 6])
        ).sum()

    @jax.jit
    @partial(tfl.row_sparse, lazy=True)
    def step(table, state, labels):
        updates, state = tx.update(jax.grad(loss)(table, labels), state, table)
        return table + updates, state

    table, tx = jnp.ones((1000, WIDTH)), optax.adamw(0.1, weight_decay=0.1)
    for labels, moved in ([3, -1], [3, 5, 6]), ([-1, -1], []):
        new, _ = step(table, tx.init(table), np.array(labels))
        assert np.flatnonzero((new != 1).any(1)).tolist() == moved


def test_a_sample_that_vmap_shares_is_read_once():
    def loss(weights, labels):
        def one(label):
            return nce_loss(weights, None, label, INPUTS[0], (SAMPLED, 1.0, EXPECTED[SAMPLED]))

        return jax.vmap(one)(labels).sum()

    assert len(jax.jit(tfl.grad(loss))(WEIGHTS, PADDED[:, 0]).values) == 4 + len(SAMPLED)


@pytest.mark.parametrize(
    "ids",
    [np.array([7, -1, 7, -1, 8, 9]), tfl.id_keys([7, None, 7, None, 2**32 + 7, 2**32])],
)
def test_items_with_no_row_are_not_copies_of_each_other(ids):
    zeros = jnp.zeros((6, 2))
    assert_close(
        jnp.exp(in_batch_softmax_loss(zeros[:5], zeros, candidate_ids=ids)),
        np.array([5, 6, 5, 6, 6]),
    )


def test_a_masked_pair_is_left_out_of_an_in_batch_loss():
    """After two pairs: padding, an item with no count, and a wrong candidate."""

    def first(queries, candidates, ids, chances):
        options = {"candidate_ids": ids, "candidate_probabilities": chances}
        losses = in_batch_softmax_loss(queries, candidates, **options)
        return losses[:3].sum(), losses

    slopes = jax.jit(jax.grad(first, (0, 1), has_aux=True))
    pairs = WEIGHTS[:5].at[2].set(np.nan), WEIGHTS[5:10].at[4].set(np.nan)
    batch = *pairs, np.array([1, 2, -1, 3, 4]), np.float32([1, 2, 0, 0, 1])
    (actual, losses), (expected, alone) = slopes(*batch), slopes(*(x[:2] for x in batch))
    assert all(np.isfinite(x).all() for x in actual)
    assert_close(actual, tuple(np.pad(x, [(0, 3), (0, 0)]) for x in expected))
    assert_close(losses, np.array([*alone, 0, np.nan, np.nan]))
    assert np.isnan(slopes(batch[0][:2], *batch[1:])[1]).all()  # as further negatives, they show


def model(tables, inputs, labels):
    """Every loss, and a sampler."""
    values = tfl.sampling.uniform(KEY, labels, 5, len(tables[0]))
    rows, chances = tfl.embedding_lookup(tables[0], labels), values.true_expected_count
    return (
        sampled_softmax_loss(*tables, labels, inputs, values)
        + nce_loss(*tables, labels, inputs, values)
        + in_batch_softmax_loss(inputs, rows, candidate_ids=labels, candidate_probabilities=chances)
    ).sum()


@pytest.fixture(scope="module")
def dense_gradients():
    return jax.jit(jax.grad(model))([WEIGHTS, BIASES], INPUTS, LABELS[:, 0])


def test_a_tape_gives_variables_sparse_gradients(dense_gradients):
    tables = [tfl.Variable(WEIGHTS), tfl.Variable(BIASES)]
    with tfl.GradientTape() as tape:
        loss = model(tables, tfl.Variable(INPUTS), LABELS[:, 0])
    gradients = tape.gradient(loss, tables)
    assert all(map(is_sparse, gradients))
    assert_close(gradients, dense_gradients)


@pytest.mark.parametrize("axis", [AxisType.Explicit, AxisType.Auto])
def test_tables_and_batches_may_be_sharded(axis, dense_gradients):
    mesh = jax.make_mesh((2,), ("x",), (axis,))
    tables = [tfl.distribute.shard_table(x, mesh) for x in (WEIGHTS, BIASES)]
    batch = jax.device_put((INPUTS, LABELS[:, 0]), NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        gradients = jax.jit(tfl.grad(model, sparse=True))(tables, *batch)
        assert_close(gradients, dense_gradients)


def test_a_wrapped_step_holds_no_table():
    def step(tables, inputs, labels):
        return jax.tree.map(lambda x, g: x - g, tables, jax.grad(model)(tables, inputs, labels))

    shapes = [struct(10**7, WIDTH), struct(10**7)], INPUTS, LABELS[:, 0]
    assert temporaries(tfl.row_sparse(step, strict=True), *shapes, donate=0) < MIB


def sampled(**changes):
    given = {"weights": WEIGHTS, "biases": BIASES, "labels": LABELS, "inputs": INPUTS}
    return partial(nce_loss, **given | {"sampled_values": values_for(LABELS)} | changes)


def in_batch(**changes):
    return partial(in_batch_softmax_loss, **{"queries": INPUTS, "candidates": INPUTS} | changes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (sampled(weights=[WEIGHTS, WEIGHTS]), "one table.*shard_table"),
        (sampled(weights=np.ones((WIDTH, ROWS)), biases=None), "transpose"),
        (sampled(biases=np.ones(ROWS - 1)), "a number for each row"),
        (sampled(inputs=np.ones((4, WIDTH), int)), "inputs must hold real floats"),
        (sampled(inputs=np.ones((1, WIDTH))), "an id for each input"),
        (sampled(labels=LABELS + 1), "labels holds 40"),
        (sampled(labels=LABELS[:, 0]), "true_expected_count must have the shape of labels"),
        (sampled(sampled_values=None), "from a sampler"),
        (sampled(sampled_values=([-1], np.ones((4, 2)), [1])), "sampled_candidates holds -1"),
        (sampled(sampled_values=(LABELS, LABELS + 1, LABELS + 1)), "must be a vector"),
        (sampled(sampled_values=(SAMPLED, LABELS, SAMPLED)), "true_expected_count .* above 0"),
        (in_batch(candidates=np.ones((4, 2))), "of one width"),
        (in_batch(candidates=np.ones((3, WIDTH))), "each of the 4 queries"),
        (in_batch(candidate_ids=[1]), "candidate_ids must have a number for each"),
        (in_batch(candidate_probabilities=[-1.0] * 4), "candidate_probabilities must be"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
