"""Keeps a copy of a Keras model from losing its wrapped `train_step` without a word.

Keras copies and pickles a model by saving it, and a saved model holds no attributes. Its files must
open where this library is missing, so they cannot hold the wrapper either.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from ._keras_state import intercept
from ._speed_up import unwrapped

Wrap = Callable[[Any], Any]


def follow_copies(model: Any, wrapper: Any, wrap: Wrap) -> None:
    """`wrap` made `wrapper` from the model's `train_step`, and can do the same for a copy."""
    if "_copier" not in vars(model):
        model._copier = _Copier(model)
    wrapper._wrap_again = wrap


def wrapped_copy(load: Callable[..., Any], saved: tuple[Any, ...], wrap: Wrap) -> Any:
    """Pickles name this function."""
    model = load(*saved)
    model.train_step = wrap(model.train_step)
    return model


class _Copier:
    def __init__(self, model: Any) -> None:
        self._model, self._is_copying = model, False
        intercept(model, "__reduce_ex__", self._reduce)
        for method in "get_config", "get_compile_config":  # to save or clone, Keras calls these
            intercept(model, method, self._describe)

    def _reduce(self, reduce: Callable[[int], Any], protocol: int) -> Any:
        step = self._model.train_step
        plain, lazy = unwrapped(step)
        if plain is step or not inspect.ismethod(plain):  # other decorators cannot be applied again
            return reduce(protocol)
        self._is_copying = True
        try:
            return wrapped_copy, (*reduce(protocol), functools.partial(step._wrap_again, lazy=lazy))
        finally:
            self._is_copying = False

    def _describe(self, get_config: Callable[[], Any]) -> Any:
        step = inspect.unwrap(self._model.train_step, stop=lambda x: unwrapped(x)[1])
        if unwrapped(step)[1] and not self._is_copying:
            warnings.warn(
                f"Keras does not save or clone the lazy train_step of {self._model.name!r}, so the "
                "new model will move every row. Before you train it, run model.train_step = "
                "tfl.row_sparse(model.train_step, lazy=True) on it.",
                stacklevel=1,  # so that it shows once, however often the model is saved
            )
        return get_config()
