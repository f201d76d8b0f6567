"""Lets an object that has a value be used as that value."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np

T = TypeVar("T")
_Operator = Callable[..., Any]


def _unary(function: Callable[..., T]) -> Callable[..., T]:
    return lambda self: function(self.value)


def _binary(function: _Operator) -> _Operator:
    return lambda self, other: function(self.value, other)


def _both_ways(function: _Operator) -> tuple[_Operator, _Operator]:
    return _binary(function), _binary(lambda value, other: function(other, value))


def _attribute(name: str) -> Any:
    return property(lambda self: getattr(self.value, name))


class ActsAsArray:
    __slots__ = ()
    __array_priority__ = 100  # so that `numpy_array + self` reaches __radd__, and stays on the tape
    __hash__ = object.__hash__

    shape: tuple[int, ...]

    @property
    def value(self) -> jax.Array:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def numpy(self) -> np.ndarray:
        """A copy of the value on the host."""
        return np.array(self.value)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.value, dtype, copy=copy)

    def __jax_array__(self) -> jax.Array:
        return self.value

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar has no len().")
        return self.shape[0]

    def __iter__(self) -> Iterator[jax.Array]:
        return iter(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else repr(self)

    def _refuse_in_place(self, *_: object) -> NoReturn:
        raise TypeError(
            "A Variable does not change through `+=` or `v[i] = x`. Use assign, assign_add, "
            "assign_sub, or scatter_update and its like."
        )

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = _refuse_in_place
    __imod__ = __ipow__ = __imatmul__ = __setitem__ = _refuse_in_place

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __matmul__, __rmatmul__ = _both_ways(operator.matmul)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(abs), _unary(operator.invert)
    __bool__, __int__, __float__ = _unary(bool), _unary(int), _unary(float)
    __complex__, __index__ = _unary(complex), _unary(operator.index)

    T, mT, real, imag, at = map(_attribute, ["T", "mT", "real", "imag", "at"])
    astype, reshape, ravel, squeeze = map(_attribute, ["astype", "reshape", "ravel", "squeeze"])
    transpose, dot, item, tolist = map(_attribute, ["transpose", "dot", "item", "tolist"])
    sum, mean, min, max = map(_attribute, ["sum", "mean", "min", "max"])
    copy, flatten, std, var = map(_attribute, ["copy", "flatten", "std", "var"])
