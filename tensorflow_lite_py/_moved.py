"""Pickles name the module of each class and function, so one that moves keeps its old name too."""

import sys

_NEW_NAMES = {
    "autodiff._explain": "autodiff.explain._explain",
    "autodiff._report": "autodiff.explain._report",
    "eager._checkpoint": "eager.checkpoints._checkpoint",
    "eager._checkpoint_folders": "eager.checkpoints._folders",
    "eager._function": "eager.variables._function",
    "eager._placement": "eager.variables._placement",
    "eager._tape": "eager.tape._tape",
    "eager._variable": "eager.variables._variable",
}


def keep_old_names() -> None:
    for old, new in _NEW_NAMES.items():
        if module := sys.modules.get(f"{__package__}.{new}"):  # eager mode may not have imported
            sys.modules[f"{__package__}.{old}"] = module
