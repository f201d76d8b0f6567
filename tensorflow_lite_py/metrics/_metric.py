"""What all metrics share: a state of running sums, and weights for the rows of a batch."""

import math
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, ClassVar, Generic, ParamSpec, Protocol, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._arrays import broadcasts_to, check_not_negative, is_inexact, promoting
from . import _totals
from ._totals import MetricState

State = TypeVar("State")
Batch = ParamSpec("Batch")
Compute = TypeVar("Compute", bound=Callable[..., jax.Array])


def _refusing_batches(compute: Compute) -> Compute:
    """In other libraries `compute` takes a batch, so say what it takes here."""

    @wraps(compute)
    def checked(self: Any, state: Any = None, *batch: Any, **named: Any) -> jax.Array:
        if batch or named or not hasattr(state, "_fields"):  # every state is a named tuple
            raise TypeError(
                "compute takes only a state, from init or update, but got "
                f"{'a batch' if batch or named else type(state).__name__}. For the value of one "
                "batch, call the metric itself: metric(predictions, targets)."
            )
        return compute(self, state)

    return cast(Compute, checked)


class _Updates(Protocol[Batch]):
    def update(self, state: Any, *args: Batch.args, **kwargs: Batch.kwargs) -> Any: ...


class AnyMetric(Generic[State]):
    """Holds only settings. A subclass defines `init`, `update`, `merge` and `_compute`."""

    name = "metric"  # a subclass gives its default here
    _compute: Callable[..., jax.Array]

    def __init__(
        self, *, name: str | None = None, default_weights: ArrayLike | None = None
    ) -> None:
        if default_weights is not None:
            check_not_negative(default_weights, "default_weights")
        self.name, self.weights = self.name if name is None else name, default_weights

    def __call__(self: _Updates[Batch], *args: Batch.args, **kwargs: Batch.kwargs) -> jax.Array:
        """The value for one batch. The arguments are those of `update`, after the state."""
        metric: Any = self
        return metric.compute(self.update(metric.init(), *args, **kwargs))

    @_refusing_batches
    def compute(self, state: State) -> jax.Array:
        """The metric's value, or 0 if nothing has been counted."""
        return self._compute(state)

    def reset(self, state: State) -> State:
        """The empty state, on the same devices as `state`."""
        return jax.tree.map(jnp.zeros_like, state)


class Metric(AnyMetric[MetricState]):
    """Running sums. A subclass defines `update`, which hands `_add` each row's terms.

    By default there are two sums, and the value is their ratio. `_SUMS` and `_value` change that.
    """

    _SUMS: ClassVar[int] = 2

    def init(self) -> MetricState:
        """The state in which nothing has been counted."""
        return _totals.empty(self._SUMS)

    def merge(self, a: MetricState, b: MetricState) -> MetricState:
        """Combines two states into one that counts the batches of both."""
        return _totals.add(a, b)

    def _compute(self, state: MetricState) -> jax.Array:
        return _compute(self._value, state)

    @staticmethod
    def _value(sums: jax.Array) -> jax.Array:
        return jnp.where(sums[1] == 0, 0, sums[0] / jnp.where(sums[1] == 0, 1, sums[1]))

    def _add(
        self, state: MetricState, terms: Sequence[jax.Array], weights: ArrayLike | None
    ) -> MetricState:
        """`terms` has, for each sum, a number for each row. Unweighted counts add up exactly."""
        if len(terms) != self._SUMS:
            raise ValueError(f"{self.name} has {self._SUMS} sums, but got {len(terms)} terms.")
        return _add(state, terms, weight_factors(self.weights, weights, terms[0].shape))


def weight_factors(
    defaults: ArrayLike | None, weights: ArrayLike | None, rows: tuple[int, ...]
) -> list[jax.Array]:
    """Those of the two that were given, checked against the shape of the rows."""
    given = {"default_weights": defaults, "weights": weights}
    return [_row_weights(x, name, rows) for name, x in given.items() if x is not None]


def product_of(factors: list[jax.Array], rows: tuple[int, ...]) -> jax.Array:
    """Each row's weight. A traced one cannot raise, so if negative it spoils the value."""
    dtype = jnp.result_type(float)
    weights = math.prod(jnp.where(w < 0, jnp.nan, w.astype(dtype)) for w in factors)
    return jnp.broadcast_to(jnp.asarray(weights, dtype), rows)


def _row_weights(value: ArrayLike, name: str, rows: tuple[int, ...]) -> jax.Array:
    check_not_negative(value, name)
    weights = jnp.asarray(value)
    if weights.ndim == len(rows) + 1 and weights.shape[-1] == 1:
        weights = weights[..., 0]
    # Lower ranks would broadcast along the last row axis, which is rarely what was meant.
    if weights.ndim not in (0, len(rows)) or not broadcasts_to(weights.shape, rows):
        raise ValueError(
            f"{name} must be a scalar or one for each row, shape {rows}; got {np.shape(value)}."
        )
    return weights


@jax.jit
@promoting()
def _add(state: MetricState, terms: Sequence[jax.Array], factors: list[jax.Array]) -> MetricState:
    dtype = jnp.result_type(float)
    floats = jnp.stack([x.ravel().astype(dtype) for x in terms])
    if factors:
        weights = product_of(factors, terms[0].shape).ravel()
        floats = jnp.where(weights == 0, 0, floats * weights)
    sums, counts = floats.sum(1), jnp.zeros(len(terms), jnp.int32)
    if not (factors or any(map(is_inexact, terms))):
        exact = (sums < 2**30) & (floats >= 0).all(1)
        counts = jnp.where(exact, jnp.stack([x.astype(jnp.int32).sum() for x in terms]), 0)
        sums = jnp.where(exact, 0, sums)
    return _totals.add(state, _totals.of_sums(counts, sums))


@partial(jax.jit, static_argnums=0)
@promoting()
def _compute(value: Callable[[jax.Array], jax.Array], state: MetricState) -> jax.Array:
    return value(_totals.values(state))
