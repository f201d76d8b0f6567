import doctest
import importlib
import pkgutil

import jax
import jax.numpy as jnp
import optax
import pytest

import tensorflow_lite_py as tfl

MODULES = [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(tfl.__path__, "tensorflow_lite_py.")
]
EXAMPLES = [test for m in MODULES for test in doctest.DocTestFinder().find(m) if test.examples]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_docstring_example(example):
    example.globs.update(jax=jax, jnp=jnp, optax=optax, tfl=tfl)
    assert doctest.DocTestRunner().run(example).failed == 0
