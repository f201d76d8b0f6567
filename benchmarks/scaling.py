"""How the step's cost follows the table's shape and dtype, and the batch's size."""

from functools import partial

import jax
import jax.numpy as jnp
import optax

import tensorflow_lite_py as tfl
from benchmarks import jax_steps
from benchmarks.harness import WRAPPED, Result, race
from benchmarks.limit import c_loop
from benchmarks.training import IDS, both_routes, peers, race_steps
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


def heights(ids: str) -> Result:
    contenders = {}
    for rows in 10**5, 10**6, 10**7, 10**8:
        work = Work((Table(rows, 4), Table(rows, 4, lookups=2)), zipf=ids == "Zipf")
        name = f"{rows:,} rows ({temporary_mib(work):.1f} MiB)"
        contenders[name] = jax_steps.by_grad(work)
    return race(f"Tables of width 4, with each step's temporaries, {ids} ids", contenders)


def width(size: int, ids: str) -> Result:
    work = Work((Table(10**6, size), Table(10**6, size, lookups=2)), zipf=ids == "Zipf")
    return race_steps(f"Rows of {size}, {ids} ids", both_routes(work) | peers(work))


def batch(size: int, ids: str) -> Result:
    work = Work(batch=size, zipf=ids == "Zipf")
    return race_steps(f"Batch of {size:,}, {ids} ids", both_routes(work) | peers(work))


def dtypes(route: str, ids: str) -> Result:
    stock = optax.adagrad(LEARNING_RATE, eps=1e-4)  # optax refuses its default eps in float16
    wrapped = partial(jax_steps.stock, wrap=True, tx=stock)
    build = jax_steps.by_grad if route == "tfl.grad" else wrapped
    contenders = {
        dtype: build(Work(zipf=ids == "Zipf", dtype=dtype))
        for dtype in ("float32", "bfloat16", "float16")
    }
    return race(f"Each dtype by {route}, {ids} ids", contenders)


def rounding(ids: str) -> Result:
    tx = tfl.optimizers.stochastic_rounding(tfl.optimizers.sparse_adagrad(LEARNING_RATE))
    contenders = {
        "float32": jax_steps.by_grad(Work(zipf=ids == "Zipf")),
        "bfloat16, rounded": jax_steps.by_grad(Work(zipf=ids == "Zipf", dtype="bfloat16"), tx),
    }
    return race(f"Stochastic rounding, {ids} ids", contenders)


def in_a_scan(route: str, ids: str) -> Result:
    steps = partial(jax_steps.repeated, Work(zipf=ids == "Zipf"), 8, wrap=route == "row_sparse")
    contenders = {"in a scan": steps(scan=True), "in a Python loop": steps(scan=False)}
    return race_steps(f"Eight steps by {route}, {ids} ids", contenders)


def limit(ids: str) -> Result:
    work = Work(zipf=ids == "Zipf")
    contenders = {WRAPPED: jax_steps.stock(work, wrap=True), "a C loop over its rows": c_loop(work)}
    return race(f"The main step's share of the limit, {ids} ids", contenders)


def tenfold(size: int) -> Result:
    contenders = {f"batch of {n:,}": jax_steps.by_grad(Work(batch=n)) for n in (size, 10 * size)}
    return race(f"Ten times {size:,}", contenders)


def run() -> list[Result]:
    return [
        *map(heights, IDS),
        *(width(size, ids) for size in (1, 2, 3, 4, 16, 32, 128) for ids in IDS),
        *(batch(size, ids) for size in (256, 1024, 4096, 16_384, 65_536) for ids in IDS),
        *(dtypes(route, ids) for route in ("tfl.grad", "row_sparse") for ids in IDS),
        *map(rounding, IDS),
        *(in_a_scan(route, ids) for route in ("tfl.grad", "row_sparse") for ids in IDS),
        *map(limit, IDS),
        *map(tenfold, (256, 4096)),
    ]
