"""Spellings from before torch 0.4."""

import torch

from torchweld.host.dynamo.cursor import Cursor
from torchweld.host.dynamo.cursor.special import functions
from torchweld.host.dynamo.values import Value
from torchweld.repairs.restructure.translations.translation import Translation, by_name

_TYPES = "Float Double Half BFloat16 Long Int Short Char Byte Bool".split()  # noqa: SIM905
_CONSTRUCTORS = [getattr(torch, f"{name}Tensor") for name in _TYPES]


def _variable(data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Dynamo traces this; nothing runs it."""
    return data.detach().requires_grad_() if requires_grad else data.detach()


class LegacyCalls(Translation):
    name = "legacy"

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        function = cursor.peek(callee)
        if function is torch.autograd.Variable:
            return self._wrapped(cursor, by_name(("data", "requires_grad"), args, kwargs))
        if any(function is known for known in _CONSTRUCTORS) and not kwargs and (sizes := _sizes(cursor, args)):
            self.record(cursor, "Dynamo cannot trace a legacy constructor", "calls torch.empty instead")
            return cursor.call(torch.empty, sizes, dtype=function.dtype, device="cpu")
        return None

    def _wrapped(self, cursor: Cursor, given: dict[str, Value] | None) -> Value | None:
        if not given or "data" not in given or cursor.kind(given["data"]) != "tensor":
            return None
        flag = given.get("requires_grad", cursor.wrap(False))
        if cursor.type_of(flag) is not bool or cursor.type_of(given["data"]) not in (torch.Tensor, torch.nn.Parameter):
            return None
        self.record(cursor, "Dynamo cannot trace Variable", "detaches the tensor, as Variable does")
        return cursor.call(_variable, given["data"], flag)

    def assigns(self, cursor: Cursor, receiver: Value, name: str, value: Value) -> bool | None:
        if name != "requires_grad" or not cursor.is_tensor(receiver) or cursor.type_of(value) is not bool:
            return None
        if cursor.type_of(receiver) not in (torch.Tensor, torch.nn.Parameter) or functions.is_transformed():
            return None
        if cursor.in_subgraph or cursor.specialized(value) or cursor.example(receiver.realize()).requires_grad:
            return None
        self.record(cursor, "Dynamo cannot assign to requires_grad", "leaves it out, as it is false already")
        return True


def _sizes(cursor: Cursor, args: list[Value]) -> tuple[Value, ...] | None:
    """A tuple or a list would be the tensor's values."""
    if len(args) == 1 and cursor.type_of(args[0]) is torch.Size:
        args = cursor.items(args[0])
    return tuple(args) if all(cursor.is_symbol(size) or cursor.type_of(size) is int for size in args) else None
