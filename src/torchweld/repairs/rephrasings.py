"""Calls that Dynamo cannot trace, said again in words that it can. Dynamo traces these; nothing runs them."""

import math
from typing import Any

import torch

from torchweld.host.tensors import require


def equal(one: torch.Tensor, other: torch.Tensor) -> Any:
    return (one == other).all().item() if one.shape == other.shape else False


def allclose(one: torch.Tensor, other: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return torch.isclose(one, other, *args, **kwargs).all().item()


def is_nonzero(tensor: torch.Tensor) -> Any:
    return (tensor != 0).item()


def has_value(tensor: torch.Tensor, value: int) -> bool:
    """``assume`` answers this, and has the graph test it."""
    return bool(tensor == value)


def tolist(tensor: torch.Tensor) -> Any:
    return [tolist(row) for row in tensor.unbind()] if tensor.dim() else tensor.item()


def from_the_front(index: torch.Tensor, length: int) -> Any:
    """An index as a number that is known not to be negative. Where it is out of range, eager answers."""
    number = torch.where(index < 0, index + length, index).item()
    require(number >= 0)
    require(number < length)
    return number


def sorted_pairs(pairs: Any) -> list[Any]:
    """Where the keys are distinct, sorting pairs never looks at their values."""
    table = dict(pairs)
    return [(key, table[key]) for key in sorted(table)]


def on_a_tensor(operator: Any, number: Any) -> Any:
    """A function of ``math``. Where that would raise, the result is not finite, and eager answers."""
    result = operator(_as_double(number))
    if result.dtype is not torch.bool and not result.isfinite():
        raise ValueError("math domain error")
    return result.item()


def _as_double(number: Any) -> torch.Tensor:
    if isinstance(number, torch.Tensor):
        return number.detach().reshape(()).double()
    return torch.scalar_tensor(number, dtype=torch.float64)


def needs_plain_numbers(function: Any) -> bool:
    return getattr(function, "__self__", None) is math and function.__name__ in _NOT_SYMBOLIC


_UNARY = ("isnan", "isinf", "isfinite", "exp", "expm1", "log", "log10", "log1p", "sin", "cos", "tan", "tanh", "erf")
_NOT_SYMBOLIC = {*_UNARY, "pow", "atan2", "lgamma", "gamma", "hypot", "fmod"}
MATH = {name: getattr(torch, name) for name in _UNARY}
OPERATORS = {function.__name__: function for function in (equal, allclose, is_nonzero)}
