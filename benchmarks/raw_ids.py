"""Each stage on the way from a column of text ids to updated weights."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

import tensorflow_lite_py as tfl
from benchmarks.harness import OURS, Contender, Result, race

CASES = list(itertools.product((1000, 65_536, 650_000), ("Zipf", "distinct")))
ROWS, WIDTH = 10**6, 64
ITEMS = 850_000  # so that the vocabulary has room for all
TX = optax.adagrad(0.1)


def draw(count: int, kind: str, call: int, items: int = ITEMS) -> np.ndarray:
    rng = np.random.default_rng(call)
    ranks = rng.zipf(1.1, count) % items if kind == "Zipf" else rng.choice(items, count, False)
    return ranks * 7919 + 10**10


def as_text(numbers: np.ndarray) -> pa.Array:
    return pc.binary_join_element_wise("item-", pa.array(numbers).cast(pa.string()), "")


def over(function: Callable[[Any], Any], batches: Sequence[Any]) -> Contender:
    return Contender(function, lambda call: (batches[call % len(batches)],))


def by_hashlib(texts: list[str]) -> np.ndarray:
    digests = (hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts)
    return np.frombuffer(b"".join(digests), ">u4").reshape(-1, 2)


def keys_of(count: int, kind: str) -> list[Result]:
    numbers = [draw(count, kind, call) for call in range(2)]
    texts = list(map(as_text, numbers))
    lists, objects = [x.to_pylist() for x in texts], [x.to_numpy(False) for x in texts]
    gaps = np.arange(count) % 10 == 0
    assert (tfl.id_keys(texts[0]) == by_hashlib(lists[0])).all()
    text = {
        f"{OURS}, Arrow": over(tfl.id_keys, texts),
        f"{OURS}, Arrow dictionary": over(tfl.id_keys, [x.dictionary_encode() for x in texts]),
        f"{OURS}, list": over(tfl.id_keys, lists),
        "hash_array": over(pd.util.hash_array, objects),
        "hash_array, categorize=False": over(
            functools.partial(pd.util.hash_array, categorize=False), objects
        ),
        "hashlib": over(by_hashlib, lists),
    }
    integers = {
        "NumPy": numbers,
        "Arrow": list(map(pa.array, numbers)),
        "Arrow, with nulls": [pa.array(x, mask=gaps) for x in numbers],
        "pandas' Int64, with nulls": [pd.Series(pd.arrays.IntegerArray(x, gaps)) for x in numbers],
    }
    return [
        race(f"id_keys of {count:,} {kind} texts", text, 5, 0.03, 1),
        race(
            f"id_keys of {count:,} {kind} integers",
            {name: over(tfl.id_keys, x) for name, x in integers.items()},
            5,
            0.03,
        ),
    ]


def start(rows: int) -> tuple[jax.Array, Any]:
    table = 0.05 * jax.random.normal(jax.random.key(0), (rows, WIDTH))
    return table, TX.init(table)


@tfl.row_sparse
def learn(trained: tuple[jax.Array, Any], ids: jax.Array) -> tuple[jax.Array, Any]:
    """The loss is as cheap as can be, so that it hides nothing."""

    def loss(table: jax.Array) -> jax.Array:
        return jnp.square(tfl.embedding_lookup(table, ids, padding_id=-1)).sum()

    updates, state = TX.update(jax.grad(loss)(trained[0]), trained[1])
    return optax.apply_updates(trained[0], updates), state


class Job:
    """A vocabulary and its table. The methods that change them return when that is done."""

    vocabulary = tfl.Vocabulary(ROWS, min_count=2)

    def __init__(self) -> None:
        self.words, self.trained = self.vocabulary.init(), jax.jit(start, static_argnums=0)(ROWS)
        self.find = jax.jit(self.vocabulary.lookup)
        self._admit = jax.jit(self._admitted, donate_argnums=(0, 1))
        self._learn = jax.jit(learn, donate_argnums=0)
        self._step = jax.jit(self._stepped, donate_argnums=(0, 1))

    def _admitted(self, words: Any, trained: Any, keys: jax.Array) -> tuple[Any, ...]:
        ids, fresh, words = self.vocabulary.update(words, keys)
        return words, tfl.reset_rows(trained, fresh, start), ids

    def _stepped(self, words: Any, trained: Any, keys: jax.Array) -> tuple[Any, ...]:
        words, trained, ids = self._admitted(words, trained, keys)
        return words, learn(trained, ids)

    def lookup(self, keys: jax.Array) -> jax.Array:
        return self.find(self.words, keys).block_until_ready()

    def admit(self, keys: jax.Array) -> None:
        self.words, self.trained, ids = self._admit(self.words, self.trained, keys)
        ids.block_until_ready()

    def learn(self, ids: jax.Array) -> None:
        self.trained = jax.block_until_ready(self._learn(self.trained, ids))

    def step(self, column: pa.Array) -> None:
        self.words, self.trained = self._step(self.words, self.trained, tfl.id_keys(column))
        jax.block_until_ready(self.trained)


def known_keys(job: Job, count: int, kind: str) -> Result:
    batches = range(max(4, 10**6 // count))
    keys = [jax.device_put(tfl.id_keys(draw(count, kind, call))) for call in batches]
    contenders = {"lookup": over(job.lookup, keys), "update and reset_rows": over(job.admit, keys)}
    return race(f"{count:,} {kind} keys, none new", contenders, 8, 0.05)


def whole_step(job: Job, count: int, kind: str) -> Result:
    """No batch comes twice, so keys keep arriving. The step alone gets the rows of such a batch."""
    calls = itertools.count()

    def column(_: int) -> tuple[pa.Array]:
        return (as_text(draw(count, kind, next(calls))),)

    def rows(call: int) -> tuple[jax.Array]:
        return (job.lookup(tfl.id_keys(*column(call))),)

    job.words = job.vocabulary.init()
    for _ in range(4):
        job.admit(tfl.id_keys(as_text(draw(650_000, kind, next(calls)))))
    contenders = {"the step alone": Contender(job.learn, rows), "all": Contender(job.step, column)}
    return race(f"From {count:,} {kind} texts in Arrow to weights", contenders, 8, 0.05)


def run() -> list[Result]:
    results, job = [result for case in CASES for result in keys_of(*case)], Job()
    for _ in range(2):
        job.admit(tfl.id_keys(draw(ITEMS, "distinct", 0)))
    assert job.vocabulary.occupied(job.words).sum() == ITEMS
    results += [known_keys(job, *case) for case in CASES]
    return results + [whole_step(job, *case) for case in CASES]
