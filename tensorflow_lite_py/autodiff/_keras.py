"""What the pass has to know when its step is a Keras model's `train_step`."""

import inspect
import sys
from typing import Any

from ._keras_state import keeper_of


def is_train_step(step: Any) -> bool:
    model = getattr(step, "__self__", None)
    return hasattr(model, "stateless_call") and step.__name__ == "train_step"


def train_step_in(step: Any) -> Any | None:
    """The model's own method, under any decorators."""
    method = inspect.unwrap(step, stop=is_train_step)
    return method if is_train_step(method) else None


def variable_names(step: Any) -> dict[str, str]:
    """By path among the arguments: the step gets the variables' values in four lists."""
    if not is_train_step(step):
        return {}
    model = step.__self__
    lists = (
        *(model.trainable_variables, model.non_trainable_variables),
        *(model.optimizer.variables, model.metrics_variables),
    )
    return {f"state[{i}][{j}]": x.path for i, own in enumerate(lists) for j, x in enumerate(own)}


def prepare_for_fit(step: Any) -> None:
    model = step.__self__
    if isinstance(model, getattr(sys.modules.get("flax.nnx"), "Module", ())):
        raise ValueError(
            "In its NNX mode, Keras ignores a train_step that is set on the model. Unset "
            "KERAS_NNX_ENABLED."
        )
    keeper_of(model)
    if train_step_in(model.train_step) == step:  # not `super().train_step`, in the midst of `fit`
        model.train_function = None  # or a model that has trained keeps its compiled plain step


def check_can_be_lazy(step: Any) -> None:
    optimizer = getattr(step.__self__, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if getattr(optimizer, "gradient_accumulation_steps", None):
        raise ValueError(
            "gradient_accumulation_steps holds gradients back for a later step, so lazy=True would "
            "apply only the last batch's rows. Use a larger batch, or drop lazy=True."
        )
