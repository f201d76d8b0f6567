"""What CPU processes need before they run collectives, which go through gloo."""

import contextlib
import functools
import os
import threading
from pathlib import Path
from typing import Any

import jax


def refuse_compilation_cache() -> None:
    """A program from the cache may run them in another order than a newly compiled one does."""
    settings: Any = jax.config
    if settings.jax_compilation_cache_dir and settings.jax_enable_compilation_cache:
        raise RuntimeError(
            "With JAX's persistent compilation cache, CPU processes can disagree on the order "
            "of their collectives, and hang. Set JAX_ENABLE_COMPILATION_CACHE=false."
        )


@functools.cache
def calm_socket_threads() -> None:
    """Keeps gloo's socket thread from interrupting the thread that sends, on Linux.

    The sender holds a lock, on which the socket thread would spin for a time slice, of up to 4 ms.
    A batch thread waits its turn. Gloo's has no name, so each native thread that polls becomes one.
    """
    in_python = {thread.native_id for thread in threading.enumerate()}
    for task in Path("/proc/self/task").glob("*"):
        thread = int(task.name)
        with contextlib.suppress(OSError):  # it has ended, or this is not allowed
            polls = thread not in in_python and "poll" in (task / "wchan").read_text()
            if polls and os.sched_getscheduler(thread) == os.SCHED_OTHER:
                os.sched_setscheduler(thread, os.SCHED_BATCH, os.sched_param(0))
