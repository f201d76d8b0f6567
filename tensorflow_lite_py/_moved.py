"""Pickles name the module of each class, so a module that moves stays known by its old name."""

import sys

_NEW_NAMES = {
    "autodiff._report": "autodiff.explain._report",
    "eager._function": "eager.variables._function",
    "eager._placement": "eager.variables._placement",
    "eager._variable": "eager.variables._variable",
}


def keep_old_names() -> None:
    for old, new in _NEW_NAMES.items():
        if module := sys.modules.get(f"{__package__}.{new}"):  # eager mode may not have imported
            sys.modules[f"{__package__}.{old}"] = module
