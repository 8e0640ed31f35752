"""Calls that Dynamo cannot trace, said again in words that it can. Dynamo traces these; nothing runs them."""

from typing import Any

import torch


def equal(one: torch.Tensor, other: torch.Tensor) -> Any:
    return (one == other).all().item() if one.shape == other.shape else False


def allclose(one: torch.Tensor, other: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return torch.isclose(one, other, *args, **kwargs).all().item()


def is_nonzero(tensor: torch.Tensor) -> Any:
    return (tensor != 0).item()


def tolist(tensor: torch.Tensor) -> Any:
    return [tolist(row) for row in tensor.unbind()] if tensor.dim() else tensor.item()


def sorted_pairs(pairs: Any) -> list[Any]:
    """Where the keys are distinct, sorting pairs never looks at their values."""
    table = dict(pairs)
    return [(key, table[key]) for key in sorted(table)]


OPERATORS = {function.__name__: function for function in (equal, allclose, is_nonzero)}
