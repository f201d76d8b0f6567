import ast
import doctest
import importlib
import inspect
import pkgutil
import typing

import jax
import jax.numpy as jnp
import optax
import pytest

import tensorflow_lite_py as tfl

MODULES = [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(tfl.__path__, "tensorflow_lite_py.")
]


def examples_in(module):
    """From the source, because doctest's finder skips what has been given a public module."""
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        is_definition = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if is_definition and ">>>" in (text := ast.get_docstring(node) or ""):
            name = f"{module.__name__}.{getattr(node, 'name', '')}"
            yield doctest.DocTestParser().get_doctest(text, vars(module), name, None, None)


EXAMPLES = [example for module in MODULES for example in examples_in(module)]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_docstring_example(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example.globs.update(jax=jax, jnp=jnp, optax=optax, tfl=tfl)
    assert doctest.DocTestRunner().run(example).failed == 0


PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (tfl, tfl.optimizers, tfl.metrics, tfl.distribute, tfl.sampling, tfl.losses)
    for name in module.__all__
}
FUNCTIONS = {name: x for name, x in PUBLIC.items() if inspect.isfunction(x)}
CLASSES = [x for x in PUBLIC.values() if inspect.isclass(x)]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_gives_its_arguments_its_result_and_an_example(name):
    text, signature = inspect.getdoc(PUBLIC[name]), inspect.signature(PUBLIC[name])
    described = " ".join(line.partition(":")[0] for line in text.partition("Args:")[2].splitlines())
    assert set(signature.parameters) <= set(described.replace(",", " ").split())
    assert "Returns:" in text or str(signature.return_annotation) in ("None", "Iterator[None]")
    assert ">>>" in text


def test_a_public_name_gives_a_public_module():
    for x in *FUNCTIONS.values(), *CLASSES:
        assert PUBLIC[f"{x.__module__}.{x.__qualname__}"] is x


def test_a_public_class_has_annotations_that_resolve():
    assert all(
        typing.get_type_hints(x).keys() >= inspect.get_annotations(x).keys() for x in CLASSES
    )


def test_a_public_class_has_a_docstring_of_its_own():
    # Named tuples and dataclasses are given their signature as one.
    assert [x for x in CLASSES if not x.__doc__ or x.__doc__.startswith(f"{x.__name__}(")] == []


def is_ours(x):
    return (getattr(x, "__module__", None) or "").startswith(tfl.__name__)


def classes_in(annotation):
    outer = typing.get_origin(annotation) or annotation
    inner = (x for argument in typing.get_args(annotation) for x in classes_in(argument))
    return {outer, *inner} if inspect.isclass(outer) else set(inner)


def resolved(annotation, owner):
    text = getattr(annotation, "__forward_arg__", annotation)
    if not isinstance(text, str):
        return annotation
    return eval(text, {x.__name__: x for x in CLASSES} | inspect.unwrap(owner).__globals__)


def result_of(function):
    return resolved(function.__annotations__.get("return"), function)


def results_of(cls):
    """The types of a class's public fields, and of what its methods and properties return."""
    for name, member in inspect.getmembers_static(cls):
        member = member.fget if isinstance(member, property) else member
        is_public = name == "__call__" or not name.startswith(("_", "tree_"))
        if is_public and inspect.isfunction(member) and is_ours(member):
            yield result_of(member)
    if cls is not tfl.VocabularyState:  # its fields are private
        fields = typing.get_type_hints(cls)
        yield from (x for name, x in fields.items() if not name.startswith("_"))


def test_every_class_that_a_public_name_returns_is_exported():
    annotations = [*map(result_of, FUNCTIONS.values())]
    annotations += [x for cls in CLASSES for x in results_of(cls)]
    returned = set(filter(is_ours, set().union(*map(classes_in, annotations))))
    assert {tfl.TableReport, tfl.metrics.AUCState, tfl.sampling.SampledValues} <= returned
    assert returned - set(CLASSES) == set()


def test_every_optimizer_state_is_exported():
    """A transform's annotation does not name its state, so this looks at the definitions."""
    modules = (m for m in MODULES if m.__name__.startswith(tfl.optimizers.__name__))
    states = {x for m in modules for n, x in vars(m).items() if n.endswith("State") and is_ours(x)}
    assert tfl.optimizers.FtrlState in states and states <= set(CLASSES)


def test_a_public_method_has_a_docstring():
    """The reference leaves out any that has none."""
    bare = {
        f"{cls.__name__}.{name}"
        for cls in CLASSES
        for name, member in vars(cls).items()
        if is_ours(function := getattr(member, "fget", member)) and inspect.isfunction(function)
        if not name.startswith(("_", "tree_")) and not function.__doc__
    }
    assert bare == set()
