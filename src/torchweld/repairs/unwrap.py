"""unwrap: a tensor subclass is traced as a plain view of the same memory, so packed weights stay packed.

What an untraceable ``__getattr__`` only looks up is looked up before the graph.
"""

import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch.fx import GraphModule

from torchweld.causes import Cause
from torchweld.host.cursor import Cursor, Declined
from torchweld.host.graph_inputs import subclass_inputs
from torchweld.host.places import frame_of, is_infrastructure
from torchweld.host.tensors import is_thin_subclass, plain_view
from torchweld.host.values import Value
from torchweld.observe.rehearsal import rehearse
from torchweld.plan.entry import Entry
from torchweld.repairs.base import Attempt, Obstacle, Repair, where
from torchweld.repairs.stages import Lookup

_ACTION = "gives the graph a plain view of the same memory"


class Unwrap(Repair):
    name = "unwrap"

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._classes = {entry.get("subclass"): entry for entry in self.entries if entry.get("traced") == "plain"}
        self._getters = {entry.get("getter"): entry for entry in self.entries if entry.get("getter")}
        self._originals: dict[int, tuple[Value, Any, Any]] = {}
        self._views: dict[int, Value] = {}

    @classmethod
    def propose(cls, obstacle: Obstacle) -> Iterator[Entry]:
        for name in obstacle.subclasses:
            if obstacle.cause is Cause.TENSOR_SUBCLASS or name in obstacle.detail:
                yield Entry.of(cls.name, Cause.TENSOR_SUBCLASS, subclass=name, traced="plain")
        for frame in reversed(obstacle.frames):
            if frame.code.co_name == "__getattr__" and not is_infrastructure(frame.file):
                yield Entry.of(cls.name, Cause.DYNAMIC_ATTRIBUTE, getter=str(frame.namespace.get("__name__")))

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
            self.attempt.stages.append(Lookup(lambda scope: plain_view(read(scope))))
            view = self._views[id(tensor)] = cursor.hoisted_input(plain_view(tensor))
            self._originals[id(view)] = view, tensor, origin
        self.attempt.record(
            entry, where(cursor)[0], f"Dynamo cannot trace the tensor subclass {kind.__name__}", _ACTION
        )
        return self._views[id(tensor)]

    def attribute(self, cursor: Cursor, receiver: Value, name: str) -> Value | None:
        """What the subclass adds to a tensor is read from the original."""
        if self._getters and (found := self._look_up(cursor, receiver, name)) is not None:
            return found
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
        if self._getters and len(args) > 1 and cursor.peek(callee) is getattr and type(cursor.peek(args[1])) is str:
            return self._look_up(cursor, args[0], cursor.specialized(args[1]))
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

    def _look_up(self, cursor: Cursor, receiver: Value, name: str) -> Value | None:
        """None where ordinary lookup finds the attribute, or where ``__getattr__`` computes or changes something."""
        owner = cursor.peek(receiver)
        getter = inspect.getattr_static(type(owner), "__getattr__", None)
        entry = self._getters.get(getattr(getter, "__module__", None))
        if entry is None or inspect.getattr_static(owner, name, _ABSENT) is not _ABSENT:
            return None
        try:
            read = cursor.recipe(receiver)
            rehearsal = rehearse(getattr, [owner, name], foreign=False)
        except Declined:
            return None
        found, reached = rehearsal.result, rehearsal.reached
        if rehearsal.streams or not (type(found) in _PLAIN or found in reached) or cursor.changes(reached.ids()):
            return None
        if type(found) in _PLAIN and any(cursor.writes_to(tensor) for tensor, _ in reached.tensors):
            return None
        self.attempt.stages.append(Lookup(lambda scope: getattr(read(scope), name)))
        frame, message = self.explain(cursor, entry, "Dynamo cannot trace this __getattr__")
        self.attempt.record(entry, frame, message, "looks the attribute up before the graph, on every call")
        return cursor.hoisted_input(found)

    def _original(self, cursor: Cursor, value: Value) -> tuple[Value, Any, Any] | None:
        return self._originals.get(id(value.realize())) if self._originals and cursor.kind(value) == "tensor" else None

    def prepare(self, graph: GraphModule) -> None:
        """Dynamo has already traced these subclasses' own behaviour, and the graph must not meet it again."""
        first = next(filter(None, map(frame_of, graph.graph.nodes)), None)
        for kind in subclass_inputs(graph) if self.attempt.may(self.name) else ():
            entry = Entry.of(self.name, Cause.TENSOR_SUBCLASS, subclass=kind.__name__)
            message = f"the tensor subclass {kind.__name__} would leak into the graph's results"
            self.attempt.record(entry, self.attempt.subclasses.get(kind.__name__) or first, message, _ACTION)


_ABSENT = object()
_PLAIN = (type(None), bool, int, float, str)
_ASKING = (hasattr, getattr, isinstance, type)
