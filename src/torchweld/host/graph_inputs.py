"""What Dynamo knows about a captured graph and its inputs."""

import sys
from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from torchweld.host.places import FRAME


def python_floats(graph: GraphModule) -> list[int]:
    """The positions of the inputs that are Python floats, passed as tensors."""
    arguments = [node.meta.get("grapharg") for node in graph.graph.nodes if node.op == "placeholder"]
    return [i for i, a in enumerate(arguments) if getattr(a, "pass_arg_as_tensor", False) and not a.is_tensor]


def is_sharded(value: Any) -> bool:
    """Operators on a distributed tensor may communicate."""
    module = sys.modules.get("torch.distributed.tensor") or sys.modules.get("torch.distributed._tensor")
    return module is not None and isinstance(value, getattr(module, "DTensor", ()))


def communicates(graph: GraphModule, inputs: Sequence[Any]) -> bool:
    targets = (str(node.target) for part in _graphs(graph) for node in part.graph.nodes)
    return any(map(is_sharded, inputs)) or any("c10d" in target or "_dtensor" in target for target in targets)


def has_runtime_tests(graph: GraphModule) -> bool:
    return any("_assert" in str(node.target) for part in _graphs(graph) for node in part.graph.nodes)


def forget_frames(graph: GraphModule) -> None:
    for part in _graphs(graph):
        for node in part.graph.nodes:
            node.meta.pop(FRAME, None)


def release_inputs(graph: GraphModule) -> None:
    """A graph that is kept for later checks must not keep the call that it was traced on alive."""
    for part in _graphs(graph):
        for node in part.graph.nodes:
            node.meta.pop("grapharg", None)


def _graphs(graph: GraphModule) -> list[GraphModule]:
    return [part for part in graph.modules() if isinstance(part, GraphModule)]
