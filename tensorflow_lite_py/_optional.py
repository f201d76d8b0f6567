"""Eager mode hooks into JAX's tracing. If a new JAX moves those hooks, the rest still imports."""

from typing import Any, NoReturn

import jax

MISSING_HOOKS = AttributeError, ImportError, TypeError


def without_eager_mode(namespace: dict[str, Any], cause: Exception) -> None:
    """Makes the public names that a package failed to import say why, when they are used."""

    def missing(name: str) -> NoReturn:
        if name not in namespace["__all__"]:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        raise ImportError(
            f"{name} is part of eager mode, which does not work with JAX {jax.__version__}. "
            f"Upgrade tensorflow_lite_py, or install an older JAX. The cause: {cause}"
        ) from cause

    namespace["__getattr__"] = missing
