"""The mean of any numbers, such as each example's loss."""

import jax.numpy as jnp
from jax.typing import ArrayLike

from ._metric import Metric
from ._rows import as_reals
from ._totals import MetricState


class Mean(Metric):
    """`Σ weight · value / Σ weight`. A value of weight 0 is left out, even if it is NaN.

    Args:
        name: what a `StreamingMetric` calls it; by default `"mean"`.
        default_weights: a scalar or one for each value, applied to every batch.

    >>> metric = tfl.metrics.Mean()
    >>> state = metric.update(metric.init(), [1.0, 2.0])
    >>> metric.compute(metric.update(state, 5.0, weights=2)).item()
    3.25
    """

    name = "mean"

    def update(
        self, state: MetricState, values: ArrayLike, weights: ArrayLike | None = None
    ) -> MetricState:
        """The state after one more batch.

        Args:
            state: from `init` or an earlier `update`.
            values: real numbers or booleans, of any shape.
            weights: a scalar, or one for each value. They multiply the default weights.
        """
        values = as_reals(values, "values")
        return self._add(state, [values, jnp.ones_like(values, bool)], weights)
