"""Python control flow as higher-order operators. Dynamo traces these functions; nothing runs them."""

from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops.while_loop import while_loop


def loop(test: Callable[..., Any], body: Callable[..., Any], carried: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        while_loop(lambda *values: _truth(test(*values)), lambda *values: _fresh(body(*values)), _fresh(carried))
    )


def branch(
    test: Callable[..., Any], then: Callable[..., Any], otherwise: Callable[..., Any], carried: tuple[Any, ...]
) -> tuple[Any, ...]:
    paths = lambda: _fresh(then(*carried)), lambda: _fresh(otherwise(*carried))
    return tuple(torch.cond(_truth(test(*carried)), *paths, ()))


def _truth(value: torch.Tensor) -> torch.Tensor:
    return value.reshape(()) != 0


def _fresh(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """These operators allow no result to alias an operand, and want the same strides on every path."""
    copies = [v.clone(memory_format=torch.contiguous_format) if isinstance(v, torch.Tensor) else v for v in values]
    return tuple(copies)
