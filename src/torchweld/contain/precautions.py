"""Settings that keep a graph clear of differences from eager which one check on one call would not catch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from torchweld.host.backends import Backend
from torchweld.host.graphs import example_value, operator_name
from torchweld.host.isolation import active_autocast
from torchweld.host.stages import ALWAYS, EAGERS_ROUNDING, WITHOUT_GRAPH_CACHES
from torchweld.host.tensors import storage_key


def settings_for(graph: GraphModule, inputs: Sequence[Any], backend: Backend, distrust: bool) -> dict[str, Any]:
    settings: dict[str, Any] = dict(ALWAYS)
    if distrust or _takes_a_float(graph) or _overlap(inputs):
        settings |= WITHOUT_GRAPH_CACHES
    if _rounds_on_purpose(graph) and "emulate_precision_casts" not in backend.options:
        settings |= EAGERS_ROUNDING
    return settings


def _takes_a_float(graph: GraphModule) -> bool:
    """Torch's caches drop the guards on a Python float, so a cached graph would keep the float's first value."""
    return any(isinstance(example_value(node), torch.SymFloat) for node in graph.graph.nodes)


def _overlap(inputs: Sequence[Any]) -> bool:
    """Torch's caches do not tell arguments that share memory from arguments that do not."""
    tensors = {id(value): value for value in inputs if type(value) is torch.Tensor}
    return len(set(map(storage_key, tensors.values()))) < len(tensors)


def _rounds_on_purpose(graph: GraphModule) -> bool:
    """A few half-precision values in a full-precision graph. Inductor would skip their rounding when it fuses."""
    if active_autocast() or any(
        "autocast" in operator_name(node) for node in graph.graph.nodes if node.op == "call_function"
    ):
        return False
    values = [example_value(node) for node in graph.graph.nodes if node.op.startswith("call")]
    sizes = [value.dtype.itemsize for value in values if isinstance(value, torch.Tensor) and value.is_floating_point()]
    return 0 < 2 * sizes.count(2) < len(sizes)
