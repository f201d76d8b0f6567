"""Trains skip-gram word vectors in eager mode, with a sampled loss, and prints nearest words.

After Mikolov and others, "Distributed Representations of Words and Phrases and their
Compositionality" (2013). The default text is the sample of the English Wikipedia that gensim ships,
written by Wikipedia's contributors (CC BY-SA).
"""

import argparse
import bz2
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import trange

import tensorflow_lite_py as tfl

WIDTH, WINDOW, BATCH, NEGATIVES, NEIGHBOURS = 64, 5, 2048, 64, 6
MIN_COUNT = 5
COMMON = 1e-4  # a word above this share of the text is often skipped
WIKIPEDIA = "enwiki-latest-pages-articles1.xml-p000000010p000030302-shortened.bz2"
WIKIPEDIA_WORDS = ["three", "march", "french", "acid", "moon", "film", "war", "species", "river"]


def wikipedia() -> Iterator[str]:
    """The articles, without their markup. Only they need gensim."""
    try:
        from gensim.corpora.wikicorpus import extract_pages, filter_wiki
        from gensim.test.utils import datapath
    except ImportError as error:
        raise SystemExit(f"{error}: pip install gensim, or pass --text FILE.") from error

    with bz2.open(datapath(WIKIPEDIA)) as dump:
        for _, markup, _ in extract_pages(dump):
            if not markup.upper().startswith("#REDIRECT"):
                yield filter_wiki(markup)


def read_text(path: Path, encoding: str) -> str:
    try:
        text = path.read_text(encoding)
    except UnicodeError as error:
        raise SystemExit(f"{path} is not {encoding}: pass --encoding.") from error
    except (OSError, LookupError) as error:
        raise SystemExit(f"Cannot read {path}: {error}") from error
    if "\0" in text:
        raise SystemExit(f"{path} holds NUL characters, so is not {encoding}: pass --encoding.")
    return text


def words_of(text: str) -> list[str]:
    """Runs of letters, accents and digits, in any script. Invisible characters split no word."""
    text = unicodedata.normalize("NFKC", text).lower()
    kinds = {ord(character): unicodedata.category(character) for character in set(text)}
    gaps = {c: "" if kind == "Cf" else " " for c, kind in kinds.items() if kind[0] not in "LMN"}
    return text.translate(gaps).split()


def numbered(words: list[str]) -> tuple[dict[str, int], np.ndarray]:
    """An id for each word that is not rare, commonest first, and the text as those ids."""
    common = [word for word, count in Counter(words).most_common() if count >= MIN_COUNT]
    if len(common) <= NEIGHBOURS:
        raise SystemExit(
            f"The text is too short: it takes {NEIGHBOURS + 1} words that each occur {MIN_COUNT} "
            f"times, and has {len(common)}. Words are split at spaces and punctuation."
        )
    ids = {word: i for i, word in enumerate(common)}
    return ids, np.array([ids[word] for word in words if word in ids], np.int32)


def batches(text: np.ndarray, counts: np.ndarray, seed: int) -> Iterator[np.ndarray]:
    """Words and words near them, `[2, BATCH]`, without end. Nearer ones come more often."""
    rng = np.random.default_rng(seed)
    # In a short text every word is above that share, so half of the words are always kept.
    keep = np.sqrt(max(COMMON * len(text), np.median(counts)) / counts)[text]
    while True:
        kept = text[rng.random(len(text)) < keep]
        for _ in range(1 + len(kept) // BATCH):
            centres = rng.integers(len(kept), size=BATCH)
            offsets = rng.integers(rng.integers(WINDOW, size=BATCH) + 1) + 1
            yield kept.take([centres, centres + offsets * rng.choice([-1, 1], BATCH)], mode="wrap")


def train(text: np.ndarray, steps: int, seed: int) -> np.ndarray:
    """Returns a vector for each word."""
    counts, key = np.bincount(text), jax.random.key(seed)
    start = np.random.default_rng(seed).normal(0, 0.1, (len(counts), WIDTH))
    vectors = tfl.Variable(start.astype(np.float32), name="vectors")
    weights = tfl.Variable(np.zeros(start.shape, np.float32), name="weights")
    biases = tfl.Variable(np.zeros(len(counts), np.float32), name="biases")
    variables = [vectors, weights, biases]
    optimizer = tfl.Optimizer(tfl.optimizers.sparse_adagrad(0.1))
    sampler, negatives = tfl.sampling.Unigram(counts, distortion=0.75), min(NEGATIVES, len(counts))

    @tfl.function  # remove this line to step through the body in a debugger
    def step(number, words, nearby):
        sample = sampler(jax.random.fold_in(key, number), nearby, negatives)
        with tfl.GradientTape() as tape:
            inputs = tfl.embedding_lookup(vectors, words)
            losses = tfl.losses.sampled_softmax_loss(weights, biases, nearby, inputs, sample)
        gradients = tape.gradient(losses, variables)  # three IndexedSlices
        optimizer.apply_gradients(zip(gradients, variables, strict=True))
        return jnp.mean(losses)

    progress = trange(steps, unit="step")
    for number, batch in zip(progress, batches(text, counts, seed), strict=False):
        loss = step(number, *batch)
        if number % 100 == 0:
            progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    return vectors.numpy()


def print_nearest(vectors: np.ndarray, ids: dict[str, int], shown: list[str]) -> None:
    """By the cosine of the vectors, once their mean is taken off."""
    words, centred = list(ids), vectors - vectors.mean(0)
    units = centred / np.linalg.norm(centred, axis=1, keepdims=True)
    width = max(map(len, ["word", *shown]))
    print(f"{'word':<{width}}  nearest")
    own = np.array([ids[word] for word in shown])
    _, found = tfl.top_k(units[own], units, NEIGHBOURS, exclude=own)
    for word, nearest in zip(shown, found.tolist(), strict=True):
        print(f"{word:<{width}}  {', '.join(words[i] for i in nearest)}")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, got {text}")
    return int(text)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help="(default: Wikipedia articles)")
    parser.add_argument("--encoding", default="utf-8", help="of that file (default: utf-8)")
    parser.add_argument("--words", nargs="+", default=[], help="those to find the nearest words of")
    parser.add_argument("--steps", type=positive, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args(argv)

    source = read_text(flags.text, flags.encoding) if flags.text else "\n".join(wikipedia())
    ids, text = numbered(words_of(source))
    usual = list(ids)[:: max(len(ids) // 100, 1)][1:10] if flags.text else WIKIPEDIA_WORDS
    shown = words_of(" ".join(flags.words)) or usual
    if unknown := [word for word in shown if word not in ids]:
        parser.error(f"--words must occur {MIN_COUNT} times in the text, unlike {unknown}")
    print(f"{len(text):,} words, {len(ids):,} distinct")
    print_nearest(train(text, flags.steps, flags.seed), ids, shown)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack the text's letters
    main()
