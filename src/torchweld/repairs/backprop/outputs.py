"""The outputs of a graph that holds its own backward. No later backward may need that graph."""

import torch
from torch.fx import GraphModule, Node

from torchweld.host.dynamo.cursor.special.gradients import error_of_a_backward
from torchweld.host.dynamo.graphs import example_value, graphs_in
from torchweld.host.dynamo.values import is_written
from torchweld.host.eager.tensors import flatten


def is_sealed(node: Node) -> bool:
    return node.op == "call_function" and str(node.target).startswith("torchweld")


def takes_gradients(node: Node) -> bool:
    """An operand or a result of it requires one."""
    values = flatten([example_value(part) for part in (node, *node.all_input_nodes)])[0]
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in values)


def why_not_whole(graph: GraphModule) -> str | None:
    if any(is_sealed(node) and takes_gradients(node) for part in graphs_in(graph) for node in part.graph.nodes):
        return "a sealed piece would find the gradients from before the call"
    given = (example_value(node) for node in graph.graph.find_nodes(op="placeholder"))
    if any(isinstance(fake, torch.Tensor) and is_written(fake) and not fake.is_leaf for fake in given):
        return "a tensor from before the call gains a history"
    if any(error_of_a_backward(example_value(node)) is None for node in _with_history(graph).values()):
        return "a result can still be differentiated"
    return None


def cut_histories(graph: GraphModule) -> dict[int, str]:
    """Gives the position of each output that had one, with the error of a backward from it."""
    (end,) = graph.graph.find_nodes(op="output")
    outputs = list(end.args[0])  # type: ignore[arg-type]
    errors = {}
    for position, node in _with_history(graph).items():
        fake = example_value(node)
        errors[position] = str(error_of_a_backward(fake))
        with graph.graph.inserting_before(end), fake.fake_mode:
            outputs[position] = cut = graph.graph.call_method("detach", (node,))
            cut.meta["example_value"] = fake.detach()
    end.args = (tuple(outputs),)
    graph.recompile()
    return errors


def _with_history(graph: GraphModule) -> dict[int, Node]:
    (end,) = graph.graph.find_nodes(op="output")
    values = {at: (node, example_value(node)) for at, node in enumerate(end.args[0]) if isinstance(node, Node)}  # type: ignore[arg-type]
    return {at: node for at, (node, fake) in values.items() if isinstance(fake, torch.Tensor) and fake.requires_grad}
