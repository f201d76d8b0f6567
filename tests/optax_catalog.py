"""Every optimizer and transform that optax exports, each built with ordinary arguments."""

import inspect
from functools import partial

import jax
import optax

_ARGUMENTS = {
    "learning_rate": 0.1,
    "clipping": 0.05,
    "decay": 0.9,
    "eta": 0.01,
    "gamma": 0.55,
    "key": 0,
    "max_delta": 0.3,
    "max_norm": 0.5,
    "step_size": 0.5,
    "step_size_fn": optax.linear_schedule(1.0, 0.1, 5),
    "threshold": 0.01,
    "weight_decay": 0.01,
}
_WRAPPED = {
    "apply_if_finite": lambda: optax.apply_if_finite(optax.adagrad(0.1), 2),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adagrad)(0.1),
    "masked": lambda: optax.masked(optax.adagrad(0.1), {"table": True, "w": False}),
    "partition": lambda: optax.partition(
        {2: optax.adagrad(0.1), 1: optax.adam(0.1)}, lambda p: jax.tree.map(lambda x: x.ndim, p)
    ),
    "MultiSteps": lambda: optax.MultiSteps(optax.adagrad(0.1), 2),
    "flatten": lambda: optax.flatten(optax.adagrad(0.1)),
    "conditionally_mask": lambda: optax.conditionally_mask(optax.sgd(0.1), lambda step: step > 0),
    "conditionally_transform": lambda: optax.conditionally_transform(
        optax.adagrad(0.1), lambda step: step > 0
    ),
    "freeze": lambda: optax.freeze({"table": True, "w": False}),
    "sgd with momentum": lambda: optax.sgd(0.1, 0.9, nesterov=True),
    "sgd with a schedule": lambda: optax.sgd(_ARGUMENTS["step_size_fn"]),
    "factored adafactor": lambda: optax.adafactor(0.1, min_dim_size_to_factor=2),
    "optimistic_adam": lambda: optax.optimistic_adam(0.1),
    "optimistic_adam_v2": lambda: optax.optimistic_adam_v2(0.1),
    "optimistic_gradient_descent": lambda: optax.optimistic_gradient_descent(0.1),
    "normalize_by_update_norm": optax.normalize_by_update_norm,
    "scale_by_factored_rms": optax.scale_by_factored_rms,
    "scale_by_distance_over_gradients": optax.scale_by_distance_over_gradients,
    "named_chain": lambda: optax.named_chain(("clip", optax.clip(0.3)), ("sgd", optax.sgd(0.1))),
    "selective_transform": lambda: optax.selective_transform(
        optax.sgd(0.1), freeze_mask={"table": False, "w": True}
    ),
    "snapshot": lambda: optax.snapshot("norm", optax.tree.norm),
    "skip_large_updates": lambda: optax.MultiSteps(
        optax.sgd(0.1),
        2,
        should_skip_update_fn=partial(optax.skip_large_updates, max_squared_norm=9),
    ),
    "lbfgs": lambda: optax.lbfgs(0.1, linesearch=None),
}


def _builders():
    for name in optax.__all__:
        factory = vars(optax).get(name)  # deprecated names are not in there
        if not (inspect.isfunction(factory) or hasattr(factory, "func")):
            continue
        signature = inspect.signature(factory)
        if "GradientTransformation" not in str(signature.return_annotation):
            continue
        required = {
            parameter.name
            for parameter in signature.parameters.values()
            if parameter.default is parameter.empty or parameter.name in ("key", "weight_decay")
        }
        if required <= _ARGUMENTS.keys():
            yield name, lambda f=factory, r=required: f(**{key: _ARGUMENTS[key] for key in r})


CATALOG = dict(_builders()) | _WRAPPED


def update(tx, gradients, state, params):
    """`tx.update`, with the loss value that Polyak steps ask for."""
    if isinstance(tx, optax.GradientTransformationExtraArgs):
        return tx.update(gradients, state, params, value=1.0)
    return tx.update(gradients, state, params)
