"""Telling memory that a graph never wrote, whose values mean nothing on either side, from its results."""

from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from torchweld.host.tensors import UNINITIALIZED, flatten, storage_key

_MARK = -7.0625e-27
"""Exact in no common computation. Narrower floats round it to zero, so they are not marked."""
_MARKED = (torch.float32, torch.float64)


class MarkingRun(Interpreter):
    """Runs a graph with a mark in each fresh ``empty`` tensor."""

    def __init__(self, graph: GraphModule) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self._marked: dict[int, torch.Tensor] = {}
        self._reached_native_code = False

    @staticmethod
    def is_needed(graph: GraphModule) -> bool:
        return any(map(_makes_empty, graph.graph.nodes))

    def run_node(self, node: Node) -> Any:
        if "sealed_" in str(node.target):
            given = flatten(self.fetch_args_kwargs_from_env(node))[0]
            tensors = (value for value in given if isinstance(value, torch.Tensor))
            # There a mark that is left over may be a write that was lost.
            self._reached_native_code |= any(storage_key(tensor) in self._marked for tensor in tensors)
        value = super().run_node(node)
        if _makes_empty(node) and value.dtype in _MARKED:
            self._marked[storage_key(value)] = value.detach().fill_(_MARK)
        return value

    def written_part(self, got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
        """``got``, with ``want``'s values where nothing was written."""
        is_alike = (got.shape, got.dtype) == (want.shape, want.dtype)
        if self._reached_native_code or not is_alike or storage_key(got) not in self._marked:
            return got
        return torch.where(got == _MARK, want, got)


def _makes_empty(node: Node) -> bool:
    return node.op.startswith("call") and getattr(node.target, "__name__", node.target) in UNINITIALIZED
