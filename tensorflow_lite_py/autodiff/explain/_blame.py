"""Finds the user's source line behind an equation, and what to do about it."""

import itertools
import linecache
import os
import re
import sysconfig
from pathlib import Path
from typing import Any

from jax import lax
from jax.extend.core import Primitive, primitives

from ..._jaxprs import Site
from ..._primitives import shard_map_p

StackFrame = Any  # of jaxlib's tracebacks, which does not export the class

_PACKAGE = f"{Path(__file__).parents[2]}{os.sep}"
_LIBRARIES = re.compile(r"[/\\](site|dist)-packages[/\\]|^<frozen")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")

LAZY_HELPS = "tfl.row_sparse(step, lazy=True) moves only the rows looked up, and is sparse here."
_LAZY = "take gradients with tfl.grad, and wrap the optimizer in tfl.optimizers.lazy"
_KERAS = re.compile(r"[/\\]keras\w*[/\\]src[/\\](layers|optimizers|regularizers|constraints)[/\\]")


def blame(site: Site, lazy: bool) -> tuple[str, str]:
    """Where the dense work comes from, and the remedy."""
    if not site:
        return (
            "the step's result, which holds a whole gradient or update",
            "apply it inside the step, or take it with tfl.grad to get an IndexedSlices.",
        )
    frames, primitive = _frames(site), site[-1].primitive
    transform = _optax_transform(frames)
    keras_method, keras_part = _in_keras(frames)
    owner = f"optax's {transform}" if transform else keras_method and f"Keras's {keras_method}"
    source = f"{owner} ({primitive})" if owner else primitive.name
    if frame := next(filter(_is_users, frames), None):
        code = linecache.getline(frame.file_name, frame.line_num).strip()
        source += f" at {frame.file_name}:{frame.line_num}" + (f": {code}" if code else "")
    if lazy and (transform or keras_part == "optimizers"):
        return source, (
            "this optimizer needs the whole table, so it is computed whole. Give the table one "
            "that works row by row, like Adam, and no average."
        )
    if lazy and any(x.primitive is shard_map_p for x in site):
        return source, "the rows cannot be followed out of this shard_map. Wrap the step inside it."
    if keras_part == "optimizers":
        return source, "this works on every row. Use Adagrad or plain SGD, with no weight decay."
    if keras_part in ("regularizers", "constraints"):
        return source, "this works on every row. Use weight_decay or activity_regularizer instead."
    return source, _remedy(primitive, transform)


def _remedy(primitive: Primitive, transform: str | None) -> str:
    if transform and transform.startswith(("MultiSteps", "apply_every")):
        return "this holds a whole gradient. Add up micro-batches in a lax.scan inside one step."
    if transform and "decay" in transform:
        return f"weight decay moves every row. Mask it off this table, or {_LAZY}."
    if transform:
        return f"this transform works on every row at every step. Use sgd or adagrad, or {_LAZY}."
    if primitive in (lax.dot_general_p, lax.transpose_p):
        return (
            "a matrix product reads every row, as a tied output layer does. Score a sample of "
            "looked-up rows instead, or untie the layer."
        )
    if primitive is lax.scan_p:
        return (
            "the loop's carry may only have rows added to it. Scale or use it after the loop. To "
            "look up a stack of tables, use vmap and not a loop."
        )
    return "this reads or changes every row. Apply it to the looked-up rows, not to the table."


def _frames(site: Site) -> list[StackFrame]:
    """Innermost first. A jitted function keeps the traceback of its first call, which may have
    been elsewhere, so only the frames inside it count."""
    frames: list[StackFrame] = []
    for depth, eqn in enumerate(site):
        own: list[StackFrame] = list(getattr(eqn.source_info.traceback, "frames", ()))
        if depth and site[depth - 1].primitive is primitives.jit_p:
            own = list(itertools.takewhile(lambda x: "trace_to_jaxpr" not in x.function_name, own))
        frames = own + frames
    return frames


def _is_users(frame: StackFrame) -> bool:
    name = frame.file_name
    return not (_LIBRARIES.search(name) or name.startswith((_PACKAGE, _STANDARD_LIBRARY)))


def _optax_transform(frames: list[StackFrame]) -> str | None:
    for frame in frames:
        if _is_users(frame):
            break
        factory, *inner = frame.function_name.split(".<locals>.")
        if f"{os.sep}optax{os.sep}" in frame.file_name and inner and "update" in inner[0]:
            return factory
    return None


def _in_keras(frames: list[StackFrame]) -> tuple[str, str]:
    """The innermost method of a layer, an optimizer or the like, and which of those it is."""
    for frame in itertools.takewhile(lambda frame: not _is_users(frame), frames):
        found, name = _KERAS.search(frame.file_name), frame.function_name.split(".<locals>")[0]
        if found and not name.rpartition(".")[2].startswith("assign"):
            return name, found[1]
    return "", ""
