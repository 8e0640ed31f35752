"""An object that a graph cannot hold is traced as a token: an empty tensor whose every use is answered or declined."""

from types import FunctionType
from typing import Any, Generic, TypeVar

import torch
from torch.fx import GraphModule, Node

from torchweld.host.dynamo.cursor import Cursor
from torchweld.host.dynamo.graphs import graphs_in
from torchweld.host.dynamo.values import Value
from torchweld.repairs.contract import Attempt
from torchweld.repairs.restructure.translations.translation import Translation

Meaning = TypeVar("Meaning")


class WithTokens(Translation, Generic[Meaning]):
    """A use that no hook sees, such as ``token * 2`` or returning it, shows in the graph."""

    what: str

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._meanings: dict[Node, Meaning] = {}

    def token(self, cursor: Cursor, meaning: Meaning, sizes: list[Value], like: Value) -> Value:
        token = cursor.method(like, "new_empty_strided", tuple(sizes), (0,) * len(sizes))
        self._meanings[cursor.node(token)] = meaning
        return token

    def meaning_of(self, cursor: Cursor, value: Value | None) -> Meaning | None:
        if value is None or not cursor.is_tensor(value):
            return None
        if (found := cursor.peek(value)) is not None and getattr(found, "layout", torch.strided) is torch.strided:
            # An input that the trace has not looked at, and need not.
            return None
        return self._meanings.get(cursor.node(value.realize()))

    def require_only_passed_on(self, cursor: Cursor, callee: Value, given: list[Value]) -> None:
        """Dynamo answers some functions of Python and of torch from a tensor's type, with no node."""
        if any(self.meaning_of(cursor, value) is not None for value in given) and not _is_traced(cursor, callee):
            raise self.decline(f"{self.what} is given to {cursor.name_of(callee) or 'a function'}")

    def assigns(self, cursor: Cursor, receiver: Value, name: str, value: Value) -> None:
        if self.meaning_of(cursor, receiver) is not None:
            raise self.decline(f"an attribute of {self.what} is assigned")

    def prepare(self, graph: GraphModule) -> None:
        if any(token.users for token in self._meanings):
            raise self.decline(f"{self.what} is used in another way, or outlives the call")
        for part in graphs_in(graph) if self._meanings else ():
            for token in [node for node in part.graph.nodes if node in self._meanings]:
                part.graph.erase_node(token)
            part.recompile()


def _is_traced(cursor: Cursor, callee: Value) -> bool:
    """Whether the trace goes into the callee, or it merely keeps what it is given."""
    function: Any = cursor.peek(callee)
    if cursor.is_torch_operator(callee.realize()):
        return False
    if cursor.name_of(callee) == "append" or issubclass(cursor.type_of(callee), (torch.nn.Module, FunctionType)):
        return True
    return type(getattr(function, "__func__", function)) is FunctionType
