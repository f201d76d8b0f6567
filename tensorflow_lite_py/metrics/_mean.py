"""The mean of any numbers, such as each example's loss."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ._metric import Metric
from ._rows import as_reals
from ._totals import MetricState


class Mean(Metric):
    """`Σ weight · value / Σ weight`. A value of weight 0 is left out, even if it is NaN.

    Args:
        name: what a `StreamingMetric` calls it.
        default_weights: a scalar or one for each value, applied to every batch.

    >>> metric = tfl.metrics.Mean()
    >>> state = metric.update(metric.init(), [1.0, 2.0])
    >>> metric.compute(metric.update(state, 5.0, weights=2)).item()
    3.25
    """

    def __init__(self, *, name: str = "mean", default_weights: ArrayLike | None = None) -> None:
        super().__init__(name, default_weights)

    def update(
        self, state: MetricState, values: ArrayLike, weights: ArrayLike | None = None
    ) -> MetricState:
        """Counts one more batch.

        Args:
            state: from `init` or an earlier `update`.
            values: real numbers or booleans, of any shape.
            weights: a scalar, or one for each value. They multiply the default weights.

        Returns:
            The new state.
        """
        values = as_reals(values, "values")
        return self._add(state, [values, jnp.ones_like(values, bool)], weights)

    def __call__(self, values: ArrayLike, weights: ArrayLike | None = None) -> jax.Array:
        """The value for one batch."""
        return super().__call__(values, weights)
