"""What the pass has to know when its step is a Keras model's `train_step`."""

from collections.abc import Callable
from typing import Any


def variable_names(step: Callable[..., Any]) -> dict[str, str]:
    """By path among the arguments: the step gets the variables' values in four lists."""
    if (model := _model_of(step)) is None:
        return {}
    lists = (
        *(model.trainable_variables, model.non_trainable_variables),
        *(model.optimizer.variables, model.metrics_variables),
    )
    return {f"state[{i}][{j}]": x.path for i, own in enumerate(lists) for j, x in enumerate(own)}


def prepare_for_fit(step: Callable[..., Any], lazy: bool) -> None:
    """Refuses now what it can, because `fit` drops the model's weights if its first step raises."""
    if (model := _model_of(step)) is None:
        return
    optimizer = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if lazy and getattr(optimizer, "gradient_accumulation_steps", None):
        raise ValueError(
            "gradient_accumulation_steps holds gradients back for a later step, so lazy=True would "
            "apply only the last batch's rows. Use a larger batch, or drop lazy=True."
        )
    model.train_function = None  # or a model that has trained would keep its compiled plain step


def _model_of(step: Callable[..., Any]) -> Any:
    model = getattr(step, "__self__", None)
    return model if hasattr(model, "stateless_call") and step.__name__ == "train_step" else None
