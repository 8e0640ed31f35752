"""A graph that holds its own backward: when autograd has nothing to add to it, and what its outputs then are."""

import sys
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch.autograd.graph import Node

from torchweld.host.eager.gradient_hooks import has_accumulation_hooks, has_gradient_hooks, hooks_ever_added
from torchweld.host.eager.modes import saves_elsewhere
from torchweld.rank import is_distributed
from torchweld.runtime.calls import Values

_AUTOGRAD, _TENSOR = vars(torch.autograd), vars(sys.modules[torch.Tensor.register_hook.__module__])
_IS_LEAF = attrgetter("is_leaf")


def why_autograd_is_needed() -> str | None:
    """Whatever the leaves are."""
    if is_distributed():
        return "other ranks may wait for the gradients"
    function, method = torch.autograd.backward, torch.Tensor.backward
    if getattr(function, "__globals__", None) is not _AUTOGRAD or getattr(method, "__globals__", None) is not _TENSOR:
        return "the program has replaced it"
    if torch.is_anomaly_enabled():
        return "anomaly detection is on"
    return "hooks take what autograd saves" if saves_elsewhere() else None


def is_awaited(leaf: torch.Tensor) -> bool:
    return has_gradient_hooks(leaf) or has_accumulation_hooks(leaf)


class Spent(torch.autograd.Function):
    """Stands for a history that a backward has freed. As in eager, it requires a gradient and cannot give one."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, boxed: list[torch.Tensor], error: str) -> torch.Tensor:
        # An argument that is returned would become a view, which may not be changed in place.
        ctx.error = error
        return boxed[0]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError(ctx.error)


def is_spent(node: Node) -> bool:
    return node.name() == f"{Spent.__name__}Backward"


class InnerBackward:
    def __init__(self, leaves: list[int], spent: dict[int, str]) -> None:
        """``leaves``: the inputs that it reaches. ``spent``: for outputs, what eager's backward from them raises."""
        self._leaves = leaves
        self._spent = spent
        self._anchor = torch.empty(0, device="cpu", requires_grad=True)
        self._unhooked: tuple[int, list[int]] | None = None
        """The count of all hooks when these leaves had none. A new leaf with an old id can have one only by adding."""

    def __reduce__(self) -> tuple[Any, ...]:
        return InnerBackward, (self._leaves, self._spent)

    def fits(self, inputs: Values) -> bool:
        leaves = [inputs[position] for position in self._leaves]
        if not all(map(_IS_LEAF, leaves)) or why_autograd_is_needed():
            return False
        ids = list(map(id, leaves))
        if self._unhooked != (hooks_ever_added(), ids):
            if any(map(is_awaited, leaves)):
                return False
            self._unhooked = hooks_ever_added(), ids
        return True

    def with_histories(self, outputs: Values) -> Values:
        if not self._spent:
            return outputs
        if not torch.is_grad_enabled():
            with torch.enable_grad():
                return self.with_histories(outputs)
        outputs = list(outputs)
        for position, error in self._spent.items():
            outputs[position] = Spent.apply(self._anchor, [outputs[position]], error)
        return outputs
