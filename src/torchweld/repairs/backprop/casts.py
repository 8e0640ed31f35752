"""Autocast keeps each weight's cast until its outermost block ends, also after an update. Compiled code casts anew."""

from collections.abc import Sized

import torch
from torch.fx import GraphModule, Node

from torchweld.host.dynamo.graphs import example_value, operator_name
from torchweld.host.dynamo.values import is_written

_LOWER = (torch.float16, torch.bfloat16)


def uses_a_stale_cast(graph: GraphModule, outer_blocks: Sized) -> bool:
    """Whether one block casts a weight that the graph updates, both before a backward and after it."""
    depth = len(outer_blocks)
    cast: set[Node] = set()
    stale: set[Node] = set()
    for node in graph.graph.nodes:
        name = operator_name(node) if node.op.startswith("call") else ""
        depth += (name == "_enter_autocast") - (name == "_exit_autocast")
        if not depth:
            cast, stale = set(), set()
        elif node.target is torch.autograd.grad:
            stale |= cast
        elif getattr(example_value(node), "dtype", None) in _LOWER:
            weights = set(filter(_is_an_updated_weight, node.all_input_nodes))
            if weights & stale:
                return True
            cast |= weights
    return False


def _is_an_updated_weight(node: Node) -> bool:
    fake = example_value(node)
    is_a_weight = node.op == "placeholder" and torch.is_tensor(fake) and fake.requires_grad
    return is_a_weight and fake.dtype is torch.float32 and is_written(fake)
