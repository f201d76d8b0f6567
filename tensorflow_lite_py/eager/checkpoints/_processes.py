"""Lets one process decide for all, so that they agree about a directory that others may change."""

import pickle
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all

T = TypeVar("T")


def on_first_process(act: Callable[[], T]) -> T:
    """Every process must call it. Process 0 acts, and all return or raise what it does."""
    if jax.process_count() == 1:
        return act()
    result, error = None, None
    if jax.process_index() == 0:
        try:
            result = act()
        except Exception as raised:
            error = raised
    own = np.frombuffer(pickle.dumps((result, error)), np.uint8)
    size = int(broadcast_one_to_all(np.int32(len(own))))
    shared = broadcast_one_to_all(np.resize(own, size))
    outcome, failure = pickle.loads(np.asarray(shared, np.uint8).tobytes())
    if failure:
        raise error or failure
    return outcome
