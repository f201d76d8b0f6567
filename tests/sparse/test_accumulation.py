import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import tensorflow_lite_py as tfl
from tests.recommender_step import pairwise_loss, random_tables, triples
from tests.support import MIB, assert_close, integers, is_sparse, normal, struct, temporaries


def stacked(values, ids, shape):
    make = lambda values, ids: tfl.IndexedSlices(values, ids, shape)  # noqa: E731
    for _ in ids.shape[:-1]:
        make = jax.vmap(make)
    return make(values, ids)


@pytest.mark.parametrize("axis", [0, 1, -3, (0, 1), (1, 0), ()])
@pytest.mark.parametrize("name", ["sum", "mean"])
def test_reductions_equal_numpys(name, axis):
    values, ids = normal(0, 2, 3, 4, 2), integers(0, 7, 2, 3, 4)  # 6 is padding
    dense = np.einsum("abnr,abnw->abrw", np.eye(7)[ids][..., :6], values)
    result = getattr(stacked(values, ids, (6, 2)), name)(axis)
    assert is_sparse(result)
    assert_close(result, getattr(dense, name)(axis))


@pytest.mark.parametrize("value", [60_000, 2**-24])
def test_a_float16_mean_neither_overflows_nor_vanishes(value):
    stack = stacked(jnp.full((8, 1), value, jnp.float16), jnp.ones((8, 1), jnp.int32), (2,))
    assert stack.mean(0).dtype == jnp.float16
    assert stack.mean(0).to_dense().tolist() == [0, value]
    assert bool(jnp.isinf(stack.sum(0).values).any()) == (value > 1)


@pytest.mark.parametrize("axis", [None, 1, -1, (0, 1)])
def test_only_batch_axes_are_reduced(axis):
    with pytest.raises(ValueError, match="must name batch axes"):
        stacked(jnp.ones((2, 1)), jnp.ones((2, 1), jnp.int32), (3,)).sum(axis)


def test_an_empty_stack_has_a_sum_and_no_mean():
    stack = stacked(jnp.ones((0, 1)), jnp.ones((0, 1), jnp.int32), (2,))
    assert stack.sum(0).to_dense().tolist() == [0, 0]
    with pytest.raises(ValueError, match="no mean"):
        stack.mean(0)


TX = tfl.optimizers.lazy(optax.adam(0.1))


def stack_of(params, batches):
    return lax.map(lambda batch: tfl.grad(pairwise_loss)(params, batch), batches)


def accumulating_step(params, state, batches):
    gradients = jax.tree.map(lambda g: g.sum(0), stack_of(params, batches), is_leaf=is_sparse)
    updates, state = TX.update(gradients, state, params)
    return optax.apply_updates(params, updates), state


def test_micro_batches_step_as_one_batch_does_and_cost_their_rows():
    params, batches = random_tables(50), triples(4, 5, 20)
    gradients = jax.grad(pairwise_loss)(params, np.concatenate(batches, 1))
    # From a new state, dense Adam does not move an untouched row either.
    updates, state = optax.adam(0.1).update(gradients, TX.init(params))
    actual = jax.jit(accumulating_step)(params, TX.init(params), batches)
    assert_close(actual, (optax.apply_updates(params, updates), state), 1e-4, 1e-5)

    large = dict.fromkeys(params, struct(10**6, 8))
    arguments = large, jax.eval_shape(TX.init, large), batches
    assert temporaries(accumulating_step, *arguments, donate=(0, 1)) < MIB


def in_a_carry(params, batches):
    gradient = lambda batch: tfl.grad(pairwise_loss)(params, batch)["users"]  # noqa: E731
    return lax.scan(lambda total, x: (total + gradient(x), None), gradient(batches[0]), batches)


@pytest.mark.parametrize(
    "attempt",
    [
        in_a_carry,
        lambda *a: jax.tree.map(lambda g: g.sum(0), stack_of(*a)),
        lambda *a: jax.tree.map(lambda g: g.mean(0), stack_of(*a)),
        lambda *a: TX.update(stack_of(*a), TX.init(a[0])),
        lambda p, b: (tx := tfl.optimizers.lazy(optax.MultiSteps(optax.sgd(1.0), 2))).update(
            tfl.grad(pairwise_loss)(p, b[0]), tx.init(p)
        ),
    ],
)
def test_other_ways_to_accumulate_point_to_this_one(attempt):
    with pytest.raises((TypeError, ValueError), match=r"\.sum\(0\) or \.mean\(0\)"):
        jax.eval_shape(attempt, random_tables(50), triples(4, 5, 20))
