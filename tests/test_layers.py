"""Imports point down the layers, with no circle, and only eager mode leans on JAX's insides."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

import tensorflow_lite_py as tfl

ROOT = Path(tfl.__file__).parent
# Lowest first. A module belongs to the longest name that it starts with.
LAYERS = """
    _arrays _hashing _interrupts _splices _jaxprs _primitives _drafts _optional _pickles _callers
    kernels.primitives kernels.fusion kernels.backends.base kernels.backends.xla
    kernels.backends.accelerator kernels.backends.cpu kernels.mesh kernels.backends kernels
    _norms sparse ops metrics sampling losses
    autodiff autodiff.rules autodiff._layout autodiff._reach autodiff._sparsity_patterns
    autodiff._traffic autodiff._products autodiff._spellings autodiff._rewrite autodiff.lazy
    autodiff._forward autodiff._pullback autodiff._grad
    autodiff._steps autodiff._speed_up autodiff._keras_copies autodiff.explain autodiff._row_sparse
    optimizers stores
    eager.variables eager.tape eager eager.checkpoints
    distribute
""".split()  # noqa: SIM905
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
    if path != ROOT / "__init__.py"
}


def imports_of(module):
    """Full names. Those made inside functions, or for type checking, count too."""
    package = ".".join(FILES[module].parent.relative_to(ROOT.parent).parts)
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)


def own_imports(module):
    names = (x.partition(".")[2] for x in imports_of(module) if x.startswith(tfl.__name__))
    return {name if name in FILES else name.rpartition(".")[0] for name in names}


def layer_of(module):
    return LAYERS.index(max((x for x in LAYERS if f"{module}.".startswith(f"{x}.")), key=len))


def test_imports_point_down_the_layers():
    assert "kernels" in own_imports("sparse._lookup")
    upward = [(m, x) for m in FILES for x in own_imports(m) if layer_of(x) > layer_of(m)]
    assert upward == []


def test_there_is_no_circle():
    order = graphlib.TopologicalSorter({module: own_imports(module) for module in FILES})
    assert set(order.static_order()) == set(FILES)


def test_the_mesh_knows_no_back_end():
    found = {x for module in FILES if ".mesh." in module for x in own_imports(module)}
    assert {x for x in found if "backends" in x} == {"kernels.backends.base"}


def test_only_the_back_ends_ask_for_the_platform():
    asks = r'default_(backend|export_platform)|platform_dependent|\.platform\b|"(cpu|gpu|cuda|tpu)"'
    found = {module for module, path in FILES.items() if re.search(asks, path.read_text())}
    assert {".".join(module.split(".")[:2]) for module in found} == {"kernels.backends"}


def test_the_kernels_are_used_through_their_package():
    outside = (module for module in FILES if not module.startswith("kernels"))
    assert [(m, x) for m in outside for x in own_imports(m) if x.startswith("kernels.")] == []


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in FILES.values())
    names = [x.name for tree in trees for x in tree.body if isinstance(x, ast.ClassDef)]
    assert {name for name in names if names.count(name) > 1 and name[0] != "_"} == set()


def test_one_module_inspects_the_stack():
    assert [m for m, path in FILES.items() if "_getframe" in path.read_text()] == ["_callers"]


def test_nothing_imports_a_private_module_of_jax():
    assert [(m, x) for m in FILES for x in imports_of(m) if x.startswith("jax._")] == []


@pytest.mark.parametrize(
    ("owner", "fields"),
    [
        ("eager.variables._variable", {"_cell"}),
        ("eager.variables._cell", {"_lock", "_shared", "_pins"}),
        ("eager._store", set(vars(tfl.VariableStore()))),
    ],
)
def test_only_their_own_modules_reach_into_variables_and_stores(owner, fields):
    def reaches(path):
        nodes = (x for x in ast.walk(ast.parse(path.read_text())) if isinstance(x, ast.Attribute))
        return {
            x.attr for x in nodes if getattr(x.value, "id", None) not in ("self", "metric")
        } & fields

    assert [module for module, path in FILES.items() if reaches(path)] == [owner]
