"""How the step's cost follows the table's shape and the batch's size."""

import jax
import jax.numpy as jnp

import tensorflow_lite_py as tfl
from benchmarks import jax_steps, peer_steps
from benchmarks.harness import OURS, Result, race
from benchmarks.training import peers, race_steps
from benchmarks.work import LEARNING_RATE, Table, Work


def temporary_mib(work: Work) -> float:
    tx = tfl.optimizers.sparse_adagrad(LEARNING_RATE)
    params = [jax.ShapeDtypeStruct((t.rows, t.width), jnp.float32) for t in work.tables], []
    step = jax.jit(
        jax_steps.make_step(work, tfl.value_and_grad, tx, tfl.embedding_lookup),
        donate_argnums=(0, 1),
    )
    compiled = step.lower(params, jax.eval_shape(tx.init, params), work.ids(0)).compile()
    return compiled.memory_analysis().temp_size_in_bytes / 2**20


def heights() -> Result:
    contenders = {}
    for rows in 10**5, 10**6, 10**7, 10**8:
        work = Work((Table(rows, 4), Table(rows, 4, lookups=2)))
        name = f"{rows:,} rows ({temporary_mib(work):.1f} MiB)"
        contenders[name] = jax_steps.by_grad(work)
    return race("Tables of width 4, with each step's temporaries", contenders)


def width(size: int) -> Result:
    work = Work((Table(10**6, size), Table(10**6, size, lookups=2)))
    return race_steps(f"Rows of {size}", {OURS: jax_steps.by_grad(work)} | peers(work))


def batch(size: int) -> Result:
    work = Work(batch=size)
    entrants = {
        OURS: jax_steps.by_grad(work),
        "TensorFlow": peer_steps.tensorflow(work),
        "PyTorch": peer_steps.pytorch(work),
    }
    return race_steps(f"Batch of {size:,}", entrants)


def tenfold(size: int) -> Result:
    contenders = {f"batch of {n:,}": jax_steps.by_grad(Work(batch=n)) for n in (size, 10 * size)}
    return race(f"Ten times {size:,}", contenders)


def run() -> list[Result]:
    return [
        heights(),
        *map(width, (16, 32, 128)),
        *map(batch, (256, 1024, 4096, 16_384, 65_536)),
        *map(tenfold, (256, 4096)),
    ]
