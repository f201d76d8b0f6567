"""Checks and shapes for the rows of a batch."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._arrays import as_ids, check_fits
from ._metric import Metric
from ._totals import MetricState


class IdMetric(Metric):
    """Of predicted ids against targets. `_terms` gives each row's terms from the two."""

    _terms: Callable[..., list[jax.Array]]

    def update(
        self,
        state: MetricState,
        predictions: ArrayLike,
        targets: ArrayLike,
        weights: ArrayLike | None = None,
    ) -> MetricState:
        """The state after one more batch. Negative ids are padding.

        Args:
            state: from `init` or an earlier `update`.
            predictions: `[..., k]` ids, as from `tfl.top_k`. For a ranking metric, best first.
            targets: `[..., t]` ids, each row a set, or `[...]` for one target per row.
            weights: a scalar, or one for each row. They multiply the default weights.
        """
        predictions = check_has_rows(as_ids(predictions, "predictions"), "predictions")
        targets = id_rows(targets, "targets", predictions.shape[:-1])
        return self._add(state, self._terms(predictions, targets), weights)


def check_has_rows(array: jax.Array, name: str) -> jax.Array:
    if array.ndim < 2:
        raise ValueError(
            f"{name} must be [rows, width], got shape {array.shape}. Use x[None] for one row, or "
            "x[:, None] for one id in each row."
        )
    return array


def id_rows(value: ArrayLike, name: str, rows: tuple[int, ...]) -> jax.Array:
    ids = as_ids(value, name)
    if ids.shape == rows:
        return ids[..., None]
    if ids.shape[:-1] != rows:
        raise ValueError(
            f"{name} must have a row for each of predictions' rows, {rows}; got shape {ids.shape}."
        )
    return ids


def as_reals(value: ArrayLike, name: str) -> jax.Array:
    check_fits(value, name)
    array = jnp.asarray(value)
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}. Pass .real or abs.")
    return array
