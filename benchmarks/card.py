"""Times one training step at a GPU's batch sizes, beside PyTorch and dense optax."""

import argparse
import os
from dataclasses import replace
from pathlib import Path

import optax

from benchmarks import jax_steps, peer_steps
from benchmarks.harness import WRAPPED, Result, write_figures
from benchmarks.training import IDS, race_steps
from benchmarks.work import BAGS, MIXED_TABLES, Work

WORKS = {"main": Work(), "adam": Work(), "bags": Work(BAGS), "tables": Work(MIXED_TABLES, mlp=True)}


def race_step(name: str, batch: int, ids: str) -> Result:
    work, lazy = replace(WORKS[name], batch=batch, zipf=ids == "Zipf"), name == "adam"
    tx = optax.adam(1e-3) if lazy else None
    entrants = {
        WRAPPED: jax_steps.stock(work, wrap=True, tx=tx, lazy=lazy),
        "PyTorch": peer_steps.pytorch(work, lazy),
        "PyTorch, compiled": peer_steps.pytorch(work, lazy, compiled=True),
        "dense optax": jax_steps.stock(work, wrap=False, tx=tx),
    }
    return race_steps(f"{name}, batch of {batch:,}, {ids} ids", entrants)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.card", description=__doc__)
    parser.add_argument("step", choices=WORKS)
    parser.add_argument("--batches", type=int, nargs="+", default=[2**12, 2**16, 2**20])
    parser.add_argument("--out", type=Path, default=Path("out"))
    flags, results = parser.parse_args(), []
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave GPU memory to PyTorch
    for batch in flags.batches:
        for ids in IDS:
            results.append(race_step(flags.step, batch, ids))
            # After each race, so that a run that is cut short leaves its figures.
            write_figures(flags.out / f"gpu-{flags.step}.json", {flags.step: results})


if __name__ == "__main__":
    main()
