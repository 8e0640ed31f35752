"""Integers that a program keeps in scalar tensors, although it computed them from sizes alone."""

import operator
from typing import Any

import torch
from torch.fx import Node

from torchweld.host.cursor import Cursor
from torchweld.host.tensors import version
from torchweld.host.values import Value

_ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "floor_divide": operator.floordiv,
    "mod": operator.mod,
    "neg": operator.neg,
}
_WRAPPING = ("tensor", "as_tensor", "scalar_tensor", "long", "int", "clone", "detach")


def from_sizes(cursor: Cursor, source: Any) -> Value | None:
    """The same integer as an expression over sizes, or None where data enters it."""
    if not isinstance(source, Node):
        return cursor.wrap(source) if type(source) is int else None
    example = source.meta.get("example_value")
    if isinstance(example, torch.SymInt):
        return cursor.symbol_of(source)
    if not isinstance(example, torch.Tensor) or example.dtype not in (torch.int64, torch.int32) or example.dim():
        return None
    if not source.op.startswith("call") or version(example):
        return None
    name = str(getattr(source.target, "__name__", source.target))
    operands = [from_sizes(cursor, argument) for argument in source.args]
    if not operands or any(operand is None for operand in operands):
        return None
    if name in _WRAPPING:
        return operands[0]
    if name in _ARITHMETIC and not source.kwargs:
        return cursor.call(_ARITHMETIC[name], *operands)
    rounding = source.kwargs.get("rounding_mode") if name == "div" else None
    # Truncating is flooring for operands that are not negative.
    if rounding == "floor" or (rounding == "trunc" and all(cursor.holds(operator.ge, part, 0) for part in operands)):
        return cursor.call(operator.floordiv, *operands)
    return None
