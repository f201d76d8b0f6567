"""The samplers follow their distributions, at any range, and never hang."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorflow_lite_py as tfl
from tensorflow_lite_py.sampling._draws import AliasTable, below
from tests.support import MIB, assert_close, temporaries

KEY = jax.random.key(0)
LARGEST = 2**31 - 2
Unigram = tfl.sampling.Unigram


def many(sampler, labels, count, draws):
    keys = jax.random.split(KEY, draws)
    return jax.tree.map(np.asarray, jax.jit(jax.vmap(lambda k: sampler(k, labels, count)))(keys))


def assert_frequencies(bins, probabilities):
    seen, expected = np.bincount(bins, minlength=len(probabilities)), len(bins) * probabilities
    assert len(seen) == len(expected)
    assert (abs(seen - expected) <= 4.5 * np.sqrt(expected)).all()


@pytest.mark.parametrize(
    ("sampler", "size", "mass"),
    [
        # `jax.random.randint` would favour the first ids of this range by half.
        (tfl.sampling.uniform, 1_600_000_000, lambda k: k),
        (tfl.sampling.log_uniform, LARGEST, np.log1p),
    ],
)
def test_a_huge_range_is_reached_in_full(sampler, size, mass):
    labels, count = np.array([0, 10**8 + 1, size - 1]), 200_000
    ids, of_labels, of_ids = map(np.asarray, sampler(KEY, labels, count, size, unique=False))
    assert ids.dtype == np.int32 and of_ids.dtype == np.float32
    edges = np.unique([*range(20), *np.geomspace(20, size, 30).round(), size // 3, size])
    edges = edges[np.append(True, mass(edges[1:]) / mass(size) > 1e-3)]
    assert_frequencies(np.searchsorted(edges, ids, "right") - 1, np.diff(mass(edges)) / mass(size))
    # A float32 draw would leave the last bits of large ids at zero.
    assert_frequencies(ids[ids > 2**26] % 16, np.full(16, 1 / 16))
    for k, actual in (labels, of_labels), (ids, of_ids):
        assert_close(actual, count * (mass(k + 1.0) - mass(k + 0.0)) / mass(size), 1e-4, 0)


def test_words_are_scaled_in_64_bits():
    words = np.random.default_rng(0).integers(0, 2**32, (3, 1000), np.uint32)
    words[0] >>= 1
    words[:, 0] = LARGEST, 2**32 - 1, 2**32 - 1
    expected = [(high * 2**32 + low) * limit >> 64 for limit, high, low in words.T.tolist()]
    assert jax.jit(below)(*words).tolist() == expected


def test_sampling_costs_no_memory_for_the_range():
    assert temporaries(lambda key: tfl.sampling.log_uniform(key, [0], 64, 10**9), KEY) < MIB / 8


@given(st.lists(st.sampled_from([0, 1e-9, 1, 1, 2, 3, 1e3]), min_size=1, max_size=40).filter(any))
def test_an_alias_table_holds_its_probabilities(counts):
    probabilities = np.array(counts) / sum(counts)
    thresholds, aliases = AliasTable.of(probabilities)
    kept = thresholds / 2**32
    held = (kept + np.bincount(aliases, 1 - kept, len(counts))) / len(counts)
    assert_close(held, probabilities, 0, 1e-9)
    assert not held[probabilities == 0].any()


@pytest.mark.parametrize(
    "counts",
    [[4, 0, 2, 3, 3, 0], [50, 0, 1, 2, 9, 0]],
    ids=["by rejection", "by race"],
)
def test_distinct_ids_come_as_if_repeats_were_drawn_again(counts):
    p = np.array(counts) / sum(counts)
    ids, of_labels, of_ids = many(Unigram(counts), np.arange(6), 3, 20_000)
    chances, mean_tries = np.zeros((6, 6, 6)), 0
    for i, j, k in itertools.permutations(range(6), 3):
        chances[i, j, k] = p[i] * p[j] / (1 - p[i]) * p[k] / (1 - p[i] - p[j])
        mean_tries += chances[i, j, k] * (1 + 1 / (1 - p[i]) + 1 / (1 - p[i] - p[j]))
    assert_frequencies(ids @ [36, 6, 1], chances.ravel())

    no_repeat = np.isclose(of_labels[:, 2], 3 * p[2])
    tries = np.where(no_repeat, 3, np.log1p(-of_labels[:, 2]) / np.log1p(-p[2])).round()
    assert_close(tries.mean(), mean_tries, 0.02)
    at_least_once = 1 - (1 - p) ** tries[:, None]
    assert_close(of_labels, np.where(no_repeat[:, None], 3 * p, at_least_once), 1e-4)
    assert_close(of_ids, np.take_along_axis(of_labels, ids, 1))


def test_tries_add_up_over_rounds():
    """One id takes 99 draws in 100, so the other 49 take more than one round's draws."""
    counts = np.append(99 * 20_000, np.ones(20_000))
    ids, of_labels, _ = many(Unigram(counts), [1], 50, 40)
    assert all(len(set(row)) == 50 for row in ids)
    assert_close(of_labels.mean(), 49 / 20_000, 0.1, 0)


def test_the_last_ids_come_at_once_however_rare():
    ids, of_labels, _ = Unigram([1e25, 0, 1, 1e12, 2, 0])(KEY, [0, 1], 4)
    assert ids[:2].tolist() == [0, 3] and sorted(ids[2:].tolist()) == [2, 4]
    assert of_labels.tolist() == [1, 0]
    assert sorted(tfl.sampling.log_uniform(KEY, 0, 500, 500)[0].tolist()) == list(range(500))


def test_minus_one_is_padding_in_every_sampler():
    by_range = (partial(f, range_max=3) for f in (tfl.sampling.uniform, tfl.sampling.log_uniform))
    for sampler in *by_range, Unigram([1, 2, 3]):
        padded, plain = (sampler(KEY, labels, 2) for labels in ([1, -1], [1, 1]))
        assert padded.true_expected_count.tolist() == [plain.true_expected_count[0], 0]
        with pytest.raises(ValueError, match="labels holds -2"):
            sampler(KEY, [-2], 2)


def test_a_unigram_is_an_argument_and_a_traced_wrong_label_is_nan():
    sample = jax.jit(lambda sampler, key, labels: sampler(key, labels, 6, unique=False))
    key, labels = np.asarray(jax.random.key_data(KEY)), np.array([[0, 1], [2, 3], [-1, 2]])
    for counts, distortion, p in [
        ([16, 0, 1], 0.5, [0.8, 0, 0.2]),
        ([7, 0, 1], 0, [0.5, 0, 0.5]),
        ([2e300, 0, 1e300], 2, [0.8, 0, 0.2]),
    ]:
        actual = sample(Unigram(counts, distortion=distortion), key, labels).true_expected_count
        assert_close(actual, 6 * np.array([*p, np.nan, 0])[labels])


@pytest.mark.parametrize(
    "sampler", [Unigram(np.ones(50)), partial(tfl.sampling.uniform, range_max=50)]
)
def test_each_device_may_draw_with_a_key_of_its_own(sampler):
    def draw(keys):
        return jax.vmap(lambda key: sampler(key, [0], 3).sampled_candidates)(keys)

    keys = jax.random.split(KEY)
    expected = draw(keys)
    with jax.set_mesh(jax.make_mesh((2,), ("i",))):
        on_each = jax.shard_map(draw, in_specs=jax.P("i"), out_specs=jax.P("i"))
        assert jax.jit(on_each)(jax.device_put(keys, jax.P("i"))).tolist() == expected.tolist()


uniform = partial(tfl.sampling.uniform, key=KEY, labels=[0], num_sampled=2, range_max=5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(uniform, num_sampled=6), "only 5 distinct ids.*unique=False"),
        (partial(uniform, num_sampled=0), "num_sampled must be from 1"),
        (partial(uniform, range_max=2**31), "range_max must be from 1"),
        (partial(uniform, range_max=1e6), "range_max must be an integer"),
        (lambda: jax.jit(lambda n: uniform(num_sampled=n))(2), "num_sampled.*mark it static"),
        (partial(uniform, labels=[5]), r"labels holds 5, outside \[0, 5\)"),
        (partial(uniform, labels=[0.0]), "labels must hold integers"),
        (partial(uniform, key=0), "key must be a JAX random key"),
        (partial(uniform, key=np.zeros((3, 2), np.uint32)), "key must be a single key"),
        (lambda: Unigram([1, 0, 1])(KEY, [0], 3), "only 2 distinct ids"),
        (lambda: Unigram([1, -1]), "counts must be 0 or more"),
        (lambda: Unigram([1, np.nan]), "counts must be 0 or more"),
        (lambda: Unigram([1, np.inf]), "counts must be finite"),
        (lambda: Unigram([0, 0]), "not all 0"),
        (lambda: Unigram([]), "counts must be a vector"),
        (lambda: Unigram({"a": 1}), "counts must be an array of numbers"),
        (lambda: Unigram([1], distortion=np.nan), "distortion must be one finite number"),
        (lambda: jax.jit(Unigram)(np.ones(2)), "outside jit"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
