"""The names under which state is stored. Checkpoints depend on them."""

from collections import Counter
from collections.abc import Iterable

import jax


def path_name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def joined(*parts: str | None) -> str:
    return "/".join(filter(None, parts))


def distinct_names(names: Iterable[str]) -> list[str]:
    """Repeats get the suffixes `_1`, `_2` and so on."""
    taken: dict[str, None] = {}
    repeats: Counter[str] = Counter()
    for name in names:
        candidate = name
        while candidate in taken:
            repeats[name] += 1
            candidate = f"{name}_{repeats[name]}"
        taken[candidate] = None
    return list(taken)
