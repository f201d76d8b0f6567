"""Eager mode beside TensorFlow and plain JAX: `python -m benchmarks.eager`."""

import gc
import sys
from pathlib import Path
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
import optax

import tensorflow_lite_py as tfl
from benchmarks.harness import OURS, Contender, Result, cpu_peer, race

CHAIN_OPS = 100
ROWS, WIDTH, BATCH = 1_000_000, 64, 4096
MEMORY_STEPS = 10_000
MIB = 2**20


def chain(x, weights, tanh):
    for _ in range(CHAIN_OPS // 2):
        x = tanh(x * weights)
    return x


def small_ops(tf: ModuleType | None) -> Result:
    """The weights are read by every other op."""
    start = np.full((8, 8), 1.1, np.float32)
    x, weights = jnp.asarray(start), tfl.Variable(start)

    def ours():
        with tfl.GradientTape() as tape:
            y = chain(x, weights, jnp.tanh)
        tape.gradient(y, weights).block_until_ready()

    gradient = jax.grad(lambda weights: chain(x, weights, jnp.tanh).sum())
    contenders = {
        OURS: Contender(ours),
        "jax.grad, not jitted": Contender(lambda: gradient(x).block_until_ready()),
    }
    if tf:
        tf_x, tf_weights = tf.constant(start), tf.Variable(start)

        def theirs():
            with tf.GradientTape() as tape:
                y = chain(tf_x, tf_weights, tf.tanh)
            tape.gradient(y, tf_weights).numpy()

        contenders["tf.GradientTape"] = Contender(theirs)
    return race(f"eager forward and backward, chain of {CHAIN_OPS} ops on 8×8", contenders)


def pairwise_loss(users, items, batch, lookup):
    user, liked, other = lookup(users, batch[0]), lookup(items, batch[1]), lookup(items, batch[2])
    return jax.nn.softplus((user * (other - liked)).sum(-1)).sum()


def table(rows=ROWS):
    return jnp.full((rows, WIDTH), 0.1)


def batch_of(call, rows=ROWS, size=BATCH):
    return (jnp.asarray(np.random.default_rng(call).integers(0, rows, (3, size), np.int32)),)


def main_job_optimizer():
    clip = tfl.optimizers.clip_by_global_norm(1.0)
    return optax.chain(clip, tfl.optimizers.sparse_adagrad(0.1))


def variable_step(rows=ROWS):
    """The main job's step, and a function that waits for it."""
    tables = [tfl.Variable(table(rows)) for _ in range(2)]
    optimizer = tfl.Optimizer(main_job_optimizer())

    def step(batch):
        with tfl.GradientTape() as tape:
            loss = pairwise_loss(*tables, batch, tfl.embedding_lookup)
        optimizer.apply_gradients(zip(tape.gradient(loss, tables), tables, strict=True))
        return loss

    return step, lambda: tfl.embedding_lookup(tables[0], 0).block_until_ready()


def compiled_step() -> Result:
    ours, tx = tfl.function(variable_step()[0]), main_job_optimizer()

    def step(params, state, batch):
        loss_of = lambda params: pairwise_loss(*params, batch, tfl.embedding_lookup)  # noqa: E731
        loss, gradients = tfl.value_and_grad(loss_of)(params)
        updates, state = tx.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    step, carried = jax.jit(step, donate_argnums=(0, 1)), [[table(), table()]]
    carried.append(tx.init(carried[0]))

    def functional(batch):
        *carried[:], loss = step(*carried, batch)
        loss.block_until_ready()

    return race(
        f"compiled step, two {ROWS:,}×{WIDTH} tables, {BATCH:,} triples",
        {
            OURS: Contender(lambda batch: ours(batch).block_until_ready(), batch_of),
            "tfl.grad and jax.jit": Contender(functional, batch_of),
        },
    )


def eager_step(tf: ModuleType | None) -> Result:
    step, wait = variable_step()
    contenders = {OURS: Contender(lambda batch: (step(batch), wait()), batch_of)}
    if tf:
        tables = [tf.Variable(tf.fill((ROWS, WIDTH), 0.1)) for _ in range(2)]
        optimizer = tf.compat.v1.train.AdagradOptimizer(0.1)

        def theirs(batch):
            with tf.GradientTape() as tape:
                user, liked, other = map(tf.gather, [tables[0], tables[1], tables[1]], batch)
                loss = tf.reduce_sum(tf.nn.softplus(tf.reduce_sum(user * (other - liked), -1)))
            gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, tables), 1.0)
            optimizer.apply_gradients(zip(gradients, tables, strict=True))

        contenders["TensorFlow, eager"] = Contender(
            theirs, lambda call: (tf.unstack(np.asarray(batch_of(call)[0])),)
        )
    return race(f"eager step, two {ROWS:,}×{WIDTH} tables, {BATCH:,} triples", contenders)


def memory(field: str) -> float:
    """In MiB, as Linux reports it for this process."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def reset_peak_memory() -> float:
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmHWM")


def report_peak_of_sparse_steps() -> None:
    step, wait = variable_step()
    for call in range(13):
        if call == 3:
            peak = reset_peak_memory()
        step(*batch_of(call))
        wait()
    print(
        f"10 eager sparse steps raise peak memory by {memory('VmHWM') - peak:.1f} MiB; "
        f"one table is {ROWS * WIDTH * 4 / MIB:.0f} MiB"
    )


def report_memory_over_steps() -> None:
    (step, wait), (batch,) = variable_step(rows=1000), batch_of(0, rows=1000, size=32)
    print(f"memory over {MEMORY_STEPS:,} eager steps")
    for number in range(1, MEMORY_STEPS + 1):
        step(batch)
        if number == 100 or number % (MEMORY_STEPS // 4) == 0:
            wait()
            print(
                f"  step {number:>6,}: {memory('VmRSS'):7.1f} MiB resident, "
                f"{len(jax.live_arrays())} arrays, {len(gc.get_objects()):,} Python objects"
            )


def run() -> list[Result]:
    tf = cpu_peer("tensorflow")
    results = [small_ops(tf), compiled_step(), eager_step(tf)]
    if sys.platform == "linux":
        for report in report_peak_of_sparse_steps, report_memory_over_steps:
            gc.collect()
            report()
    return results


if __name__ == "__main__":
    run()
