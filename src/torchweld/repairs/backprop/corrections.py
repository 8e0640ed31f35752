"""Computing an optimizer's bias corrections once for each weight.

Inductor folds arithmetic on a scalar into the loop that uses it, and so would raise a beta to a power for every few
values of a weight. It keeps in memory whatever is viewed with ``as_strided``.
"""

import operator

import torch
from torch.fx import GraphModule, Node

from torchweld.host.dynamo.graphs import example_value


def compute_once(graph: GraphModule) -> None:
    costly: set[Node] = set()
    for node in list(graph.graph.nodes):
        if not _is_a_new_scalar(node) or (node.target is not operator.pow and costly.isdisjoint(node.all_input_nodes)):
            continue
        costly.add(node)
        loops = [user for user in node.users if torch.is_tensor(made := example_value(user)) and made.dim()]
        if loops:
            with graph.graph.inserting_after(node):
                kept = graph.graph.call_function(torch.as_strided, (node, (), ()))
            kept.meta["example_value"] = example_value(node)
            for user in loops:
                user.replace_input_with(node, kept)
    graph.recompile()


def _is_a_new_scalar(node: Node) -> bool:
    value = example_value(node)
    given = [operand for operand in map(example_value, node.all_input_nodes) if torch.is_tensor(operand)]
    return torch.is_tensor(value) and not value.requires_grad and not any(part.dim() for part in (value, *given))
