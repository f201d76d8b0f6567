"""A pickle names the module of each class and function. Public ones give their public package.

Older pickles name the private module that defined them. Those names are closed: a name that is no
longer in its module is looked for in the public package, so no move needs an entry here.
"""

import functools
import inspect
import operator
import sys
import typing
from types import ModuleType
from typing import Any

_OLD_MODULES = {
    "autodiff": "_explain _grad _report _row_sparse explain._explain explain._report",
    "distribute": "_getters _reduction _strategy _tables",
    "eager": """
        _checkpoint _checkpoint_folders _creation _function _get_variable _keras_variables
        _optimizer _placement _scopes _store _streaming_metric _tape _variable
        checkpoints._checkpoint checkpoints._folders tape._tape
        variables._function variables._variable
    """,
    "losses": "_in_batch _sampled",
    "metrics": "_auc _grouped _histogram _mean _ranking _totals",
    "ops": "_clip_by_norm _clip_by_value _pooling _top_k",
    "optimizers": "_adagrad _apply_adagrad _clipping _ftrl _lazy _rounding _sparse",
    "sampling": "_samplers",
    "sparse": "_indexed_slices _keys _lookup _reset _vocabulary",
}
_OLD_NAMES = {
    "_report.Report": "ExplainReport",
    "_histogram.Histogram": "AUCState",
    "_totals.Totals": "MetricState",
    "_indexed_slices._unpickle": "IndexedSlices._unpickle",
    "_variable._unpickle": "Variable._unpickle",
    "_placement._unpickle": "eager.variables._placement._unpickle",
    "_placement.Placement": "eager.variables._placement.Placement",
}


def publish(*packages: ModuleType) -> None:
    """The first is the top one. A name that two of them export belongs to the last."""
    for package in packages:
        for x in filter(None, map(vars(package).get, package.__all__)):
            if inspect.isclass(x):  # the public module lacks the names that its annotations use
                hints = typing.get_type_hints(x)
                x.__annotations__ = {name: hints[name] for name in inspect.get_annotations(x)}
            if inspect.isclass(x) or inspect.isfunction(x):
                x.__module__ = package.__name__
    top, by_name = packages[0], {package.__name__: package for package in packages}
    for folder, modules in _OLD_MODULES.items():
        package = by_name.get(f"{top.__name__}.{folder}", top)
        for name in (f"{top.__name__}.{folder}.{module}" for module in modules.split()):
            module = sys.modules.setdefault(name, ModuleType(name))
            vars(module)["__getattr__"] = functools.partial(_find, package, name)


def _find(package: Any, module: str, name: str) -> object:
    path = _OLD_NAMES.get(f"{module.rpartition('.')[2]}.{name}")
    if not (path or name in package.__all__):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return operator.attrgetter(path or name)(package)
