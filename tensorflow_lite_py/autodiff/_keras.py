"""What the pass has to know when its step is a Keras model's `train_step`."""

from typing import Any


def is_train_step(step: Any) -> bool:
    model = getattr(step, "__self__", None)
    return hasattr(model, "stateless_call") and step.__name__ == "train_step"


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


def prepare_for_fit(step: Any, lazy: bool) -> None:
    """Refuses now what it can, because `fit` drops the model's weights if its first step raises."""
    if lazy:
        check_can_be_lazy(step)
    step.__self__.train_function = None  # or a model that has trained keeps its compiled plain step


def check_can_be_lazy(step: Any) -> None:
    optimizer = getattr(step.__self__, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if getattr(optimizer, "gradient_accumulation_steps", None):
        raise ValueError(
            "gradient_accumulation_steps holds gradients back for a later step, so lazy=True would "
            "apply only the last batch's rows. Use a larger batch, or drop lazy=True."
        )
