"""Eager mode recognises four callers by their stack frames. A failure here means that JAX or optax
has changed one: read its new source, and bring `_callers.py` up to date."""

import jax
import jax.numpy as jnp
import optax
import pytest

import tensorflow_lite_py as tfl
from tensorflow_lite_py import _callers


def test_optax_taking_a_learning_rate():
    answers = []

    class Rate:
        def __rmul__(self, sign):
            answers.append(_callers.scales_by_learning_rate())
            return sign

    optax.sgd(Rate()), 2 * Rate()
    assert answers == [True, False]


def test_a_flattening_that_drops_its_leaves():
    answers = []

    class Node:
        pass

    def flatten(node):
        answers.append(_callers.wants_only_structure())
        return (), None

    jax.tree_util.register_pytree_node(Node, flatten, lambda *_: Node())
    jax.tree.structure([Node()]), jax.tree.leaves([Node()])
    assert answers == [True, False]


def test_iterating_over_a_split_array():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    x = jax.device_put(jnp.arange(8.0).reshape(4, 2), jax.NamedSharding(mesh, jax.P("x")))
    with tfl.GradientTape() as tape:
        tape.watch(x)
        total = sum(number * row.sum() for number, row in enumerate(x))
    assert tape.gradient(total, x).to_dense().tolist() == [[0, 0], [1, 1], [2, 2], [3, 3]]


def test_filling_an_array_on_given_devices():
    placed, x = jax.device_put(jnp.ones(2), jax.devices()[0]), jnp.float32(2)
    with tfl.GradientTape() as tape:
        tape.watch(x)
        with pytest.raises(TypeError, match="placed on given devices"):
            jnp.full_like(placed, x)
        total = jnp.full(2, x).sum()
    assert tape.gradient(total, x) == 2
