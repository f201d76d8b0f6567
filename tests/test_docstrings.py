import doctest
import importlib
import inspect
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
def test_docstring_example(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.globs.update(jax=jax, jnp=jnp, optax=optax, tfl=tfl)
    assert doctest.DocTestRunner().run(example).failed == 0


PUBLIC = {
    f"{module.__name__}.{name}": member
    for module in (tfl, tfl.optimizers, tfl.metrics, tfl.distribute, tfl.sampling, tfl.losses)
    for name in module.__all__
    if inspect.isfunction(member := getattr(module, name))
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_function_gives_its_arguments_its_result_and_an_example(name):
    text, signature = inspect.getdoc(PUBLIC[name]), inspect.signature(PUBLIC[name])
    described = " ".join(line.partition(":")[0] for line in text.partition("Args:")[2].splitlines())
    assert set(signature.parameters) <= set(described.replace(",", " ").split())
    assert "Returns:" in text or str(signature.return_annotation) in ("None", "Iterator[None]")
    assert ">>>" in text


def test_a_public_class_has_a_docstring_of_its_own():
    modules = tfl, tfl.optimizers, tfl.metrics, tfl.distribute, tfl.sampling, tfl.losses
    members = (getattr(module, name) for module in modules for name in module.__all__)
    assert [x for x in members if inspect.isclass(x) and not x.__doc__] == []
