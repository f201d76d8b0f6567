"""Whole training steps: the main job, and its variations."""

import math
from dataclasses import replace

import optax

import tensorflow_lite_py as tfl
from benchmarks import jax_steps, peer_steps
from benchmarks.harness import OURS, WRAPPED, Contender, Result, race
from benchmarks.work import BAGS, LEARNING_RATE, MIXED_TABLES, Work

IDS = "Zipf", "uniform"


def race_steps(title: str, entrants: dict[str, Contender | None], **options: int) -> Result:
    contenders = {name: entrant for name, entrant in entrants.items() if entrant}
    losses = {name: float(c.run(*c.prepare(0))) for name, c in contenders.items()}
    if not math.isclose(min(losses.values()), max(losses.values()), rel_tol=1e-3):
        raise AssertionError(f"{title}: the contenders' first losses differ: {losses}")
    return race(title, contenders, **options)


def peers(work: Work) -> dict[str, Contender | None]:
    return {
        "TensorFlow": peer_steps.tensorflow(work),
        "PyTorch": peer_steps.pytorch(work),
        "FBGEMM": peer_steps.fbgemm(work),
    }


def both_routes(
    work: Work, tx: optax.GradientTransformation | None = None
) -> dict[str, Contender | None]:
    return {WRAPPED: jax_steps.stock(work, wrap=True, tx=tx), OURS: jax_steps.by_grad(work, tx)}


def main_step(work: Work, ids: str) -> Result:
    ours = {
        WRAPPED: jax_steps.stock(work, wrap=True),
        OURS: jax_steps.by_grad(work),
        f"{OURS}, table[ids]": jax_steps.by_grad(work, lookup=jax_steps.indexing),
    }
    jax_alone = {
        "JAX refs": jax_steps.by_refs(work),
        "dense optax": jax_steps.stock(work, wrap=False),
    }
    return race_steps(f"Main step, {ids} ids", ours | peers(work) | jax_alone, rounds=24)


def rowwise(work: Work, ids: str) -> Result:
    tx = tfl.optimizers.sparse_adagrad(LEARNING_RATE, rowwise=True)
    entrants = both_routes(work, tx) | {"FBGEMM": peer_steps.fbgemm(work, rowwise=True)}
    return race_steps(f"Row-wise Adagrad, {ids} ids", entrants)


def lazy_adam(work: Work, ids: str) -> Result:
    entrants = {
        WRAPPED: jax_steps.stock(work, wrap=True, tx=optax.adam(1e-3), lazy=True),
        OURS: jax_steps.by_grad(work, tfl.optimizers.lazy(optax.adam(1e-3))),
        "PyTorch": peer_steps.pytorch(work, lazy_adam=True),
    }
    return race_steps(f"Lazy Adam, {ids} ids", entrants)


def bags(work: Work, ids: str) -> Result:
    work = replace(work, tables=BAGS)
    return race_steps(f"Bags of 20, {ids} ids", both_routes(work) | peers(work))


def mixed_tables(work: Work, ids: str) -> Result:
    work = replace(work, tables=MIXED_TABLES, mlp=True)
    return race_steps(f"26 tables and an MLP, {ids} ids", both_routes(work) | peers(work))


def run() -> list[Result]:
    return [
        benchmark(Work(zipf=ids == "Zipf"), ids)
        for benchmark in (main_step, rowwise, lazy_adam, bags, mixed_tables)
        for ids in IDS
    ]
