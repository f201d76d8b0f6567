"""Shares work among a process's threads, and its outcome among a job's processes."""

import itertools
import os
import pickle
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import jax

T = TypeVar("T")

_PATIENCE_MS = 7 * 24 * 3600 * 1000  # JAX itself ends a job that has lost a process
_teams = itertools.count()


def in_threads(act: Callable[..., T], items: Iterable[Any], idle: int = 2) -> list[T]:
    """`idle` threads are expected to wait for the disk. One item is not worth a thread."""
    if len(items := list(items)) < 2:
        return list(map(act, items))
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 10) + idle) as pool:
        return list(pool.map(act, items))


class Team:
    """The processes in one save or restore. All make the same calls, and return or raise alike.

    They talk through JAX's coordinator. A collective in the background could meet a step's.
    """

    def __init__(self) -> None:
        self._name, self._round = f"tfl/checkpoints/{next(_teams)}", 0

    def each(self, act: Callable[[], T]) -> list[T]:
        """What `act` returns in each process."""
        if jax.process_count() == 1:
            return [act()]
        from orbax.checkpoint import multihost

        result, error = None, None
        try:
            result = act()
        except Exception as raised:
            error = raised
        client, self._round = multihost.get_jax_distributed_client(), self._round + 1
        key = f"{self._name}/{self._round}"
        client.key_value_set_bytes(f"{key}/{jax.process_index():09}", pickle.dumps((result, error)))
        client.wait_at_barrier(key, _PATIENCE_MS)
        outcomes = [pickle.loads(x) for _, x in sorted(client.key_value_dir_get_bytes(key))]
        client.key_value_delete(f"{self._name}/{self._round - 1}")  # all have read that one
        if failure := error or next((x for _, x in outcomes if x), None):
            raise failure
        return [x for x, _ in outcomes]

    def first(self, act: Callable[[], T]) -> T:
        """Process 0 acts for all, so that they agree about a directory that others may change."""
        return cast(T, self.each(lambda: None if jax.process_index() else act())[0])
