"""The word2vec step beside TensorFlow's: `python -m benchmarks.word2vec`.

A step draws distinct negatives, looks words up, takes a sampled loss, and updates three tables.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from types import ModuleType

import jax
import numpy as np
import optax

import tensorflow_lite_py as tfl
from benchmarks.harness import OURS, Contender, Result, cpu_peer, race

LEARNING_RATE, DISTORTION = 0.1, 0.75


@dataclass(frozen=True)
class Work:
    words: int
    width: int
    batch: int
    negatives: int
    loss: str  # its name in both libraries
    unigram: bool  # or log-uniform
    adagrad: bool  # or SGD

    def __str__(self) -> str:
        return (
            f"{self.loss}, {self.words:,}×{self.width}, {self.batch:,} pairs, {self.negatives} "
            f"{'unigram' if self.unigram else 'log-uniform'} negatives, "
            f"{'Adagrad' if self.adagrad else 'SGD'}"
        )

    def tables(self) -> list[np.ndarray]:
        block = np.random.default_rng(0).normal(0, 0.05, 100_003).astype(np.float32)
        shape = self.words, self.width
        return [np.resize(block, shape), np.resize(block[::-1], shape), np.zeros(self.words, "f")]

    @cached_property
    def counts(self) -> np.ndarray:
        return 1e8 / np.arange(1, self.words + 1)  # Zipf's law

    @cached_property
    def batches(self) -> np.ndarray:
        shape = 2**18 // self.batch, 2, self.batch
        ids = np.random.default_rng(1).choice(self.words, shape, p=self.counts / self.counts.sum())
        return ids.astype(np.int32)

    def pairs(self, call: int) -> np.ndarray:
        return self.batches[call % len(self.batches)]


WORKS = [
    Work(50_000, 128, 128, 64, "nce_loss", unigram=False, adagrad=False),
    Work(1_000_000, 64, 4096, 64, "nce_loss", unigram=False, adagrad=True),
    Work(1_000_000, 64, 4096, 64, "sampled_softmax_loss", unigram=True, adagrad=True),
]


def ours(work: Work) -> Contender:
    tables = vectors, weights, biases = [tfl.Variable(table) for table in work.tables()]
    make = tfl.optimizers.sparse_adagrad if work.adagrad else optax.sgd
    optimizer, key = tfl.Optimizer(make(LEARNING_RATE)), jax.random.key(0)
    sampler = partial(tfl.sampling.log_uniform, range_max=work.words)
    if work.unigram:
        sampler = tfl.sampling.Unigram(work.counts, distortion=DISTORTION)

    @tfl.function
    def step(number, pairs):
        sample = sampler(jax.random.fold_in(key, number), pairs[1], work.negatives)
        with tfl.GradientTape() as tape:
            inputs = tfl.embedding_lookup(vectors, pairs[0])
            loss = getattr(tfl.losses, work.loss)(weights, biases, pairs[1], inputs, sample).mean()
        optimizer.apply_gradients(zip(tape.gradient(loss, tables), tables, strict=True))
        return loss

    return Contender(
        lambda *arguments: step(*arguments).block_until_ready(),
        lambda call: jax.block_until_ready(jax.device_put((np.int32(call), work.pairs(call)))),
    )


def tensorflow(work: Work, tf: ModuleType) -> Contender:
    """The v1 optimizers, whose sparse updates are single ops. XLA cannot compile its samplers."""
    tables = vectors, weights, biases = [tf.Variable(table) for table in work.tables()]
    train = tf.compat.v1.train
    make = train.AdagradOptimizer if work.adagrad else train.GradientDescentOptimizer
    optimizer, sampler = make(LEARNING_RATE), tf.random.log_uniform_candidate_sampler
    if work.unigram:
        options = {"unigrams": work.counts.tolist(), "distortion": DISTORTION}
        sampler = partial(tf.random.fixed_unigram_candidate_sampler, **options)

    @tf.function
    def step(words, labels):
        sample = sampler(labels, 1, work.negatives, True, work.words)
        with tf.GradientTape() as tape:
            arguments = labels, tf.gather(vectors, words), work.negatives, work.words
            losses = getattr(tf.nn, work.loss)(weights, biases, *arguments, sampled_values=sample)
            loss = tf.reduce_mean(losses)
        optimizer.apply_gradients(zip(tape.gradient(loss, tables), tables, strict=True))
        return loss

    def prepare(call):
        words, labels = work.pairs(call)
        return tf.constant(words), tf.constant(labels[:, None], tf.int64)

    return Contender(lambda *pairs: step(*pairs).numpy(), prepare)


def one_race(work: Work, tf: ModuleType | None) -> Result:
    contenders = {OURS: ours(work)} | ({"TensorFlow": tensorflow(work, tf)} if tf else {})
    # Each draws its own negatives, so the losses agree only on average.
    losses = {
        name: np.mean([contender.run(*contender.prepare(call)) for call in range(20)])
        for name, contender in contenders.items()
    }
    if not math.isclose(min(losses.values()), max(losses.values()), rel_tol=0.1):
        raise AssertionError(f"{work}: the contenders' first losses differ: {losses}")
    return race(str(work), contenders, rounds=24)


def run() -> list[Result]:
    tf = cpu_peer("tensorflow")
    return [one_race(work, tf) for work in WORKS]


if __name__ == "__main__":
    run()
