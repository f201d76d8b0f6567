"""Times contenders in turns, so that a noisy machine slows them all alike."""

import gc
import importlib.metadata
import json
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from subprocess import PIPE, Popen
from types import ModuleType
from typing import Any

import jax

from tensorflow_lite_py import kernels

OURS = "tfl"
WRAPPED = "tfl, row_sparse"  # the default route
PACKAGES = {"jax", "optax", "flax", "keras", "tensorflow_cpu", "torch", "fbgemm_gpu_cpu"}
PACKAGES |= {"faiss_cpu", "torchrec"}


@dataclass
class Contender:
    """`run` must return only when its work is done. `prepare` makes its arguments, untimed."""

    run: Callable[..., Any]
    prepare: Callable[[int], tuple[Any, ...]] = lambda call: ()


@dataclass
class Result:
    work: str
    milliseconds: dict[str, float]

    def __str__(self) -> str:
        first = next(iter(self.milliseconds.values()))
        rows = [
            f"  {name:<34}{ms:10.3f} ms {ms / first:8.2f}×"
            for name, ms in self.milliseconds.items()
        ]
        return "\n".join([self.work, *rows])


def peer(module: str) -> ModuleType | None:
    """Imports a peer's library, or says that it is skipped."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        print(f"skipped {module}: {error}")
        return None


def cpu_peer(module: str) -> ModuleType | None:
    """Like `peer`, for a library that is installed for the CPU alone."""
    if jax.default_backend() == "cpu":
        return peer(module)
    print(f"skipped {module}: it would run on the CPU, and JAX on a {jax.default_backend()}")
    return None


@contextmanager
def in_processes(commands: Sequence[Sequence[object]], **variables: str) -> Iterator[Contender]:
    """Runs modules that do a step for each line that they read, and answer with `report`."""
    options = {"stdin": PIPE, "stdout": PIPE, "text": True, "bufsize": 1}
    with ExitStack() as stack:
        children = [
            stack.enter_context(
                Popen([sys.executable, "-m", *map(str, x)], env=os.environ | variables, **options)
            )
            for x in commands
        ]

        def run() -> float:
            for child in children:
                print(file=child.stdin)
            # Libraries print lines of their own.
            answers = [next(x for x in child.stdout if x.startswith("loss ")) for child in children]
            return float(answers[0].split()[1])

        try:
            yield Contender(run)
        finally:
            for child in children:  # all of them first, since they may wait for each other
                child.stdin.close()


def report(loss: float) -> None:
    print("loss", float(loss), flush=True)


def setting() -> dict[str, object]:
    installed = {d.name.replace("-", "_"): d.version for d in importlib.metadata.distributions()}
    return {
        "device": jax.devices()[0].device_kind,
        "kernels": kernels.backend_for().describe(),
        "cores": os.cpu_count(),
        "machine": platform.machine(),
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in sorted(PACKAGES & installed.keys())},
    }


def write_figures(path: Path, suites: dict[str, list[Result]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figures = {name: list(map(asdict, results)) for name, results in suites.items()}
    path.write_text(json.dumps(setting() | figures, indent=1) + "\n")


def run_suite(name: str) -> list[Result]:
    return importlib.import_module(f"benchmarks.{name}").run()


def race(
    work: str,
    contenders: dict[str, Contender],
    rounds: int = 12,
    turn_seconds: float = 0.12,
    warm_up: int = 3,
) -> Result:
    """Prints and returns each contender's median time. Ratios are to the first contender."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    calls = dict.fromkeys(contenders, 0)

    def call(name: str) -> float:
        arguments = contenders[name].prepare(calls[name])
        calls[name] += 1
        start = time.perf_counter()
        contenders[name].run(*arguments)
        return time.perf_counter() - start

    gc.collect()  # frees the last race's tables
    for name in contenders:
        for _ in range(warm_up):
            call(name)
    for _ in range(rounds):
        for name in contenders:
            time.sleep(0.03)  # the last contender's threads spin for a while
            deadline = time.perf_counter() + turn_seconds
            times[name].append(call(name))
            while time.perf_counter() < deadline:
                times[name].append(call(name))
    result = Result(work, {name: 1e3 * statistics.median(times[name]) for name in contenders})
    print(result, flush=True)
    return result
