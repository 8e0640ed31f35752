"""unwrap while tracing: it hands Dynamo plain views, and answers for the subclass where the code asks."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torchweld.causes import Cause
from torchweld.host.dynamo.cursor import Cursor, Declined
from torchweld.host.dynamo.cursor.special import tensor_attributes
from torchweld.host.dynamo.graph_inputs import subclass_placeholders
from torchweld.host.dynamo.places import frame_of, frames_of, is_infrastructure
from torchweld.host.dynamo.values import Value
from torchweld.host.eager.subclasses import methods_behind, operator_named, users_of
from torchweld.host.eager.tensors import is_thin_subclass, plain_view
from torchweld.plan.entry import Entry
from torchweld.repairs.contract import Attempt, Obstacle, Repair, where
from torchweld.repairs.shared.moving import move
from torchweld.repairs.unwrap.stage import StillPlain
from torchweld.repairs.unwrap.torch_function import Proof
from torchweld.runtime.stages import Lookup

_ACTION = "gives the graph a plain view of the same memory"


class Unwrap(Repair):
    name = "unwrap"
    failure = "a plain tensor or object cannot stand in"
    may_cost_time = False

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._classes = {entry.get("subclass"): entry for entry in self.entries if entry.get("traced") == "plain"}
        self._getters = {entry.get("getter"): entry for entry in self.entries if entry.get("getter")}
        self._originals: dict[int, tuple[Value, Any, Any]] = {}
        self._views: dict[int, Value] = {}
        self._examples: list[tuple[torch.Tensor, type]] = []
        """Each view's fake tensor, and the subclass that it stands for."""
        self._proofs: dict[type, Proof] = {}
        self._shown: set[tuple[type, Any]] = set()
        self._made_plain: set[Node] = set()

    @classmethod
    def propose(cls, obstacle: Obstacle) -> Iterator[Entry]:
        is_in_override = any(frame.code.co_name == "__torch_function__" for frame in obstacle.frames)
        for name in obstacle.subclasses:
            if is_in_override or obstacle.cause is Cause.TENSOR_SUBCLASS or name in obstacle.detail:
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
        tensor_attributes.guard_type(origin)
        if id(tensor) not in self._views:
            self.attempt.stages.append(Lookup(lambda scope: plain_view(read(scope))))
            view = self._views[id(tensor)] = cursor.prepared_input(plain_view(tensor))
            self._originals[id(view)] = view, tensor, origin
            self._examples.append((cursor.example(view), kind))
        message = f"Dynamo cannot trace the tensor subclass {kind.__name__}"
        self.attempt.record(entry, where(cursor)[0], message, _ACTION)
        return self._views[id(tensor)]

    def attribute(self, cursor: Cursor, receiver: Value, name: str) -> Value | None:
        """What the subclass adds to a tensor is read from the original."""
        if self._getters and (found := self._look_up(cursor, receiver, name)) is not None:
            return found
        if (known := self._original(cursor, receiver)) is None:
            return None if hasattr(torch.Tensor, name) else tensor_attributes.own_attribute(cursor, receiver, name)
        view, tensor, origin = known
        member = inspect.getattr_static(type(tensor), name, None)
        if name in vars(tensor):
            return cursor.attribute_of(origin, name, vars(tensor)[name])
        if member is None or member is inspect.getattr_static(torch.nn.Parameter, name, None):
            if member is not None and not name.startswith("__") and (name in _METADATA or not callable(member)):
                with suppress(RuntimeError):
                    found = getattr(plain_view(tensor), name)
                    self._require_plain(type(tensor), operator_named(name), found() if callable(member) else found)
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
            if any(cursor.specialized(flag) for flag in (*args[2:], *kwargs.values())):
                raise Declined("it makes a new leaf that requires a gradient")
            self._made_plain.add(cursor.node(plain := cursor.method(args[1], "detach")))
            return plain
        if function is len and (known := self._original(cursor, args[0])) is not None:
            self._require_method(type(known[1]), "__len__", 0)
        if (known := self._original(cursor, args[0])) is None or not any(function is f for f in _ASKING):
            return None
        if function is type:
            raise Declined("the program asks for the type of a tensor that is traced as a plain one")
        question = cursor.specialized(args[1])
        if function is isinstance:
            return cursor.wrap(isinstance(known[1], question))
        tensor_attributes.guard_hasattr(known[2], question)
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
            found = move(self.attempt, cursor, getattr, [receiver, cursor.wrap(name)], only_looks_up=True)[1]
        except Declined:
            return None
        frame, message = self.explain(cursor, entry, "Dynamo cannot trace this __getattr__")
        self.attempt.record(entry, frame, message, "looks the attribute up before the graph, on every call")
        return cursor.prepared_input(found)

    def _original(self, cursor: Cursor, value: Value) -> tuple[Value, Any, Any] | None:
        return self._originals.get(id(value.realize())) if self._originals and cursor.kind(value) == "tensor" else None

    def _require_plain(self, kind: type, operator: Any, result: Any) -> None:
        if (kind, operator) in self._shown:
            return
        if kind not in self._proofs:
            self._proofs[kind] = Proof(kind)
            self.attempt.stages.append(StillPlain(self._proofs[kind]))
        try:
            self._proofs[kind].require(operator, result)
        except Declined as reason:
            raise self._decline(kind, str(reason)) from None
        self._shown.add((kind, operator))

    def _require_method(self, kind: type, name: str, result: Any) -> None:
        if inspect.getattr_static(kind, name) is not inspect.getattr_static(torch.nn.Parameter, name, None):
            raise self._decline(kind, f"{kind.__name__} has a {name} of its own")
        self._require_plain(kind, operator_named(name), result)

    def _decline(self, kind: type, why: str) -> Declined:
        return self.attempt.decline(self._classes[kind.__name__], why)

    def finish(self, cursor: Cursor) -> None:
        lasting = cursor.lasting_values() if self._originals else {}
        for view, tensor, _ in self._originals.values():
            if id(view) in lasting:
                raise self._decline(type(tensor), "the call returns or stores the tensor itself")

    def _require_plain_graph(self, graph: GraphModule) -> None:
        results = [node.meta.get("example_value") for node in [*graph.graph.nodes][-1].all_input_nodes]
        for example, kind in self._examples:
            if any(result is example for result in results):
                raise self._decline(kind, "the call returns or stores the tensor itself")
            for node in (node for node in users_of(graph, example) if node not in self._made_plain):
                result = _of_same_type(node.meta.get("example_value"))
                methods = methods_behind(node)
                if not methods:
                    self._require_plain(kind, node.target, result)
                for name in methods or ():
                    self._require_method(kind, name, result)

    def prepare(self, graph: GraphModule) -> None:
        self._require_plain_graph(graph)
        _require_no_lost_operator(graph)
        # Dynamo has traced the other subclasses' own behaviour, and the graph must not meet it again.
        first = next(filter(None, map(frame_of, graph.graph.nodes)), None)
        for kind in dict.fromkeys(subclass_placeholders(graph).values()) if self.attempt.may(self.name) else ():
            entry = Entry.of(self.name, Cause.TENSOR_SUBCLASS, subclass=kind.__name__)
            message = f"the tensor subclass {kind.__name__} would leak into the graph's results"
            self.attempt.record(entry, self.attempt.subclasses.get(kind.__name__) or first, message, _ACTION)


def _require_no_lost_operator(graph: GraphModule) -> None:
    """For ``x @ w``, Python first tries a subclass's ``w.__rmatmul__``. Some releases of Dynamo do not."""
    for given, kind in subclass_placeholders(graph).items():
        for node in (node for node in given.users if given in node.args[1:]):
            for name in (name for name in methods_behind(node) or () if name.startswith("__")):
                if inspect.getattr_static(kind, name) is not inspect.getattr_static(torch.Tensor, name):
                    why = f"{kind.__name__} has a {name} of its own"
                    raise Declined(why, Cause.TENSOR_SUBCLASS, frames=frames_of(node))


def _of_same_type(example: Any) -> Any:
    if isinstance(example, (tuple, list)):
        return (list if isinstance(example, list) else tuple)(map(_of_same_type, example))
    if isinstance(example, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return example.node.pytype()
    return _A_TENSOR if isinstance(example, torch.Tensor) else example


_METADATA = (
    *("size", "stride", "dim", "ndimension", "numel", "nelement", "element_size"),
    *("is_contiguous", "is_floating_point", "is_complex"),
)
"""Methods that Dynamo answers itself, so that the graph does not show them."""
_A_TENSOR = torch.empty(0)
_ABSENT = object()
_ASKING = (hasattr, getattr, isinstance, type)
