"""Settings that keep a graph clear of troubles which one check on one call would not catch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from torchweld.host.backends import Backend
from torchweld.host.dynamo.graphs import example_value, is_data_dependent, operator_name
from torchweld.host.dynamo.switches import attention_kernels, fixes_attention_kernels
from torchweld.host.eager.isolation import active_autocast
from torchweld.host.eager.tensors import storage_key
from torchweld.host.inductor.graph_cache import control_flow_cached
from torchweld.host.inductor.stages import (
    ALWAYS,
    EAGERS_ROUNDING,
    STORE_WHAT_IS_GATHERED,
    WITHOUT_AUTOGRAD_CACHE,
    WITHOUT_GRAPH_CACHES,
)

_SCATTERS = ("scatter_add", "scatter_reduce", "index_add", "index_reduce")


def settings_for(graph: GraphModule, inputs: Sequence[Any], backend: Backend, distrust: bool) -> dict[str, Any]:
    settings: dict[str, Any] = {**ALWAYS, **(control_flow_cached(graph) if backend.is_inductor else {})}
    if distrust or _takes_a_float(graph) or shares_memory(inputs):
        settings |= WITHOUT_GRAPH_CACHES
    if not all(attention_kernels()) and fixes_attention_kernels(graph):
        # Its keys do not say which kernels were allowed. Those of Inductor's own cache name the kernel.
        settings |= WITHOUT_AUTOGRAD_CACHE
    if _rounds_on_purpose(graph) and "emulate_precision_casts" not in backend.options:
        settings |= EAGERS_ROUNDING
    if _scatters_by_data(graph) and "realize_reads_threshold" not in backend.options:
        settings |= STORE_WHAT_IS_GATHERED
    return settings


def _scatters_by_data(graph: GraphModule) -> bool:
    """Under torch.compile a graph break would lie before such a scatter, and store its factors.

    In one graph, Inductor's CPU code would gather and compute them again for each column.
    """
    calls = (node for node in graph.graph.nodes if node.op.startswith("call"))
    scatters = (node for node in calls if operator_name(node).startswith(_SCATTERS))
    operands = (example_value(operand) for node in scatters for operand in node.all_input_nodes)
    return any(isinstance(value, torch.Tensor) and value.is_cpu and is_data_dependent(value) for value in operands)


def _takes_a_float(graph: GraphModule) -> bool:
    """Torch's caches drop the guards on a Python float, so a cached graph would keep the float's first value.

    https://github.com/pytorch/pytorch/issues/197889
    """
    return any(isinstance(example_value(node), torch.SymFloat) for node in graph.graph.nodes)


def shares_memory(inputs: Sequence[Any]) -> bool:
    """Torch's caches do not tell arguments that share memory from arguments that do not."""
    tensors = {id(value): value for value in inputs if type(value) in (torch.Tensor, torch.nn.Parameter)}
    return len(set(map(storage_key, tensors.values()))) < len(tensors)


def _rounds_on_purpose(graph: GraphModule) -> bool:
    """A few half-precision values in a full-precision graph. Inductor would skip their rounding when it fuses."""
    functions = (node for node in graph.graph.nodes if node.op == "call_function")
    if active_autocast() or any("autocast" in operator_name(node) for node in functions):
        return False
    values = [example_value(node) for node in graph.graph.nodes if node.op.startswith("call")]
    sizes = [value.dtype.itemsize for value in values if isinstance(value, torch.Tensor) and value.is_floating_point()]
    return 0 < 2 * sizes.count(2) < len(sizes)
