"""When an assignment to an input's ``.data`` may stay in a graph.

Compilers give the input its new memory after the graph, and take the old and the new for one tensor meanwhile. That is
right only while nothing else can see either.
"""

from collections.abc import Collection

import torch
from torch.fx import GraphModule, Node

from torchweld.host.dynamo.cursor import Declined
from torchweld.host.dynamo.graphs import example_value, operator_name
from torchweld.host.dynamo.places import frames_of
from torchweld.host.eager.tensors import is_ordinary, storage_key
from torchweld.runtime.calls import Values


def require_unseen(
    graph: GraphModule, given: Values, outputs: Values, old: dict[int, int], written: Collection[int]
) -> None:
    """Right after a plain run. ``old``: for the position of each such input, the memory that it had."""
    inputs = graph.graph.find_nodes(op="placeholder")
    takes_gradients = bool(graph.graph.find_nodes(op="call_function", target=torch.autograd.grad))
    for position, memory in old.items():
        others = [*outputs, *(value for at, value in enumerate(given) if at != position)]
        held = {storage_key(value) for value in others if is_ordinary(value)}
        is_seen = not held.isdisjoint({memory, storage_key(given[position])}) or position in written
        assignments = [user for user in inputs[position].users if _assigns(user)]
        if assignments and (is_seen or takes_gradients or _is_saved(inputs[position], assignments[-1])):
            why = "a tensor's .data is assigned, and its old or its new memory is still in use"
            raise Declined(why, frames=frames_of(assignments[0]))


def _assigns(node: Node) -> bool:
    """torch 2.14 has an operator for it."""
    return node.target is torch.Tensor.set_ or operator_name(node) == "shallow_copy_data_"


def _is_saved(tensor: Node, assignment: Node) -> bool:
    """Whether a backward may need the old values."""
    earlier = (user for user in tensor.users if user < assignment and not _assigns(user))
    return any(getattr(example_value(user), "requires_grad", False) for user in earlier)
