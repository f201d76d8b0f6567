"""The table of rules."""

from collections.abc import Callable
from typing import TypeVar

from jax.extend.core import Primitive

from .._interpreter import Rule

R = TypeVar("R", bound=Rule)

RULES: dict[Primitive, Rule] = {}


def rule_for(*primitives: Primitive) -> Callable[[R], R]:
    def register(rule: R) -> R:
        if taken := RULES.keys() & primitives:
            raise ValueError(f"{taken} already have a rule. Extend that one.")
        RULES.update(dict.fromkeys(primitives, rule))
        return rule

    return register
