"""Python that Dynamo gives a treatment of its own, traced as eager runs it."""

import operator
from abc import ABCMeta
from types import UnionType
from typing import Any, Union, get_args, get_origin

import torch

from torchweld.causes import Cause
from torchweld.host.dynamo.cursor import Cursor, Declined
from torchweld.host.dynamo.cursor.special import subgraphs
from torchweld.host.dynamo.values import Value
from torchweld.purity.known_calls import is_the_programs
from torchweld.repairs.contract import Obstacle
from torchweld.repairs.restructure.translations.translation import Translation

_REGION = "invoke_subgraph"


class NestedRegions(Translation):
    """In eager, ``nested_compile_region`` just calls the function."""

    name = "nested-regions"
    cause = Cause.UNTRACEABLE_PYTHON
    errors = _REGION

    @classmethod
    def may_answer(cls, obstacle: Obstacle) -> bool:
        return any(str(frame.namespace.get("__name__")).endswith(f".{_REGION}") for frame in obstacle.frames)

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        if cursor.name_of(callee) != f"{_REGION}_placeholder" or not args:
            return None
        self.record(cursor, "a nested compile region cannot be traced by itself", "traces each of its calls in line")
        return cursor.call(args[0], *args[1:], **kwargs)


class InstanceChecks(Translation):
    """Of a tensor, Dynamo asks only whether its class is a subclass. A type checker's classes look at the tensor."""

    name = "instance-checks"
    cause = Cause.UNTRACEABLE_PYTHON

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        if cursor.peek(callee) is not isinstance or len(args) != 2 or not cursor.is_tensor(args[0]):
            return None
        if not _has_a_checker(cursor, args[1]):
            return None
        self.record(cursor, "Dynamo would not ask a class's __instancecheck__ about a tensor", "traces that method")
        return cursor.wrap(_is_instance(cursor, args[0], args[1]))


def _has_a_checker(cursor: Cursor, classes: Value) -> bool:
    if cursor.type_of(classes) is tuple:
        return any(_has_a_checker(cursor, part) for part in cursor.items(classes))
    return any(map(_checks_by_itself, _members(cursor.peek(classes))))


def _members(classes: Any) -> tuple[Any, ...]:
    return get_args(classes) if get_origin(classes) in (Union, UnionType) else (classes,)


def _checks_by_itself(cls: Any) -> bool:
    """Abstract classes and protocols go by the class too."""
    return not isinstance(cls, ABCMeta) and is_the_programs(getattr(type(cls), "__instancecheck__", None))


def _is_instance(cursor: Cursor, tensor: Value, classes: Value) -> bool:
    if cursor.type_of(classes) is tuple:
        return any(_is_instance(cursor, tensor, part) for part in cursor.items(classes))
    if not _has_a_checker(cursor, classes):
        return bool(cursor.specialized(cursor.call(isinstance, tensor, classes)))
    if not _checks_by_itself(cursor.pinned(classes)):
        raise Declined("Dynamo would not ask the classes of a union about a tensor", Cause.UNTRACEABLE_PYTHON)
    return bool(cursor.specialized(cursor.call(_asking, classes, tensor)))


def _asking(cls: Any, tensor: torch.Tensor) -> bool:
    """Dynamo traces this; nothing runs it."""
    metaclass: Any = type(cls)
    return bool(metaclass.__instancecheck__(cls, tensor))


class IndexLists(Translation):
    """Dynamo would compile for each value of the symbolic integers in ``x[:, [i, j]]``."""

    name = "index-lists"
    cause = Cause.RECOMPILE_PYTHON_VALUE

    def subscript(self, cursor: Cursor, container: Value, index: Value) -> Value | None:
        if not subgraphs.is_sequence_of_the_call(index) or not cursor.is_tensor(container):
            return None
        parts = cursor.items(index) if cursor.type_of(index) is tuple else [index]
        varying = [_holds_symbols(cursor, part) for part in parts]
        if not any(varying) or cursor.kind(container) != "tensor":
            return None
        self.record(cursor, "a list of changing integers indexes a tensor", "makes a tensor of the list")
        parts = [cursor.call(torch.tensor, p, device="cpu") if v else p for p, v in zip(parts, varying, strict=True)]
        return cursor.call(operator.getitem, container, tuple(parts))


def _holds_symbols(cursor: Cursor, value: Value) -> bool:
    if not subgraphs.is_sequence_of_the_call(value) or cursor.type_of(value) is not list:
        return False
    items = cursor.items(value)
    are_integers = all(cursor.is_symbol(item) or cursor.type_of(item) is int for item in items)
    return are_integers and any(map(cursor.is_symbol, items))
