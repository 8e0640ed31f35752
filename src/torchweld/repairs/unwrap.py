"""unwrap: a tensor subclass is traced as a plain view of the same memory, so packed weights stay packed."""

import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch.fx import GraphModule

from torchweld.causes import Cause
from torchweld.host.cursor import Cursor, Declined, Value
from torchweld.host.graph_inputs import subclass_inputs
from torchweld.host.places import frame_of
from torchweld.host.tensors import is_thin_subclass, plain_view
from torchweld.plan.entry import Entry
from torchweld.repairs.base import Attempt, Obstacle, Repair, where

_ACTION = "gives the graph a plain view of the same memory"


class Unwrap(Repair):
    name = "unwrap"

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._classes = {entry.get("subclass"): entry for entry in self.entries if entry.get("traced") == "plain"}
        self._originals: dict[int, tuple[Value, Any, Any]] = {}
        self._views: dict[int, Value] = {}

    @classmethod
    def propose(cls, obstacle: Obstacle) -> Iterator[Entry]:
        for name in obstacle.subclasses:
            if obstacle.cause is Cause.TENSOR_SUBCLASS or name in obstacle.detail:
                yield Entry.of(cls.name, Cause.TENSOR_SUBCLASS, subclass=name, traced="plain")

    def subclass(self, cursor: Cursor, origin: Any, tensor: torch.Tensor) -> Value | None:
        kind = type(tensor)
        if not is_thin_subclass(tensor):
            return None
        if kind.__name__ not in self.attempt.subclasses:
            self.attempt.subclasses[kind.__name__] = where(cursor)[0]
        entry = self._classes.get(kind.__name__)
        if entry is None:
            return None
        read = cursor.reader(origin)
        cursor.guard_type(origin)
        if id(tensor) not in self._views:
            self.attempt.hoisted.append(lambda scope: plain_view(read(scope)))
            view = self._views[id(tensor)] = cursor.hoisted_input(plain_view(tensor))
            self._originals[id(view)] = view, tensor, origin
        self.attempt.record(
            entry, where(cursor)[0], f"Dynamo cannot trace the tensor subclass {kind.__name__}", _ACTION
        )
        return self._views[id(tensor)]

    def attribute(self, cursor: Cursor, receiver: Value, name: str) -> Value | None:
        """What the subclass adds to a tensor is read from the original."""
        if (known := self._original(cursor, receiver)) is None:
            return None if hasattr(torch.Tensor, name) else cursor.own_attribute(receiver, name)
        view, tensor, origin = known
        member = inspect.getattr_static(type(tensor), name, None)
        if name in vars(tensor):
            return cursor.attribute_of(origin, name, vars(tensor)[name])
        if member is None or member is inspect.getattr_static(torch.nn.Parameter, name, None):
            return None
        if isinstance(member, property):
            return cursor.call(member.fget, view)
        if isinstance(member, FunctionType):
            return cursor.callback(lambda inner, args, kwargs: inner.call(member, view, *args, **kwargs))
        return cursor.attribute_of(origin, name, getattr(tensor, name))

    def call(self, cursor: Cursor, callee: Value, args: list[Value], kwargs: dict[str, Value]) -> Value | None:
        if not self._originals or not args:
            return None
        function = cursor.peek(callee)
        if cursor.name_of(callee) == "_make_subclass" and len(args) > 1 and cursor.peek(args[0]) is torch.Tensor:
            return cursor.method(args[1], "detach")
        if (known := self._original(cursor, args[0])) is None or not any(function is f for f in _ASKING):
            return None
        if function is type:
            raise Declined("the program asks for the type of a tensor that is traced as a plain one")
        question = cursor.specialized(args[1])
        if function is isinstance:
            return cursor.wrap(isinstance(known[1], question))
        cursor.guard_hasattr(known[2], question)
        if function is hasattr:
            return cursor.wrap(hasattr(known[1], question))
        return self.attribute(cursor, args[0], question)

    def _original(self, cursor: Cursor, value: Value) -> tuple[Value, Any, Any] | None:
        return self._originals.get(id(value.realize())) if self._originals and cursor.kind(value) == "tensor" else None

    def prepare(self, graph: GraphModule) -> None:
        """Dynamo has already traced these subclasses' own behaviour, and the graph must not meet it again."""
        first = next(filter(None, map(frame_of, graph.graph.nodes)), None)
        for kind in subclass_inputs(graph) if self.attempt.may(self.name) else ():
            entry = Entry.of(self.name, Cause.TENSOR_SUBCLASS, subclass=kind.__name__)
            message = f"the tensor subclass {kind.__name__} would leak into the graph's results"
            self.attempt.record(entry, self.attempt.subclasses.get(kind.__name__) or first, message, _ACTION)


_ASKING = (hasattr, getattr, isinstance, type)
