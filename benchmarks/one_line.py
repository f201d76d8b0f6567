"""Steps as Flax's and Keras's users write them, with and without `row_sparse(lazy=True)`."""

from contextlib import ExitStack
from functools import partial

import jax
import optax
from flax import nnx

import tensorflow_lite_py as tfl
from benchmarks import jax_steps, keras_fit
from benchmarks.harness import OURS, Contender, Result, cpu_peer
from benchmarks.training import race_steps
from benchmarks.work import Work

ADAMW = optax.adamw(1e-3)


def linen_step(work: Work, wrap: bool) -> Contender:
    return jax_steps.stock(work, wrap, ADAMW, jax_steps.flax_embed, lazy=True)


def nnx_step(work: Work, wrap: bool) -> Contender:
    def step(model: nnx.List, optimizer: nnx.Optimizer, ids: list[jax.Array]) -> jax.Array:
        loss = jax_steps.make_loss(work, lambda layer, ids: layer(ids))
        value, gradients = nnx.value_and_grad(lambda model: loss((model, []), ids))(model)
        optimizer.update(model, gradients)
        return value

    model = nnx.List(
        nnx.Embed(*x.shape, embedding_init=nnx.initializers.constant(x), rngs=nnx.Rngs(0))
        for x in work.initial_tables()
    )
    optimizer = nnx.Optimizer(model, ADAMW, wrt=nnx.Param)
    step = tfl.row_sparse(step, lazy=True, strict=True) if wrap else step
    jitted = nnx.jit(step, donate_argnums=(0, 1))
    return Contender(
        lambda ids: jitted(model, optimizer, ids).block_until_ready(),
        partial(jax_steps.ids_on_device, work),
    )


def fit(optimizer: str) -> Result:
    entrants = {OURS: ("jax", optimizer, True), "plain": ("jax", optimizer)}
    if cpu_peer("tensorflow"):
        entrants["TensorFlow"] = "tensorflow", optimizer
    with ExitStack() as stack:
        running = {k: stack.enter_context(keras_fit.contender(*x)) for k, x in entrants.items()}
        return race_steps(f"Keras's fit with {optimizer}", running)


def run() -> list[Result]:
    results = [fit("Adam"), fit("SGD")]
    for title, step in ("Flax linen with AdamW", linen_step), ("Flax NNX with AdamW", nnx_step):
        results.append(race_steps(title, {OURS: step(Work(), True), "plain": step(Work(), False)}))
    return results
