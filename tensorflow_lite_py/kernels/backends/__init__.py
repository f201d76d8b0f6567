"""The back ends, by platform. A new one is a subclass of `Backend` in a file, and a line here."""

from typing import Any

import jax
from jax import lax

from ..._arrays import Arrays
from ..primitives._kernel import Kernel
from .accelerator import Accelerator
from .base import Backend, Context
from .cpu.backend import Cpu

BACKENDS: dict[str, type[Backend]] = {
    "cpu": Cpu,
}


def backend_for(platform: str | None = None) -> type[Backend]:
    """By default, that of the default device."""
    return BACKENDS.get(platform or jax.export.default_export_platform(), Accelerator)


def run(kernel: Kernel, context: Context, *arrays: jax.Array, **params: Any) -> Arrays:
    def on(platform: str) -> Any:
        return lambda: list(backend_for(platform)(context).run(kernel, *arrays, **params))

    forms = {platform: on(platform) for platform in context.platforms}
    return lax.platform_dependent(**forms) if len(forms) > 1 else forms.popitem()[1]()
