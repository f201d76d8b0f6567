"""The samplers: their arguments, and the expected counts that go with a sample."""

import math
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .. import kernels
from .._arrays import as_ids, as_key, as_size, as_values, check_not_negative, concrete, promoting
from ._distinct import draw_distinct
from ._distributions import Distribution, LogUniform, Tabulated, Uniform

_LEAST_PROBABILITY = 1e-30  # float32 could not count the tries that a rarer id takes


class SampledValues(NamedTuple):
    """The named tuple that a sampler returns, and that the sampled losses take.

    Attributes:
        sampled_candidates: int32 `[num_sampled]`, the ids drawn. The whole batch shares them.
        true_expected_count: float32, how often each label is expected in a draw; 0 for padding.
        sampled_expected_count: the same for each id drawn.
    """

    sampled_candidates: jax.Array
    true_expected_count: jax.Array
    sampled_expected_count: jax.Array


def uniform(
    key: jax.Array, labels: ArrayLike, num_sampled: int, range_max: int, *, unique: bool = True
) -> SampledValues:
    """Draws ids from `[0, range_max)`, all equally likely. The whole batch shares them.

    Args:
        key: a JAX random key. Use a new one for each step.
        labels: the true ids, of any shape, and -1 for padding. They do not change what is drawn.
        num_sampled: how many ids to draw; static.
        range_max: the number of ids; static, and at most 2³¹ − 2.
        unique: whether to draw again after a repeat, so that the ids are distinct.

    Returns:
        The ids, and how often each of them and each label is expected in a draw.

    >>> values = tfl.sampling.uniform(jax.random.key(0), [3], 2, 8, unique=False)
    >>> values.sampled_candidates.shape, values.true_expected_count.tolist()
    ((2,), [0.25])
    """
    return _sample(Uniform(_size(range_max, "range_max")), key, labels, num_sampled, unique)


def log_uniform(
    key: jax.Array, labels: ArrayLike, num_sampled: int, range_max: int, *, unique: bool = True
) -> SampledValues:
    """Draws id `k` with probability `log((k + 2) / (k + 1)) / log(range_max + 1)`.

    Args:
        key, labels, num_sampled, range_max, unique: as in `uniform`.

    Returns:
        A sample that is close to Zipf's law, so suits ids that are sorted with the commonest first.

    >>> values = tfl.sampling.log_uniform(jax.random.key(0), [0], 4, 3, unique=False)
    >>> round(values.true_expected_count.item(), 4)
    2.0
    """
    return _sample(LogUniform(_size(range_max, "range_max")), key, labels, num_sampled, unique)


@jax.tree_util.register_pytree_node_class
class Unigram:
    """A sampler that draws each id in proportion to `count ** distortion`.

    Make it once, outside `jit`: that sorts the counts, and it then holds 12 bytes for each id. It
    is a pytree. Pass a large one to the step as an argument, or it is compiled in as a constant.

    Args:
        counts: one number for each id, in any order. An id whose count is 0, or whose probability
            is under 1e-30, is never drawn and cannot be a label in a loss. So add 1 to the counts
            if any id can occur.
        distortion: 1 follows the counts, 0 is uniform, and word2vec uses 0.75.

    >>> sampler = tfl.sampling.Unigram([9, 0, 1], distortion=0.5)
    >>> sampler(jax.random.key(0), [0, 1, 2], 4, unique=False).true_expected_count.tolist()
    [3.0, 0.0, 1.0]
    """

    def __init__(self, counts: ArrayLike, *, distortion: float = 1.0) -> None:
        self._distribution = Tabulated.of(_probabilities(*as_values((counts, distortion))))

    def __call__(
        self, key: jax.Array, labels: ArrayLike, num_sampled: int, *, unique: bool = True
    ) -> SampledValues:
        """Draws ids. The arguments and the result are those of `uniform`."""
        return _sample(self._distribution, key, labels, num_sampled, unique)

    def tree_flatten(self) -> tuple[tuple[Tabulated], None]:
        return (self._distribution,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Tabulated]) -> Self:
        sampler = object.__new__(cls)
        (sampler._distribution,) = children
        return sampler


def _probabilities(counts: Any, distortion: Any) -> np.ndarray:
    host, power = concrete(counts), concrete(distortion)
    if host is None or power is None:
        raise TypeError(
            "counts and distortion must be known on the host. Make the Unigram outside jit, then "
            "pass it in or close over it."
        )
    if power.shape or power.dtype.kind not in "iuf" or not np.isfinite(power):
        raise ValueError(f"distortion must be one finite number, got {distortion!r}.")
    if host.dtype.kind in "OSUT":
        raise TypeError(
            f"counts must be an array of numbers, got a {type(counts).__name__} that NumPy reads "
            f"as {host.dtype}. Put the count of id i at position i, as np.bincount does."
        )
    if host.ndim != 1 or not 0 < len(host) <= kernels.MAX_HEIGHT:
        raise ValueError(f"counts must be a vector with a number for each id, got {host.shape}.")
    check_not_negative(host, "counts")
    weights = host.astype(np.float64)
    if not 0 < weights.max() < math.inf:
        raise ValueError(f"counts must be finite and not all 0, but the largest is {host.max()}.")
    logs = float(power) * np.log(weights[weights > 0])  # a power itself could overflow
    weights[weights > 0] = np.exp(logs - logs.max())
    weights /= weights.sum()
    weights[weights < _LEAST_PROBABILITY] = 0
    return weights


def _size(value: Any, name: str) -> int:
    return as_size(value, name, kernels.MAX_HEIGHT)


def _sample(
    distribution: Distribution, key: jax.Array, labels: ArrayLike, num_sampled: int, unique: bool
) -> SampledValues:
    key, labels = as_values((key, labels))
    count, ids = _size(num_sampled, "num_sampled"), as_ids(labels, "labels")
    kernels.check_in_range(labels, "labels", distribution.size, padding_id=-1)
    support = distribution.support if isinstance(distribution, Tabulated) else distribution.size
    if unique and count > support:
        raise ValueError(
            f"num_sampled is {count}, but only {support} distinct ids can be drawn. Lower it, or "
            "pass unique=False."
        )
    return _draw(distribution, as_key(key), ids, count, bool(unique))


@partial(jax.jit, static_argnames=("count", "unique"))
@promoting()
def _draw(
    distribution: Distribution, key: jax.Array, labels: jax.Array, count: int, unique: bool
) -> SampledValues:
    if unique:
        sampled, repeats = draw_distinct(distribution, key, count)
    else:
        sampled, repeats = distribution.draw(key, count), jnp.float32(0)

    def expected(ids: jax.Array) -> jax.Array:
        """TensorFlow's estimate: the chance of coming up in as many tries as this draw took."""
        chance = jnp.minimum(distribution.probability(ids), 1)
        at_least_once = -jnp.expm1((count + repeats) * jnp.log1p(-chance))
        return jnp.where(repeats == 0, count * chance, at_least_once)

    otherwise = jnp.where(kernels.is_padding(labels, -1), np.float32(0), np.float32(np.nan))
    labels = kernels.saturate_ids(labels, distribution.size)
    inside = labels.clip(0, distribution.size - 1)
    of_labels = jnp.where(labels == inside, expected(inside), otherwise)
    return SampledValues(sampled, of_labels, expected(sampled))
