"""Runs the benchmarks, and writes their figures as JSON and as a chart."""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import WRAPPED, Result, run_suite, write_figures

SUITES = [
    "training",
    "one_line",
    "wrapping",
    "any_step",
    "scaling",
    "models",
    "processes",
    "raw_ids",
    "text_features",
    "vocabulary",
    "row_store",
    "word2vec",
    "retrieval",
    "quantized",
    "ops",
    "pooling",
    "eager",
    "checkpoints",
]
PEERS = {"TensorFlow": "#f28e2b", "PyTorch": "#e15759", "FBGEMM": "#76b7b2", "JAX refs": "#9c755f"}


def draw(results: list[Result], path: Path) -> None:
    """One panel for each training step, with this library's default route beside its peers."""
    figure = Figure(figsize=(9, 0.65 * len(results)), layout="constrained")
    for axes, result in zip(figure.subplots(len(results) // 2, 2).flat, results, strict=True):
        times = {k: ms for k, ms in result.milliseconds.items() if k in PEERS or k == WRAPPED}
        colors = [PEERS.get(name, "#2f5d9e") for name in times]
        axes.bar_label(axes.barh(list(times), list(times.values()), color=colors), fmt=" %.1f ms")
        axes.set_title(result.work, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.25 * max(times.values())))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("out"))
    flags = parser.parse_args()
    if unknown := set(flags.suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(unknown)}; choose from {', '.join(SUITES)}")

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave GPU memory to PyTorch
    suites = flags.suites or SUITES
    # A process for each suite, because the peers do not give all their memory back.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        results = dict(zip(suites, pool.map(run_suite, suites), strict=True))

    write_figures(flags.out / "benchmarks.json", results)
    if "training" in results:
        draw(results["training"], flags.out / "benchmarks.png")
    print(f"Wrote the figures to {flags.out}")


if __name__ == "__main__":
    main()
