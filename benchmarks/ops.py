"""The global clip and the precision metric, alone."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import optax

import tensorflow_lite_py as tfl
from benchmarks.harness import OURS, Contender, Result, cpu_peer, race


def jitted(function: Callable[..., Any], *arguments: Any) -> Contender:
    function, arguments = jax.jit(function), jax.device_put(arguments)
    return Contender(lambda: jax.block_until_ready(function(*arguments)))


def global_clip(title: str, heights: Iterable[int]) -> Result:
    rng = np.random.default_rng(0)
    leaves = [rng.normal(size=(height, 200)).astype(np.float32) for height in heights]
    stock = optax.clip_by_global_norm(1.0)
    contenders = {
        OURS: jitted(lambda tree: tfl.clip_by_global_norm(tree, 1.0), leaves),
        "optax": jitted(lambda tree: stock.update(tree, stock.init(tree)), leaves),
    }
    if tf := cpu_peer("tensorflow"):
        tensors = list(map(tf.constant, leaves))
        clip = tf.function(lambda tree: tf.clip_by_global_norm(tree, 1.0)).get_concrete_function(
            tensors
        )
        contenders["TensorFlow"] = Contender(lambda: clip(tensors))
    return race(f"Global clip, 10M numbers in 200 leaves {title}", contenders, rounds=24)


def precision() -> Result:
    rng, metric = np.random.default_rng(0), tfl.metrics.GroupedPrecision()
    predictions, targets = (rng.integers(0, 1000, (4096, width)) for width in (10, 100))
    contenders = {OURS: jitted(metric.update, metric.init(), predictions, targets)}
    if tf := cpu_peer("tensorflow"):
        with tf.Graph().as_default():  # this metric exists only for graphs
            inputs = [tf.Variable(ids) for ids in (targets, predictions)]
            _, update = tf.compat.v1.metrics.precision_at_top_k(*inputs, k=10)
            session = tf.compat.v1.Session()
            session.run(
                [
                    tf.compat.v1.global_variables_initializer(),
                    tf.compat.v1.local_variables_initializer(),
                ]
            )
        contenders["TensorFlow"] = Contender(session.make_callable(update))
    return race("Precision update, 4,096 × 10 × 100", contenders)


def run() -> list[Result]:
    return [
        global_clip("of one shape", [250] * 200),
        global_clip("of 200 shapes", range(151, 351)),
        precision(),
    ]
