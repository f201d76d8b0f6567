"""Fractional pooling beside TensorFlow and PyTorch: `python -m benchmarks.pooling`.

Every contender draws fresh random regions in each call. The backward pass takes a given output
gradient and returns the output too, so that no compiler can drop the forward pass.
"""

import itertools
from dataclasses import dataclass
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

import tensorflow_lite_py as tfl
from benchmarks.harness import OURS, Contender, Result, cpu_peer, race

HEADLINE = (16, 64, 64, 64), 1.44
SIZES = [HEADLINE, ((64, 32, 32, 3), 1.44), ((8, 224, 224, 32), 1.44), ((16, 64, 64, 64), 3.3)]


@dataclass
class Work:
    kind: str
    ratio: float
    overlapping: bool
    x: np.ndarray
    output_gradient: np.ndarray
    backward: bool

    def __str__(self) -> str:
        return (
            f"fractional {self.kind} pool, {'×'.join(map(str, self.x.shape))}, ratio {self.ratio}, "
            f"{'overlapping' if self.overlapping else 'disjoint'}, "
            f"{'forward and backward' if self.backward else 'forward'}"
        )


def ours(work: Work) -> Contender:
    pool = {"avg": tfl.fractional_avg_pool, "max": tfl.fractional_max_pool}[work.kind]

    @jax.jit
    def step(x, output_gradient, key):
        def forward(x):
            return pool(x, work.ratio, key=key, overlapping=work.overlapping).output

        if not work.backward:
            return forward(x)
        output, pullback = jax.vjp(forward, x)
        return output, pullback(output_gradient)

    arrays = jnp.asarray(work.x), jnp.asarray(work.output_gradient)
    keys = list(jax.random.split(jax.random.key(0), 64))
    return Contender(
        lambda key: jax.block_until_ready(step(*arrays, key)), lambda call: (keys[call % 64],)
    )


def plain_copy(work: Work) -> Contender:
    x, copy = jnp.asarray(work.x), jax.jit(jnp.copy)
    return Contender(lambda: copy(x).block_until_ready())


def tensorflow(tf: ModuleType, work: Work) -> Contender:
    pool = {"avg": tf.nn.fractional_avg_pool, "max": tf.nn.fractional_max_pool}[work.kind]

    def forward(x):
        return pool(x, [1, work.ratio, work.ratio, 1], overlapping=work.overlapping).output

    @tf.function(autograph=False)
    def both(x, output_gradient):
        output = forward(x)
        return output, tf.gradients(output, x, output_gradient)

    x, output_gradient = tf.constant(work.x), tf.constant(work.output_gradient)
    if work.backward:
        return Contender(lambda: both(x, output_gradient))
    return Contender(lambda: forward(x))  # for a single op, eager mode beats tf.function


def pytorch(torch: ModuleType, work: Work) -> Contender:
    """PyTorch's windows have one fixed size, so it gets our narrowest, in its own layout."""
    x, output_gradient = (
        torch.from_numpy(array).permute(0, 3, 1, 2).contiguous()
        for array in (work.x, work.output_gradient)
    )
    x.requires_grad_(work.backward)
    output_size = tuple(output_gradient.shape[2:])
    window = x.shape[2] // output_size[0] + work.overlapping

    def step():
        output = torch.nn.functional.fractional_max_pool2d(x, window, output_size)
        return torch.autograd.grad(output, x, output_gradient) if work.backward else output

    return Contender(step)


def run() -> list[Result]:
    tf, torch = cpu_peer("tensorflow"), cpu_peer("torch")
    rng = np.random.default_rng(0)
    results = []
    for shape, ratio in SIZES:
        x = rng.standard_normal(shape, np.float32)
        pooled = tfl.fractional_avg_pool(x, ratio, deterministic=True).output
        output_gradient = rng.standard_normal(pooled.shape, np.float32)
        for kind, overlapping, backward in itertools.product(
            ("avg", "max"), (False, True), (False, True)
        ):
            work = Work(kind, ratio, overlapping, x, output_gradient, backward)
            contenders = {OURS: ours(work)}
            if tf:
                contenders["TensorFlow"] = tensorflow(tf, work)
            if torch and kind == "max":
                contenders["PyTorch"] = pytorch(torch, work)
            if (shape, ratio) == HEADLINE and not backward:
                contenders["plain copy"] = plain_copy(work)
            results.append(race(str(work), contenders, rounds=6))
    return results


if __name__ == "__main__":
    run()
